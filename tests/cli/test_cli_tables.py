"""From a spreadsheet to answers by name, and back. One model serves, so that it compiles once."""

import csv
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxpg
from jaxpg.cli import _export
from jaxpg.cli._options import ResultFlags
from tests.support import DATA

MACHINE = """state,action,next state,probability,cost
new,run,new,0.7,0
new,run,worn,0.3,0
worn,run,worn,0.6,20
worn,run,broken,0.4,20
worn,repair,new,0.9,50
worn,repair,worn,0.1,50
broken,repair,worn,1,250
broken,replace,new,1,200
broken,lease,new,0.5,199.9
broken,lease,new,0.5,200.1
"""
STATES, ACTIONS = ["new", "worn", "broken"], ["run", "repair", "replace", "lease"]
CURRENT, BEST, GAMMA = ["run", "run", "repair"], ["run", "repair", "replace"], 0.95
MODEL = f"machine.csv --gamma {GAMMA}"
EVALUATE = f"evaluate {MODEL} --policy current.csv"


def step(state, action):
    """The distribution of the next state and the mean cost, straight from the table."""
    chances, cost = np.zeros(3), 0
    for row in csv.reader(MACHINE.splitlines()):
        if row[:2] == [state, action]:
            chances[STATES.index(row[2])] += float(row[3])
            cost += float(row[3]) * float(row[4])
    return chances, cost


def visits(actions):
    return np.linalg.inv(np.eye(3) - GAMMA * np.array([x for x, _ in map(step, STATES, actions)]))


def costs(actions):
    return visits(actions) @ [cost for _, cost in map(step, STATES, actions)]


def loss(state, action):
    chances, cost = step(state, action)
    return cost + GAMMA * chances @ costs(BEST) - costs(BEST)[STATES.index(state)]


