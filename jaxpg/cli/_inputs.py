"""From MODEL and the flags to a model and criteria, and the memory that they need."""

import math
import re
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpg import examples
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.cli import _named as named
from jaxpg.cli._options import Flags
from jaxpg.criteria import Average, Discounted, Horizon, Total
from jaxpg.io._archive import Archive
from jaxpg.io._columns import HEADINGS
from jaxpg.io._delimited import SUFFIXES
from jaxpg.io._files import read_model
from jaxpg.io._gymnasium import from_gymnasium
from jaxpg.io._labels import states_of
from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits
from jaxpg.io._npz import LABELS
from jaxpg.models._model import DENSE_STATES, Model, suits_dense_solvers
from jaxpg.models._random import random_mdp, random_sparse_mdp

DEFAULT_GAMMA = 0.99
SIZE_FLAGS = ("states", "actions", "branching")
NPZ_FLAGS = ("transitions", "rewards", "mask")
TABLE_FLAGS = (*HEADINGS, "outcome", "decimal", "normalize")
FILE_FLAGS = ("initial", "terminal", "terminal_rewards", *NPZ_FLAGS, *TABLE_FLAGS)
SOLVER_VECTORS = 60  # vectors of length S that iteration on a sparse model keeps
READERS = {"initial": named.chosen_start, "terminal": named.chosen_ends}
EXAMPLES = [name for name in examples.__all__ if not name.endswith("_features")]


class RandomModels(NamedTuple):
    num_states: int
    num_actions: int
    branching: int | None
    sparse: bool = False

    def draw(self, key: Array, criterion: Criterion) -> Model:
        """Under `Total` the last state is terminal, since otherwise every total is infinite."""
        states, branching = self.num_states, self.branching or self.num_states
        draw = random_sparse_mdp if self.sparse else random_mdp
        mdp = draw(key, states, self.num_actions, branching=branching)
        if criterion._episodic:
            return mdp.replace(terminal=np.arange(states) == states - 1, terminal_rewards="ignored")
        return mdp

    def _is_solved_densely(self) -> bool:
        return not self.sparse or suits_dense_solvers(self.num_states, self.num_actions)


def member_keys(seed: Any, member: Any) -> Array:
    """The keys of a member's model and policy, which depend on nothing else about the batch."""
    return jax.random.split(jax.random.fold_in(jax.random.key(jnp.uint32(seed)), member))


def chosen_criteria(flags: Flags) -> list[Criterion]:
    gamma, entropy = flags.gamma, flags.entropy
    if gamma is not None and not 0 <= gamma <= 1:
        raise ValueError(f"--gamma is {gamma}; give a number from 0 to 1.")
    if entropy is not None and not 0 <= entropy < math.inf:
        raise ValueError(f"--entropy is {entropy}; give a finite number of at least 0.")
    criteria: list[Criterion] = []
    if flags.horizon:
        criteria.append(Horizon(flags.horizon, 1.0 if gamma is None else gamma, entropy))
    elif gamma is not None:
        criteria.append(Total(entropy) if gamma == 1 else Discounted(gamma, entropy))
    return criteria + [Average(entropy)] * flags.average


def chosen_models(flags: Flags) -> Model | RandomModels:
    if flags.model is not None:
        _refuse_flags(flags, SIZE_FLAGS, "is for random MDPs, so it cannot go with a MODEL")
        return _named_model(flags.model, flags)
    _refuse_flags(flags, FILE_FLAGS, "needs a MODEL")
    states, branching = flags.states or 16, flags.branching
    if (branching or 0) > states:
        raise ValueError(f"--branching is {branching}; give at most --states, {states}.")
    storage = flags.storage or ("sparse" if branching and states > DENSE_STATES else "dense")
    return RandomModels(states, flags.actions or 4, branching, storage == "sparse")


def one_problem(flags: Flags) -> tuple[Model, Criterion]:
    """What a command that takes one model and one criterion works on."""
    if len(criteria := chosen_criteria(flags)) > 1:
        raise ValueError("--average cannot go with --gamma or --horizon; choose one criterion.")
    mdp = chosen_models(flags)
    if not criteria and isinstance(mdp, Model) and pays_nothing(flags):
        criteria = [Total() if np.any(mdp.terminal) else Average()]
    (criterion,) = criteria or [Discounted(DEFAULT_GAMMA, flags.entropy)]
    check_room(mdp, model_bytes(mdp, flags) + policy_bytes(mdp, criterion, flags))
    if isinstance(mdp, RandomModels):
        mdp = mdp.draw(member_keys(flags.seed, 0)[0], criterion)
    return mdp, criterion


def pays_nothing(flags: Flags) -> bool:
    """Whether the model is a table without rewards, so that only the occupancy says anything."""
    return not (flags.findings.has_rewards or flags.entropy)


