"""What a policy is judged by. Each criterion is one file, which opens with its equations."""

from jaxpg.bellman._criterion import Criterion
from jaxpg.criteria._average import Average
from jaxpg.criteria._discounted import Discounted
from jaxpg.criteria._horizon import Horizon
from jaxpg.criteria._total import Total

__all__ = ["Average", "Criterion", "Discounted", "Horizon", "Total"]
