"""From the flags of `verify` to a batch, its chunks and its devices."""

import hashlib
import math
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import numpy as np
from typer import Option

from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.cli import _inputs as inputs
from jaxpg.cli._devices import chosen_devices, devices_option
from jaxpg.cli._inputs import RandomModels
from jaxpg.cli._options import Flags, count
from jaxpg.cli._sweep import Batch, Family
from jaxpg.criteria import Average, Discounted
from jaxpg.models._model import Model

CPU_CHUNK_BYTES = 1 << 26
ACCELERATOR_CHUNK_BYTES = 1 << 31
# Rounding depends on the size of a chunk, so that must not depend on the devices. A multiple of
# this many chunks spreads evenly over most hosts.
SPREAD = 8
HUGE = 100_000  # states, from which one check takes seconds


@dataclass
class BatchFlags(Flags):
    batch: Annotated[
        int | None, count(1, "How many to check; by default 10,000, or fewer if they are large.")
    ] = None
    policy: Annotated[Family, Option(help="The class of the random policies.")] = "softmax"
    first: Annotated[int, count(0, "The number of the first member of the batch.")] = 0
    chunk: Annotated[int | None, count(1, "How many each device holds in memory at once.")] = None
    devices: Annotated[int | None, devices_option()] = None


def chosen_batch(flags: BatchFlags) -> Batch:
    entropy, first = flags.entropy, flags.first
    criteria = inputs.chosen_criteria(flags)
    criteria = criteria or [Discounted(inputs.DEFAULT_GAMMA, entropy), Average(entropy)]
    models = inputs.chosen_models(flags)
    size = flags.batch or _default_size(models, criteria[0])
    shared, each = _bytes_needed(flags, models, criteria)
    budget = CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK_BYTES
    chunks = SPREAD * math.ceil(size / max(budget // each, 1) / SPREAD)
    chunk = flags.chunk or math.ceil(size / chunks)
    inputs.check_room(models, shared + each)
    inputs.check_room(models, shared + chunk * each, "a smaller --batch or --chunk")
    members = range(first, first + size)
    return Batch(models, flags.policy, criteria, flags.seed, members, chunk)


def devices_for(flags: BatchFlags, batch: Batch, chunks: int) -> tuple[Any, ...]:
    shared, each = _bytes_needed(flags, batch.models, batch.criteria)
    return chosen_devices(flags.devices, chunks, shared + batch.chunk * each)


def settings(flags: BatchFlags, batch: Batch) -> dict[str, Any]:
    """What hosts must agree on. A model is known by its numbers, since its path may differ."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(batch.models):
        digest.update(np.ascontiguousarray(leaf))
    is_random = isinstance(batch.models, RandomModels)
    return {
        **{f"--{name}": getattr(flags, name) for name in ("dtype", "policy", "seed", "first")},
        "the criterion": " and ".join(map(repr, batch.criteria)),
        "the model": repr(batch.models) if is_random else f"hash {digest.hexdigest()[:12]}",
        "--batch": len(batch.members),
        "--chunk": batch.chunk,
    }


def _default_size(models: Model | RandomModels, criterion: Criterion) -> int:
    """A power of ten that takes seconds, not hours."""
    states, actions, steps = models.num_states, models.num_actions, time_steps(criterion)
    work = states**2 * (actions * steps if steps else actions + states / 4)
    return 1 if states > HUGE else 10 ** min(max(int(math.log10(2e8 / work)), 1), 4)


def _bytes_needed(
    flags: BatchFlags, models: Model | RandomModels, criteria: list[Criterion]
) -> tuple[int, int]:
    """What the members of a chunk share, and what each one adds."""
    model = inputs.model_bytes(models, flags)
    policy = max(inputs.policy_bytes(models, criterion, flags) for criterion in criteria)
    return (0, model + policy) if isinstance(models, RandomModels) else (model, policy)
