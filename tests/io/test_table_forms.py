"""Matrices, counts, logs and flags of `done`, and the typos that a table may hold. No solving."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpg
from jaxpg import load, load_policy
from jaxpg.io._by_state import read_distribution
from jaxpg.io._files import read_model
from jaxpg.io._labels import states_of
from tests.support import DATA

# A warning fails a test unless the test expects it.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TABLES = DATA / "tables"
HEADER = "state,action,next_state,probability,reward\n"
NAMES = ("dry", "drizzle", "storm")
WEATHER = pd.DataFrame([[0.7, 0.3, 0], [0.4, 0.4, 0.2], [0.2, 0.5, 0.3]], NAMES, NAMES)
MATRIX = WEATHER.to_csv(lineterminator="\n")


@pytest.fixture
def write(tmp_path):
    def write(text, name="table.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write


def chain(mdp):
    return np.asarray(mdp.transitions)[:, 0]


def as_r_writes(table, separator=" "):
    """R's write.table: names in quotes, and no heading above those of the rows."""
    table = table.rename(index=str, columns=str)
    return table.to_csv(sep=separator, quoting=2, index_label=False)


MATRICES = {
    "pandas": MATRIX,
    "a corner": "From \\ To" + MATRIX,
    "columns in another order": WEATHER.iloc[:, ::-1].to_csv(index_label="from"),
    "names last": WEATHER.assign(state=NAMES).to_csv(index=False),
    "remarks": WEATHER.assign(Remarks="checked").to_csv(),
    "row numbers": WEATHER.reset_index(names="state").to_csv(),
    "write.table": as_r_writes(WEATHER),
    "write.table with commas": as_r_writes(WEATHER, ","),
    "write.table through a spreadsheet": MATRIX[1:].replace("\n", ",\n", 1),
    "printed": WEATHER.to_string(),
    "decimal commas": WEATHER.to_csv(sep=";", decimal=","),
    "per cent and blanks": WEATHER.map(lambda x: f"{x:.0%}" if x else "").to_csv(sep="\t"),
    "titles and a footnote": "Weather, daily\n,To,,\n" + MATRIX + "\nSource: the airport,,,\n",
    "a title with headings in it": "Transition probability from state to state\n" + MATRIX,
    "from and to above it": "From,To,,\n" + MATRIX,
    "an empty margin": "".join(f",{line},\n" for line in MATRIX.splitlines()),
    "totals": WEATHER.assign(Total=1).to_csv() + "Total,1.3,1.2,0.5,3\n",
    "headings in capitals": WEATHER.rename(columns=str.upper).to_csv(),
}


@pytest.mark.parametrize("text", MATRICES.values(), ids=MATRICES)
def test_a_matrix_as_people_save_it(write, text):
    mdp = load(write(text))
    assert mdp.state_names == NAMES and not mdp.rewards.any() and not mdp.terminal.any()
    assert_allclose(chain(mdp), WEATHER)


@pytest.mark.parametrize(
    "names", [("S", "I", "R"), ("a", "p", "next"), ("source", "cost", "all"), (0, 1, 2), (1, 2, 5)]
)
def test_states_of_a_matrix_may_look_like_headings_or_numbers(write, names):
    table = pd.DataFrame(WEATHER.to_numpy(), names, names)
    for text in table.to_csv(), table.to_csv(index_label="state"), as_r_writes(table):
        mdp = load(write(text))
        assert states_of(mdp).names[2] == str(names[2]) and not mdp.rewards.any()
        assert_allclose(chain(mdp), WEATHER)


def test_r_puts_a_letter_before_headings_that_are_numbers(write):
    table = pd.DataFrame(WEATHER.to_numpy(), [1, 2, 3], ["V1", "V2", "V3"])
    assert_allclose(chain(load(write(as_r_writes(table)))), WEATHER)


def test_r_puts_points_in_headings(write):
    text = '"","ok","out.of.work","X65."\n"ok",0,1,0\n"out of work",0,0,1\n"65+",1,0,0\n'
    mdp = load(write(text))
    assert mdp.state_names == ("ok", "out of work", "65+")
    assert chain(mdp).argmax(1).tolist() == [1, 2, 0]
    assert chain(load(write(",X1,X.1\n-1,1,0\n1,0,1\n"))).tolist() == [[0, 1], [1, 0]]