def rows(name, **options):
    with open(name, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


def words(text):
    return [line.split() for line in text.splitlines()]


@pytest.fixture
def run(command_line):
    Path("machine.csv").write_text(MACHINE)
    Path("current.csv").write_text("state,action\nbroken,repair\nworn,run\n")
    return command_line


def test_evaluate_reports_costs_and_ranks_the_decisions(run):
    choices = [["run"], ["run", "repair"], ["repair", "replace", "lease"]]
    least = np.min([costs(actions) for actions in itertools.product(*choices)], 0)
    report = run(f"{EVALUATE} --initial new --json")
    assert (report["costs"], report["state_names"], report["action_names"]) == (
        True,
        STATES,
        ACTIONS,
    )
    assert_allclose(report["values"], costs(CURRENT))
    assert_allclose([report["objective"], report["optimum"]], [costs(CURRENT)[0], least[0]])
    assert_allclose(report["gap"], costs(CURRENT)[0] - least[0])
    assert report["q_values"][0][1] == "Infinity"
    regret = visits(CURRENT)[0] * list(map(loss, STATES, CURRENT))
    assert_allclose([entry.pop("regret") for entry in report["decisions"]], regret[1:])
    assert report["decisions"] == [
        {"state": "worn", "actions": ["run"], "best_actions": ["repair"]},
        {"state": "broken", "actions": ["repair"], "best_actions": ["replace", "lease"]},
    ]

    lines = words(run(f"{EVALUATE} --initial new"))
    assert ["start", "state", "new"] in lines and ["cost", f"{costs(CURRENT)[0]:.7g}"] in lines
    assert ["least", "cost", f"{least[0]:.7g}"] in lines
    share = f"{regret[1] / regret.sum():.1%}"
    assert lines[-2] == ["worn", "run", "repair", f"{regret[1]:.6g}", share]
    assert lines[-1][:2] == ["broken", "repair"] and set(lines[-1][2:5]) == {
        "replace",
        "or",
        "lease",
    }


def test_solve_lists_the_actions_that_tie_and_the_next_best(run):
    report = run(f"solve {MODEL} --json")
    assert report["best_actions"] == [["run"], ["repair"], ["replace", "lease"]]
    assert_allclose(report["values"], costs(BEST))
    text = run(f"solve {MODEL}")
    assert [
        "worn",
        f"{costs(BEST)[1]:.6g}",
        "repair",
        "run",
        f"{loss('worn', 'run'):.6g}",
    ] in words(text)
    assert "tie in 1 state." in text


def test_a_slight_loss_is_no_tie(run):
    Path("machine.csv").write_text(MACHINE.replace("200.1", "200.1000001"))
    assert run(f"solve {MODEL} --json")["best_actions"][2] == ["replace"]


def test_under_average_an_action_that_lowers_the_gain_is_no_tie(run):
    """It pays 100 once, and then nothing for ever."""
    Path("fork.csv").write_text(
        "s,a,to,r\nfork,grab,poor,100\nfork,wait,rich,0\nrich,wait,rich,1\n"
    )
    assert ["fork", "1", "-1", "wait", "grab", "inf"] in words(run("solve fork.csv --average"))


@pytest.mark.parametrize("name", ["best.csv", "best.tsv", "best.npz"])
def test_the_output_of_solve_is_a_policy(run, name):
    run(f"solve {MODEL} --output {name}")
    report = run(f"evaluate {MODEL} --policy {name} --json")
    assert_allclose(report["values"], costs(BEST))
    assert report["decisions"] == [] and sorted(os.listdir()) == [
        name,
        "current.csv",
        "machine.csv",
    ]


def test_the_output_has_a_row_for_each_allowed_action(run):
    run(f"{EVALUATE} --output all.csv")
    table = rows("all.csv")
    assert [row["action"] for row in table] == [
        "run",
        "run",
        "repair",
        "repair",
        "replace",
        "lease",
    ]
    assert [row["optimal"] for row in table] == list("101011")
    for row in table:
        state, action, index = row["state"], row["action"], STATES.index(row["state"])
        chances, cost = step(state, action)
        taken, occupancy = action == CURRENT[index], visits(CURRENT).mean(0)[index]
        expected = {
            "probability": taken,
            "cost": costs(CURRENT)[index],
            "action_cost": cost + GAMMA * chances @ costs(CURRENT),
            "occupancy": occupancy,
            "loss": loss(state, action),
            "regret": taken * occupancy * loss(state, action),
        }
        assert_allclose([float(row[x]) for x in expected], [*expected.values()], atol=1e-9)


def test_a_policy_that_depends_on_time_is_written_and_read(run):
    best = run("solve machine.csv --horizon 2 --initial worn --output plan.csv --json")
    taken = [x for x in rows("plan.csv") if x["state"] == "worn" and x["probability"] == "1.0"]
    assert [(row["time"], row["action"]) for row in taken] == [("0", "repair"), ("1", "run")]
    report = run("evaluate machine.csv --horizon 2 --initial worn --policy plan.csv --json")
    assert_allclose([best["objective"], report["objective"]], 50 + 0.1 * 20)
    (first,) = run(
        "evaluate machine.csv --horizon 2 --initial new --policy worn=repair,*=lease --json"
    )["decisions"]
    assert (first["time"], first["state"], first["regret"]) == (1, "worn", pytest.approx(0.3 * 30))
    assert "--horizon 2" in run("evaluate machine.csv --policy plan.csv", status=2)


def test_arrays_that_were_written_for_another_order_are_refused(run):
    run(f"solve {MODEL} --output best.npz")
    header, *lines = MACHINE.splitlines()
    Path("machine.csv").write_text("\n".join([header, *lines[::-1]]))
    assert "another order" in run(f"evaluate {MODEL} --policy best.npz", status=2)


@pytest.mark.parametrize("policy", ["worn=run,broken=repair", "'*=run, Broken = repair'"])
def test_a_policy_in_a_flag(run, policy):
    assert_allclose(run(f"evaluate {MODEL} --policy {policy} --json")["values"], costs(CURRENT))


@pytest.mark.parametrize("start", ["worn=0.25,broken=75%", "start.csv"])
def test_a_start_distribution_by_name(run, start):
    Path("start.csv").write_text("state,probability\nbroken,0.75\nworn,0.25\n")
    report = run(f"{EVALUATE} --initial {start} --json")
    assert_allclose(report["objective"], costs(CURRENT) @ [0, 0.25, 0.75])


@pytest.mark.parametrize("ends", ["broken", "ends.txt"])
@pytest.mark.parametrize("model", ["machine.csv", "saved.npz"])
def test_terminal_states_by_name(run, model, ends):
    Path("ends.txt").write_text("broken\n")
    jaxpg.save("saved.npz", jaxpg.load("machine.csv"))
    problem = f"{model} --gamma {GAMMA} --terminal {ends} --terminal-rewards ignored --initial worn"
    report = run(f"evaluate {problem} --policy run --output all.csv --json")
    assert_allclose(report["objective"], 20 / (1 - 0.6 * GAMMA))
    assert [row["action"] for row in rows("all.csv") if row["state"] == "broken"] == [""]
    assert run(f"evaluate {problem} --policy all.csv --json")["values"] == report["values"]


def test_states_that_may_be_misspelt_are_named(run):
    """Each file has three states and four actions, like the machine."""
    rows = "s,a,to,cost\nfair,a,poor,1\nfair,b,fair,1\npoor,c,fair,1\n"
    Path("left.csv").write_text(rows + "poor,d,fiar,1")
    text = run("solve left.csv")
    assert "taken as terminal, since no row leads on or pays there: 'fiar'" in text
    assert "state 'fiar' is never left, and may be a misspelling of 'fair'" in text
    assert run("solve left.csv --json")["terminal_states"] == ["fiar"]
    assert "note" not in run("solve left.csv --terminal fiar") + run(f"solve {MODEL}")
    Path("entered.csv").write_text(rows + "pooor,d,fair,1")
    assert "'pooor' is never entered, and may be a misspelling" in run("evaluate entered.csv")
    Path("ages.csv").write_text(rows.replace("poor", "age 2") + "age 1,d,fair,1")
    assert "note" not in run("solve ages.csv")


def test_a_policy_that_loses_something_does_not_look_certain(run):
    Path("near.csv").write_text("state,run,repair\nworn,0.0001,0.9999\nbroken,0,1\n")
    assert "repair (>0.999)" in run(f"evaluate {MODEL} --policy near.csv")


def test_columns_and_one_of_several_models_are_chosen_by_flag(run):
    lines = MACHINE.replace(",", ";").replace(".", ",").splitlines()[1:]
    body = [f"{line};7" for line in lines] + ["new;run;new;1;0;8"]
    Path("own.csv").write_text("\n".join(["von;tun;nach;w;euro;idoutcome", *body]))
    command = f"solve own.csv --gamma {GAMMA} --state von --action tun --next-state nach"
    command += " --probability w --cost euro --decimal ,"
    assert_allclose(run(f"{command} --outcome 7 --json")["values"], costs(BEST))
    assert "--outcome" in run(command, status=2)


def test_probability_on_forbidden_actions_is_reported(run):
    Path("mixed.csv").write_text("state,run,repair,replace\nworn,0.75,0,0.25\nbroken,0,1,0\n")
    report = run(f"evaluate {MODEL} --policy mixed.csv --json")
    assert report["masked_mass"] == [0, 0.25, 0]
    assert_allclose(report["values"], costs(CURRENT))
    assert "most in state 'worn' (0.25)" in run(f"evaluate {MODEL} --policy mixed.csv")
    assert "not allowed" not in run(f"evaluate {MODEL}")


def test_names_stay_text(run):
    names = ["=1+1", "@SUM(A1)", "-x", "[red]\x1b[2J", 'a,"b"', "007", "NA", "-1", "東京", "x" * 99]
    with open("odd.csv", "w", newline="", encoding="utf-8") as file:
        lines = [[name, "+go", name, 1 + number] for number, name in enumerate(names)]
        csv.writer(file).writerows([["state", "action", "next state", "reward"], *lines])
    command = "evaluate odd.csv --gamma 0.5 --no-gap"
    text = run(f"{command} --output all.csv")
    assert "\x1b" not in text and "[red]\\x1b[2J" in text and "x" * 40 not in text
    table = rows("all.csv")
    assert [row["state"] for row in table] == [f"'{name}" for name in names[:3]] + [
        r"[red]\x1b[2J",
        *names[4:],
    ]
    assert table[0]["action"] == "'+go" and Path("all.csv").read_bytes()[:3] == b"\xef\xbb\xbf"
    report = run(f"{command} --policy all.csv --initial '=1+1' --json")
    assert report["state_names"] == names and report["objective"] == 2


def test_optimize_lowers_the_cost_and_writes_its_policy(run):
    report = run(f"optimize {MODEL} --steps 29 --output learnt.csv --plot gap.svg --json")
    assert report["objectives"][0] > report["objectives"][-1] > report["optimum"]
    assert_allclose(report["gap"], report["objective"] - costs(BEST).mean())
    assert_allclose(sum(entry["regret"] for entry in report["decisions"]), report["gap"])
    assert_allclose(run(f"evaluate {MODEL} --policy learnt.csv --json")["gap"], report["gap"])
    assert "optimality gap" in Path("gap.svg").read_text(encoding="utf-8")


def test_pictures_show_the_results(run, monkeypatch):
    figures = []
    monkeypatch.setattr(jaxpg.plot, "save", lambda figure, _: figures.append(figure))
    run(f"{EVALUATE} --plot bars.png")
    run(f"solve {MODEL} --plot grid.png --grid 1x3")
    run("solve machine.csv --average --plot bias.png")
    assert figures.pop().axes[0].get_title() == "bias"
    bars, grid = (figure.axes[0] for figure in figures)
    assert bars.get_title() == grid.get_title() == "cost"
    assert_allclose([bar.get_width() for bar in bars.patches], [*costs(CURRENT), *costs(BEST)])
    assert_allclose(grid.images[0].get_array(), [costs(BEST)])


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("example:Small-Gridworld", (4, 4)),
        ("example:cliff_walking", (4, 12)),
        ("gym:FrozenLake8x8-v1", (8, 8)),
        ("gym:CliffWalking-v1", (4, 12)),
        ("example:forest", None),
    ],
)
def test_grids_are_known(model, shape):
    source, name = model.lower().replace("-", "_").split(":")
    mdp = jaxpg.from_gymnasium(model[4:]) if source == "gym" else getattr(jaxpg.examples, name)()
    assert _export.grid_shape(ResultFlags(model, grid=None), mdp) == shape


