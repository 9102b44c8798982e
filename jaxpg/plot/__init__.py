"""Pictures of results, on matplotlib, which is imported at the first call.

Each function returns a `matplotlib.figure.Figure` that pyplot does not manage, so it needs no
screen and no closing. Pass `axes`, one for each panel, to draw into a figure of your own.
"""

from jaxpg.plot._errors import agreement, convergence, estimator_error
from jaxpg.plot._figures import save
from jaxpg.plot._grid import grid
from jaxpg.plot._polytope import polytope
from jaxpg.plot._states import states

__all__ = ["agreement", "convergence", "estimator_error", "grid", "polytope", "save", "states"]