def test_counts_beside_a_chain_are_no_state_and_no_reward(write):
    for text in (
        "from,a,b,N\na,3,1,4\nb,2,0,2\n",
        "from,to,count,p\na,a,3,0.75\na,b,1,0.25\nb,a,2,1\n",
        "from,to,proportion\na,a,0.75\na,b,0.25\nb,a,1\n",
    ):
        assert chain(load(write(text), normalize=True)).tolist() == [[0.75, 0.25], [1, 0]]
    assert load(write(",y,n\ny,2,2\nn,3,3\n"), normalize=True).state_names == ("y", "n")


def test_unused_flags_are_told_of(write):
    path = write("s,a,to,p,r,stop\n0,0,1,1,1,False\n1,0,0,1,5,True\n")
    with pytest.warns(UserWarning, match="column 'stop' is not used.*done='NAME'"):
        load(path)
    assert load(path, done="stop").terminal.tolist() == [0, 0, 1]


@pytest.mark.parametrize("margins", [False, True])
def test_a_crosstab_may_lack_a_row_and_a_column(write, margins):
    path = ["new", "worn", "worn", "fair", "worn", "fair", "fair", "scrap"]
    text = pd.crosstab(np.array(path[:-1]), np.array(path[1:]), margins=margins).to_csv()
    with pytest.warns(UserWarning, match="taken as terminal.*'scrap'"):
        mdp = load(write(text), normalize=True)
    assert mdp.state_names == ("fair", "new", "worn", "scrap") and mdp.terminal[3]
    assert_allclose(3 * chain(mdp), [[1, 0, 1, 1], [0, 0, 3, 0], [2, 0, 1, 0], [0, 0, 0, 3]])


def test_a_matrix_for_each_action_with_costs(write):
    mdp = load(write("state,action,ok,bad,cost\nok,run,.9,.1,0\nbad,run,0,1,9\nbad,fix,1,0,4\n"))
    assert mdp.transitions.tolist() == [[[0.9, 0.1], [0, 0]], [[0, 1], [1, 0]]]
    assert mdp.costs and mdp.rewards.tolist() == [[0, 0], [-9, -4]]


def test_write_table_of_an_edge_list_and_of_a_policy(write):
    table = pd.read_csv(TABLES / "done_column.csv").drop(columns="done").rename(lambda i: i + 1)
    expected = load(write(table.to_csv(index=False)))
    for text in as_r_writes(table), as_r_writes(table, ","), as_r_writes(table).replace('"', ""):
        assert_array_equal(load(write(text)).transitions, expected.transitions)
    policy = pd.DataFrame([[0.25, 0.75], [1, 0], [0, 1]])
    assert_array_equal(load_policy(write(as_r_writes(policy.iloc[::-1, ::-1])), expected), policy)


@pytest.mark.parametrize("name", ["Taxi", "FrozenLake", "CliffWalking"])
def test_done_is_honoured_as_from_gymnasium_does(write, name):
    gymnasium = pytest.importorskip("gymnasium")
    env = gymnasium.make(max(x for x in gymnasium.registry if x.startswith(f"{name}-"))).unwrapped
    rows = [(s, a, *x) for s in env.P for a in env.P[s] for x in env.P[s][a]]
    table = pd.DataFrame(rows, columns=["state", "action", "prob", "next_state", "reward", "done"])
    ours = load(write(table.to_csv()), initial=env.initial_state_distrib)
    theirs = jaxpg.from_gymnasium(env)
    for field in ("transitions", "rewards", "initial", "terminal"):
        assert_allclose(getattr(ours, field), getattr(theirs, field))


@pytest.mark.parametrize(
    ("heading", "yes", "no"),
    [("done", "True", "False"), ("Terminated", "1.0", "0.0"), ("is_terminal", "x", "")],
)
def test_a_step_that_is_done_leads_nowhere(write, heading, yes, no):
    text = f"s,to,p,r,{heading}\nhere,here,0.5,1,{no}\nhere,here,0.5,3,{yes}\n"
    for mdp in load(write(text)), load(write(text.replace(heading, "Ende")), done="Ende"):
        assert mdp.state_names == ("here", "end") and mdp.initial.tolist() == [1, 0]
        assert chain(mdp).tolist() == [[0.5, 0.5], [0, 1]] and mdp.rewards.tolist() == [[2], [0]]


def test_a_time_limit_does_not_end_the_model(write):
    for header in "done,truncated", "done,terminated":
        flags = "True,True" if "truncated" in header else "True,False"
        assert load(write(f"s,to,r,{header}\na,a,1,{flags}\n")).num_states == 1


