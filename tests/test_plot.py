"""What the plots draw, read back from the figures."""

import subprocess
import sys

import jax
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.quiver import Quiver
from matplotlib.text import Text

import jaxpg
from jaxpg import plot

# Older matplotlib uses deprecated names of pyparsing.
pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")

RANDOM = np.random.default_rng(0)
NAN, INF = np.nan, np.inf
# Figure 2d of Dadashi et al. (2019), whose polytope is not convex.
TRANSITIONS = np.array([[[0.7, 0.3], [0.99, 0.01]], [[0.2, 0.8], [0.99, 0.01]]])
REWARDS = np.array([[-0.45, -0.1], [0.5, 0.5]])
TWO, GAMMA = jaxpg.MDP(TRANSITIONS, REWARDS), jaxpg.Discounted(0.9)


def texts(artist):
    return [text.get_text() for text in artist.findobj(Text)]


def rendered(figure):
    figure.draw_without_rendering()
    return figure


def arrows(panel):
    """The (down, right) of each arrow, by (row, column)."""
    return {
        (y, x): (round(down / 0.45, 6), round(right / 0.45, 6))
        for group in panel.findobj(Quiver)
        for x, y, right, down in zip(group.X, group.Y, group.U, -group.V, strict=True)
    }


def report(exact, candidate):
    errors = abs(exact - candidate).max(-1) / abs(exact).max(-1)
    trees = ({"w": x[..., :-1], "b": x[..., -1]} for x in (exact, candidate))
    tolerance = np.full_like(errors, 1e-10)
    return jaxpg.Verification(*trees, errors, tolerance, 0 * errors, tolerance < 1, errors < 1e-10)


def test_agreement_shows_the_error_of_each_entry():
    exact = np.array([1.0, -4.0, 2.0])
    left, right = rendered(plot.agreement(report(exact, np.array([1.0, -4.0, 2.2])))).axes
    assert sorted(left.lines[0].get_xydata().tolist()) == [[-4, -4], [1, 1], [2, 2.2]]
    counts, edges, _ = right.patches[0].get_data()
    assert counts.sum() == 1 and edges[counts.argmax()] < 0.05 < edges[counts.argmax() + 1]
    assert {"0 of 1 passed", "error, 2 exactly 0"} <= set(texts(right))


def test_agreement_keeps_one_failure_among_many():
    exact = RANDOM.normal(size=(2, 20_000, 5))
    candidate = exact * (1 + 1e-14)
    candidate[0, 7, 2], candidate[1, 9] = 99, NAN
    reports = [report(exact, candidate), report(exact[0, 0], candidate[0, 0])]
    left, right = rendered(plot.agreement(reports)).axes
    passed, failed = left.lines[:2]
    assert len(passed.get_xdata()) <= 4000 and 99 in failed.get_ydata()
    assert right.patches[0].get_data().values.sum() == 40_000
    assert {"39,999 of 40,001 passed", "error (1 of 40,001 not finite)"} <= set(texts(right))


def test_convergence_draws_the_median_and_the_band():
    gaps = np.arange(1, 12)[:, None] / np.array([1, 2, 4])
    optima = RANDOM.normal(size=11)
    steps = np.tile([0, 10, 15], (11, 1))
    run = jaxpg.Run(None, optima[:, None] - gaps, None, None, None, steps)
    (panel,) = plot.convergence({"a": run, "b": [0.0, 1.0]}, {"a": optima, "b": 3}).axes
    np.testing.assert_allclose(panel.lines[0].get_xydata(), [[0, 6], [10, 3], [15, 1.5]])
    assert panel.lines[1].get_ydata().tolist() == [3, 2] and panel.get_yscale() == "log"
    (band,) = panel.collections
    x, y = band.get_paths()[0].vertices.T
    np.testing.assert_allclose([y[x == 0].min(), y[x == 0].max()], [2, 10])


def test_convergence_hides_neither_divergence_nor_a_wrong_optimum():
    runs = {
        "exact": np.float32([0, 2]),
        "diverged": [[0, 1.9], [0, 1], [0, NAN]],
        "above": [0, 2.5],
    }
    (panel,) = rendered(plot.convergence(runs, 2.0)).axes
    assert panel.lines[0].get_ydata()[1] == 2 * np.finfo(np.float32).eps
    assert panel.lines[1].get_ydata()[1] == 1  # the middle of 0.1, 1 and worse
    wanted = {"diverged (1 of 3 not finite)", "above exceeds the optimum by 0.5", "rounding"}
    assert wanted <= set(texts(panel))


