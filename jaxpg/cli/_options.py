"""The argument and flags that every command takes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
from typer import Argument, BadParameter, Context, Option

from jaxpg.cli._targets import checked_targets
from jaxpg.io._edge_lists import Findings

Flags = dict[str, Any]


def count(least: int, help: str, metavar: str = "N", most: int = 2**31 - 1) -> Any:
    """A whole number. Typer's own bounds would crowd the help."""

    def check(value: int | None) -> int | None:
        if value is not None and not least <= value <= most:
            raise BadParameter(f"{value} is not from {least} to {most:,}.")
        return value

    return Option(metavar=metavar, help=help, callback=check)


def _text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


OutputFile = Annotated[
    str | None, _text("FILE", "Write every result to a .csv, .tsv or .npz file.")
]
GridShape = Annotated[
    str | None, _text("ROWSxCOLUMNS", "For --plot, lay the states out on a grid, like 4x12.")
]


def _shared(
    context: Context,
    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A .csv or .npz, gym:ID or example:NAME; or else random."),
    ] = None,
    gamma: Annotated[
        float | None, Option(metavar="G", help="The discount; 1 gives the total reward.")
    ] = None,
    average: Annotated[bool, Option("--average", help="The long-run reward per step.")] = False,
    horizon: Annotated[int | None, count(1, "The reward of the first T steps.", "T")] = None,
    entropy: Annotated[
        float | None, Option(metavar="TAU", help="Add TAU times the entropy to each reward.")
    ] = None,
    initial: Annotated[
        str | None, _text("START", "A state, a=0.7,b=0.3, a file, or an array of the .npz.")
    ] = None,
    terminal: Annotated[
        str | None, _text("STATES", "States like 3,7 or won,lost, a file, or an array of the .npz.")
    ] = None,
    terminal_rewards: Annotated[
        Literal["paid", "ignored"] | None,
        Option(help="Whether a terminal state's own reward is paid, once."),
    ] = None,
    state: Annotated[str | None, _text("COLUMN", "The table's column of states.")] = None,
    action: Annotated[str | None, _text("COLUMN", "Its column of actions.")] = None,
    next_state: Annotated[
        str | None, _text("COLUMN", "Its column of next states.", "--next-state", "--next_state")
    ] = None,
    probability: Annotated[str | None, _text("COLUMN", "Its column of probabilities.")] = None,
    reward: Annotated[str | None, _text("COLUMN", "Its column of rewards, to maximise.")] = None,
    cost: Annotated[str | None, _text("COLUMN", "Its column of costs, to minimise.")] = None,
    done: Annotated[str | None, _text("COLUMN", "Its column of steps that end an episode.")] = None,
    normalize: Annotated[
        bool | None,
        Option("--normalize", help="It has rounded probabilities, counts or observed steps."),
    ] = None,
    outcome: Annotated[
        str | None, _text("ID", "Which of its models to take, by idoutcome.")
    ] = None,
    decimal: Annotated[
        str | None, _text("MARK", "Its decimal mark, where 1,250 is unclear.")
    ] = None,
    transitions: Annotated[
        str | None, _text("NAME", "The .npz file's array of transitions.")
    ] = None,
    rewards: Annotated[str | None, _text("NAME", "Its array of rewards.")] = None,
    mask: Annotated[str | None, _text("NAME", "Its array of allowed actions.")] = None,
    states: Annotated[int | None, count(1, "States of a random MDP; by default 16.")] = None,
    actions: Annotated[int | None, count(1, "Actions of a random MDP; by default 4.")] = None,
    branching: Annotated[int | None, count(1, "Successors of an action; by default all.")] = None,
    seed: Annotated[int, count(0, "Fixes all that is random.", most=2**32 - 1)] = 0,
    storage: Annotated[
        Literal["dense", "sparse"] | None, Option(help="By default sparse for large models.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "float64"] | None,
        Option(help="By default float64 if the device has it."),
    ] = None,
    plot: Annotated[
        str | None, _text("FILE", "Draw the result in a .png, .svg or .pdf file.")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Only the signature is used."""


def with_shared_flags(command: Callable[..., int]) -> Callable[..., int]:
    """A command for Typer, from a function of all the flags and then of its own by name.

    `flags["plot"]`, like `flags["output"]`, is None or a `Path` that is known to be writable.
    """
    _, *own = inspect.signature(command).parameters.values()
    context, model, *shared = inspect.signature(_shared).parameters.values()

    def run(context: Context, **flags: Any) -> int:
        flags |= checked_targets(flags) | {"findings": Findings()}
        flags["dtype"] = _available_dtype(flags["dtype"])
        with jax.enable_x64(flags["dtype"] == "float64"):
            return command(flags, **{flag.name: flags[flag.name] for flag in own})

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    vars(run)["__signature__"] = inspect.Signature([context, model, *own, *shared])
    return run


def _available_dtype(wanted: str | None) -> str:
    platform = jax.default_backend()
    if platform in ("cpu", "gpu"):
        return wanted or "float64"
    if wanted == "float64":
        raise ValueError(f"a {platform} has no float64; use --dtype float32.")
    return "float32"
