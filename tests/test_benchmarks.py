"""The logic of `python -m benchmarks`, on made-up rows. Nothing is timed."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import _measure, _report
from benchmarks.__main__ import make_parser, run
from benchmarks._measure import Fault, Result, measure, no_compiling
from benchmarks._row import Call, Contest, Row, Size, Skip, resized, selected
from benchmarks.rows import all_rows
from benchmarks.rows.sampling import same_mean

ROWS = all_rows(Path("unused"))
SIZE = Size(8, 4, 2)


def made_up(ours, theirs, **options):
    contest = Contest(Call(lambda: ours), {"other": Call(lambda: theirs)}, **options)
    return Row("group", "task", SIZE, lambda row: contest)


def raising(error):
    def build(row):
        raise error

    return Row("group", "task", SIZE, build)


def test_a_pattern_is_a_group_or_a_regular_expression():
    assert {row.group for row in selected(ROWS, ["gradient"])} == {"gradient"}
    assert {row.group for row in selected(ROWS, ["ring.* 512x"])} == {"slow", "float32", "solve"}
    assert {row.group for row in selected(ROWS, ["verify", "ICU"])} == {"verify", "published"}
    assert resized(selected(ROWS, [])) == ROWS  # so no two rows have the same label
    with pytest.raises(ValueError, match="no row matches 'gradeint'"):
        selected(ROWS, ["verify", "gradeint"])


def test_sizes_replace_those_of_each_kind_of_row():
    rows = resized(selected(ROWS, ["slow", "jitted", "ICU"]), [Size(3, 5, 7)], scale=2)
    assert [row.size for row in rows] == [(6, 5, 7), (6, 5, 7), (None, 5, 7), None, None]


def test_fresh_sizes_are_new_repeatable_and_in_range():
    rows = selected(ROWS, ["gradient", "actions"])
    for seed in range(20):
        fresh = resized(rows, fresh=seed)
        assert fresh == resized(rows, fresh=seed) != resized(rows, fresh=seed + 1)
        assert sum(row in rows for row in fresh) <= 2
        batches, states, actions = np.transpose([row.size for row in fresh])
        assert batches.min() >= 1 and 2 <= states.min() <= 3 and 3000 < states.max() <= 4096
        assert actions.min() >= 2 and 70 < actions.max() <= 100


@pytest.mark.parametrize("theirs", [[1.0, 2.00001], [1.0, np.nan], [[1.0, 2.0]]])
def test_a_different_answer_fails_the_row(theirs):
    ours = np.array([1.0, 2.0])
    assert measure(made_up(ours, ours + 1e-12), timing=False).status == "ok"
    result = measure(made_up(ours, np.array(theirs)))
    assert result.status == "failed" and "other disagrees" in result.note and not result.seconds


def test_an_alternative_is_called_wrong_only_if_a_referee_confirms_our_answer():
    assert measure(made_up(1.0, 2.0, referee=lambda _: None), timing=False).status == "unequal"
    assert measure(made_up(1.0, 2.0, referee=lambda _: "by 1"), timing=False).status == "failed"


def test_random_answers_must_agree_in_the_mean():
    first, second = np.random.default_rng(0).normal(size=(2, 1000, 3))
    assert same_mean(first, second) is None
    assert "standard errors" in same_mean(first, second + np.array([0, 0, 0.5]))


def test_compiling_again_is_caught():
    negate = jax.jit(lambda x: -x)
    with pytest.raises(Fault, match="recompiles"), no_compiling():
        negate(1.0)
    with no_compiling():
        negate(2.0)


def test_a_bad_row_sets_the_status_and_does_not_stop_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_measure, "lapack_hangs", lambda: True)
    options = make_parser().parse_args(["--check", "--json", str(tmp_path / "rows.json")])
    fine = [raising(Skip("needs a file")), made_up(1.0, 1.0, peers={"absent": lambda: None})]
    assert run(fine, options) == 0
    assert run([raising(MemoryError("too big")), ROWS[0], *fine], options) == 1
    statuses = [row["status"] for row in json.loads(options.json.read_text())]
    assert statuses == ["failed", "failed", "skipped", "ok"]
    printed = capsys.readouterr().out
    assert "failed: MemoryError: too big" in printed and "failed: would hang" in printed


def test_ratios_are_against_the_fastest_alternative(monkeypatch):
    seconds = {"jaxpg": 2.0, "slow": 9.0, "fast": 8.0, "host": 6.0, "read P": 0.25}
    monkeypatch.setattr(_measure, "_times", lambda *_: seconds)
    memory = {"slow": 1, "fast": 20, "host": None}
    others = {name: Call(lambda: 1.0, memory=used) for name, used in memory.items()}
    contest = Contest(Call(lambda: 1.0, memory=10), others, read=lambda: 0)
    result = measure(Row("group", "task", SIZE, lambda row: contest))
    assert (result.best, result.speed_up) == ("host", 3)
    assert (result.memory_ratio, result.over_limit) == (0.5, 4)


def test_summaries_count_only_rows_of_equal_accuracy():
    row = selected(ROWS, ["gradient"])[0]
    results = [
        Result(row, speed_up=16, memory_ratio=0.5),
        Result(row, speed_up=1, memory_ratio=2.5),
        Result(row, "unequal", speed_up=0.01),
        Result(row, "failed"),
    ]
    assert _report.group_summaries(results) == [("gradient", 2, pytest.approx(4), results[1])]
    assert _report.targets(results) == [
        ("value and gradient, worst speed-up ≥ 2", 1, False),
        ("value and gradient, geometric mean ≥ 3", pytest.approx(4), True),
        ("batched rows, worst speed-up ≥ 1", 1, True),
        ("memory, worst ratio ≤ 2", 2.5, False),
    ]
