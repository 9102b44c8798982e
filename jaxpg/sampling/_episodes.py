"""Episodes of any length, summed into tables by state and action as they run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.products import matmul
from jaxpg.models._outcomes import look_up, position
from jaxpg.sampling._rollouts import simulator, sum_tree
from jaxpg.sampling._setting import Setting

BLOCK = 16  # steps between updates of the whole tables
FLOOR = 1e-3  # Russian roulette: a step of weight w < FLOOR gets FLOOR, with probability w / FLOOR
LONGEST = 10**7  # an episode that would need more steps gives NaN
TOGETHER = 1024  # episodes that run side by side


class Sums(NamedTuple):
    """Means over episodes, each `[T, S, A]`, of what was gathered where each action was taken."""

    credit: Array  # Σ γᵗ Âₜ
    visits: Array  # Σ γᵗ
    ok: Array


class _Walk(NamedTuple):
    state: Array
    overtime: Array  # steps since the cycle closed; they add to earlier returns only
    alive: Array


class _Steps(NamedTuple):
    """One block of an episode."""

    entries: Array  # in the flattened tables; past their end if the action is not scored
    weights: Array
    returns: Array  # up to the end of the block
    reach: Array  # the factor on what is earned after it


def episode_sampler(setting: Setting, window: int | None = None) -> Callable[[Array, int], Sums]:
    """A function of a key and a number of episodes."""
    model, course, dtype = simulator(setting.mdp, setting.pi), setting.course, setting.dtype
    offsets, values, action_values = setting.offsets, setting.values, setting.action_values
    gamma, discounted, limit = setting.gamma, setting.update.discount_states, setting.limit
    lam = setting.lam * (action_values is None)
    has_values = setting.update.exact or setting.update.values is not None
    start, scale, renewals = model.start, setting.scale, jnp.zeros_like(course.ended)
    if course.renewals is not None and course.visits is not None:
        # A cycle from s visits the states in the proportions d / d(s).
        renewals = course.renewals | bool(window)
        shares = jnp.where(renewals.any(), course.visits * renewals, setting.mdp.initial)
        start, scale, limit = sum_tree(shares), shares.sum(), window  # type: ignore[assignment]
    decay = lam if discounted else gamma * lam
    log_gamma = jnp.maximum(jnp.log1p(-setting.one_minus_gamma), -1e4) * discounted
    # Undiscounted returns all close with the cycle, which changes them by the same constant.
    tail = jnp.where((gamma * lam == 1) & (window is None), 0, gamma * lam)
    log_tail = jnp.maximum(jnp.log(tail), -1e4)
    ok = model.ok & course.ok & jnp.isfinite(offsets).all()
    if course.visits is not None:
        ok &= course.visits.sum() <= LONGEST
    elif limit is None:
        ok &= course.ended.any() | (jnp.log(FLOOR) >= log_gamma * LONGEST)
    timed, cycles = len(setting.pi) > 1, course.renewals is not None
    block = limit if limit and (timed or limit < BLOCK) else BLOCK
    zeros = jnp.zeros(setting.pi.size, dtype)

    def size(time: Array, overtime: Array) -> Array:
        return jnp.exp((time - overtime) * log_gamma + overtime * log_tail)

    def begin(key: Array) -> tuple[Array, Array, _Walk]:
        first_key, key = jax.random.split(key)
        place, roulette = jax.random.uniform(first_key, (2,), dtype)
        state = start.draw(place)
        return key, roulette, _Walk(state, jnp.int32(0), ok & ~course.ended[state])

    def run_block(first: Array, key: Array, roulette: Array, walk: _Walk) -> tuple[_Walk, _Steps]:
        def step(walk: _Walk, inputs: tuple[Array, ...]) -> tuple[_Walk, tuple]:
            (state, overtime, alive), (time, *uniforms) = walk, inputs
            action, reward, successor = model.step(uniforms, time, state)
            last = time + 1 == (limit or -1)
            if action_values is None:
                signal = reward + look_up(offsets, time, state, action)
            else:
                signal = look_up(action_values, time, state, action)
            if has_values and action_values is None:
                later = look_up(values, time + 1, successor)
                later = later if setting.bootstraps and not window else jnp.where(last, 0, later)
                signal += gamma * later - look_up(values, time, state)
            weight = jnp.maximum(size(time, overtime), 0 if limit else FLOOR)
            entry = position(setting.pi.shape, (time, state, action))
            entry = jnp.where(alive & (overtime == 0), entry, setting.pi.size)
            if cycles:
                overtime += (overtime > 0) | look_up(renewals, successor)
            goes_on = ~last if limit else size(time + 1, overtime) > FLOOR * roulette
            walk = _Walk(successor, overtime, alive & goes_on & ~look_up(course.ended, successor))
            signal, link = jnp.where(alive, weight * signal, 0), jnp.where(overtime > 0, 1, decay)
            return walk, (entry, weight, signal, link)

        def backward(later: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple, tuple]:
            sums = (now[0] + now[1] * later[0], now[1] * later[1])
            return sums, sums

        times = first + jnp.arange(block, dtype="int32")
        uniforms = jax.random.uniform(jax.random.fold_in(key, first), (block, 2), dtype)
        walk, (entries, weights, *terms) = lax.scan(step, walk, (times, *uniforms.T))
        end = (jnp.zeros((), dtype), jnp.ones((), dtype))
        _, (returns, reach) = lax.scan(backward, end, tuple(terms), reverse=True)
        return walk, _Steps(entries, weights, returns, reach)

    def run_together(keys: Array, counted: Array) -> Sums:
        """Totals in flattened tables, which the episodes share. Only the traces are their own."""
        # Without cycles there is no overtime, so all share the weight of each step.
        axes: Any = _Walk(0, 0 if cycles else None, 0)  # type: ignore[arg-type]
        keys, roulette, walks = jax.vmap(begin, out_axes=(0, 0, axes))(keys)
        run = jax.vmap(run_block, (None, 0, 0, axes), (axes, 1))

        def add_block(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            time, walks, credit, visits, traces = carry
            walks, (entries, weights, returns, reach) = run(time, keys, roulette, walks)
            # Adding each step straight to a long run's total would round it away.
            credit += _add(zeros, entries, returns)
            visits += _add(zeros, entries, weights)
            if traces is not None:
                # A trace hands this block's rewards to the actions of earlier blocks.
                credit += matmul(returns[0], traces)
                traces = jax.vmap(_add, (0, 1, 1))(reach[0, :, None] * traces, entries, reach)
            return time + block, walks, credit, visits, traces

        first = (jnp.int32(0), walks._replace(alive=walks.alive & counted), zeros, zeros)
        if block == limit:
            _, walks, credit, visits, _ = add_block((*first, None))
        else:
            _, walks, credit, visits, _ = lax.while_loop(
                lambda carry: carry[1].alive.any() & (carry[0] < LONGEST),
                add_block,
                (*first, jnp.tile(zeros, (len(keys), 1))),
            )
        return Sums(credit, visits, ~walks.alive.any())

    def sample(key: Array, episodes: int) -> Sums:
        kept = 8 * block if block == limit else zeros.size  # numbers, for each episode
        rounds = -(-episodes // max(1, min(TOGETHER, 2**22 // kept)))
        width = -(-episodes // rounds)

        def add_round(index: Array, sums: Sums) -> Sums:
            numbers = index * width + jnp.arange(width)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(key, 0), numbers)
            new = run_together(key[None] if episodes == 1 else keys, numbers < episodes)
            return Sums(sums.credit + new.credit, sums.visits + new.visits, sums.ok & new.ok)

        sums = lax.fori_loop(0, rounds, add_round, Sums(zeros, zeros, ok))
        credit, visits = (x.reshape(setting.pi.shape) * (scale / episodes) for x in sums[:2])
        return Sums(credit, visits, sums.ok)

    return sample


def _add(table: Array, entries: Array, amounts: Array) -> Array:
    return table.at[entries].add(amounts, mode="drop", wrap_negative_indices=False)
