"""Rows in which jaxpg and its alternatives compute one function of a model and some logits."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxpg
from benchmarks import _plain
from benchmarks._measure import no_compiling
from benchmarks._row import Call, Contest, Row, Size
from benchmarks._timing import compile_cold, random_arrays, timed


@dataclass(frozen=True)
class Task:
    name: str
    ours: Callable  # of a model and logits
    others: dict[str, Callable]  # of one model's transitions, rewards and logits
    peers: dict[str, Callable] = field(default_factory=dict)  # from those arrays to a `Call`
    evaluations: int = 1
    lapack: bool = True
    referee: Callable | None = None  # of the arrays and our answer

    def rows(self, group, sizes, model="dense", dtype="float64", jit=True):
        """A size whose batch is None is one model, and only that can do without `jit`."""
        build = partial(self._on_random_models, jit)
        return [
            Row(group, self.name, size, build, model, dtype, self.lapack and bool(size.batch))
            for size in map(Size._make, sizes)
        ]

    def _on_random_models(self, jit, row):
        batch, states, actions = row.size
        arrays = random_arrays(batch or 1, states, actions, row.model)
        model = _episodic if row.model == "episodic" else _continuing
        if batch:
            return self.contest(jitted(model, *arrays[:2], mapped=True).run(), arrays)
        arrays = [array[0] for array in arrays]
        return self.contest(model(*arrays[:2]), arrays, jit)

    def contest(self, mdp, arrays, jit=True):
        """A batch of logits may share one model."""
        axes = tuple(0 if x.ndim > n else None for x, n in zip(arrays, (3, 2, 2), strict=True))
        bind = partial(jitted, mapped=0 in axes and axes) if jit else _bound
        ours = partial(jitted, mapped=0 in axes and axes[1:]) if jit else _plain_call
        return Contest(
            ours(self.ours, mdp, arrays[2]),
            {name: bind(function, *arrays) for name, function in self.others.items()},
            {name: partial(peer, *arrays) for name, peer in self.peers.items()},
            read=jitted(jnp.sum, arrays[0]).run,
            evaluations=self.evaluations,
            referee=self.referee and partial(self.referee, *arrays),
        )


def _continuing(transitions, rewards):
    return jaxpg.MDP(transitions, rewards, initial=0)


def _episodic(transitions, rewards):
    return jaxpg.MDP(transitions, rewards, initial=0, terminal=[len(rewards) - 1])


def each_chain(function, name="JAX", transform=lambda function: function):
    """An alternative for each way to form the chain, which is the function's first argument."""
    forms = _plain.CHAINS.items()
    return {f"{name}, {form}": transform(partial(function, chain)) for form, chain in forms}


def on_host(function):
    """The peer for a NumPy function of a batch."""

    def peer(*arrays):
        if arrays[0].ndim == 4:
            return Call(partial(function, *map(np.array, arrays)), spins=True)
        run = partial(function, *(np.array(array)[None] for array in arrays))
        return Call(run, partial(jax.tree.map, lambda x: x[0]), spins=True)

    return peer


def jitted(function, *arguments, mapped=False):
    """A compiled call. Rows with the same function and shapes share one executable.

    `mapped` is true for a batch of every argument, or else it may give their axes.
    """
    leaves, tree = jax.tree.flatten(arguments)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    executable, seconds, memory = _executable(
        function, mapped, tree, shapes, jax.config.jax_enable_x64
    )
    return Call(partial(executable, *arguments), compile_seconds=seconds, memory=memory)


@cache
def _executable(function, mapped, tree, shapes, x64):
    function = jax.vmap(function, 0 if mapped is True else mapped) if mapped else function
    executable, seconds = compile_cold(function, *jax.tree.unflatten(tree, shapes))
    use = executable.memory_analysis()
    held = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
    return executable, seconds, held - use.alias_size_in_bytes


def _bound(function, *arguments):
    return Call(partial(function, *arguments))


def _plain_call(function, mdp, logits):
    """The first call's time counts as compiling. A second, on other numbers, may not compile."""
    again = mdp.replace(rewards=mdp.rewards / 2), -logits
    call = _bound(function, mdp, logits)
    jax.clear_caches()
    seconds = timed(call.run)[1]
    with no_compiling():
        function(*again)
    return replace(call, compile_seconds=seconds)
