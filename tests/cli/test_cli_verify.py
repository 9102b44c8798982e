"""`jaxpg verify`. Most runs share one shape, since each new one compiles."""

import json
import shlex
import typing
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg import plot
from jaxpg.cli import _sweep, _verify, main
from jaxpg.cli._inputs import RandomModels
from jaxpg.cli._sweep import Outcomes, Tally

SMALL = "verify --states 3 --actions 2 --batch 20 --chunk 8"


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(shlex.split(command)) == status
        out, err = capsys.readouterr()
        assert not err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in command else out

    return run


@pytest.fixture
def plant(monkeypatch):
    """Replace each member's verdict by a cheap function of that member."""

    def plant(verdict):
        def planted(mdp, policy, params, criterion):
            number = mdp.transitions[0, 0, 0] * policy(params)[0, 0]
            return jaxpg.Verification(params, params, *map(jnp.asarray, verdict(number)))

        monkeypatch.setattr(_sweep, "verify", planted)

    return plant


def test_both_criteria_are_checked_by_default(run):
    report = run(f"{SMALL} --json")
    assert [row["criterion"] for row in report["criteria"]] == [
        "Discounted(gamma=0.99)",
        "Average()",
    ]
    assert [report[name] for name in ("checked", "passed", "failed")] == [20, 20, 0]
    assert 0 < report["median_error"] <= report["worst_error"] < 1e-13
    assert 0 < report["worst_residual"] < 1e-13 and report["dtype"] == "float64"
    text = run(SMALL)
    for words in ("device", "float64", "inconclusive", "worst residual", "20 of 20", "per second"):
        assert words in text


@pytest.mark.slow
def test_the_number_of_devices_changes_no_digit(run):
    """From two upwards. For a lone device XLA partitions nothing, and fuses in another way."""
    reports = [run(f"{SMALL} --average --json {flag}") for flag in ("", "--devices 2")]
    assert [report.pop("devices") for report in reports] == [3, 2]  # there are three chunks
    for report in reports:
        del report["seconds"], report["per_second"]
    assert reports[0] == reports[1]


@pytest.mark.thorough
def test_a_large_sparse_model_is_checked_on_several_devices(run):
    report = run("verify --states 2000 --actions 2 --branching 3 --gamma 0.9 --batch 3 --json")
    assert (report["passed"], report["inconclusive"], report["devices"]) == (3, 0, 3)


def test_every_device_is_used_by_default(run, plant, capsys):
    plant(lambda number: (number, 1.0, 0.0, True, True))
    assert "cpu × 4" in run("verify --states 3 --actions 2 --batch 100 --average")
    assert main(["verify", "--devices", "5"]) == 2
    assert "at most the 4 of this host" in capsys.readouterr().err


def test_tallies_of_parts_add_up_to_the_statistics_of_the_whole():
    error, residual = np.random.default_rng(0).lognormal(-30, 3, (2, 1, 1001))
    true = np.ones_like(error, bool)
    found = Outcomes(error, error, residual, true, error < 1e-11, ~true)
    parts = [Tally(), Tally(), Tally()]  # the last gets nothing, like a host with no chunk
    for start, tally in enumerate(parts[:2]):
        tally.add(np.arange(1001)[start::2], Outcomes(*(field[:, start::2] for field in found)))
    whole = Tally.merged(json.loads(json.dumps(tally.message())) for tally in parts)
    summary, failing = whole.summary(), np.flatnonzero(error >= 1e-11)
    assert_allclose(summary["median_error"], np.median(error), rtol=5e-4)
    assert (summary["worst_error"], summary["worst_residual"]) == (error.max(), residual.max())
    assert (summary["checked"], summary["failed"]) == (1001, len(failing))
    assert [failure.member for failure in whole.failures] == failing[:5].tolist()


