"""Verifying a batch of any size, a chunk to a device at a time, and counting its outcomes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxpg import policies
from jaxpg._status import Status
from jaxpg._xla.sharding import sharded_vmap
from jaxpg.bellman._criterion import Criterion
from jaxpg.cli._inputs import RandomModels, member_keys
from jaxpg.evaluation._evaluate import evaluate
from jaxpg.models._model import Model
from jaxpg.theorem._gradients import Params, Policy
from jaxpg.theorem._verify import Verification, verify

Family = Literal["softmax", "direct", "escort", "log-linear", "aliased", "mlp"]
FEATURES = 8
COUNTS = ("checked", "passed", "inconclusive", "failed", "no_gradient")
ERRORS = ("median_error", "worst_error", "worst_residual")
MOST_FAILURES = 5
# The median comes from a histogram. A bin is a float32 without its last bits, so 0.05% wide.
DROPPED_BITS = 12
NAN_BIN = 0x7FC00000 >> DROPPED_BITS


class Batch(NamedTuple):
    """All that the results depend on.

    Chunks start at multiples of their size. So a member has the same place in the same program
    whichever device runs it, or if it is repeated alone, and it rounds exactly alike.
    """

    models: Model | RandomModels
    family: Family
    criteria: list[Criterion]
    seed: int
    members: range
    chunk: int

    def starts(self) -> range:
        first = self.members.start
        return range(first - first % self.chunk, self.members.stop, self.chunk)


class Outcomes(NamedTuple):
    """Each field has a row for each criterion, and a column for each member."""

    error: Any
    tolerance: Any
    residual: Any
    conclusive: Any
    passed: Any
    endless: Any  # the total is infinite or does not exist, so there is no gradient to check


class Sweep:
    """A batch's programs, compiled for some devices of this host."""

    def __init__(self, batch: Batch, devices: tuple[Any, ...]) -> None:
        self._batch, self._devices = batch, devices
        models, everywhere = batch.models, NamedSharding(Mesh(devices, "batch"), PartitionSpec())
        random, mdp = (models, None) if isinstance(models, RandomModels) else (None, models)
        self._fixed = (random, batch.family, devices)
        self._shared = jax.device_put((mdp, np.uint32(batch.seed)), everywhere)
        self._criteria = jax.device_put(batch.criteria, everywhere)
        numbers = np.zeros(batch.chunk * len(devices), np.uint32)
        self._programs = [
            _over_members.lower(verify, self._fixed, self._shared, criterion, numbers).compile()
            for criterion in self._criteria
        ]

    def outcomes(self, starts: range) -> Iterator[tuple[np.ndarray, Outcomes]]:
        """The members of the chunks at `starts`, and their outcomes, a few chunks at a time."""
        members = self._batch.members
        # Looking ahead starts the next round, so the devices work while the host counts.
        rounds: Iterator[Any] = chain(self._rounds(starts), [None])
        for (numbers, is_new, reports), _ in pairwise(rounds):
            kept = is_new & (members.start <= numbers) & (numbers < members.stop)
            results = self._with_endless(numbers, reports)
            rows = [(*jax.device_get(report[2:]), endless) for report, endless in results]
            fields = (np.stack(field)[:, kept] for field in zip(*rows, strict=True))
            yield numbers[kept], Outcomes(*fields)

    def reports(self, members: list[int]) -> list[Verification]:
        """The whole reports, with both gradients, of those of `members` that have a gradient."""
        starts = sorted({member - member % self._batch.chunk for member in members})
        found = []
        for numbers, is_new, reports in self._rounds(starts):
            for report, endless in self._with_endless(numbers, reports):
                kept = is_new & np.isin(numbers, members) & ~endless
                if kept.any():
                    found.append(jax.tree.map(lambda x, kept=kept: np.asarray(x)[kept], report))
        return found

    def _rounds(self, starts: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray, list[Any]]]:
        """Every round has one shape, so the last one repeats chunks and runs past the end."""
        chunk, width = self._batch.chunk, len(self._devices)
        for index in range(0, len(starts), width):
            chosen = np.array(starts[index : index + width])
            numbers = (np.resize(chosen, (width, 1)) + np.arange(chunk)).ravel().astype(np.uint32)
            pairs = zip(self._programs, self._criteria, strict=True)
            reports = [program(self._shared, criterion, numbers) for program, criterion in pairs]
            yield numbers, np.arange(len(numbers)) < len(chosen) * chunk, reports

    def _with_endless(self, numbers: np.ndarray, reports: list[Any]) -> Iterator[tuple[Any, Any]]:
        """Each report, and which of its members have no finite objective to differentiate."""
        for report, criterion in zip(reports, self._criteria, strict=True):
            if (endless := np.isnan(np.asarray(report.error))).any():
                arguments = (self._fixed, self._shared, criterion, numbers)
                endless = np.asarray(_over_members(_is_endless, *arguments))
            yield report, endless


