"""What `--plot` draws of a policy."""

import re
from typing import Any

import numpy as np

from jaxpg import plot
from jaxpg.cli._options import ResultFlags
from jaxpg.cli._output import note
from jaxpg.cli._sources import simplified
from jaxpg.models._model import Model
from jaxpg.plot._grid import fills

# By the start of MODEL, and told apart by their number of states.
GRIDS = {
    "example:gridworld": [(5, 5)],
    "example:smallgridworld": [(4, 4)],
    "example:cliffwalking": [(4, 12)],
    "gym:cliffwalking": [(4, 12)],
    "gym:frozenlake": [(4, 4), (8, 8)],
}


def grid_shape(flags: ResultFlags, mdp: Model) -> tuple[int, int] | None:
    """The rows and columns that the states fill, if they do. A wrong `--grid` is an error."""
    if (text := flags.grid) is None:
        name = simplified(flags.model or "")
        known = [shape for key in GRIDS if name.startswith(key) for shape in GRIDS[key]]
        return next((shape for shape in known if fills(shape, mdp)), None)
    if flags.plot is None:
        raise ValueError("--grid lays out a picture, so it needs --plot FILE.")
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*[xX×,]\s*([0-9]{1,9})\s*", text)
    if not found or not fills(shape := (int(found[1]), int(found[2])), mdp):
        raise ValueError(
            f"--grid is {text!r}; give the ROWSxCOLUMNS, like 4x12, that the model's "
            f"{mdp.num_states:,} states fill."
        )
    return shape


def draw_policy(
    path: str, mdp: Model, shape: Any, pi: np.ndarray, result: Any, best: Any = None
) -> None:
    """Values, actions and any occupancy: on a grid, or else state by state beside the best."""

    def at_start(array: Any, rank: int) -> Any:
        return array[0] if np.ndim(array) > rank else array

    # Under Average, the gain says more than the bias wherever it differs between states.
    by_gain = result.gain is not None and np.ptp(result.gain) > 1e-6 * abs(result.gain).max()
    field = "gain" if by_gain else "values"
    values = at_start(getattr(result, field), 1)
    occupancy = at_start(getattr(result, "occupancy", None), 1)
    drawn = {"policy": at_start(pi, 2), "occupancy": occupancy, "mdp": mdp}
    if result.gain is not None:
        drawn["label"] = ("cost per step" if mdp.costs else "gain") if by_gain else "bias"
    if shape:
        figure = plot.grid(shape, values=values, **drawn)
    else:
        # Each policy's bias has its own zero, so two of them cannot be compared.
        if best is not None and best.ok and (by_gain or result.gain is None):
            values = {"this policy": values, "the best": at_start(getattr(best, field), 1)}
        figure = plot.states(values=values, **drawn)
    plot.save(figure, path)


def draw_run(path: str, run: Any, best: Any) -> None:
    if not (best.ok and np.isfinite(best.objective)):
        note("there is no finite optimum, so no gap to draw; --plot wrote nothing")
    else:
        plot.save(plot.convergence(run, best), path)