def test_the_plot_shows_the_first_members_and_the_failures(run, plant, monkeypatch, tmp_path):
    drawn, agreement = [], plot.agreement
    monkeypatch.setattr(plot, "agreement", lambda found: drawn.extend(found) or agreement(found))
    monkeypatch.setattr(_verify, "PLOTTED_MEMBERS", 2)
    plant(lambda number: (number, 0.2, 0.0, True, number < 0.2))
    report = run(f"{SMALL} --average --first 3 --json --plot {tmp_path / 'check.png'}", status=1)
    members = {3, 4, *(failure["member"] for failure in report["failures"])}
    passed = np.concatenate([found.passed for found in drawn])
    assert len(passed) == len(members) > 2 and (~passed).sum() == len(report["failures"])
    assert (tmp_path / "check.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_wrong_gradient_fails_and_its_command_fails_again(run, monkeypatch):
    def biased(mdp, policy, params, criterion):
        scale = jnp.where(params[0, 0] > 1, 1.02, 1)
        return scale * jaxpg.policy_gradient(mdp, policy, params, criterion)

    monkeypatch.setattr(_sweep, "verify", partial(jaxpg.verify, gradient=biased))
    report = run(f"{SMALL} --horizon 3 --gamma 0.5 --dtype float32 --seed 7 --json", status=1)
    assert 0 < report["failed"] == 20 - report["passed"] < 20 and report["dtype"] == "float32"
    assert_allclose(report["worst_error"], 0.02, rtol=1e-3)
    command = report["failures"][-1]["command"]
    text = run(command.removeprefix("jaxpg"), status=1)
    assert "0 of 1 passed" in text and "differ by 0.02" in text and command in text


def test_members_depend_only_on_the_seed_and_their_number(run, plant):
    plant(lambda number: (number, 0.2, 0.0, True, number < 0.2))
    common = "verify --states 3 --actions 2 --average --json --seed 4294967295"
    whole, chunked = (run(f"{common} --batch 50 --chunk {size}", 1) for size in (50, 7))
    failure = chunked["failures"][-1]
    assert run(failure["command"].removeprefix("jaxpg") + " --json", 1)["failures"] == [failure]
    halves = [run(f"{common} --first {first} --batch 25 --chunk 7", 1) for first in (0, 25)]
    assert sum(half["failed"] for half in halves) == whole["failed"]
    for report in (whole, chunked):
        del report["seconds"], report["per_second"], report["devices"]
        report["failures"] = [failure["member"] for failure in report["failures"]]
    assert whole == chunked and 5 < whole["failed"] < 45
    assert run(f"{common} --batch 50 --seed 1", 1)["worst_error"] != whole["worst_error"]


def test_inconclusive_members_pass_but_are_counted_and_left_out_of_the_errors(run, plant):
    plant(lambda number: (number, 1.0, 0.0, number < 0.1, True))
    report = run(f"{SMALL} --average --json")
    assert 0 < report["inconclusive"] < report["passed"] == 20 and report["worst_error"] < 0.1
    assert "rounding could hide" in run(f"{SMALL} --average")


def test_a_failed_solve_is_a_failure_in_valid_json(run, plant):
    plant(lambda number: (jnp.nan, jnp.nan, jnp.nan, False, False))
    report = run(f"{SMALL} --average --json", status=1)
    assert report["worst_error"] == "NaN" and report["failed"] == 20
    assert "no result that it could trust" in report["failures"][0]["reason"]


@pytest.mark.slow
def test_members_with_an_infinite_total_are_explained(run):
    command = f"{SMALL} --gamma 1 --branching 1"
    report = run(f"{command} --json")
    assert 0 < report["no_gradient"] == 20 - report["passed"] < 20 and report["failed"] == 0
    assert "loop that pays for ever" in run(command)


@pytest.mark.thorough
def test_a_model_with_no_finite_total_is_refused(capsys):
    assert main(["verify", "example:forest", "--gamma", "1", "--batch", "8"]) == 2
    assert "no gradient to check" in capsys.readouterr().err


@pytest.mark.thorough
def test_policies_on_a_model_share_one_copy_of_it(run, monkeypatch):
    is_shared = []

    def watched(mdp, *arguments):
        is_shared.append("Batch" not in type(mdp.transitions).__name__)
        return jaxpg.verify(mdp, *arguments)

    monkeypatch.setattr(_sweep, "verify", watched)
    report = run("verify gym:FrozenLake-v1 --gamma 0.99 --batch 9 --chunk 4 --policy mlp --json")
    assert (report["passed"], report["states"], report["start"]) == (9, 16, "state 0")
    assert is_shared == [True]  # so it was also traced only once


@pytest.mark.parametrize("family", typing.get_args(_sweep.Family))
def test_every_family_gives_random_policies(family):
    def table(key):
        policy, params = _sweep.random_policy(family, key, 3, 2)
        return policy(params)

    tables = np.asarray(jax.jit(jax.vmap(table))(jax.random.split(jax.random.key(0))))
    assert tables.shape == (2, 3, 2) and not np.allclose(*tables)
    assert_allclose(tables.sum(-1), 1)


def test_random_models_end_only_under_the_total_criterion():
    models, key = RandomModels(3, 2, None), jax.random.key(0)
    assert models.draw(key, jaxpg.Total()).terminal.tolist() == [False, False, True]
    assert not models.draw(key, jaxpg.Average()).terminal.any()