def test_tiny_gaps_from_an_optimum_of_zero_are_drawn():
    (panel,) = plot.convergence([-1e10, -1e-30, 0], 0).axes
    assert panel.lines[0].get_ydata().tolist() == [1e10, 1e-30, 0.5e-30]


def test_a_long_run_is_thinned_but_keeps_both_ends():
    (panel,) = plot.convergence(-1 / np.arange(1, 10**6 + 1), 0, log_steps=True).axes
    steps = panel.lines[0].get_xdata()
    assert len(steps) <= 4000 and steps[:3].tolist() == [1, 2, 3] and steps[-1] == 10**6 - 1


def test_estimator_error_tells_noise_from_bias():
    exact, noise = {"w": np.array([3.0, 4.0])}, RANDOM.normal(size=(40_000, 2))
    sets = {"fair": {"w": exact["w"] + 5 * noise}, "w": {"w": 1.5 * exact["w"] + noise}}
    fair, biased, _ = plot.estimator_error(sets, exact).axes[0].lines
    sizes, errors = fair.get_xydata().T
    rayleigh_median = np.sqrt(2 * np.log(2))
    np.testing.assert_allclose((errors * sizes**0.5)[sizes <= 200], rayleigh_median, rtol=0.2)
    np.testing.assert_allclose(biased.get_xydata()[-1], [40_000, 0.5], rtol=0.01)
    listed = [{"w": np.array([3.0, 9.0])}, {"w": np.array([3.0, 4.0])}]
    for alone in (listed, {"w": np.array([[3.0, 9.0], [3.0, 4.0]])}):
        line = plot.estimator_error(alone, exact).axes[0].lines[0]
        np.testing.assert_allclose(line.get_xydata(), [[1, 0.5], [2, 0.5]])


def test_grid_runs_row_by_row_from_the_top_left():
    numbers = np.array([0.5, -INF, 1234.5, NAN, 1e-7, -0.0])
    figure = plot.grid((2, 3), values=numbers, policy=[0, 1, 2, 3, 0, 0], occupancy=np.arange(6))
    values, policy, occupancy = rendered(figure).axes
    assert [t.get_text() for t in values.texts] == ["0.5", "-inf", "1234", "nan", "1.0e-7", "0"]
    assert values.get_title() == "value (2 of 6 not finite)"
    assert occupancy.images[0].get_array().tolist() == [[0, 1, 2], [3, 4, 5]]
    drawn = arrows(policy)
    assert [drawn[0, 0], drawn[0, 1], drawn[0, 2], drawn[1, 0]] == [
        (-1, 0),
        (0, 1),
        (1, 0),
        (0, -1),
    ]
    assert all(panel.yaxis_inverted() for panel in figure.axes)


@pytest.mark.parametrize("shape", [(1, 4), (4, 1)])
def test_arrows_point_the_right_way_on_the_page(shape):
    (panel,) = rendered(plot.grid(shape, policy=np.arange(4))).axes
    cell, tips = panel.bbox.width / shape[1], {}
    for group in panel.findobj(Quiver):
        outline = group.get_transform().transform(group.get_paths()[0].vertices)
        tips[group.X[0] + group.Y[0]] = outline[np.linalg.norm(outline, axis=1).argmax()] / cell
    up_right_down_left = [[0, 0.45], [0.45, 0], [0, -0.45], [-0.45, 0]]
    np.testing.assert_allclose([tips[state] for state in range(4)], up_right_down_left, atol=1e-6)


def test_values_that_would_print_alike_get_a_colour_bar():
    (panel,) = plot.grid((1, 2), values=[1000.1, 1000.2]).axes
    assert not panel.texts and panel.images[0].colorbar.vmax == 1000.2


@pytest.mark.parametrize(
    ("source", "shape", "moves"),
    [
        ("FrozenLake-v1", (4, 4), "LDRU"),
        ("FrozenLake8x8-v1", (8, 8), "LDRU"),
        ("CliffWalking-v1", (4, 12), "URDL"),
        ("CliffWalkingSlippery-v1", (4, 12), "URDL"),
        ("gridworld", (5, 5), "URDL"),
    ],
)
def test_the_model_tells_where_actions_lead(source, shape, moves):
    mdp = jaxpg.examples.gridworld() if source == "gridworld" else jaxpg.from_gymnasium(source)
    policy, cells = np.arange(mdp.num_states) % 4, shape[0] * shape[1]
    told = arrows(plot.grid(shape, policy=policy[:cells], moves=moves).axes[0])
    live = {divmod(state, shape[1]) for state in np.flatnonzero(~np.asarray(mdp.terminal))}
    found = arrows(plot.grid(shape, policy=policy, mdp=mdp).axes[0])
    assert found == {cell: told[cell] for cell in live}


