"""The commands other than `verify`, and what all of them do with bad input."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg.cli import _inputs, _output
from tests.support import ROOT

CORRIDOR = "example:short-corridor --gamma 1"
FOREST = "example:forest --gamma 0.9"
FOREST_OPTIMUM = [26.244, 29.484, 33.484]


@pytest.fixture
def run(command_line):
    """Run a command beside a copy of the corridor that is saved the way other people save."""
    corridor = jaxpg.examples.short_corridor()
    right = np.array([[0.05, 0.95]] * 3 + [[0, 0]])
    arrays = {"tx": corridor.transitions, "r": corridor.rewards, "d_0": corridor.initial}
    np.savez("model.npz", **arrays, Expert=right, logits=right - 1)
    np.save("best.npy", [1, 0, 1, 0])
    np.savez("policy.npz", right)
    Path("empty.npz").touch()
    return command_line


FILE = "model.npz --transitions tx --rewards r --initial d_0 --gamma 1"


@pytest.mark.parametrize(
    ("policy", "objective"),
    [
        ("uniform", -12),
        ("expert", -44.210526),
        ("best.npy", -3),
        ("policy.npz", -44.210526),
        ("model.npz:Expert", -44.210526),
    ],
)
def test_evaluate_gives_the_printed_values_of_the_corridor(run, policy, objective):
    report = run(f"evaluate {FILE} --policy {policy} --json")
    assert set(jaxpg.Evaluation._fields) <= report.keys() and report["ok"] is True
    assert_allclose([report["objective"], report["optimum"]], [objective, -3])
    assert_allclose([report["gap"], np.sum(report["regret"])], -3 - objective, atol=1e-6)


def test_evaluate_prints_a_table(run):
    lines = [line.split() for line in run(f"evaluate {CORRIDOR}").splitlines()]
    assert ["objective", "-12"] in lines and ["gap", "9"] in lines
    assert ["0", "-12", "6"] in [line[:3] for line in lines]
    assert ["3", "0", "0", "0", "terminal"] in lines


@pytest.mark.parametrize("model", [FILE, CORRIDOR])
def test_terminal_and_initial_take_states(run, model):
    report = run(f"evaluate {model} --terminal 2 --initial 1 --no-gap --json")
    assert report["values"] == pytest.approx([-6, -4, 0, 0]) and "gap" not in report
    assert report["objective"] == pytest.approx(-4)


@pytest.mark.slow
def test_an_infinite_total_is_explained_and_is_valid_json(run):
    np.save("left.npy", [0, 0, 0, 0])
    report = run(f"evaluate {CORRIDOR} --policy left.npy --json")
    assert (report["objective"], report["gap"], report["optimum"]) == ("-Infinity", "Infinity", -3)
    assert "loop that pays for ever" in run(f"evaluate {CORRIDOR} --policy left.npy")


def test_a_total_that_does_not_exist_fails_with_the_reason(run):
    swap = np.eye(4)[[1, 0, 3, 2], None].repeat(2, 1)
    np.savez("swap.npz", transitions=swap, rewards=[1.0, -1.0, 0, 0], initial=0)
    text = run("evaluate swap.npz --gamma 1 --output out.csv", status=1)
    assert "total does not exist" in text and not Path("out.csv").exists()


def test_an_empty_policy_row_is_filled_only_where_the_action_cannot_matter(run):
    forward = np.eye(4)[[1, 2, 3, 3], None].repeat(2, 1)
    pi = [[0, 0], [0, 1], [1, 0], [0, 0]]
    np.savez("a.npz", transitions=forward, rewards=[[1, 1], [0, 2], [4, 0], [0, 0]], pi=pi)
    assert run("evaluate a.npz --policy pi --gamma 1 --json")["values"] == [7, 6, 4, 0]
    np.savez("b.npz", transitions=forward, rewards=[[1, 3], [0, 2], [4, 0], [0, 0]], pi=pi)
    assert "no action in states 0, 3;" in run("evaluate b.npz --policy pi --gamma 1", status=2)


def test_empty_policy_rows_where_episodes_end_are_named_with_the_remedy(run):
    """As in ICU-Sepsis: two outcomes lead to an absorbing state, and no action is recorded."""
    ending = np.eye(4)[[[1, 2], [3, 3], [3, 3], [3, 3]]]
    pi = [[0.25, 0.75], [0, 0], [0, 0], [0, 0]]
    np.savez("a.npz", transitions=ending, rewards=[[0, 1], [0, 0], [0, 0], [0, 0]], pi=pi)
    command = "evaluate a.npz --policy pi --gamma 1 --initial 0"
    for text in (run(command), run(f"{command} --entropy 1", status=2)):
        assert "no action in states 1, 2, 3" in text and "add --terminal 1,2,3." in text
    text = run(f"{command} --terminal 1,2,3")
    assert "objective  0.75\n" in text and "no action" not in text

    ending[1:] = 0
    np.savez("a.npz", transitions=ending, rewards=[[0, 1], [0, 0], [0, 0], [0, 0]], pi=pi)
    Path("ends.csv").write_text("state\n1\n2\n3\n")
    assert run(f"{command} --terminal ends.csv --json")["objective"] == 0.75


def test_a_large_table_is_cut_and_a_horizon_shows_its_first_step(run):
    text = run("evaluate example:gambler --horizon 2 --no-gap")
    assert "20 of 101 states at time 0" in text and len(text.splitlines()) < 40


@pytest.mark.slow
def test_a_large_random_model_with_branching_is_sparse(run, monkeypatch):
    monkeypatch.setattr(jaxpg.SparseMDP, "to_dense", pytest.fail)
    report = run("evaluate --states 1025 --branching 2 --gamma 0.5 --no-gap --json")
    mdp = jaxpg.random_sparse_mdp(_inputs.member_keys(0, 0)[0], 1025, 4, branching=2)
    values = np.array(report["values"])
    onward = (np.asarray(mdp.probabilities) * values[np.asarray(mdp.successors)]).sum(-1)
    assert_allclose(values, (np.asarray(mdp.rewards) + 0.5 * onward).mean(1))


def test_solve_gives_the_printed_optimum_of_the_forest(run):
    report = run(f"solve {FOREST} --json")
    assert set(jaxpg.Solution._fields) <= report.keys()
    assert_allclose(report["values"], FOREST_OPTIMUM)
    assert report["policy"] == [[1, 0]] * 3 and report["log_policy"][0] == [0, "-Infinity"]
    assert run(f"solve {FOREST}").splitlines()[-1].split() == ["2", "33.484", "0", "1", "7.8644"]


def test_a_saved_float32_model_is_solved_in_float64(run):
    forest = jaxpg.examples.forest()
    single = (np.float32(array) for array in (forest.transitions, forest.rewards))
    jaxpg.save("single.npz", jaxpg.MDP(*single))
    report = run("solve single.npz --gamma 0.9 --json")
    assert report["dtype"] == "float64" and report["gap"] < 1e-11
    assert_allclose(report["values"], FOREST_OPTIMUM, rtol=1e-6)


def test_optimize_finds_the_stochastic_optimum_of_the_corridor(run):
    report = run(f"optimize {CORRIDOR} --observations 5,5,5,5 --steps 200 --json")
    assert report["steps"] == list(range(201)) and report["objectives"][0] == pytest.approx(-12)
    assert_allclose(report["policy"][0][1], 2 - 2**0.5, atol=1e-4)
    assert_allclose([report["objective"], report["gap"]], [-11.656854, 8.656854], rtol=1e-6)


@pytest.mark.parametrize("flags", ["--natural", "--policy direct --optimizer sgd"])
def test_optimize_reaches_the_optimum(run, flags):
    lines = [line.split() for line in run(f"optimize {FOREST} {flags} --steps 20").splitlines()]
    facts = {line[0]: line[1] for line in lines if len(line) == 2}
    assert_allclose(float(facts["objective"]), np.mean(FOREST_OPTIMUM), rtol=1e-6)
    assert abs(float(facts["gap"])) < 1e-6


def test_a_run_that_diverges_fails(run):
    text = run(f"optimize {FOREST} --natural --steps 20 --learning-rate 1e308", status=1)
    assert "diverged" in text and "lower --learning-rate" in text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prove", "No such command"),
        ("verify --bach 3", "--batch"),
        ("verify --batch 0", "0 is not from 1"),
        ("verify --batch many", "'--batch'"),
        ("verify --policy table", "'softmax'"),
        ("verify --dtype float16", "'float32'"),
        ("verify --gamma 1.5", "--gamma is 1.5"),
        ("verify --gamma nan", "--gamma is nan"),
        ("verify --entropy -1", "--entropy is -1"),
        ("verify --branching 17", "at most --states, 16"),
        ("verify --states 1000000", "TB of memory"),
        ("verify --batch 2000000000 --chunk 2000000000", "smaller --batch or --chunk"),
        ("solve example:gambler --horizon 2000000000", "of memory"),
        ("verify --terminal 3", "--terminal needs a MODEL"),
        ("verify example:forest --states 3", "--states is for random MDPs"),
        ("solve example:forest --rewards r", "is not a file"),
        ("solve example:forest --terminal 3", "one of 0 to 2"),
        ("solve example:forest --initial 0,1", "give one state"),
        ("solve example:forest --gamma 0.9 --average", "choose one criterion"),
        ("solve example:jungle", "choose from baxter_bartlett, chain"),
        ("solve gym:CartPole-v1", "no transition table"),
        ("solve gym:FrozenLake-v0", "FrozenLake-v1"),
        ("solve forest", "gym:ID or example:NAME"),
        ("solve missing.npz", "missing.npz: No such file"),
        ("solve empty.npz", "it is empty"),
        ("solve model.npz", "'tx' [4, 2, 4]"),
        ("solve '[red]\x1b[2J\n.npz'", "[red]\\x1b[2J .npz"),
        (f"evaluate {FILE} --policy novice", "no array 'novice'"),
        (f"evaluate {FILE} --policy logits", "--policy at state 0, action 0 is -0.95"),
        ("evaluate example:forest --policy best.npy", "--policy has shape (4,)"),
        ("evaluate example:forest --policy greedy", "give uniform"),
        ("optimize --learning-rate 0", "positive"),
        ("optimize --optimizer lbfgs --natural", "cannot go with --natural"),
        ("optimize example:forest --observations 0,1", "give 3 whole numbers"),
    ],
)
def test_bad_input_gets_one_line(run, command, message):
    assert message in run(command, status=2)


@pytest.mark.parametrize("command", ["", "verify -h", "evaluate -h", "solve -h", "optimize --help"])
def test_help_has_examples(run, command):
    assert "Examples:\n    jaxpg " in run(command)


def test_progress_is_drawn_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with _output.progress("Checking", 10) as advance:
        advance(10)
    out, err = capsys.readouterr()
    assert "10/10" in err and not out


def test_the_module_runs_as_a_program_and_returns_the_status():
    command = [sys.executable, "-m", "jaxpg", "verify", "--gamma", "2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2 and done.stderr.endswith("give a number from 0 to 1.\n")
