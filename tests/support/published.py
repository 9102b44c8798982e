"""The textbook cases and pitfalls in tests/data, as test parameters."""

import json

import numpy as np

import jaxpg
from tests.support import DATA

PITFALLS = json.loads((DATA / "pitfalls.json").read_text(encoding="utf-8"))
CASES = json.loads((DATA / "cases" / "index.json").read_text(encoding="utf-8"))


def numbers(nested):
    """JSON holds infinities as text."""
    return np.array(nested, object).astype(float) if "inf" in str(nested) else np.array(nested)


def criterion_of(case):
    match case["criterion"]:
        case "discounted":
            return jaxpg.Discounted(case["gamma"])
        case "horizon":
            return jaxpg.Horizon(case["steps"], case["gamma"])
        case name:
            return {"average": jaxpg.Average, "total": jaxpg.Total}[name]()


def pitfall_model(case):
    rewards = numbers(case["rewards"])
    return jaxpg.MDP(case["transitions"], rewards, case.get("initial"), case.get("mask"))
