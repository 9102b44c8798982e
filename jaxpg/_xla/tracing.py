"""Passing the user's functions to compiled programs by what they compute now.

JAX keeps programs by the identity of a function. So one that reads a changing value goes stale, and
a fresh lambda compiles again. Here a function is traced at each call. Its numbers become arguments,
and its operations key the compiled programs.
"""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.tree_util import Partial

from jaxpg._xla.calls import jit, trace
from jaxpg._xla.closures import Opaque, contents
from jaxpg._xla.promotion import with_promotion

KEPT = 64  # programs for each compiled function; the least recently used is dropped
OWN_FOLDERS = (f"{Path(jax.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


def traced(function: Callable[..., Any], *arguments: Any) -> Partial:
    """`function` as it is now, for arguments like these: a pytree to pass to a `bounded_jit`.

    A library's function that holds only constants, like `optax.adam(0.1).update`, is traced once.
    """
    key = tuple(contents(function))
    if any(isinstance(part, Opaque) for part in key):
        return _trace(function, arguments)
    return _tracer(Opaque(key, function))(*arguments).value


def bounded_jit(
    jit: Any = jit, **options: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jit`, which keeps programs for only the last `KEPT` structures of its arguments."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = lru_cache(KEPT)(lambda _: jit(function, **options))
        return wraps(function)(lambda *given: compiled(jax.tree.structure(given))(*given))

    return decorate


def reads(function: Partial, leaf: int) -> bool:
    """Whether a `traced` function uses this leaf of its arguments."""
    program: Any = function.func
    return leaf in program.read


def _trace(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Partial:
    # JAX has no trace of a new lambda to reuse.
    closed, shapes = trace(lambda *given: function(*given), *arguments)
    # An array for each dtype reaches the device much sooner than many scalars.
    numbers = defaultdict(list)
    for literal in _literals(closed.jaxpr):
        numbers[literal.aval.dtype.name].append(np.asarray(literal.val, literal.aval.dtype).ravel())
    packed = {name: np.concatenate(arrays) for name, arrays in numbers.items()}
    return Partial(Program(closed.jaxpr, jax.tree.structure(shapes)), list(closed.consts), packed)


@jax.tree_util.register_static
class _Result:
    def __init__(self, value: Partial) -> None:
        self.value = value


@lru_cache(KEPT)
def _tracer(function: Opaque) -> Callable[..., _Result]:
    """JAX's own cache tells when the shapes or its configuration call for another trace."""
    return jax.jit(lambda *arguments: _Result(_trace(function.value, arguments))).eval_shape


class Program:
    """A jaxpr without its numbers. Two are equal if they do the same with the same numbers."""

    def __init__(self, jaxpr: Jaxpr, structure: Any = None, rules: tuple[str, ...] = ()) -> None:
        self.literals = [literal.aval for literal in _literals(jaxpr)]
        given = [*jaxpr.invars, *jaxpr.constvars]
        made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
        first = len(given) + len(self.literals)
        places = {var: place for place, var in (*enumerate(given), *enumerate(made, first))}
        literals = iter(range(len(given), first))

        def locate(atoms: Sequence[Any]) -> tuple[int, ...]:
            return tuple(next(literals) if isinstance(x, Literal) else places[x] for x in atoms)

        self.steps = [(eqn.primitive, eqn.params, locate(eqn.invars)) for eqn in jaxpr.eqns]
        self.outputs, self.structure = locate(jaxpr.outvars), structure
        self.read = set(self.outputs).union(*(inputs for *_, inputs in self.steps))
        self.key = (
            (*(var.aval for var in given), *self.literals),
            tuple((primitive, inputs) for primitive, _, inputs in self.steps),
            tuple(part for eqn in jaxpr.eqns for part in _parameters(eqn, rules)),
            self.outputs,
            structure,
        )
        self.hash = hash(self.key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)

    def __call__(self, constants: list[Any], packed: dict[str, Any], *arguments: Any) -> Any:
        values, ends = [*jax.tree.leaves(arguments), *constants], Counter[str]()
        for aval in self.literals:
            name, start = aval.dtype.name, ends[aval.dtype.name]
            ends[name] += math.prod(aval.shape)
            values.append(packed[name][start : ends[name]].reshape(aval.shape))
        for primitive, parameters, inputs in self.steps:
            results = _bind(primitive, parameters, [values[place] for place in inputs])
            values.extend(results if primitive.multiple_results else [results])
        return jax.tree.unflatten(self.structure, [values[place] for place in self.outputs])


@with_promotion
def _bind(primitive: Any, parameters: dict[str, Any], operands: Sequence[Any]) -> Any:
    return primitive.bind(*operands, **primitive.get_bind_params(parameters))


def _literals(jaxpr: Jaxpr) -> list[Any]:
    atoms = (*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars)
    return [atom for atom in atoms if isinstance(atom, Literal)]


def _parameters(eqn: JaxprEqn, rules: tuple[str, ...]) -> Iterator[Hashable]:
    """What an equation's parameters hold. Rules are new objects in every trace."""
    name, parameters = eqn.primitive.name, eqn.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        yield from _nested(parameters["call_jaxpr"], rules)
        rule = _source(parameters.get("jvp_jaxpr_fun") or parameters["fwd_jaxpr_thunk"])
        yield (source := _source(parameters["call_jaxpr"].jaxpr) + rule)
        # A rule often calls its own function. The rule that `defjvps` makes calls the user's.
        if source not in rules and (not _is_own(rule) or "custom_derivatives" in rule):
            yield from _derivative(eqn, (*rules, source))
    elif name == "custom_vmap_call":
        yield from _nested(parameters["call"], rules)
    elif name == "jit" and _is_own(_source(jaxpr := parameters["jaxpr"].jaxpr)):
        yield jaxpr  # JAX keeps one copy of it, and it may be a whole solver
    else:
        for key, value in parameters.items():
            yield key
            yield from _nested(value, rules)


def _source(function: Any) -> str:
    return function.debug_info.func_src_info


def _is_own(source: str) -> bool:
    return source.partition(" at ")[2].startswith(OWN_FOLDERS)


def _nested(value: Any, rules: tuple[str, ...]) -> Iterator[Hashable]:
    """The numbers inside a loop, a branch or a rule stay there, so they are part of the key."""
    if isinstance(value, tuple):
        yield len(value)
        for part in value:
            yield from _nested(part, rules)
    elif isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr: Any = getattr(value, "jaxpr", value)
        yield Program(jaxpr, rules=rules)
        for number in (
            *(literal.val for literal in _literals(jaxpr)),
            *getattr(value, "consts", ()),
        ):
            if isinstance(number, np.ndarray | np.generic | int | float | complex):
                yield hashlib.blake2b(np.asarray(number).tobytes()).digest()
            else:
                yield Opaque(id(number), number)
    else:
        yield from contents(value)


def _derivative(eqn: JaxprEqn, rules: tuple[str, ...]) -> Iterator[Hashable]:
    """A custom rule is known by the gradient that it gives."""
    count = eqn.params["num_consts"]

    def total(operands: list[Any], constants: list[Any]) -> Any:
        results = _bind(eqn.primitive, eqn.params, [*constants, *operands])
        return sum((x.real.sum() for x in results if jnp.issubdtype(x.dtype, jnp.inexact)), 0.0)

    avals: list[Any] = [atom.aval for atom in eqn.invars]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    try:
        closed = jax.make_jaxpr(jax.grad(total, allow_int=True))(shapes[count:], shapes[:count])
    except Exception:  # a rule may refuse, and never be needed
        yield object()
    else:
        yield from _nested(closed, rules)
