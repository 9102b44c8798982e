"""The names of files, and writing one so that a failure or Ctrl-C leaves the old one untouched."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path is a {type(path).__name__}; give the name of the file first.")
    return Path(path).expanduser()


def check_suffix(path: Path, known: Collection[str]) -> str:
    """The suffix in lower case, which must be a known one."""
    if (suffix := path.suffix.lower()) not in known:
        raise ValueError(f"{path} is not a known kind of file; use {' or '.join(known)}.")
    return suffix


@contextmanager
def prefix_errors(path: Any) -> Iterator[None]:
    """Put the name of a file in front of any complaint about what it holds."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is complete."""
    target = path.resolve()
    draft = target.with_name(f".jaxpg-{secrets.token_hex(8)}.tmp")

    def remove_and_stop(*_: object) -> None:
        draft.unlink(missing_ok=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)

    # Where Ctrl-C ends the process outright, no `finally` runs.
    with on_interrupt(remove_and_stop, instead_of=signal.SIG_DFL):
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def on_interrupt(handler: Any, *, instead_of: Any) -> Iterator[None]:
    """Let `handler` take Ctrl-C for a while, but only if `instead_of` has it now."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) != instead_of:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, instead_of)