def model_bytes(models: Model | RandomModels, flags: Flags) -> int:
    """Roughly the memory that one model takes while it is drawn or differentiated."""
    pairs = models.num_states * models.num_actions
    entries = 5 * pairs * models.num_states * models._is_solved_densely()
    if isinstance(models, RandomModels):
        entries += 8 * pairs * (models.branching or models.num_states) * models.sparse
    elif not entries:
        entries = 4 * sum(leaf.size for leaf in jax.tree.leaves(models))
    return entries * np.dtype(flags.dtype).itemsize


def policy_bytes(models: Model | RandomModels, criterion: Criterion, flags: Flags) -> int:
    """Roughly the further memory for each policy that is evaluated on it."""
    states, itemsize = models.num_states, np.dtype(flags.dtype).itemsize
    tables = 12 * states * models.num_actions * (time_steps(criterion) or 1)
    if models._is_solved_densely():
        return (6 * states**2 + tables) * itemsize
    return model_bytes(models, flags) // 2 + (SOLVER_VECTORS * states + tables) * itemsize


def check_room(
    models: Model | RandomModels, needed: int, remedy: str = "a smaller problem"
) -> None:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    what = f"This run on {models.num_states:,} states and {models.num_actions:,} actions"
    if isinstance(models, RandomModels) and not models.branching:
        remedy += ", or --branching to make the model sparse" * (models.num_states > DENSE_STATES)
    check_fits(what, needed, f"use {remedy}", limit=limit)


def _named_model(name: str, flags: Flags) -> Model:
    """The model. What else a table shows goes into `flags.findings`."""
    source, _, rest = name.partition(":")
    # Which rows count depends on these states, so the reader of a file must look them up itself.
    states = {
        flag: partial(READERS[flag], text) for flag, text in given(flags, READERS).items() if text
    }
    if source in ("gym", "example"):
        _refuse_flags(flags, NPZ_FLAGS + TABLE_FLAGS, f"is for files, but {name} is not a file")
        mdp = _environment(rest, flags) if source == "gym" else _example(rest, flags)
        changes = {flag: read(states_of(mdp)) for flag, read in states.items()}
        if "terminal" in changes:
            ends = np.isin(range(mdp.num_states), changes["terminal"]) | np.asarray(mdp.terminal)
            changes |= {"terminal": ends, "terminal_rewards": flags.terminal_rewards}
        mdp = mdp.replace(**changes) if changes else mdp
    else:
        options = states | _file_options(name, flags) | {"terminal_rewards": flags.terminal_rewards}
        mdp, flags.findings = read_model(name, **options)
    if mdp.rewards.dtype != flags.dtype:
        mdp = jax.tree.map(lambda leaf: leaf.astype(flags.dtype), mdp).replace()
    if flags.storage == "dense":
        entries = mdp.rewards.size * mdp.num_states
        check_fits("--storage dense", entries * BYTES_PER_ENTRY, "leave the model sparse")
        return mdp.to_dense()
    return mdp.to_sparse() if flags.storage else mdp


def _environment(name: str, flags: Flags) -> Model:
    # Gymnasium warns of an outdated id, and then raises an error that says the same.
    with warnings.catch_warnings(action="ignore"):
        return from_gymnasium(name, terminal_rewards=flags.terminal_rewards or "ignored")


def _file_options(name: str, flags: Flags) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.suffix.lower() in SUFFIXES:
        _refuse_flags(flags, NPZ_FLAGS, "is for an .npz; a table takes --reward and the like")
        sparse = flags.storage and flags.storage == "sparse"
        return given(flags, TABLE_FLAGS) | {"sparse": sparse}
    if path.suffix.lower() == ".npz":
        _refuse_flags(flags, TABLE_FLAGS, "is for a table; an .npz takes --rewards and the like")
        archive = Archive(path)
        arrays = [flag for flag, x in given(flags, READERS).items() if x and _is_array(x, archive)]
        return given(flags, (*NPZ_FLAGS, *arrays))
    named.refuse_workbook("MODEL", name)
    raise ValueError(f"MODEL is {name!r}; give a .csv, .tsv or .npz file, gym:ID or example:NAME.")


def _is_array(text: str, archive: Archive) -> bool:
    """Whether `text` names an array, or can be nothing else."""
    if named.is_file(text) or named.whole_numbers(text):
        return False
    return bool(archive.find(text)) or not (LABELS in archive.headers or named.pairs(text))


def _example(name: str, flags: Flags) -> Model:
    if not flags.terminal:
        _refuse_flags(
            flags, ["terminal_rewards"], "needs --terminal, as an example has none to pay"
        )
    for known in EXAMPLES:
        if simplified(known) == simplified(name):
            return getattr(examples, known)()
    raise ValueError(f"there is no example {name!r}; choose from {', '.join(EXAMPLES)}.")


def simplified(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def given(flags: Flags, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names}


def _refuse_flags(flags: Flags, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(flags, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")