def test_a_log_may_show_the_next_start_where_an_episode_ends(write):
    text = "s,sp,r,done\n2,0,1,True\n0,2,5,False\n2,1,1,True\n1,2,7,False\n"
    assert load(write(text), normalize=True).rewards.ravel().tolist() == [5, 7, 1, 0]


def test_a_state_that_only_done_enters_is_terminal_unless_it_is_a_start():
    with pytest.warns(UserWarning, match="only the last step .*: 2. If an episode can start"):
        assert load(TABLES / "done_column.csv").terminal.tolist() == [0, 0, 1]
    assert load(TABLES / "done_column.csv", initial=2).terminal.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("left", "entered", "names"),
    [
        (["0", "100000"], ["1e+05", "0"], ("0", "100000")),
        (["0", "25000"], ['"25,000"', "0.0"], ("0", "25000")),
        (["0.5", "1e-04"], ["0.0001", "0.50"], ("0.5", "1e-04")),
        (["idle", "2E+05"], ["200000", "idle"], ("idle", "2E+05")),
        (["1.9", "1.10", "1.1"], ["1.10", "1.1", "1.9"], ("1.9", "1.10", "1.1")),
        (["100", "1e2", "a3f"], ["1e2", "a3f", "100"], ("100", "1e2", "a3f")),
    ],
)
def test_ids_that_are_the_same_number_are_the_same_state(write, left, entered, names):
    mdp = load(write("from,to\n" + "".join(map("{},{}\n".format, left, entered))))
    assert mdp.state_names == names
    assert_array_equal(chain(mdp), np.roll(np.eye(len(names)), 1, 1))


def test_between_semicolons_a_point_in_an_id_may_mark_thousands(write):
    assert load(write("from;to\n0;25000\n25.000;0\n")).state_names == ("0", "25000")


@pytest.mark.parametrize("last", ["0", "007", "+7", "1e+02", "\n# end"])
def test_a_late_cell_is_read_as_an_early_one_is(write, last):
    """Columns that start with plain numbers take a faster way."""
    rows = [f"{i},0,{i + 1},1,{i}.25\n" for i in range(150)]
    rows += [f"150,0,{last},1,1/4\n" if last[0] != "\n" else f"{last}\n150,0,0,1,0.25\n"]
    mdp = load(write(HEADER + "".join(rows)), terminal=last if last in ("007", "+7") else None)
    assert_array_equal(mdp.rewards[:151, 0], np.r_[:150, 0] + 0.25)
    entered = states_of(mdp).names[chain(mdp)[150].argmax()]
    assert entered == {"007": "007", "+7": "+7", "1e+02": "100"}.get(last, "0")


def test_a_log_and_its_counts_give_the_same_model(write):
    random = np.random.default_rng(0)
    log = pd.DataFrame(random.integers(3, size=(300, 4)), columns=["s", "a", "r", "sp"])
    counts = np.zeros((3, 3, 3), int)
    np.add.at(counts, (log.s, log.a, log.sp), 1)
    dated = log.assign(episode=log.index // 10, t=log.index % 10)
    for table in log, dated, log.value_counts().reset_index():
        for sparse in False, True:
            mdp, findings = read_model(write(table.to_csv()), normalize=True, sparse=sparse)
            assert_allclose(mdp.to_dense().transitions, counts / counts.sum(2, keepdims=True))
            assert_allclose(mdp.rewards, log.groupby(["s", "a"]).r.mean().unstack())
            assert findings.counts.tolist() == counts.sum(2).tolist() and not findings.notes
            assert len(mdp.edges().state) <= len(log.drop_duplicates())


@pytest.mark.parametrize("scale", [1, 100])
def test_rounded_probabilities_are_rescaled_and_are_no_counts(write, scale):
    table = (WEATHER + np.diag([0.01, -0.01, 0])) * scale
    with jax.enable_x64(False):
        mdp, findings = read_model(write(table.to_csv(float_format="%g")), normalize=True)
    assert_allclose(chain(mdp), table.div(table.sum(axis=1), axis=0), rtol=1e-6)
    assert findings.counts is None and not findings.notes


def test_a_sum_beyond_rounding_is_told_of(write):
    with pytest.warns(UserWarning, match=r"'storm' \(line 4\) were rescaled from a sum of 0.55"):
        load(write(MATRIX.replace("0.5", "0.05")), normalize=True)


GOALS = HEADER + "hall,go,hall,0.5,-1\nhall,go,goal,0.25,-1\nhall,go,pit,0.25,-1\n"


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        GOALS + "goal,go,goal,1,8\npit,go,hall,1,-4\n",
        GOALS + "goal,go,goal,0,8\npit,go,pit,0,-4\n",
        ",hall,goal,pit,reward\nhall,0.5,0.25,0.25,-1\ngoal,0,0,0,8\npit,,,,-4\n",
    ],
)
def test_the_reward_of_a_terminal_state_is_paid_or_ignored_by_choice(write, text, sparse):
    options = {"terminal": ["goal", "pit"], "sparse": sparse}
    with pytest.raises(
        ValueError, match=r"line \d: state 'goal' .* of 8 .*terminal_rewards='paid'"
    ):
        load(write(text), **options)
    for choice, total in ("ignored", -2), ("paid", -2 + 8 / 2 - 4 / 2):
        mdp = load(write(text), terminal_rewards=choice, **options).to_dense()
        live = chain(mdp) * ~np.asarray(mdp.terminal)
        assert_allclose(np.linalg.solve(np.eye(len(live)) - live, mdp.rewards)[0], total, atol=1e-9)


