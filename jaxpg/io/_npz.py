"""Models as `.npz` files, whose arrays are the arguments of `MDP` or of `SparseMDP`.

Sparse transitions are `[S, A, K]`. Where rows are too long to pad, successor S + h is tail h.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxpg.io._archive import Archive
from jaxpg.io._assembly import with_absorbing_terminal
from jaxpg.io._labels import Labels, named_ends, named_start
from jaxpg.io._paths import prefix_errors
from jaxpg.models._arguments import terminal_flags
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Model
from jaxpg.models._packing import StoredTails, checked_successors
from jaxpg.models._sparse import SparseMDP

# Version 2 adds sparse models, names and costs. A model with none of them is written as version 1.
VERSION = 2
VERSION_NAME = "jaxpg_format"
DENSE, OPTIONAL = ("transitions",), ("initial", "mask", "terminal")
OPTIONS = (*DENSE, "rewards", *OPTIONAL, "terminal_rewards")
_WHOLE = ("successors", "tail_sizes", "tail_successors")  # which a model keeps as floats
LABELS, _LABELLED = "labels", ("state_names", "action_names", "costs")
_BY_STATE = {"initial": named_start, "terminal": named_ends}
SPARSE = ("successors", "probabilities")
TAILS = ("tail_sizes", "tail_successors", "tail_probabilities", "tail_rewards")


def write_npz(file: BinaryIO, mdp: Model) -> None:
    arrays: dict[str, Any] = {"transitions": mdp.transitions} if isinstance(mdp, MDP) else {}
    if isinstance(mdp, SparseMDP):
        stored = (mdp._successors, mdp._probabilities, *(mdp._tails or ()))
        for name, array in zip(SPARSE + TAILS, stored, strict=False):
            arrays[name] = np.asarray(array, np.int32 if name in _WHOLE else None)
    arrays |= {name: getattr(mdp, name) for name in ("rewards", *OPTIONAL)}
    if mdp.transition_rewards is not None:
        arrays |= {"rewards": mdp.transition_rewards, "expected_rewards": mdp.rewards}
    labels, version = {name: getattr(mdp, name) for name in _LABELLED}, 1
    if isinstance(mdp, SparseMDP) or any(labels.values()):
        # As JSON, since an array of text would pad every name to the longest.
        arrays[LABELS], version = np.frombuffer(json.dumps(labels).encode(), np.uint8), 2
    np.savez_compressed(file, allow_pickle=False, **{VERSION_NAME: version} | arrays)


def read_npz(path: Path, terminal_rewards: Any = None, **options: Any) -> Model:
    archive = Archive(path)
    version = _known_version(archive)
    labels = _labels(archive) if version > 1 else {}
    states = labels.get("state_names")
    values = {x: given for x, given in options.items() if not _is_array(archive, x, given, states)}
    names = _array_names(archive, options, values)
    arrays = dict(zip(names, archive.read(*names.values()), strict=True))
    with prefix_errors(path):
        mdp = _build(arrays, values | labels | {"terminal_rewards": terminal_rewards})
    if not version:
        return with_absorbing_terminal(mdp)
    if "expected_rewards" in archive.headers:
        (arrays["rewards"],) = archive.read("expected_rewards")
    return mdp if options else _bit_for_bit(mdp, arrays)


def _known_version(archive: Archive) -> int:
    """The version that `save` wrote, or 0. One that this code cannot read is an error."""
    if VERSION_NAME not in archive.headers:
        return 0
    (version,) = archive.read(VERSION_NAME)
    if version.shape or version.dtype.kind not in "iu" or version < 1:
        raise ValueError(f"{archive.path}: {VERSION_NAME} is not a version; save the model again.")
    if version > VERSION:
        raise ValueError(
            f"{archive.path} has format version {version}, but this jaxpg reads up to version "
            f"{VERSION}; upgrade jaxpg."
        )
    for name in (*_layout(archive), "rewards", *OPTIONAL, *[LABELS] * int(version > 1)):
        archive.require(name, "It is incomplete, so save the model again")
    return int(version)


def _layout(archive: Archive) -> tuple[str, ...]:
    """The arrays that hold the transitions."""
    if archive.find("transitions") or not archive.find("successors"):
        return DENSE
    return SPARSE + TAILS * any(name in archive.headers for name in TAILS)


def _labels(archive: Archive) -> dict[str, Any]:
    (text,) = archive.read(LABELS)
    try:
        labels = json.loads(text.tobytes())
        return {name: labels[name] for name in _LABELLED}
    except (KeyError, RecursionError, TypeError, ValueError):
        raise ValueError(f"{archive.path}: its labels are damaged; save the model again.") from None


def _is_array(archive: Archive, argument: str, given: Any, states: Any) -> bool:
    """Text names an array. Where it may name a state, the array must exist and the state not."""
    if isinstance(given, str) and states and argument in _BY_STATE:
        return bool(archive.find(given)) and given not in states
    return isinstance(given, str)


def _array_names(archive: Archive, options: dict[str, Any], values: dict) -> dict[str, str]:
    """For each argument that the file supplies, the name of its array. Others are in `values`."""
    names, required = {}, (*(DENSE if "transitions" in options else _layout(archive)), "rewards")
    for argument in required + OPTIONAL:
        if argument not in values and (argument in options or argument in required):
            remedy = f"Choose one with {argument}='NAME', or --{argument} NAME in a command"
            remedy = remedy if argument in OPTIONS else "A sparse model needs it"
            names[argument] = archive.require(options.get(argument) or argument, remedy)
        elif (argument not in values or argument == "terminal") and (own := archive.find(argument)):
            names[argument] = own
    return names


def _build(arrays: dict[str, Any], values: dict[str, Any]) -> Model:
    arguments, names = arrays | values, values.get("state_names")
    shape = np.shape(arguments["transitions" if "transitions" in arguments else "successors"])
    if shape and all(shape):  # or else the constructor refuses it
        states = Labels("state", names, len(names) if names else shape[0])
        for argument, convert in _BY_STATE.items():
            if argument in values and (names or callable(values[argument])):
                arguments[argument] = convert(values[argument], states)
        if "terminal" in arrays and "terminal" in values:
            saved, added = (
                terminal_flags(x["terminal"], (), shape[0]) for x in (arrays, arguments)
            )
            arguments["terminal"] = saved | added
    return MDP(**arguments) if "transitions" in arguments else _sparse_model(**arguments)


def _bit_for_bit(mdp: Model, saved: dict[str, np.ndarray]) -> Model:
    """Undo the rounding of the constructor, which rescales rows and sums rewards in its own way."""
    for name in saved.keys() & {"transitions", "probabilities", "rewards", "initial"}:
        member = "_probabilities" if name == "probabilities" else name
        old, new = saved[name], np.asarray(getattr(mdp, member))
        if (old.shape, old.dtype) != (new.shape, new.dtype) or np.array_equal(old, new):
            continue
        if abs(old - new).max() <= 64 * np.finfo(new.dtype).eps * abs(new).max():
            vars(mdp)[member] = jnp.asarray(old)
    return mdp


def _sparse_model(successors: np.ndarray, probabilities: np.ndarray, **arguments: Any) -> SparseMDP:
    if TAILS[0] not in arguments:
        return SparseMDP(successors, probabilities, **arguments)
    sizes, ends, shares, rewards = (arguments.pop(name) for name in TAILS)
    states = len(np.atleast_1d(successors))
    is_tail = (successors >= states) & (successors < states + sizes.size)
    checked, _ = checked_successors(np.where(is_tail, 0, successors), probabilities, batched=False)
    if not _are_sound(sizes, ends, shares, rewards, states):
        raise ValueError("the tails of its long rows are damaged; save the model again.")
    tails = StoredTails.of(states, sizes, ends, shares, rewards)
    successors = np.where(is_tail, successors, checked)
    return SparseMDP._make(successors, tails, probabilities, **arguments)


def _are_sound(
    sizes: np.ndarray, ends: np.ndarray, shares: np.ndarray, rewards: np.ndarray, states: int
) -> bool:
    kinds = "".join(array.dtype.kind for array in (sizes, ends, shares, rewards))
    if kinds != "iiff" or sizes.ndim != 1 or not sizes.size or sizes.min() < 1:
        return False
    if not ends.shape == shares.shape == rewards.shape == (sum(sizes.tolist()),):
        return False
    masses = np.add.reduceat(shares, np.cumsum(sizes) - sizes)
    possible = (ends >= 0) & (ends < states) & (shares >= 0) & np.isfinite(rewards)
    return bool(possible.all() and ((masses > 0) & np.isfinite(masses)).all())
