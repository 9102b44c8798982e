"""From MODEL and its flags to a model."""

import re
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxpg import examples
from jaxpg.cli import _named as named
from jaxpg.cli._options import Flags
from jaxpg.io._archive import Archive
from jaxpg.io._columns import HEADINGS
from jaxpg.io._delimited import SUFFIXES
from jaxpg.io._files import read_model
from jaxpg.io._gymnasium import from_gymnasium
from jaxpg.io._labels import states_of
from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits
from jaxpg.io._npz import LABELS
from jaxpg.models._model import Model

STATE_FLAGS = ("initial", "terminal", "terminal_rewards")
NPZ_FLAGS = ("transitions", "rewards", "mask")
TABLE_FLAGS = (*HEADINGS, "outcome", "decimal", "normalize")
READERS = {"initial": named.chosen_start, "terminal": named.chosen_ends}
EXAMPLES = [name for name in examples.__all__ if not name.endswith("_features")]


def named_model(name: str, flags: Flags) -> Model:
    """The model. What else a table shows goes into `flags.findings`."""
    source, _, rest = name.partition(":")
    # Which rows count depends on these states, so the reader of a file must look them up itself.
    states = {
        flag: partial(READERS[flag], text) for flag, text in given(flags, READERS).items() if text
    }
    if source in ("gym", "example"):
        refuse_flags(flags, NPZ_FLAGS + TABLE_FLAGS, f"is for files, but {name} is not a file")
        mdp = _environment(rest, flags) if source == "gym" else _example(rest, flags)
        mdp = _with_states(mdp, states, flags.terminal_rewards)
    else:
        options = states | _file_options(name, flags) | {"terminal_rewards": flags.terminal_rewards}
        mdp, flags.findings = read_model(name, **options)
    if mdp.rewards.dtype != flags.dtype:
        mdp = jax.tree.map(lambda leaf: leaf.astype(flags.dtype), mdp).replace()
    return _stored(mdp, flags.storage)


def _with_states(mdp: Model, states: dict[str, Any], terminal_rewards: str | None) -> Model:
    changes = {flag: read(states_of(mdp)) for flag, read in states.items()}
    if "terminal" in changes:
        ends = np.isin(np.arange(mdp.num_states), changes["terminal"]) | np.asarray(mdp.terminal)
        changes |= {"terminal": ends, "terminal_rewards": terminal_rewards}
    return mdp.replace(**changes) if changes else mdp


def _file_options(name: str, flags: Flags) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.suffix.lower() in SUFFIXES:
        refuse_flags(flags, NPZ_FLAGS, "is for an .npz; a table takes --reward and the like")
        sparse = flags.storage and flags.storage == "sparse"
        return given(flags, TABLE_FLAGS) | {"sparse": sparse}
    if path.suffix.lower() == ".npz":
        refuse_flags(flags, TABLE_FLAGS, "is for a table; an .npz takes --rewards and the like")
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


def _stored(mdp: Any, storage: str | None) -> Model:
    if storage == "dense":
        entries = mdp.rewards.size * mdp.num_states
        check_fits("--storage dense", entries * BYTES_PER_ENTRY, "leave the model sparse")
        return mdp.to_dense()
    return mdp.to_sparse() if storage else mdp


def _environment(name: str, flags: Flags) -> Model:
    # Gymnasium warns of an outdated id, and then raises an error that says the same.
    with warnings.catch_warnings(action="ignore"):
        return from_gymnasium(name, terminal_rewards=flags.terminal_rewards or "ignored")


def _example(name: str, flags: Flags) -> Model:
    if not flags.terminal:
        refuse_flags(flags, ["terminal_rewards"], "needs --terminal, as an example has none to pay")
    for known in EXAMPLES:
        if simplified(known) == simplified(name):
            return getattr(examples, known)()
    raise ValueError(f"there is no example {name!r}; choose from {', '.join(EXAMPLES)}.")


def simplified(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def given(flags: Flags, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in names}


def refuse_flags(flags: Flags, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(flags, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} {reason}.")
