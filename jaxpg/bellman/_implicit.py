"""Implicit differentiation: the derivatives of an evaluation, from its equations alone.

If x₀ solves A x = b at the present inputs, then at any inputs x = x₀ + A⁻¹(b − A x₀).
Differentiating that needs only linear solves, so it holds to any order and in both modes. The
objective has a Lagrangian instead, whose multipliers d are known, so its gradient needs no solve.
"""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxpg._xla.batching import redo_where
from jaxpg._xla.lazy import is_zero, lazy_jvp
from jaxpg._xla.products import sum_over
from jaxpg._xla.promotion import with_promotion
from jaxpg._xla.tangents import adjoint_constant, tangent_only, with_tangent_of
from jaxpg.bellman._attempts import attempt
from jaxpg.bellman._equations import Equations, Held
from jaxpg.bellman._prepare import prepare
from jaxpg.bellman._result import Result
from jaxpg.chains._potential import Unknowns
from jaxpg.chains._problem import Problem
from jaxpg.chains._resolvent import Resolvent, cancellation_limit
from jaxpg.chains._transitions import Table
from jaxpg.chains.solvers import ChainSolver, choose_solvers


def with_derivatives(criterion: type[Equations], given: Problem, frozen: Result) -> Result:
    return frozen.replace(**_fields(criterion, given, frozen))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fields(criterion: type[Equations], given: Problem, frozen: Result) -> dict[str, Array]:
    """The fields of a result that have derivatives."""
    fields = {name: getattr(frozen, name) for name in sum(frozen.TERMS, frozen.MOVING)}
    return fields | {"q_tangent": 0 * frozen.advantages}


@with_promotion
def _fields_jvp(criterion: type[Equations], primals: Any, tangents: Any) -> Any:
    fields, (given, frozen), by_pi = _fields(criterion, *primals), primals, tangents[0].pi
    changes = lazy_jvp(partial(_moving, criterion), primals, tangents, like=fields)
    terms = [] if is_zero(tangents[0]._replace(pi=None)) else [changes["objective"]]
    if not is_zero(by_pi):
        # The Lagrangian's derivative in π, which is the policy gradient theorem.
        by_pi = jnp.where(given.live, by_pi, 0)
        for weights, table in frozen.replace(**fields).gradient_terms():
            terms.append(sum_over(weights * sum_over(by_pi * table, 1) / fields["mass"]))
    return fields, changes | {"objective": reduce(jnp.add, terms)}


_fields.defjvp(_fields_jvp, symbolic_zeros=True)


def _moving(criterion: type[Equations], given: Problem, frozen: Result) -> dict[str, Array]:
    problem, mass, _ = prepare(given)
    problem, neg_log_pi = problem.normalised()[0], problem.neg_log_pi()
    resolvent = choose_solvers(given)[0].resolvent(problem, criterion._grounding(frozen))

    def tables(x: Unknowns) -> list[Table]:
        """With the constants that make them average to zero at the present inputs."""
        known = (table for _, table in frozen.gradient_terms())
        return list(map(with_tangent_of, known, criterion._bellman(problem, x, neg_log_pi)))

    start = _present_solution(criterion, resolvent, given, problem, frozen)
    errors = [tangent_only(problem.mean(table)) for table in tables(start)]
    x = criterion._newton_step(resolvent, problem, start, errors)

    expressions = {"values": x.state_values, "mass": mass}
    terms = zip(
        frozen.TERMS, resolvent.solve_transposed(problem.initial, x), tables(x), strict=True
    )
    for (weights_name, table_name), weights, table in terms:
        expressions |= {weights_name: weights, table_name: problem.centred(table)}
    rewards_only = problem._replace(temperature=None)
    q_values = (
        criterion._bellman(rewards_only, x, None)[0] + problem.gamma * x.state_values[:, None]
    )
    if x.gain is not None:
        expressions["gain"] = x.gain.values
        q_values -= x.gain.values[:, None]
    fields = {name: with_tangent_of(getattr(frozen, name), x) for name, x in expressions.items()}

    held = Held(frozen.replace(**fields), x, problem.pi, problem.one_minus_gamma, neg_log_pi)
    lagrangian = _lagrangian(criterion, frozen, *adjoint_constant(problem, held))
    objective = with_tangent_of(frozen.objective, lagrangian)
    return fields | {"objective": objective, "q_tangent": tangent_only(q_values)}


def _lagrangian(criterion: type[Equations], frozen: Result, problem: Problem, held: Held) -> Array:
    """The objective plus the Bellman equations, weighted by d, for a π that is held."""
    objective, errors = criterion._lagrangian_terms(problem, held, frozen.occupancy.argmax())
    terms = zip(held.result.gradient_terms(), frozen.gradient_terms(), errors, strict=True)
    for (weights, _), (_, known), table in terms:
        objective += sum_over(weights * sum_over(held.pi * with_tangent_of(known, table), 1))
    return objective


def _present_solution(
    criterion: type[Equations],
    resolvent: Resolvent,
    given: Problem,
    problem: Problem,
    result: Result,
) -> Unknowns:
    """x₀. Its differences are dead code unless P, μ or γ is differentiated."""
    relative, gain = map(resolvent.potential, (result.relative, result.gain))
    x = criterion._unknowns(relative, gain, jnp.where(problem.terminal, 0, result.values))
    if relative.differences is None:
        return x
    # Where subtraction has cancelled their digits, the last solver gives them again.
    given, problem = lax.stop_gradient((given, problem))
    sizes = abs(problem.rewards - result.gain[:, None]) + relative.step_sizes(problem.transitions)
    lost = (abs(result.relative) > cancellation_limit(sizes.dtype) * problem.mean(sizes)).any()
    needed = result.ok & (lost | (result.gain != result.gain[0]).any())
    again = partial(_exact_differences, criterion, choose_solvers(given)[-1])
    exact = redo_where(needed, again, (given,), _differences(x), 4 * given.transitions.nbytes)
    relative, gain = relative._replace(differences=exact[0]), gain._replace(differences=exact[1])
    return criterion._unknowns(relative, gain, x.values)


@jax.jit(static_argnums=(0, 1))
def _exact_differences(criterion: type[Equations], solver: ChainSolver, given: Problem) -> Any:
    return _differences(attempt(criterion, solver, given).solver_state)


def _differences(x: Unknowns) -> tuple[Array, Any]:
    return x.relative.differences, x.gain and x.gain.differences
