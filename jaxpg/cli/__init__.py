"""The `jaxpg` command."""

import gc
import signal
import sys
from collections.abc import Sequence

import jax
import typer

from jaxpg.cli._evaluate import evaluate, solve
from jaxpg.cli._optimize import optimize
from jaxpg.cli._options import as_command
from jaxpg.cli._output import printable
from jaxpg.cli._verify import verify
from jaxpg.io._paths import on_interrupt

BAD_INPUT = 2

app = typer.Typer(
    help="An exact, differentiable solver for finite MDPs.",
    epilog=(
        "\b\nExamples:\n"
        "  jaxpg evaluate machine.csv --policy current.csv --gamma 0.95\n"
        "  jaxpg verify\n"
        "  jaxpg solve gym:FrozenLake-v1 --gamma 0.99\n"
        "  jaxpg optimize example:gridworld --gamma 0.9 --natural\n\n"
        "Exit status: 0 fine, 1 a check failed, 2 bad input."
    ),
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (verify, evaluate, solve, optimize):
    app.command()(as_command(command))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if arguments is not None:
        return _run(arguments)
    # The process is ours. Searching its modules for garbage would take a tenth of a short run.
    gc.freeze()
    # Python would see Ctrl-C only after XLA's compilation or loop. The system acts at once.
    with on_interrupt(signal.SIG_DFL, instead_of=signal.default_int_handler):
        return _run(sys.argv[1:])


def _run(arguments: Sequence[str]) -> int:
    try:
        return app(list(arguments) or ["--help"], prog_name="jaxpg", standalone_mode=False) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except (ValueError, ImportError) as error:
        message = str(error)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = "out of memory; use a smaller model or --chunk, or --dtype float32."
    print(f"jaxpg: error: {printable(message)}", file=sys.stderr)
    return BAD_INPUT
