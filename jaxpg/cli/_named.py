"""States, start distributions and lists in flags, by name or by number."""

import csv
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxpg.io._by_state import read_distribution, read_states
from jaxpg.io._delimited import SUFFIXES
from jaxpg.io._labels import Labels, shown
from jaxpg.io._numbers import parse_number
from jaxpg.io._paths import prefix_errors


def whole_numbers(text: str) -> list[int] | None:
    """The numbers in a list like 3,7, or None if `text` is something else."""
    parts = re.split(r"[,\s]+", text.strip("[], "))
    if not all(re.fullmatch(r"-?[0-9]{1,18}", part) for part in parts):
        return None
    return [int(part) for part in parts]


def items(text: str) -> list[str]:
    """The entries of a list like won,lost. One that holds a comma goes in double quotes."""
    if whole_numbers(text):
        return re.findall(r"-?[0-9]+", text)
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def pairs(text: str) -> list[tuple[str, str]] | None:
    """The entries of a list like new=run,worn=repair, or None if `text` is something else."""
    parts = [item.rpartition("=") for item in items(text)]
    if not parts or not all(key and value for key, _, value in parts):
        return None
    return [(key.strip(), value.strip()) for key, _, value in parts]


def refuse_workbook(flag: str, text: str) -> None:
    if Path(text).suffix.lower().startswith((".xls", ".ods", ".numbers")):
        raise ValueError(f"{flag} is {text!r}; save the sheet as a .csv file.")


def is_file(text: str) -> bool:
    return Path(text).suffix.lower() in (*SUFFIXES, ".npy")


def distinct_states(states: Labels, names: list[str]) -> np.ndarray:
    numbers = states.numbers(names)
    if (counts := np.bincount(numbers, minlength=1)).max() > 1:
        raise ValueError(f"{states[counts.argmax()]} is listed twice; keep one.")
    return numbers


@prefix_errors("--initial")
def chosen_start(text: str, states: Labels) -> Any:
    if (state := states.find(text)) is not None:
        return state
    if is_file(text):
        return read_distribution(text, states)
    if (listed := pairs(text)) is None:
        if len(names := items(text)) == 1:
            return int(states.numbers(names)[0])
        raise ValueError(
            f"found {shown(text)}; give one state, a list like a=0.7,b=0.3, or a file."
        )
    numbers = distinct_states(states, [name for name, _ in listed])
    return np.bincount(numbers, [_probability(weight) for _, weight in listed], states.count)


def _probability(text: str) -> float:
    if (value := parse_number(text)) is None or not 0 <= value <= 1:
        raise ValueError(f"{shown(text)} is not a probability; give a number from 0 to 1.")
    return value


@prefix_errors("--terminal")
def chosen_ends(text: str, states: Labels) -> np.ndarray:
    return read_states(text, states) if is_file(text) else states.numbers(items(text))