def test_a_policy_needs_no_action_where_a_terminal_reward_is_paid(write):
    path = write(GOALS + "hall,wait,hall,1,-1\ngoal,go,goal,1,8\ngoal,wait,goal,1,8\n")
    mdp = load(path, terminal=["goal", "pit"], terminal_rewards="paid")
    assert load_policy(write("state,action\nhall,go"), mdp).tolist() == [[1, 0]] + [[0.5, 0.5]] * 3


def test_a_terminal_reward_like_the_others_needs_no_choice(write):
    assert load(write(GOALS + "goal,go,goal,1,-1\n"), terminal=["goal", "pit"]).rewards.sum() == -1


@pytest.mark.parametrize("typo", ["hal", "halll", "hell", "Hall", "hall.", "ha ll", "pits"])
def test_a_next_state_one_letter_from_another_is_refused(write, typo):
    path = write(GOALS + f"hall,wait,{typo},1,0\n")
    with pytest.raises(ValueError, match=f"line 5: state '{typo}' is never left, and looks like"):
        load(path, terminal=["goal", "pit"])
    assert load(path, terminal=["goal", "pit", typo]).terminal.sum() == 3


@pytest.mark.parametrize(
    "names", [("age 1", "age 2"), ("s1", "s10"), ("A", "D"), ("1", "-1"), ("15", "1.5")]
)
def test_other_states_without_rows_are_told_of(write, names):
    with pytest.warns(UserWarning, match=f"table.csv: taken as terminal.*{names[1]}") as caught:
        load(write("from,to\n{},{}\n".format(*names)))
    assert len(caught) == 1 and caught[0].filename == __file__


def test_actions_that_differ_only_in_spelling_are_told_of(write):
    with pytest.warns(UserWarning, match="action 'HOLD' is kept apart from action 'hold'"):
        load(write("s,a,sp\nx,hold,x\nx,HOLD,x\n"), normalize=True)


def test_names_by_a_scheme_are_no_typos(write):
    boards = [f"{i:06b}".replace("0", "o").replace("1", "x") for i in range(32)]
    with pytest.warns(UserWarning, match="and 24 more"):
        load(write("from,to\n" + "".join(f"{x},x{x[1:]}\n" for x in boards)))