def test_states_follow_the_names_mask_and_costs_of_the_model():
    names = {"state_names": ["new", "worn"], "action_names": ["run", "fix"]}
    mdp = TWO.replace(mask=[[True, False], [True, True]], costs=True, **names)
    values = {"now": [-3, -INF], "best": [-1, -2]}
    figure = plot.states(values=values, policy=[[0.5, 0.5], [0.2, 0.8]], mdp=mdp)
    costs, policy = rendered(figure).axes
    assert [bar.get_width() for bar in costs.patches] == [3, 0, 1, 2]
    assert {"cost", "inf", "new", "worn", "now", "best"} <= set(texts(costs))
    assert policy.images[0].get_array().tolist() == [[1, 0], [0.2, 0.8]]
    assert [label.get_text() for label in policy.get_xticklabels()] == ["run", "fix"]


def test_large_models_draw_a_bounded_number_of_marks():
    count = 300 * 300
    given = {"values": np.arange(count), "policy": np.arange(count) % 4}
    on_grid = rendered(plot.grid((300, 300), **given))
    assert len(arrows(on_grid.axes[1])) == 900 and len(texts(on_grid)) < 200
    by_state = rendered(plot.states(**given, names=[f"s{state}" for state in range(count)]))
    assert by_state.axes[1].lines[0].get_ydata()[:5].tolist() == [0, 1, 2, 3, 0]
    assert "s89999" in texts(by_state) and len(texts(by_state)) < 200


def test_a_large_random_policy_shows_its_probabilities():
    policy = np.repeat([[0.25, 0.25, 0.25, 0.25], [0, 0, 0.1, 0.9]], 2000, axis=0)
    panel = rendered(plot.states(policy=policy)).axes[0]
    shades = panel.images[0].get_array()
    assert not panel.lines and shades.shape == (4, 800)
    np.testing.assert_allclose(shades[:, [0, -1]].T, policy[[0, -1]])


def test_the_key_of_a_grid_names_the_actions():
    mdp = jaxpg.examples.gridworld().replace(action_names=["north", "east", "$south$", "west"])
    (panel,) = plot.grid((5, 5), policy=np.zeros(25, int), mdp=mdp).axes
    assert panel.get_xlabel().split() == ["actions", "north↑", "east→", "$south$↓", "west←"]
    assert not panel.xaxis.label.get_parse_math()


def test_the_polytope_holds_the_values_of_all_policies_and_no_others():
    pi = RANDOM.dirichlet([3, 3], (2, 50, 2))
    chains = np.einsum("...sa,sat->...st", pi, TRANSITIONS)
    values = np.linalg.solve(np.eye(2) - 0.9 * chains, (pi * REWARDS).sum(-1)[..., None])[..., 0]
    pi[1, -1] = NAN
    (panel,) = rendered(plot.polytope(TWO, GAMMA, {"walk": pi})).axes
    first, second = (line.get_xydata() for line in panel.lines if len(line.get_xdata()) == 50)
    np.testing.assert_allclose(first, values[0], atol=1e-12)
    assert np.isnan(second[-1]).all() and "walk (1 of 2 not finite)" in texts(panel)
    best = np.zeros(2)
    for _ in range(400):
        best = (REWARDS + 0.9 * TRANSITIONS @ best).max(1)
    np.testing.assert_allclose(panel.lines[-1].get_xydata(), [best])
    (region,) = panel.collections[0].get_paths()
    # Where it narrows to a point, the polytope is thinner than the lattice that it is drawn on.
    assert region.contains_points(values.reshape(-1, 2)).mean() > 0.9
    assert not region.contains_points([[-0.7, 0.2], [-1.2, 0.4]]).any()  # inside the convex hull


@pytest.mark.parametrize("number", [0.0, NAN, INF])
def test_results_that_are_all_zero_or_not_finite_still_draw(number):
    vector, one = np.full(4, number), np.array(number)
    for figure in (
        plot.agreement(jaxpg.Verification(vector, vector, one, one, one, one == 1, one == 0)),
        plot.convergence(vector, number, log_steps=True),
        plot.estimator_error(vector, 0.0),
        plot.grid((2, 2), values=vector, policy=np.full((4, 4), 0.25 + number)),
        plot.states(values=np.full(50, number), policy=np.full((50, 4), 0.25 + number)),
    ):
        assert any("not finite" in text for text in texts(rendered(figure))) == (number != 0)


