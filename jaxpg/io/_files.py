"""Reading and writing model files, in the format that the suffix names."""

import os
import warnings
from typing import Any

from jaxpg.io import _edge_lists, _npz
from jaxpg.io._delimited import SUFFIXES
from jaxpg.io._edge_lists import Findings
from jaxpg.io._paths import as_path, check_suffix, replacing
from jaxpg.models._checks import is_traced
from jaxpg.models._model import Model

OPTIONS = {".npz": _npz.OPTIONS} | dict.fromkeys(SUFFIXES, _edge_lists.OPTIONS)


def load(path: str | os.PathLike[str], **options: Any) -> Model:
    """The model in a file. One that `save` wrote comes back as it was.

    In any other file, states that absorb and pay nothing are marked terminal.

    Args:
        path: a table (`.csv`, `.tsv` or `.txt`) with a row for each transition, or with the names
            of states on its rows and columns; or an `.npz` file with arrays named like the
            arguments of `MDP`, in any letter case.
        options: for either, `initial` and `terminal`, by the file's names or numbers, and
            `terminal_rewards`, as for `MDP`. Terminal states add to those of the file. For a
            table: the names of the columns `state`, `action`, `next_state`, `probability`, `reward`
            or `cost`, and `done`; `normalize`, for rounded probabilities, counts or a line for each
            observed step; `outcome`, to choose among the models in a column idoutcome; `decimal`,
            the mark in numbers like 1,500; and `sparse`, which is otherwise chosen by size. For
            `.npz`: `transitions`, `rewards`, `initial`, `mask` and `terminal`, each the name of
            another array or the value itself.

    Raises:
        ValueError: if the file is damaged, too large for memory or not a valid model.
        OSError: if it cannot be opened.

    Warns:
        UserWarning: if a table's state has no rows and is not in `terminal`, or may be misspelt.
    """
    mdp, findings = read_model(path, **options)
    for note in findings.notes:
        warnings.warn(f"{path}: {note}.", stacklevel=2)
    return mdp


def read_model(path: str | os.PathLike[str], **options: Any) -> tuple[Model, Findings]:
    path = as_path(path)
    known = OPTIONS[suffix := check_suffix(path, OPTIONS)]
    options = {name: value for name, value in options.items() if value is not None}
    if unknown := sorted(options.keys() - known):
        raise ValueError(
            f"{unknown[0]} is not an option for {suffix} files; they take {', '.join(known)}."
        )
    if suffix == ".npz":
        return _npz.read_npz(path, **options), Findings()
    return _edge_lists.read_table(path, **options)


def save(path: str | os.PathLike[str], mdp: Model) -> None:
    """Write one model to an `.npz` file. If that fails, any earlier file there is untouched."""
    path = as_path(path)
    if path.suffix.lower() in SUFFIXES:
        raise ValueError(f"{path} could not hold the start and terminal states; use .npz.")
    check_suffix(path, [".npz"])
    if not isinstance(mdp, Model):
        raise ValueError(f"mdp is a {type(mdp).__name__}; give an MDP or a SparseMDP.")
    if is_traced(mdp):
        raise ValueError("mdp is traced; return it from jit or vmap, then save it.")
    if mdp.rewards.ndim != 2:
        raise ValueError(f"mdp is a batch of shape {mdp.rewards.shape[:-2]}; save each member.")
    with replacing(path) as file:
        _npz.write_npz(file, mdp)
