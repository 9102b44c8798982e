"""Random models."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxpg._xla.calls import jit
from jaxpg._xla.products import shares
from jaxpg.models._arguments import start_distribution
from jaxpg.models._checks import check_count, is_traced
from jaxpg.models._mdp import MDP
from jaxpg.models._sparse import SparseMDP


def random_mdp(
    key: Array,
    states: int,
    actions: int,
    *,
    branching: int | None = None,
    concentration: float = 1.0,
    initial: Any = 0,
    dtype: DTypeLike = float,
) -> MDP:
    """A model with Dirichlet transition rows and rewards uniform on [0, 1).

    Args:
        branching: how many distinct successors each action has, which gives a Garnet model.
            By default every state is a successor.
        concentration: the Dirichlet parameter. Small values give nearly deterministic rows.
        initial: as for `MDP`.
        dtype: by default JAX's own, which is float32 unless 64-bit mode is on.

    >>> random_mdp(jax.random.key(0), states=16, actions=4, branching=3).transitions.shape
    (16, 4, 16)
    """
    branching = states if branching is None else branching
    return _draw(key, False, *_checked(states, actions, branching, concentration, initial, dtype))


def random_sparse_mdp(
    key: Array,
    states: int,
    actions: int,
    *,
    branching: int = 5,
    concentration: float = 1.0,
    initial: Any = 0,
    dtype: DTypeLike = float,
) -> SparseMDP:
    """A Garnet model with the law of `random_mdp`, in memory that is linear in `states`.

    >>> random_sparse_mdp(jax.random.key(0), 10_000, 4, branching=5).successors.shape
    (10000, 4, 5)
    """
    return _draw(key, True, *_checked(states, actions, branching, concentration, initial, dtype))


def _checked(
    states: int, actions: int, branching: int, concentration: float, initial: Any, dtype: Any
) -> tuple[Any, ...]:
    states, actions = check_count("states", states), check_count("actions", actions)
    if (branching := check_count("branching", branching)) > states:
        raise ValueError(f"branching is {branching}; it cannot exceed states, which is {states}.")
    if not is_traced(concentration) and not 0 < concentration < float("inf"):
        raise ValueError(f"concentration is {concentration}; give a positive, finite number.")
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype not in (jnp.float32, jnp.float64):
        raise ValueError(f"dtype is {dtype}; use float32 or float64.")
    flat = not is_traced(concentration) and concentration == 1
    start = start_distribution(initial, (), states, dtype)
    return None if flat else concentration, start, actions, branching


@jit(static_argnames=("sparse", "actions", "branching"))
def _draw(
    key: Array, sparse: bool, concentration: Any, initial: Array, actions: int, branching: int
) -> Any:
    (states,), dtype = initial.shape, initial.dtype
    shape = (states, actions, branching)
    weight_key, support_key, reward_key = _three_keys(key)
    rows = _dirichlet(weight_key, concentration, shape, dtype)
    rewards = _uniform(reward_key, shape[:2], dtype)
    if sparse:
        return SparseMDP(_successors(support_key, *shape), rows, rewards, initial)
    if branching < states:
        places = (*jnp.indices(shape, sparse=True)[:2], _successors(support_key, *shape))
        rows = jnp.zeros((states, actions, states), dtype).at[places].set(rows, unique_indices=True)
    return MDP(rows, rewards, initial)


def _three_keys(key: Array) -> Array:
    """Keys of JAX's default kind, since the draws of the rbg kinds change under `vmap`."""
    words = jax.random.key_data(key)
    if words.ndim > 1:
        raise ValueError(f"key is a batch of shape {words.shape[:-1]}; map over it with jax.vmap.")
    key = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl="threefry2x32")
    return jax.random.split(key, 3)


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Numbers strictly between 0 and 1, with every digit random."""
    limits = jnp.finfo(dtype)
    bits = _splitmix(key, shape) if limits.bits == 64 else jax.random.bits(key, shape, np.uint32)
    return ((bits >> (limits.bits - limits.nmant)).astype(dtype) + 0.5) * limits.eps


def _splitmix(key: Array, shape: tuple[int, ...]) -> Array:
    """SplitMix64 (Steele, Lea and Flood, 2014), which is several times faster than JAX's own."""
    counts = lax.iota(np.uint64, math.prod(shape)).reshape(shape)
    high, low = jax.random.key_data(key).astype(np.uint64)
    bits = (high << 32 | low) + counts * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)


def _dirichlet(key: Array, concentration: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    if concentration is not None:
        return jax.nn.softmax(jax.random.loggamma(key, concentration, shape, dtype))
    # Gamma(1) is the exponential law, which is a hundred times cheaper to draw.
    return shares(-jnp.log(_uniform(key, shape, dtype)))


def _successors(key: Array, states: int, actions: int, size: int) -> Int[Array, "S A K"]:
    """Uniform subsets of the states, by Floyd's algorithm, which needs no sort."""
    lasts = jnp.arange(states - size, states, dtype=np.int32)
    draws = jax.random.randint(key, (size, states, actions), 0, lasts[:, None, None] + 1, np.int32)

    def settle(place: Array, chosen: Array) -> Array:
        earlier = (jnp.arange(size) < place)[:, None, None]
        repeated = ((chosen == chosen[place]) & earlier).any(0)
        return chosen.at[place].set(jnp.where(repeated, lasts[place], chosen[place]))

    return jnp.moveaxis(lax.fori_loop(1, size, settle, draws), 0, -1)