def test_names_stay_plain_text(tmp_path):
    names = [r"$\oops$", "_private", "a\x1b[2J\n", "x" * 500 + "end"]
    shown = [r"$\oops$", "_private", r"a\x1b[2J\n", "x" * 19 + "…" + "x" * 17 + "end"]
    for figure in (
        plot.states(values=np.ones(4), names=names, label=names[0]),
        plot.convergence(dict.fromkeys(names, (0, 1)), 2),
    ):
        with mpl.rc_context({"svg.fonttype": "none"}):
            plot.save(figure, tmp_path / "names.svg")
        drawing = (tmp_path / "names.svg").read_text(encoding="utf-8")
        assert all(f">{name}</text>" in drawing for name in shown)


def test_given_axes_are_used_and_no_setting_changes():
    before, figure = dict(mpl.rcParams.copy().find_all("^(?!backend$)")), Figure()
    axes = figure.subfigures(1, 2)[0].subplots(1, 2)
    assert plot.grid((1, 2), values=[1, 2], occupancy=[3, 4], label="bias", axes=axes) is figure
    assert [panel.get_title() for panel in axes] == ["bias", "occupancy"]
    assert dict(mpl.rcParams.find_all("^(?!backend$)")) == before


def test_saving_is_atomic(tmp_path):
    figure, path = plot.grid((1, 1), values=[1]), tmp_path / "plot.PNG"
    plot.save(figure, tmp_path / "plot.pdf")
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    plot.save(figure, path)
    earlier = path.read_bytes()
    assert earlier[:4] == figure._repr_png_()[:4] == b"\x89PNG"
    figure.suptitle(r"$\oops$")
    with pytest.raises(ValueError, match="oops"):
        plot.save(figure, path)
    assert path.read_bytes() == earlier and len(list(tmp_path.iterdir())) == 2


def test_matplotlib_is_needed_only_at_the_first_plot():
    program = """
import sys, jaxpg
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
try:
    jaxpg.plot.grid((1, 1), values=[1])
except ImportError as error:
    print(error)
del sys.modules["matplotlib"]
jaxpg.plot.grid((1, 1), values=[1])
assert "matplotlib.pyplot" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install matplotlib" in done.stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.agreement(np.ones(3)), "give what verify returns"),
        (lambda: plot.convergence(np.ones((2, 2, 2)), 1), r"shape \(2, 2, 2\); give \[steps\]"),
        (lambda: plot.convergence(np.ones(3), np.ones(3)), "one for each seed"),
        (lambda: plot.convergence({"a": [1]}, {"b": 1}), "optimum has no entry 'a'"),
        (lambda: plot.convergence([1, 2], 3, steps=[1]), r"steps has shape \(1,\); give 2"),
        (lambda: plot.convergence({}, 1), "empty dict"),
        (lambda: jax.jit(plot.convergence)(np.ones(2), 1), "traced"),
        (lambda: plot.estimator_error(np.ones(3), np.ones(3)), "leading axis of samples"),
        (lambda: plot.estimator_error(np.ones((0, 3)), np.ones(3)), "gradients is empty"),
        (lambda: plot.estimator_error(np.ones(3), NAN), "exact is not finite"),
        (lambda: plot.grid(4, values=np.ones(4)), r"give \(rows, columns\)"),
        (lambda: plot.grid((2, 2)), "nothing to draw"),
        (lambda: plot.grid((2, 2), values=np.ones((3, 4))), "each of 4 states.*one time"),
        (lambda: plot.grid((2, 2), values=np.ones(4), mdp=TWO), "4 cells.* 2 states"),
        (lambda: plot.grid((1, 1), policy=[[0.5, 0.5]]), r"\(1, 4\)"),
        (lambda: plot.grid((1, 1), policy=[4]), "state 0 is 4; use actions from 0 to 3"),
        (lambda: plot.grid((1, 1), policy=[0], moves="NESW"), "give U, R, D, L"),
        (lambda: plot.grid((1, 1), policy=[[1, 2, 3, 4]]), "sums to 10.*not parameters"),
        (lambda: plot.states(values=[1, 2], names=["a"]), "give a list of 2"),
        (lambda: plot.states(values=[1], axes=Figure().subplots(2)), "give 1 matplotlib Axes"),
        (lambda: plot.polytope(jaxpg.examples.forest(), GAMMA), "3 states"),
        (lambda: plot.polytope(TWO, jaxpg.Average()), "give Discounted"),
        (lambda: plot.polytope(TWO, GAMMA, np.ones((5, 2))), r"\(steps, 2, 2\)"),
        (lambda: plot.polytope(TWO, GAMMA, jaxpg.Run(*[None] * 6)), "record=policy"),
        (lambda: plot.save(Figure(), "plot.gif"), "plot.gif is not a known kind of file; use .png"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