def test_a_failed_write_leaves_the_earlier_file(run, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    Path("best.csv").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    assert "best.csv: No space" in run(f"solve {MODEL} --output best.csv", status=2)
    assert Path("best.csv").read_text() == "earlier" and len(os.listdir()) == 3


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("solve machine.csv --output ./machine.csv", "would overwrite MODEL"),
        ("solve machine.csv --output link.csv", "would overwrite MODEL"),
        ("evaluate machine.csv --policy current.csv --output current.csv", "overwrite --policy"),
        ("evaluate machine.csv --policy cut.npz:pi --output cut.npz", "overwrite --policy"),
        ("solve machine.csv --initial current.csv --output current.csv", "overwrite --initial"),
        ("solve machine.csv --output missing/best.csv", "cannot be written in missing"),
        ("optimize machine.csv --plot missing/gap.png", "cannot be written in missing"),
        ("solve machine.csv --output .", "is a folder"),
        ("solve machine.csv --output best.xlsx", ".csv, .tsv or .npz"),
        ("verify --plot errors.gif", ".png, .svg or .pdf"),
        ("optimize machine.csv --plot a.png --grid 2x2", "3 states fill"),
        ("solve machine.csv --grid 1x3", "needs --plot"),
        ("solve book.xlsx", "save the sheet as a .csv"),
        ("evaluate machine.csv --policy book.xlsx", "save the sheet as a .csv"),
        ("solve empty.csv", "empty"),
        ("solve cut.csv", "cut.csv, line 4"),
        ("solve cut.npz", "cut short"),
        ("solve picture.csv", "picture.csv"),
        ("solve machine.csv --rewards cost", "a table takes --reward"),
        ("solve machine.csv --cost price", "no column 'price'"),
        ("solve example:forest --next-state to", "--next-state is for files"),
        ("solve --cost price", "--cost needs a MODEL"),
        ("solve machine.csv --initial neww", "did you mean 'new'?"),
        ("solve machine.csv --initial new=0.5,worn=0.4", "initial sums to 0.9"),
        ("solve machine.csv --initial new=half,worn=0.5", "'half' is not a probability"),
        ("solve machine.csv --initial new=0.5,New=0.5", "'new' is listed twice"),
        ("solve machine.csv --terminal new,lost", "no state 'lost'"),
        ("solve machine.csv --terminal missing.txt", "missing.txt: No such file"),
        ("evaluate machine.csv --policy empty.csv", "empty"),
        ("evaluate machine.csv --policy walk", "The actions are 'run', 'repair'"),
        ("evaluate machine.csv --policy run", "not allowed in state 'broken'"),
        ("evaluate machine.csv --policy worn=run", "no action in state 'broken'"),
        ("evaluate machine.csv --policy worn=walk", "no action 'walk'"),
        ("evaluate machine.csv --policy *=run,*=lease", "* is listed twice"),
        ("solve --states 2000000000 --branching 5", "of memory"),
        ("solve --states 1000000", "--branching to make the model sparse"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(run, monkeypatch, command, message):
    for name in ("evaluate", "solve", "optimize"):
        monkeypatch.setattr(jaxpg, name, lambda *_, **__: pytest.fail("the work began"))
    os.link("machine.csv", "link.csv")
    Path("empty.csv").touch()
    Path("cut.csv").write_text(MACHINE[: MACHINE.index("worn,run") + 11])
    Path("cut.npz").write_bytes(b"PK\x03\x04\x14\x00")
    Path("picture.csv").write_bytes(b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR")
    assert message in run(command, status=2)
    assert Path("machine.csv").read_text() == MACHINE


@pytest.fixture
def on_sample(command_line):
    shutil.copytree(DATA / "tables", ".", dirs_exist_ok=True)
    return command_line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "objective"),
    [
        ("solve done_column.csv --gamma 0.9 --initial 0", 284 / 31),
        ("solve done_column.csv --gamma 0.9 --initial 0=1 --dtype float32", 284 / 31),
        ("solve exponent_ids.csv --gamma 0.99 --initial 0", 100),
        ("solve observed_steps.csv --normalize --gamma 0.95 --initial 1", 4560 / 139),
        ("evaluate rounded_rows.csv --normalize --horizon 5 --initial A", 0.0769675717768053),
    ],
)
def test_objectives_of_tables_in_other_forms(on_sample, command, objective):
    tolerance = 1e-5 if "float32" in command else 1e-12
    assert_allclose(on_sample(f"{command} --json")["objective"], objective, tolerance)


@pytest.mark.parametrize(
    ("table", "state", "share"),
    [
        ("matrix", "storm", 2 / 15),
        ("no_rewards", "plus", 5 / 11),
        ("shuffled_columns", "low", 17 / 32),
    ],
)
def test_a_chain_without_rewards_gives_its_stationary_distribution(on_sample, table, state, share):
    report = on_sample(f"evaluate {table}.csv --average --json")
    assert_allclose(report["occupancy"][report["state_names"].index(state)], share)
    text = on_sample(f"evaluate {table}.csv")
    assert [state, f"{share:.6g}"] in words(text) and "stationary distribution" in text
    assert "objective" not in text and "note" not in text


def test_a_chain_that_ends_gives_its_expected_visits(on_sample):
    text = on_sample("evaluate matrix.csv --initial dry --terminal storm")
    visits = np.linalg.inv(np.eye(2) - [[0.7, 0.25], [0.4, 0.4]])[0]
    assert ["drizzle", f"{visits[1]:.6g}"] in words(text) and "expected visits" in text
    assert "a set of states that is never left" in text
    assert "every policy is worth 0" in on_sample("solve matrix.csv --gamma 0.5")


def test_the_report_says_how_few_observations_the_best_actions_rest_on(on_sample):
    command = "solve observed_steps.csv --normalize --gamma 0.95"
    text = on_sample(f"{command} --output best.csv")
    assert "Of 14 observations" in text and "as few as 2 (state 3, action 2)" in text
    assert "optimistic" in text
    assert on_sample(f"{command} --json")["observations"] == [[2, 4], [2, 3], [1, 2]]
    assert [row["observations"] for row in rows("best.csv")] == list("242312")


def test_tables_that_cannot_be_read_say_why(on_sample):
    assert "'cycle'" in on_sample("solve by_cycle.csv --horizon 3 --initial well", status=2)
    assert "--normalize" in on_sample("solve observed_steps.csv", status=2)
    assert ".csv, .tsv or .npz" in on_sample("solve cassandra.mdp", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["payoff.csv", "payoff.npz"])
@pytest.mark.parametrize("ends", ["2,3", "ends.txt"])
def test_the_reward_of_a_terminal_state_is_paid_by_choice(run, model, ends):
    transitions, rewards = np.zeros((4, 2, 4)), np.array([-0.05, -0.05, 2, -1])
    transitions[0] = [[0.2, 0.8, 0, 0], [0.9, 0, 0, 0.1]]
    transitions[1] = [[0, 0.1, 0.7, 0.2], [0.8, 0.2, 0, 0]]
    transitions[2, :, 2] = transitions[3, :, 3] = 1
    np.savez("payoff.npz", transitions=transitions, rewards=rewards)
    lines = [f"{s},{a},{t},{p},{rewards[s]}" for (s, a, t), p in np.ndenumerate(transitions)]
    Path("payoff.csv").write_text("\n".join(["s,a,to,p,r", *lines]))
    Path("ends.txt").write_text("2\n3\n")
    command = f"solve {model} --gamma 0.9 --initial 0 --terminal {ends}"
    assert "--terminal-rewards" in run(command, status=2)
    assert_allclose(run(f"{command} --terminal-rewards paid --json")["objective"], 6961 / 7462)
    assert run(f"{command} --terminal-rewards ignored --json")["objective"] < 0


@pytest.mark.parametrize("name", ["all.csv", "all.tsv"])
def test_names_stay_text_under_any_separator(run, name):
    names = ["x;=2+3;", "y,@z", 'w|"+1', "t\t=1", "n\n=1", "\x1b[2J", "\x9b1", "(1,-1)", "'", "''"]
    with open("odd.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["s", "a", "to", "r"], *([x, "a;=1", x, 1] for x in names)])
    command = "evaluate odd.csv --gamma 0.5 --no-gap"
    run(f"{command} --output {name}")
    lines = Path(name).read_text(encoding="utf-8-sig").splitlines()
    assert len(lines) == 11 and "".join(lines).replace("\t", "").isprintable()
    for separator in ",;|\t":
        cells = [cell for row in csv.reader(lines, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip('"').startswith(tuple("=+@"))]
    assert '"(1,-1)"' in lines[8]
    assert run(f"{command} --policy {name} --json")["objective"] == pytest.approx(2)
