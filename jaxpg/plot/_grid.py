"""Values, a policy and occupancy on a grid world."""

import textwrap
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from jaxpg.models._checks import check_count
from jaxpg.models._model import Model
from jaxpg.models._tables import check_single
from jaxpg.plot._figures import (
    LITERAL,
    Figure,
    by_state,
    decisions,
    drawable,
    panels,
    readable,
    value_title,
    with_nan_count,
)

LETTERS = {"U": (-1, 0), "R": (0, 1), "D": (1, 0), "L": (0, -1), ".": (0, 0)}
ARROWS = dict(zip(product((-1, 0, 1), repeat=2), "↖↑↗←•→↙↓↘", strict=True))
MOST_NUMBERS = 14  # cells along a side, beyond which numbers no longer fit
MOST_ARROWS = 32
KEY_WIDTH = 44  # characters


def grid(
    shape: tuple[int, int],
    *,
    values: Any = None,
    policy: Any = None,
    occupancy: Any = None,
    mdp: Model | None = None,
    moves: str | None = None,
    label: str | None = None,
    axes: Any = None,
) -> Figure:
    """A panel for each of `values`, `policy` and `occupancy` that is given.

    Args:
        shape: rows and columns. States run row by row from the top left.
        policy: probabilities `[S, A]` or integer actions `[S]`. Likelier moves have longer arrows.
        mdp: the model, which tells where each action leads, what is forbidden or terminal, and
            whether values are costs. It may have one terminal state after those of the grid.
        moves: a letter for each action, from U, R, D, L and "." for no move. Without `mdp` the
            default is "URDL", as in `jaxpg.examples` and CliffWalking. FrozenLake's is "LDRU".
        label: what `values` are, if not values or costs.
    """
    if np.shape(shape) != (2,):
        raise ValueError(f"shape is {shape!r:.60}; give (rows, columns).")
    rows, columns = (check_count("shape", side) for side in shape)
    cells = rows * columns
    if mdp is not None and not fills((rows, columns), mdp):
        raise ValueError(
            f"a grid of {rows} × {columns} has {cells} cells, but the model has "
            f"{mdp.num_states} states; give the rows and columns that its states fill."
        )
    count = cells if mdp is None else mdp.num_states
    drawings: list[tuple[Any, ...]] = []
    if values is not None:
        title, sign = value_title(mdp, label)
        drawings.append((_heat, sign * by_state("values", values, count, mdp), title, "viridis"))
    if policy is not None:
        steps = _moves(moves, mdp, rows, columns)
        names = (mdp and mdp.action_names) or range(len(steps))
        drawings.append((_arrows, decisions(policy, count, len(steps), mdp), steps, names))
    if occupancy is not None:
        drawings.append((_heat, by_state("occupancy", occupancy, count, mdp), "occupancy", "Blues"))
    if not drawings:
        raise ValueError("there is nothing to draw; give values, policy or occupancy.")
    longest = max(rows, columns)
    cell = min(0.55, (6.5 if longest <= MOST_ARROWS else 4) / longest)
    size = (max(cell * columns + 0.9, 2.6), max(cell * rows + 0.9, 1.6))
    figure, made = panels(axes, len(drawings), size, stacked=columns >= 2 * rows)
    for panel, (draw, numbers, *options) in zip(made, drawings, strict=True):
        draw(panel, numbers[:cells].reshape(rows, columns, *numbers.shape[1:]), *options)
        panel.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
        panel.set_aspect("equal" if longest <= 20 * min(rows, columns) else "auto")
        panel.locator_params(integer=True, min_n_ticks=1)
        panel.tick_params(length=0, labelsize="small")
        panel.grid(False)
    return figure


def fills(shape: tuple[int, int], mdp: Model) -> bool:
    """One terminal state may follow the cells, as where Gymnasium's episodes end."""
    check_single(mdp)
    extra = mdp.num_states - shape[0] * shape[1]
    return 0 not in shape and (extra == 0 or (extra == 1 and np.asarray(mdp.terminal)[-1]))


def _moves(moves: str | None, mdp: Model | None, rows: int, columns: int) -> np.ndarray:
    """The change of row and column that each action aims for, `[A, 2]`."""
    if moves is None and mdp is not None:
        return _observed_moves(mdp, rows, columns)
    moves = "URDL" if moves is None else moves
    if not isinstance(moves, str) or not moves or not set(moves.upper()) <= LETTERS.keys():
        raise ValueError(f"moves is {moves!r}; give U, R, D, L or . for each action, like 'LDRU'.")
    if mdp is not None and len(moves) != mdp.num_actions:
        raise ValueError(
            f"moves is {moves!r}; give a letter for each of {mdp.num_actions} actions."
        )
    return np.array([LETTERS[letter] for letter in moves.upper()])