def random_policy(family: Family, key: Array, states: int, actions: int) -> tuple[Policy, Params]:
    key, other = jax.random.split(key)
    normal = jax.random.normal
    match family:
        case "softmax":
            return jax.nn.softmax, normal(key, (states, actions))
        case "direct":
            return policies.direct, jax.nn.softmax(normal(key, (states, actions)))
        case "escort":
            return policies.escort, normal(key, (states, actions))
        case "log-linear":
            features = normal(other, (states, actions, FEATURES)) / FEATURES**0.5
            return policies.log_linear(features), normal(key, (FEATURES,))
        case "aliased":
            rows = (states + 1) // 2
            observations = jax.random.randint(other, (states,), 0, rows)
            return policies.aliased(observations), normal(key, (rows, actions))
        case "mlp":
            policy = policies.mlp(normal(other, (states, FEATURES)))
            return policy, policies.mlp_params(key, FEATURES, actions, hidden=16)


@jax.jit(static_argnames=("function", "fixed"))
def _over_members(
    function: Callable[..., Any], fixed: tuple, shared: tuple, criterion: Criterion, numbers: Array
) -> Any:
    """A given model stays outside the mapped axis, so a device's members share one copy."""
    random, family, devices = fixed

    def member(mdp: Model | None, seed: Array, criterion: Criterion, number: Array) -> Any:
        model_key, policy_key = member_keys(seed, number)
        model = random.draw(model_key, criterion) if mdp is None else mdp
        policy, params = random_policy(family, policy_key, model.num_states, model.num_actions)
        return function(model, policy, params, criterion)

    mapped = sharded_vmap(member, (None, None, None, 0), devices=devices)
    return mapped(*shared, criterion, numbers)


def _is_endless(mdp: Model, policy: Policy, params: Params, criterion: Criterion) -> Array:
    """A solve that failed must not be excused here."""
    result = evaluate(mdp, policy(params), criterion)
    return jnp.isinf(result.objective) | (result.status == int(Status.NO_TOTAL))


class Failure(NamedTuple):
    member: int
    error: float
    tolerance: float
    residual: float


class Tally:
    """Counts of members, each judged by its worst result under the criteria."""

    def __init__(self) -> None:
        self.counts = np.zeros(len(COUNTS), np.int64)
        self.histogram = np.zeros(NAN_BIN + 1, np.int64)
        self.worst = np.zeros(2)  # error and residual
        self.failures: list[Failure] = []

    def add(self, members: np.ndarray, found: Outcomes) -> None:
        failing, passed = ~found.passed & ~found.endless, found.passed.all(0)
        failed, vague = failing.any(0), passed & ~found.conclusive.all(0)
        self.counts += np.sum([passed | ~passed, passed, vague, failed, ~passed & ~failed], 1)
        # Where the gradient is lost in rounding, a relative error means nothing.
        errors, residuals = found.error[found.conclusive | failing], found.residual[~found.endless]
        bits = abs(errors).astype(np.float32).view(np.int32)
        np.add.at(self.histogram, np.minimum(-(-bits >> DROPPED_BITS), NAN_BIN), 1)
        failures = [
            [int(members[column]), *(float(field[row, column]) for field in found[:3])]
            for column, row in np.argwhere(failing.T)[:MOST_FAILURES]
        ]
        self._keep([errors.max(initial=0), residuals.max(initial=0)], failures)

    def message(self) -> list[Any]:
        """What another host needs for `merged`, as JSON."""
        (bins,) = self.histogram.nonzero()
        arrays = self.counts, bins, self.histogram[bins], self.worst
        return [*(array.tolist() for array in arrays), self.failures]

    @classmethod
    def merged(cls, messages: Iterable[list[Any]]) -> Self:
        self = cls()
        for counts, bins, heights, worst, failures in messages:
            self.counts += counts
            self.histogram[np.array(bins, int)] += np.array(heights, int)
            self._keep(worst, failures)
        return self

    def _keep(self, worst: list[float], failures: list[Any]) -> None:
        self.worst = np.maximum(self.worst, worst)
        self.failures = sorted([*self.failures, *map(Failure._make, failures)])[:MOST_FAILURES]

    def summary(self) -> dict[str, Any]:
        below = self.histogram.cumsum()
        middle = np.searchsorted(below, below[-1] // 2, side="right")
        worst_error, worst_residual = self.worst.tolist()
        errors: list[float | None] = [None, None]
        if below[-1]:
            median = np.int32(middle << DROPPED_BITS).view(np.float32)
            errors = [float(np.fmin(float(median), worst_error)), worst_error]
        values = [*self.counts.tolist(), *errors, worst_residual]
        return dict(zip(COUNTS + ERRORS, values, strict=True))
