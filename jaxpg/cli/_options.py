"""The argument and flags that the commands share, and checks of the files that they will write."""

import inspect
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import jax
from typer import Argument, BadParameter, Option

from jaxpg.io._edge_lists import Findings
from jaxpg.plot import _figures

SUFFIXES = {"output": (".csv", ".tsv", ".npz"), "plot": _figures.SUFFIXES}
INPUT_FLAGS = ("model", "policy", "initial", "terminal")


def flag(help: str, metavar: str | None = None, *, default: Any = None, **settings: Any) -> Any:
    return Option(default, metavar=metavar, help=help, **settings)


def count(
    least: int, help: str, metavar: str = "N", most: int = 2**31 - 1, default: int | None = None
) -> Any:
    """A whole number. Typer's own bounds would crowd the help."""
    return flag(help, metavar, default=default, callback=lambda x: check_range(least, most, x))


def check_range(least: int, most: int, value: int | None) -> int | None:
    if value is not None and not least <= value <= most:
        raise BadParameter(f"{value} is not from {least} to {most:,}.")
    return value


@dataclass
class Flags:
    """Those of every command. A subclass adds its own, which come first in the help."""

    model: str | None = Argument(
        None, metavar="MODEL", help="A .csv or .npz, gym:ID or example:NAME; or else random."
    )
    gamma: float | None = flag("The discount; 1 gives the total reward.", "G")
    average: bool = Option(False, "--average", help="The long-run reward per step.")
    horizon: int | None = count(1, "The reward of the first T steps.", "T")
    entropy: float | None = flag("Add TAU times the entropy to each reward.", "TAU")
    initial: str | None = flag("A state, a=0.7,b=0.3, a file, or an array of the .npz.", "START")
    terminal: str | None = flag(
        "States like 3,7 or won,lost, a file, or an array of the .npz.", "STATES"
    )
    terminal_rewards: Literal["paid", "ignored"] | None = flag(
        "Whether a terminal state's own reward is paid, once."
    )
    state: str | None = flag("The table's column of states.", "COLUMN")
    action: str | None = flag("Its column of actions.", "COLUMN")
    next_state: str | None = Option(
        None, "--next-state", "--next_state", metavar="COLUMN", help="Its column of next states."
    )
    probability: str | None = flag("Its column of probabilities.", "COLUMN")
    reward: str | None = flag("Its column of rewards, to maximise.", "COLUMN")
    cost: str | None = flag("Its column of costs, to minimise.", "COLUMN")
    done: str | None = flag("Its column of steps that end an episode.", "COLUMN")
    normalize: bool | None = Option(
        None, "--normalize", help="It has rounded probabilities, counts or observed steps."
    )
    outcome: str | None = flag("Which of its models to take, by idoutcome.", "ID")
    decimal: str | None = flag("Its decimal mark, where 1,250 is unclear.", "MARK")
    transitions: str | None = flag("The .npz file's array of transitions.", "NAME")
    rewards: str | None = flag("Its array of rewards.", "NAME")
    mask: str | None = flag("Its array of allowed actions.", "NAME")
    states: int | None = count(1, "States of a random MDP; by default 16.")
    actions: int | None = count(1, "Actions of a random MDP; by default 4.")
    branching: int | None = count(1, "Successors of an action; by default all.")
    seed: int = count(0, "Fixes all that is random.", most=2**32 - 1, default=0)
    storage: Literal["dense", "sparse"] | None = flag("By default sparse for large models.")
    dtype: Literal["float32", "float64"] | None = flag("By default float64 if the device has it.")
    plot: str | None = flag("Draw the result in a .png, .svg or .pdf file.", "FILE")
    json: bool = Option(False, "--json", help="Print one JSON object.")
    findings: Findings = field(default=Findings(), init=False)  # set when a table is read

    def prepare(self) -> None:
        """Check the files to be written, and settle the dtype. This is the first use of JAX."""
        for name in SUFFIXES:
            path = getattr(self, name, None)
            if path is not None and (problem := _why_unwritable(name, vars(self))):
                raise ValueError(f"--{name} is {path!r}, which {problem}.")
        if self.plot:
            import_module("jaxpg.plot._matplotlib")  # without matplotlib, it says what to install
        has_float64 = (platform := jax.default_backend()) in ("cpu", "gpu")
        if self.dtype == "float64" and not has_float64:
            raise ValueError(f"a {platform} has no float64; use --dtype float32.")
        self.dtype = self.dtype or ("float64" if has_float64 else "float32")


@dataclass
class ResultFlags(Flags):
    """Those of a command that reports on one model."""

    output: str | None = flag("Write every result to a .csv, .tsv or .npz file.", "FILE")
    grid: str | None = flag("For --plot, lay the states out on a grid, like 4x12.", "ROWSxCOLUMNS")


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


def _why_unwritable(name: str, flags: Mapping[str, Any]) -> str | None:
    path, (*first, last) = Path(flags[name]).expanduser(), SUFFIXES[name]
    if path.is_dir():
        return "is a folder; give the name of a file"
    if path.suffix.lower() not in SUFFIXES[name]:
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