def _observed_moves(mdp: Model, rows: int, columns: int) -> np.ndarray:
    """Each action's mean step to a neighbour. Sideways slips cancel, and jumps are ignored."""
    edges, cells = mdp.edges(), rows * columns
    place = np.stack(np.divmod(np.arange(mdp.num_states), columns), axis=1)
    usable = (np.asarray(mdp.mask) & ~np.asarray(mdp.terminal)[:, None])[:cells]
    offsets = place[edges.successor] - place[edges.state]
    drift = np.zeros((mdp.num_actions, 2))
    for step in ARROWS:
        taken = (offsets == step).all(1) & (edges.successor < cells)
        chances = np.bincount(edges.action[taken], edges.probability[taken], mdp.num_actions)
        # A wall hides a step, so average over the cells that have this neighbour.
        target = place[:cells] + step
        possible = usable[((target >= 0) & (target < (rows, columns))).all(1)].sum(0)
        drift += np.outer(chances / np.maximum(possible, 1), step)
    clear = abs(drift) > np.maximum(abs(drift).max(1, keepdims=True) / 2, 0.05)
    return (np.sign(drift) * clear).astype(int)


def _heat(panel: Any, numbers: np.ndarray, title: str, colours: str) -> None:
    image = panel.imshow(drawable(numbers), cmap=colours, origin="upper")
    panel.set_facecolor("0.85")
    panel.set_title(with_nan_count(title, np.isfinite(numbers)), fontsize="medium", **LITERAL)
    finite = numbers[np.isfinite(numbers)]
    too_close = finite.size and 0 < np.ptp(finite) < 0.02 * abs(finite).max()  # for three digits
    if too_close or max(numbers.shape) > MOST_NUMBERS:
        panel.figure.colorbar(image, cax=panel.inset_axes((1.02, 0, 0.03, 1)))
        return
    for (row, column), number in np.ndenumerate(numbers):
        dark = np.isfinite(number) and np.dot(image.to_rgba(number), (0.3, 0.6, 0.1, 0)) < 0.5
        style = {"ha": "center", "va": "center", "size": 8, "color": "white" if dark else "black"}
        panel.text(column, row, _short(number), **style)


def _short(number: float) -> str:
    """About six characters, which is what a cell holds."""
    if number == 0 or 0.01 <= abs(number) < 1000:
        return f"{number + 0:.3g}"
    if 1000 <= abs(number) < 1e5:
        return f"{number:.0f}"
    return f"{number:.1e}".replace("e+0", "e").replace("e-0", "e-")


def _arrows(panel: Any, table: np.ndarray, moves: np.ndarray, names: Sequence[Any]) -> None:
    rows, columns = table.shape[:2]
    stride = -(-max(rows, columns) // MOST_ARROWS)
    top, left = min(stride, rows) // 2, min(stride, columns) // 2
    sampled = table[top::stride, left::stride]
    longest, side = max((columns, "width"), (rows, "height"))
    width = 0.045 * stride / longest
    style = {"units": side, "scale_units": side, "scale": longest, "width": width}
    for move in np.unique(moves, axis=0):
        chance = sampled[..., (moves == move).all(1)].sum(-1)
        drawn = chance >= 0.01
        y, x = (stride * np.argwhere(drawn) + (top, left)).T
        # The area of a mark, and not its length, goes with the probability.
        length = 0.45 * stride * np.sqrt(chance[drawn])
        if not move.any():
            panel.scatter(x, y, s=(length * 120 / max(longest, 8)) ** 2, color="C0")
        elif drawn.any():
            down, right = np.outer(move / np.linalg.norm(move), length)
            panel.quiver(x, y, right, -down, headwidth=4, minshaft=2, color="0.15", **style)
    if stride == 1:
        panel.hlines(np.arange(rows - 1) + 0.5, -0.5, columns - 0.5, color="0.85", linewidth=0.6)
        panel.vlines(np.arange(columns - 1) + 0.5, -0.5, rows - 0.5, color="0.85", linewidth=0.6)
    title = "policy" if stride == 1 else f"policy, one cell in {stride} each way"
    panel.set_title(with_nan_count(title, np.isfinite(table).all(-1)), fontsize="medium")
    panel.set_xlabel(_key(moves, names), fontsize="small", **LITERAL)


def _key(moves: np.ndarray, names: Sequence[Any]) -> str:
    """Each action with its arrow, in lines that are no wider than a panel."""
    pairs = zip(names, moves[: len(ARROWS)], strict=False)
    entries = [readable(name) + ARROWS[tuple(move)] for name, move in pairs]
    return textwrap.fill("  ".join(["actions", *entries]), KEY_WIDTH)
