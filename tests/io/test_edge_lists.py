"""Models, policies and states from tables. Everything is checked in NumPy, without solving."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpg
from jaxpg import MDP, SparseMDP, load, load_policy, state_numbers
from jaxpg.io import _by_state
from jaxpg.io._by_state import read_policy
from jaxpg.io._labels import states_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(taken as terminal|kept apart)")

HEADER = "state,action,next_state,probability,reward\n"
MACHINE = HEADER + (
    "new,run,new,0.75,8\n"
    "new,run,worn out,0.25,4.5\n"
    "worn out,run,worn out,0.5,2\n"
    "worn out,run,cassé,0.5,-1500\n"
    "worn out,repair,new,1,-40\n"
    "cassé,sell,sold,1,300\n"
)
STATES, ACTIONS = ("new", "worn out", "cassé", "sold"), ("run", "repair", "sell")
EUROPEAN = MACHINE.replace(",", ";").replace(".", ",")


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def machine(write):
    return load(write(MACHINE, "machine.csv"))


def read_distribution(path, mdp):
    return _by_state.read_distribution(path, states_of(mdp))


def read_states(path, mdp):
    return _by_state.read_states(path, states_of(mdp))


def assert_is_machine(mdp):
    assert (mdp.state_names, mdp.action_names) == (STATES, ACTIONS)
    edges = [edge for edge in zip(*mdp.edges(), strict=True) if edge[0] < 3]
    assert edges == [
        (0, 0, 0, 0.75, 8),
        (0, 0, 1, 0.25, 4.5),
        (1, 0, 1, 0.5, 2),
        (1, 0, 2, 0.5, -1500),
        (1, 1, 0, 1, -40),
        (2, 2, 3, 1, 300),
    ]
    assert mdp.mask.tolist()[:3] == [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    assert mdp.terminal.tolist() == [False, False, False, True]


def by_line(change, text=MACHINE):
    return "".join(f"{change(line)}\n" for line in text.splitlines())


def headed(header):
    return MACHINE.replace(HEADER, f"{header}\n")


SAVED_AS = {
    "clean": MACHINE,
    "byte-order mark and CRLF": "\ufeff" + MACHINE.replace("\n", "\r\n"),
    "CR, and none at the end": MACHINE.replace("\n", "\r").strip(),
    "tabs": MACHINE.replace(",", "\t"),
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1500", "1.500"),
    "thousands spaces": EUROPEAN.replace("1500", "1\u202f500,00 €"),
    "quoted decimal commas": by_line(lambda x: '"' + x.replace(";", '","') + '"', EUROPEAN),
    "money": MACHINE.replace("-1500", '"($1,500.00)"')
    .replace("-40", "−$40")
    .replace("300", "$300"),
    "shares": MACHINE.replace("0.75", "75%").replace("0.25", "1/4").replace("0.5", "50 %"),
    "per cent in the heading": headed("state,action,to,Probability (%),profit")
    .replace(",0.75,", ",75,")
    .replace(",0.25,", ",25,")
    .replace(",0.5,", ",50,")
    .replace(",1,", ",100,"),
    "fractions under such a heading": headed("state,action taken,resulting state,likelihood %,r"),
    "spaces": by_line(lambda line: f" {line.replace(',', ' , ')}\u00a0"),
    "aligned": MACHINE.replace("worn out", '"worn out"').replace(",", "   "),
    "titles": 'sep=,\n"State of the 5" pump, by action\n,,,,\n\n' + MACHINE,
    "empty rows": MACHINE.replace("8\n", "8\n\n  \n,,,,\n# ageing\n") + ",,,,\n\n",
    "joined files": MACHINE.replace("8\n", "8\n" + HEADER),
    "row numbers": "," + MACHINE.replace("\n", "\n7,").removesuffix("7,"),
    "trailing separators": MACHINE.replace("\n", ",\n").replace(",\n", "\n", 1),
    "notes": by_line(lambda line: f'{line},"see\nabove"'),
    "reversed columns": by_line(lambda line: ",".join(line.split(",")[::-1])),
    "combining accent": MACHINE.replace("é", "e\u0301", 1),
    "convention": headed('"idstatefrom","idaction","idstateto","probability","reward"'),
    "plain words": headed('From, ACTION ,"Next\nState",Prob.,Reward (€)'),
    "brackets": headed("State (from),Decision,State (to),Chance,Payoff"),
    "symbols": headed("# s,a,s',p,r"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(write, text):
    assert_is_machine(load(write(text)))


@pytest.mark.parametrize(("sparse", "kind"), [(None, MDP), (False, MDP), (True, SparseMDP)])
def test_either_kind_keeps_its_names_through_save(write, tmp_path, sparse, kind):
    jaxpg.save(tmp_path / "model.npz", load(write(MACHINE, "MODEL.TSV"), sparse=sparse))
    assert_is_machine(mdp := load(tmp_path / "model.npz"))
    assert type(mdp) is kind and not mdp.costs


def test_a_large_file_is_sparse(write):
    rows = "".join(f"s{i},go,s{i + 1},1,{i}\n" for i in range(2000))
    mdp = load(write(HEADER + rows))
    assert type(mdp) is SparseMDP and mdp.transition_rewards is None
    assert_array_equal(mdp.edges().successor, [*range(1, 2001), 2000])
    assert_array_equal(mdp.rewards, np.r_[:2000, 0][:, None])


def test_every_digit_is_kept(write):
    values = np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25)
    rows = HEADER + "".join(f"0,{i},0,1,{x!r}\n" for i, x in enumerate(values.tolist()))
    for text in (rows, rows.replace(",", ";").replace(".", ",")):
        assert_array_equal(load(write(text)).rewards, [values])


def test_columns_by_option(write):
    path = write(headed("Zustand,state,Folge,P1,Gewinn"))
    options = {"next_state": "folge", "probability": "P1", "reward": "Gewinn"}
    assert_is_machine(load(path, state="Zustand", action="state", **options))


def test_costs_are_negative_rewards(write, machine):
    both = by_line(lambda line: f"{line},1").replace("reward,1", "cost,reward")
    for mdp in load(write(MACHINE.replace("reward", "Cost"))), load(write(both), cost="cost"):
        assert mdp.costs
        assert_array_equal(mdp.rewards, -np.asarray(machine.rewards))
    assert not load(write(both), reward="reward").costs


def test_the_accounting_format(write):
    path = write('state,to,cost\na,b, $-   \nb,a," $1,200.00 "\n')
    assert load(path).rewards.tolist() == [[0], [-1200]]


def test_action_and_probability_may_be_left_out(write):
    mdp = load(write("state,next state,reward\na,b,3\n"))
    assert mdp.transitions.tolist() == [[[0, 1]], [[0, 1]]] and mdp.rewards.tolist() == [[3], [0]]


@pytest.mark.parametrize(
    ("ids", "names", "order"),
    [
        (["2", "0", "1"], None, [2, 0, 1]),
        (["2.0", "0.0", "1.000000000000000000e+00"], None, [2, 0, 1]),
        (["3", "1", "2"], ("1", "2", "3"), [2, 0, 1]),
        (["2000000000", "-1", "10"], ("-1", "10", "2000000000"), [2, 0, 1]),
        (["007", "7", "1e3"], ("007", "7", "1e3"), [0, 1, 2]),
        (["1.000", "1", "2"], ("1.000", "1", "2"), [0, 1, 2]),
        (["NA", "null", "nan"], ("NA", "null", "nan"), [0, 1, 2]),
        (["#1", "TRUE", "true"], ("#1", "TRUE", "true"), [0, 1, 2]),
    ],
)
def test_ids(write, ids, names, order):
    rows = "".join(f"{x},{x},{ids[i - 1]},1,{i + 1}\n" for i, x in enumerate(ids))
    mdp = load(write(HEADER + rows))
    assert mdp.state_names == mdp.action_names == names
    assert np.asarray(mdp.rewards)[order, order].tolist() == [1, 2, 3]
    assert np.asarray(mdp.transitions)[order, order, np.roll(order, 1)].tolist() == [1, 1, 1]


def test_a_column_of_floats_names_the_same_states(write):
    assert load(write(HEADER + "1,0,2.0,1,1\n2,0,1.0,1,1\n")).state_names == ("1", "2")


def test_repeated_edges_add(write):
    path = write(HEADER + "0,0,0,0.125,8\n0,0,1,0.5,1\n0,0,0,0.375,0\n")
    dense, sparse = load(path), load(path, sparse=True)
    assert dense.transitions.tolist()[0] == [[0.5, 0.5]]
    assert dense.transition_rewards.tolist()[0] == [[2, 1]]
    assert sparse.edges().reward.tolist()[:3] == [8, 1, 0]
    assert dense.rewards.tolist() == sparse.rewards.tolist() == [[1.5], [0]]


@pytest.mark.parametrize("sparse", [False, True])
def test_what_is_forbidden_and_what_is_terminal(write, sparse):
    rows = ["0,0,1,0.333333,1"] * 3 + ["0,1,1,0,5", "0,2,1,0.5,-inf", "1,0,1,1,0", "1,0,0,0,inf"]
    rows += ["2,0,2,1,-1", "3,0,3,1,0", "3,0,0,1e-30,0", "4,0,0,0.2,1"]
    mdp = load(write(HEADER + "\n".join(rows)), terminal=4, sparse=sparse)
    assert mdp.mask.tolist()[0] == [True, False, False]
    assert mdp.terminal.tolist() == [False, True, False, False, True]
    assert_allclose(np.asarray(mdp.rewards)[:, 0], [1, 0, -1, 0, 0])


def test_start_and_ends_by_the_files_own_ids(write):
    mdp = load(write(MACHINE), initial="worn out", terminal="cassé", terminal_rewards="ignored")
    assert mdp.initial.tolist() == [0, 1, 0, 0] and mdp.terminal.tolist() == [0, 0, 1, 1]
    start, ends = {"cassé": 0.25, "new": 0.75}, np.eye(4)[1] > 0
    mdp = load(write(MACHINE), initial=start, terminal=ends, terminal_rewards="ignored")
    assert mdp.initial.tolist() == [0.75, 0, 0.25, 0] and mdp.terminal.tolist() == [0, 1, 0, 1]
    mdp = load(write(HEADER + "1,1,2,1,1\n2,1,3,1,1\n"), initial=1, terminal={2})
    assert mdp.initial.tolist() == [1, 0, 0] and mdp.terminal.tolist() == [0, 1, 1]
    assert state_numbers(mdp, [3, "1", 2.0]).tolist() == [2, 0, 1]
    with pytest.raises(ValueError, match="no state 0; use one of 1, 2, 3"):
        state_numbers(mdp, 0)


def test_one_of_several_models_is_selected(write):
    header = "idstatefrom,idaction,idstateto,idoutcome,probability,reward\n"
    path = write(header + "0,0,0,0,1,5\n0,0,0,1,1,6\n0,0,0,2,0.5,7\n")
    assert [load(path, outcome=x).rewards.item() for x in (0, "1")] == [5, 6]
    for outcome, message in [(None, "holds 3 models.*outcome="), (3, "not 3"), (2, "line 4: the")]:
        with pytest.raises(ValueError, match=message):
            load(path, outcome=outcome)
    assert load(write(header + "0,0,0,4,1,5\n")).rewards.item() == 5


@pytest.mark.parametrize("number", ["1.500", "1,500"])
def test_thousands_are_not_guessed(write, number):
    path = write(HEADER.replace(",", ";") + f"a;go;b;1;2\nb;go;a;1;{number}\n")
    with pytest.raises(ValueError, match=f"line 3: .* holds '{number}'.*decimals or thousands"):
        load(path)
    found = {mark: load(path, decimal=mark).rewards.tolist()[1] for mark in ".,"}
    assert found.pop(number[1]) == [1.5] and [*found.values()] == [[1500]]


def test_a_state_may_be_declared_to_differ_from_its_twin(write):
    assert load(write(HEADER + "a,go,A,0.5,1\na,go,a,0.5,1"), terminal="A").num_states == 2
    assert load(write(HEADER + "A,go,a,1,1\na,go,a,1,1"), initial="A").num_states == 2


REFUSED = [
    ("", "is empty"),
    (HEADER, "no rows of data"),
    (MACHINE.encode("utf-16"), "line 1: this is not UTF-8 text"),
    (MACHINE.encode("cp1252"), "line 5: this is not UTF-8 text"),
    (b"PK\x03\x04\x14\x00", "line 1: a zero byte is not text"),
    ('{"states": 3}', "line 1: found .* and no header"),
    (MACHINE[len(HEADER) :], "line 1: found 'new', 'run'.* and no header"),
    (headed("state,action,then,p,r"), "line 1: .*no column for the next state.*next_state='NAME'"),
    (headed("state,action,to,probabilty,r"), "no column for the probability among"),
    (headed("state,action,to,p,Cost per year"), "no column for the reward or cost.*--cost NAME"),
    (headed("state,action,to,p,cost,Revenue"), "'cost', 'Revenue' may each hold rewards or costs"),
    (headed("state,from,to,p,r"), "'state', 'from' mean the same; choose one with state="),
    (headed("state,action,to,cost,reward"), "'reward', 'cost' may each hold rewards or costs"),
    ("state,to,r\na,b,1\na,c,1", "line 2: .* sum to 2, not 1; add a column named probability"),
    (MACHINE[:-5], "line 7: column 'reward' is empty"),
    (MACHINE.replace("4.5", "4,5"), "line 3: there are more cells than the 5 on line 1"),
    ("Title\n" + MACHINE.replace("0.25,4.5", "0,25,4,5"), "line 4: there are more cells"),
    ("Title\n" + MACHINE.replace("repair", '"repair'), "line 7: a quotation mark is never closed"),
    (MACHINE.replace("worn out,repair", ",repair"), "line 6: column 'state' is empty"),
    (MACHINE.replace("-40", "NA"), "line 6: column 'reward' holds 'NA', which is not a number"),
    (MACHINE.replace("-40", "nan"), "line 6: column 'reward' holds 'nan'"),
    (MACHINE.replace("-40", "\x1b[2J"), r"holds '\\x1b\[2J'"),
    (MACHINE.replace("-40", "inf"), "line 6: the reward is inf"),
    (MACHINE.replace("-40", "€4").replace("300", "$3"), r"line 7: .* holds '\$3'"),
    (EUROPEAN.replace("4,5", "4.5"), "holds '0,75', which is not a number"),
    (
        SAVED_AS["notes"].replace("0.25", "25"),
        "line 5: column 'probability' holds 25, which is not",
    ),
    (MACHINE.replace("0.25", "-0.25"), "line 3: .* -0.25, which is not a probability"),
    (
        "\n" + MACHINE.replace("0.5,2", "0.499,2"),
        "line 5: the probabilities of state 'worn out', action 'run' sum to 0.999, not 1",
    ),
    (HEADER + "1,1,1,1,0\n2,1,1,0.5,0", "line 3: the probabilities of state 2, action 1 sum to"),
    (MACHINE.replace("sold,1", "sold,0"), "line 7: every action in state 'cassé' is forbidden"),
    (MACHINE.replace("repair,new", "repair,New"), "line 6: state 'New' is never left.*'new'"),
    (MACHINE.replace("run,cassé", "run,casse"), "'casse' is never left"),
    (MACHINE.replace("-40", "-"), "line 6: column 'reward' holds '-'"),
    (MACHINE.replace("worn out,rep", "Wornout,rep"), "line 6: state 'Wornout' is never entered"),
    (MACHINE.replace("worn out,rep", "#worn out,rep"), "line 6: state '#worn out' is never"),
    (
        HEADER + "0,0,0,1,1\n1,0,1000000000000,1,1",
        "line 3: column 'next_state' holds 1000000000000, which is beyond",
    ),
    (HEADER + f"0,{10**30},0,1,1", "line 2: column 'action' holds 10+, which is beyond ±2,147"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_gets_one_line_with_the_place_and_the_cause(write, content, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(path := write(content))
    assert str(caught.value).startswith(str(path)) and str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "profit"}, "no column 'profit' for reward among 'state', 'action'"),
        ({"rewards": "reward"}, r"rewards is not an option for \.csv files"),
        ({"reward": "reward", "cost": "reward"}, "choose one"),
        ({"outcome": 1}, "no column idoutcome"),
        (
            {"initial": "wornn out"},
            "initial: there is no state 'wornn out'; did you mean 'worn out'",
        ),
        ({"terminal": ["gone"]}, "terminal: there is no state 'gone'"),
        ({"sparse": "no"}, "sparse is 'no'"),
        ({"decimal": ";"}, "decimal is ';'"),
    ],
)
def test_bad_options_are_named(write, options, message):
    with pytest.raises(ValueError, match=message):
        load(write(MACHINE), **options)


def test_a_reward_too_large_for_float32_names_its_line(write):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"line 7: .*finite in float32"):
        load(write(MACHINE.replace("300", "1e39")))


@pytest.mark.parametrize(
    ("free", "sparse", "message"),
    [
        (10**5, None, r"Reading .*table\.csv needs"),
        (10**7, None, "A model of 2,001 states and 2,000 actions needs about"),
        (10**9, False, r"A dense model of 2,001 states needs about 512\.5 GB"),
    ],
)
def test_sizes_beyond_memory_are_refused(write, monkeypatch, free, sparse, message):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": free}))
    with pytest.raises(ValueError, match=message):
        load(write(HEADER + "".join(f"{i},{i},{i + 1},1,1\n" for i in range(2000))), sparse=sparse)


def test_a_cut_within_a_line_is_noticed_unless_it_is_in_the_last_number(write):
    for length in range(len(MACHINE)):
        *_, last = MACHINE[:length].split("\n")
        if length <= len(HEADER) or (last and last.rstrip(",").count(",") < 4):
            with pytest.raises(ValueError, match=r"table\.csv"):
                load(write(MACHINE[:length]))


MIXED = [[1, 0, 0], [0.25, 0.75, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "state,action,probability\nworn out,repair,0.75\nworn out,run,0.25\n",
        "Our policy\n\nAction;State;Probability\nREPAIR;Worn Out;75%\nrun;worn out;0,25\n;sold;\n",
        "state,action,probability,q_value\n1,1,0.75,-inf\n1,0,0.25,\n1,2,0,nan\n3,,,0",
        "state\trepair\trun\tnote\nworn out\t0.75\t0.25\tabc\nnew\t\t1\t\n",
        ",0,1,2\n0,1,0,0\n1,0.25,0.75,0\n",
        "1 0 0\n2.5e-01 7.5e-01 0\n0 0 1\n0 0 0\n",
    ],
)
def test_policy_layouts(write, machine, text):
    assert_allclose(load_policy(write(text), machine), [*MIXED, [1 / 3] * 3])


def test_a_misspelt_column_of_a_policy_is_not_ignored(write, machine):
    with pytest.raises(ValueError, match=r"line 1: expected .* found 'state', 'run', 'repiar'"):
        load_policy(write("state,run,repiar\nworn out,0,1\n"), machine)


def test_deterministic_and_timed_policies(write, machine, tmp_path):
    np.save(tmp_path / "pi.npy", [0, 1, 2, 0])
    tables = write("state,action\nworn out,repair"), write("run\nrepair\nsell\nrun", "bare.txt")
    for path in (*tables, tmp_path / "pi.npy"):
        assert_array_equal(load_policy(path, machine)[:3], np.eye(3))
    pi = load_policy(write("time,state,action\n1,worn out,run\n0,worn out,repair"), machine)
    assert pi.shape == (2, 4, 3) and pi[:, 1].tolist() == [[0, 1, 0], [1, 0, 0]]


def test_names_that_look_like_formulas_or_headings(write, machine):
    mdp = machine.replace(state_names=["'=a", "=a", "-1", "start"], action_names=["s", "a", "@x"])
    text = "state,action,probability\n''=a,s,1\n'=a,s,0.25\n'=a,a,0.75\n-1,'@x,1\n"
    assert_allclose(load_policy(write(text), mdp)[:3], MIXED)
    assert_allclose(load_policy(write("state,a,s\n=a,0.75,0.25"), mdp)[:3], MIXED)
    assert read_distribution(write("state,start\nstart,1"), mdp).tolist() == [0, 0, 0, 1]


def test_states_that_a_policy_leaves_out_are_named(write, machine):
    path = write("state,action\nnew,run")
    assert not read_policy(path, machine)[1].any()
    with pytest.raises(ValueError, match=r"no allowed action in state 'worn out'; .*terminal"):
        load_policy(path, machine)


@pytest.mark.parametrize(
    "text",
    [
        "state,probability\ncassé,0.25\nnew,0.75",
        "State;Share\nnew;75%\nCASSÉ;0,25",
        ",initial\n0,0.75\n2,0.25",
        "0.75\n0\n0.25\n0",
        "0.75,0,0.25,0",
    ],
)
def test_start_layouts(write, machine, text):
    assert read_distribution(write(text), machine).tolist() == [0.75, 0, 0.25, 0]


@pytest.mark.parametrize(
    "text",
    [
        "sold\nworn out\n",
        "worn out, sold",
        "3\n1",
        "Terminal states\nsold\n\nworn out",
        "state,why\nsold,gone\nworn out,old",
        "state,is terminal\nnew,FALSE\nworn out,TRUE\ncassé,0\nsold,1",
    ],
)
def test_state_list_layouts(write, machine, text):
    assert read_states(write(text), machine).tolist() == [1, 3]


def test_arrays_by_state(machine, tmp_path):
    path = tmp_path / "array.npy"
    for array in ([3, 1], [False, True, False, True]):
        np.save(path, array)
        assert read_states(path, machine).tolist() == [1, 3]
    np.save(path, [0.5, 0.5, 0, 0])
    assert read_distribution(path, machine).tolist() == [0.5, 0.5, 0, 0]
    with pytest.raises(ValueError, match=r"array\.npy: the policy has shape \(4,\)"):
        load_policy(path, machine)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (load_policy, "state,action\nnew,run\nold,run", "line 3: there is no state 'old'"),
        (load_policy, "state,action\nnew,rum", "line 2: .* action 'rum'; did you mean 'run'"),
        (load_policy, "state,action\nnew,run\nnew,sell", "line 3: state 'new' is also on line 2"),
        (load_policy, "state,action,p\nnew,run,0.5\nnew,run,0.5", "action 'run' is also on line 2"),
        (load_policy, "state,action,p\nnew,run,0.9", "line 2: .* state 'new' sum to 0.9"),
        (load_policy, "state,action\nworn out,sell", "no allowed action in state 'worn out'"),
        (load_policy, "state,run,repair\nworn out,2,-1", "line 2: column 'run' holds 2"),
        (load_policy, "state,1,2,3\nworn out,1,0,0", "line 1: expected a column named action"),
        (load_policy, "run\nrun", "or else 4 rows without a header"),
        (load_policy, "time,state,action\n1e12,new,run", "line 2: the time is 1e.12"),
        (read_distribution, "state,probability\nnew,0.5", "line 2: .* sum to 0.5"),
        (read_distribution, "state,probability\nnew,0", "initial sums to 0"),
        (read_distribution, "0.5\n0.5", "one number for each of the 4 states"),
        (read_states, "state\nsold\nlost", "line 3: there is no state 'lost'"),
        (read_states, "# \ufeff", "no rows of data"),
        (read_states, "0\n0\n1\n1", "looks like a flag for each state"),
        (read_states, "state,done\nnew,0\nsold,1", "column 'done' seems to choose"),
    ],
)
def test_bad_tables_by_state_are_named(write, machine, read, text, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        read(write(text), machine)