HOLD = HEADER + "low,hold,low,0.75,1\nlow,{},high,0.25,1\nhigh,sell,low,1,5\n"
BY_YEAR = "year,from,to,action,count,r\n1,a,a,go,3,0\n2,a,a,go,5,0\n"
REFUSED = [
    *[
        (HOLD.format(x), normalize, f"line 2: .*action '{x}' on line 3 looks like action 'hold'")
        for x in ("HOLD", "hold.", "hodl")
        for normalize in (False, True)
    ],
    (HOLD.replace("low,{}", "loww,hold"), False, "state 'loww' on line 3 looks like state 'low'"),
    *[((TABLES / "by_cycle.csv").read_text(), x, "column 'cycle' is not") for x in (False, True)],
    (
        "n,s,a,to,p,r,Scenario\n1,x,go,x,1,0,low\n2,x,go,y,1,0,high\ny,y,go,x,1,0,low",
        False,
        "'Scen",
    ),
    (BY_YEAR, True, "column 'year' is not used, and tells apart"),
    (BY_YEAR, False, "column 'count' holds 3, .*normalize=True"),
    (BY_YEAR.replace("count", "Anzahl"), True, "no column for the probability .* 'Anzahl'"),
    (BY_YEAR.replace(",3,", ",-3,"), True, "line 2: column 'count' holds -3"),
    ("from,to,time\na,a,5", False, "no column for the reward .* unused 'time'"),
    ("from,to,p,time\na,a,1,5", False, "no column for the reward .* unused 'time'"),
    ((TABLES / "observed_steps.csv").read_text(), False, "each line is one step, use normalize"),
    ((TABLES / "rounded_rows.csv").read_text(), False, "sum to 0.9999, .*--normalize"),
    ("s,to,done\na,a,maybe", False, "line 2: column 'done' holds 'maybe'"),
    *[
        (f"from,to\n0,1\n1,{x}\n", False, f"line 3: column 'to' holds '{x}', .* missing value")
        for x in ("#N/A", "#REF!", "NA", "NaN")
    ],
    ("from,to\nnew,old\nold,#VALUE!\n", False, "line 3: column 'to' holds '#VALUE!'"),
    ("from,to\n0.1,0.30000000000000004\n0.3,0.1\n", False, "never left, and looks like .*'0.3'"),
    *[(WEATHER.T.to_csv(), x, "line 1: the columns sum to 1.*transpose") for x in (False, True)],
    *[(WEATHER.assign(size=40).to_csv(), x, "sum to 1 without 'size'") for x in (False, True)],
    (MATRIX.replace("0.5", "0.4"), False, "line 4: the probabilities of state 'storm' sum to 0.9"),
    (MATRIX.replace("0.5", "#DIV/0!"), False, "line 4: column 'drizzle' holds '#DIV/0!'"),
    (MATRIX.replace("0.7", "n/a"), False, "line 2: column 'dry' holds 'n/a'"),
    (MATRIX.replace("storm", "stom", 1), False, "'stom' is never left, and looks like .*'storm'"),
    (MATRIX.replace("storm", "dry", 1), False, "line 1: state 'dry' heads two columns"),
    ((100 * WEATHER).to_csv(), False, "line 2: the matrix holds 70, .*normalize=True"),
    ("s,to,r\n0,1,1,5\n1,0,1,5\n", False, "line 2: there are more cells than the 3"),
    (MATRIX.replace("drizzle", "", 1), True, "line 1: column 3 has no heading"),
    (MATRIX + "dry,1,0,0\n", True, "line 5: the row of state 'dry' is also on line 2"),
    ("from,cycle,a,b\na,1,1,0\na,2,0,1\nb,1,0,1\n", True, "also on line 2.*'cycle'"),
    ("0,1,0\n0,0,1\n1,0,0\n", False, "names of its states on both its rows and its columns"),
]


@pytest.mark.parametrize(("text", "normalize", "message"), REFUSED, ids=range(len(REFUSED)))
def test_the_cause_is_named(write, text, normalize, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        load(write(text), normalize=normalize)


def test_labels_count_and_their_order_does_not(write):
    start = pd.Series({"storm": 0.75, "dry": 0.25, "drizzle": 0})
    mdp = load(write(MATRIX), initial=start, terminal=start == 0)
    assert mdp.initial.tolist() == [0.25, 0, 0.75] and mdp.terminal.tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="initial has the label 'hail', which names no state"):
        load(write(MATRIX), initial=start.rename({"dry": "hail"}))
    for text in start.to_csv(), start.rename("probability").to_csv(index_label="weather"):
        assert read_distribution(write(text), states_of(mdp)).tolist() == [0.25, 0, 0.75]


@pytest.mark.parametrize("kind", [dict, pd.Series, lambda x: pd.Series(x, dtype=object)])
def test_terminal_flags_may_leave_states_out(write, kind):
    for flags in ({"storm": 1}, {"dry": 0, "storm": 1}, {"storm": True}):
        assert load(write(MATRIX), terminal=kind(flags)).terminal.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="terminal"):
        load(write(MATRIX), terminal=kind({"storm": 10.0}))


def test_default_labels_are_places_where_ids_count_from_one(write):
    start = pd.Series([1.0, 0])
    mdp = load(write("from,to\n1,2\n2,1\n"), initial=start, terminal=start == 0)
    assert mdp.initial.tolist() == [1, 0] and mdp.terminal.tolist() == [0, 1]
