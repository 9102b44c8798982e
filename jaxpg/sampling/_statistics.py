"""A test that samples have a given mean, from moments gathered in bounded memory.

The statistic is the squared distance between the means. Its law is a weighted sum of χ², matched
in three moments. Heavy tails make the estimated covariance uncertain, so they widen that law as a
small sample widens Student's t. Skewed samples understate their variance just when their mean
falls short, so it is taken to grow on the way to the target, as in Wilson's interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import betainc, ndtri
from jaxtyping import Array

from jaxpg._xla.calls import jit
from jaxpg._xla.products import matmul

SKETCH = 256  # longer gradients are hashed to this length, which nearly keeps distances
FEWEST = 30  # samples, below which nothing is concluded
ROUNDING = 1e-5  # the share of a sample's size that float32 arithmetic may explain
# How fast the variance grows, in multiples of a Poisson law's rate. Heavy tails need more than 1,
# since the jumps that were not drawn are larger than those that were. Chosen by simulation.
GROWTH = 3.5


class Moments(NamedTuple):
    """All but `mean`, `variance` and `unseen` are sketched, and in multiples of `unit`."""

    mean: Array
    variance: Array
    unit: Array
    covariance: Array
    skew: Array  # the covariance of a sample with its squared distance from the mean
    freedom: Array  # the degrees of freedom with which the total variance is known
    samples: Array
    unseen: Any = 0.0  # variance that the samples may have missed


class Verdict(NamedTuple):
    p_value: Array
    detectable: Array  # relative to the target
    scale: Array


def sketched(x: Array) -> Array:
    size = x.shape[-1]
    if size <= SKETCH:
        return x
    random = np.random.default_rng(0)
    signs, buckets = random.choice([-1, 1], size), random.integers(SKETCH, size=size)
    blank = jnp.zeros((*x.shape[:-1], SKETCH), x.dtype)
    return blank.at[..., buckets].add(x * signs.astype(x.dtype))


def unit_vector(x: Array) -> Array:
    length = jnp.linalg.norm(x)
    return x / jnp.where(length > 0, length, 1)


def block_width(samples: int, size: int) -> int:
    """How many samples of `size` numbers to hold at once."""
    return max(1, min(samples, 1024, 2**21 // size))


def gather(draw: Callable[[Array], Array], samples: int, width: int, ignored: Array) -> Moments:
    """Moments of `draw(indices)`. Noise along `ignored`, which may be 0, is not tested."""
    along = unit_vector(sketched(ignored))

    def across(x: Array) -> Array:
        return x - matmul(x, along)[..., None] * along

    def add(carry: tuple) -> tuple:
        first, centre, unit, sums = carry
        indices = first + jnp.arange(width, dtype="int32")
        rows, counted = draw(jnp.minimum(indices, samples - 1)), (indices < samples)[:, None]
        # Measuring from the first rows, in their own size, avoids cancellation and overflow.
        largest = abs(rows).max()
        centre = jnp.where(first == 0, rows.mean(0), centre)
        unit = jnp.where((first == 0) & (largest > 0), largest, unit)
        rows = jnp.where(counted, (rows - centre) / unit, 0)
        short = sketched(rows)
        squares = (across(short) ** 2).sum(1)
        powers = jnp.stack([(rows**2).sum(), squares.sum(), (squares**2).sum()])
        new = (rows.sum(0), matmul(short.T, short), powers, matmul(squares, short))
        return first + width, centre, unit, jax.tree.map(jnp.add, sums, new)

    zeros = jnp.zeros_like(ignored)
    blank = (zeros, jnp.zeros((len(along),) * 2, zeros.dtype), jnp.zeros(3, zeros.dtype))
    _, centre, unit, (total, products, (spread, second, fourth), third) = lax.while_loop(
        lambda carry: (carry[0] < samples) & jnp.isfinite(carry[3][2][0]),
        add,
        (jnp.int32(0), zeros, jnp.ones((), zeros.dtype), (*blank, jnp.zeros_like(along))),
    )
    shift, spare = total / samples, max(samples - 1, 1)
    offset = sketched(shift)
    covariance = (products - samples * jnp.outer(offset, offset)) / spare
    skew = (third - second * offset) / spare - 2 * matmul(covariance, across(offset))
    variance = jnp.maximum(spread - samples * (shift**2).sum(), 0) / spare * unit**2
    kurtosis_term = fourth / jnp.where(second > 0, second, 1) ** 2 - 1 / samples
    freedom = jnp.minimum(2 / jnp.maximum(kurtosis_term, 1e-3), spare)  # Satterthwaite's
    count = jnp.asarray(samples, zeros.dtype)
    return Moments(centre + unit * shift, variance, unit, covariance, skew, freedom, count)


@jit
def compare(moments: Moments, target: Array, up_to_scale: Array | bool, alpha: float) -> Verdict:
    """Test whether the mean is `target`, or some positive multiple of it."""
    mean, target = sketched(moments.mean / moments.unit), sketched(target / moments.unit)
    noise, direction = moments.covariance / moments.samples, unit_vector(target)
    length, found = jnp.linalg.norm(target), (mean * direction).sum()
    standard_error = jnp.sqrt(jnp.maximum((direction * matmul(noise, direction)).sum(), 0))
    fitted = jnp.where(up_to_scale, jnp.maximum(found, 0), length)
    along = jnp.where(up_to_scale & (found > 0), direction, 0)
    across = jnp.eye(len(mean), dtype=mean.dtype) - jnp.outer(along, along)
    rounding = ROUNDING * jnp.sqrt((mean**2).sum() + jnp.trace(moments.covariance))
    noise = matmul(matmul(across, noise), across)
    total = jnp.maximum(jnp.trace(noise), jnp.finfo(mean.dtype).tiny)
    noise /= total
    second = jnp.clip((noise**2).sum(), 1 / SKETCH, 1)
    third = jnp.clip((matmul(noise, noise) * noise).sum(), second**2, second**1.5)

    def tail(distance: Array) -> Array:
        bulk, spread = second**2 / third, second**3 / third**2
        ratio = jnp.maximum(distance**2 - 1 + bulk, 0) / bulk
        share = moments.freedom / (moments.freedom + spread * ratio)
        return betainc(moments.freedom / 2, spread / 2, share)

    # Skew and rare returns each add variance in one direction; subtract it from the distance².
    shortfall, z = fitted * direction - mean, -ndtri(alpha / 2).astype(mean.dtype)
    skew = matmul(across, moments.skew) / moments.samples**2
    # How far one typical jump moves the mean. Only rounding could put that beyond the noise.
    jump = unit_vector(skew) * jnp.minimum(jnp.linalg.norm(skew) / total, jnp.sqrt(total))
    growth = z**2 * GROWTH * jump
    unseen = (jnp.sqrt(moments.unseen / moments.samples) / moments.unit).astype(mean.dtype)
    relative = jnp.where(unseen > 0, unseen / length, 0)
    # Without a scale, unseen noise is known only by the angle through which it can turn the mean.
    sine = jnp.minimum(z * relative, 1)
    hidden = jnp.where(up_to_scale, sine * jnp.linalg.norm(mean), z * unseen)
    square = (shortfall**2).sum() - jnp.maximum((growth * shortfall).sum(), 0) - hidden**2
    distance = jnp.maximum(jnp.sqrt(jnp.maximum(square, 0)) - rounding, 0)
    grid = jnp.geomspace(1, 1e4, 512, dtype=mean.dtype)
    tails = tail(jnp.append(grid, distance / jnp.sqrt(total)))
    critical = jnp.where(tails[:-1] <= alpha, grid, jnp.inf).min()
    half = jnp.linalg.norm(growth) / 2
    reach = half + jnp.hypot(half, critical * jnp.sqrt(total))  # solves d² − 2·half·d = critical²
    # Nine times in ten, noise takes less than 1.28 of its largest deviation from a bias.
    detectable = reach + 1.28 * third ** (1 / 6) * jnp.sqrt(total) + rounding
    size = jnp.where(up_to_scale, jnp.maximum(found - 4 * standard_error, 0), length)
    detectable = jnp.hypot(detectable / size, (z + 1.28) * relative)
    # Samples that are all zero may simply not have met a reward yet.
    informative = (moments.samples >= FEWEST) & (rounding != 0)
    p_value = jnp.where(informative, tails[-1], 1)
    return Verdict(p_value, jnp.where(informative, detectable, jnp.inf), found / length)
