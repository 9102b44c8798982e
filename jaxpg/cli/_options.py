"""The argument and flags that the commands share, and checks of the files that they will write."""

import inspect
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
from typer import Argument, BadParameter, Option

from jaxpg.io._edge_lists import Findings
from jaxpg.plot import _figures

SUFFIXES = {"output": (".csv", ".tsv", ".npz"), "plot": _figures.SUFFIXES}
INPUT_FLAGS = ("model", "policy", "initial", "terminal")


def count(least: int, help: str, metavar: str = "N", most: int = 2**31 - 1) -> Any:
    """A whole number. Typer's own bounds would crowd the help."""
    return Option(metavar=metavar, help=help, callback=lambda x: check_range(least, most, x))


def check_range(least: int, most: int, value: int | None) -> int | None:
    if value is not None and not least <= value <= most:
        raise BadParameter(f"{value} is not from {least} to {most:,}.")
    return value


def _text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


@dataclass
class Flags:
    """Those of every command. A subclass adds its own, which come first in the help."""

    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A .csv or .npz, gym:ID or example:NAME; or else random."),
    ] = None
    gamma: Annotated[
        float | None, Option(metavar="G", help="The discount; 1 gives the total reward.")
    ] = None
    average: Annotated[bool, Option("--average", help="The long-run reward per step.")] = False
    horizon: Annotated[int | None, count(1, "The reward of the first T steps.", "T")] = None
    entropy: Annotated[
        float | None, Option(metavar="TAU", help="Add TAU times the entropy to each reward.")
    ] = None
    initial: Annotated[
        str | None, _text("START", "A state, a=0.7,b=0.3, a file, or an array of the .npz.")
    ] = None
    terminal: Annotated[
        str | None, _text("STATES", "States like 3,7 or won,lost, a file, or an array of the .npz.")
    ] = None
    terminal_rewards: Annotated[
        Literal["paid", "ignored"] | None,
        Option(help="Whether a terminal state's own reward is paid, once."),
    ] = None
    state: Annotated[str | None, _text("COLUMN", "The table's column of states.")] = None
    action: Annotated[str | None, _text("COLUMN", "Its column of actions.")] = None
    next_state: Annotated[
        str | None, _text("COLUMN", "Its column of next states.", "--next-state", "--next_state")
    ] = None
    probability: Annotated[str | None, _text("COLUMN", "Its column of probabilities.")] = None
    reward: Annotated[str | None, _text("COLUMN", "Its column of rewards, to maximise.")] = None
    cost: Annotated[str | None, _text("COLUMN", "Its column of costs, to minimise.")] = None
    done: Annotated[str | None, _text("COLUMN", "Its column of steps that end an episode.")] = None
    normalize: Annotated[
        bool | None,
        Option("--normalize", help="It has rounded probabilities, counts or observed steps."),
    ] = None
    outcome: Annotated[str | None, _text("ID", "Which of its models to take, by idoutcome.")] = None
    decimal: Annotated[str | None, _text("MARK", "Its decimal mark, where 1,250 is unclear.")] = (
        None
    )
    transitions: Annotated[str | None, _text("NAME", "The .npz file's array of transitions.")] = (
        None
    )
    rewards: Annotated[str | None, _text("NAME", "Its array of rewards.")] = None
    mask: Annotated[str | None, _text("NAME", "Its array of allowed actions.")] = None
    states: Annotated[int | None, count(1, "States of a random MDP; by default 16.")] = None
    actions: Annotated[int | None, count(1, "Actions of a random MDP; by default 4.")] = None
    branching: Annotated[int | None, count(1, "Successors of an action; by default all.")] = None
    seed: Annotated[int, count(0, "Fixes all that is random.", most=2**32 - 1)] = 0
    storage: Annotated[
        Literal["dense", "sparse"] | None, Option(help="By default sparse for large models.")
    ] = None
    dtype: Annotated[
        Literal["float32", "float64"] | None,
        Option(help="By default float64 if the device has it."),
    ] = None
    plot: Annotated[str | None, _text("FILE", "Draw the result in a .png, .svg or .pdf file.")] = (
        None
    )
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False
    findings: Findings = field(default=Findings(), init=False)  # set when a table is read

    def prepare(self) -> None:
        """Check the files to be written, and settle the dtype. This is the first use of JAX."""
        for flag in SUFFIXES:
            name = getattr(self, flag, None)
            if name is not None and (problem := _why_unwritable(flag, vars(self))):
                raise ValueError(f"--{flag} is {name!r}, which {problem}.")
        if self.plot:
            import_module("jaxpg.plot._matplotlib")  # without matplotlib, it says what to install
        has_float64 = (platform := jax.default_backend()) in ("cpu", "gpu")
        if self.dtype == "float64" and not has_float64:
            raise ValueError(f"a {platform} has no float64; use --dtype float32.")
        self.dtype = self.dtype or ("float64" if has_float64 else "float32")


@dataclass
class ResultFlags(Flags):
    """Those of a command that reports on one model."""

    output: Annotated[
        str | None, _text("FILE", "Write every result to a .csv, .tsv or .npz file.")
    ] = None
    grid: Annotated[
        str | None, _text("ROWSxCOLUMNS", "For --plot, lay the states out on a grid, like 4x12.")
    ] = None


def as_command(command: Callable[[Any], int]) -> Callable[..., int]:
    """A command for Typer, from a function of one dataclass of flags."""
    kind = inspect.get_annotations(command)["flags"]
    parameters = inspect.signature(kind).parameters
    names = [name for base in kind.__mro__ for name in inspect.get_annotations(base)]

    def run(**given: Any) -> int:
        flags = kind(**given)
        flags.prepare()
        with jax.enable_x64(flags.dtype == "float64"):
            return command(flags)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    ordered = [parameters[name] for name in names if name in parameters]
    vars(run)["__signature__"] = inspect.Signature(ordered)
    return run


def _why_unwritable(flag: str, flags: Mapping[str, Any]) -> str | None:
    path, (*first, last) = Path(flags[flag]).expanduser(), SUFFIXES[flag]
    if path.is_dir():
        return "is a folder; give the name of a file"
    if path.suffix.lower() not in SUFFIXES[flag]:
        return f"is not a known kind of file; end its name in {', '.join(first)} or {last}"
    for other in INPUT_FLAGS if path.exists() else ():
        text = os.path.expanduser(flags.get(other) or "")
        # An array in an archive is given as FILE.npz:NAME.
        if any(os.path.exists(x) and path.samefile(x) for x in (text, text.rpartition(":")[0])):
            source = "MODEL" if other == "model" else f"--{other}"
            return f"would overwrite {source}; choose another name"
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        return "cannot be replaced; choose another name"
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        return f"cannot be written in {path.parent} ({error.strerror}); choose another folder"
    return None
