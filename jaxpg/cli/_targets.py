"""The files that a command will write, checked before it does any work."""

import os
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from jaxpg.plot import _figures

SUFFIXES = {"output": (".csv", ".tsv", ".npz"), "plot": _figures.SUFFIXES}
INPUT_FLAGS = ("model", "policy", "initial", "terminal")


def check_targets(flags: Mapping[str, Any]) -> None:
    for flag in SUFFIXES:
        if flags.get(flag) is not None:
            path = Path(flags[flag]).expanduser()
            if problem := _wrong_kind(path, flag) or _is_input(path, flags) or _unwritable(path):
                raise ValueError(f"--{flag} is {flags[flag]!r}, which {problem}.")
    if flags["plot"]:
        import_module("jaxpg.plot._matplotlib")  # without matplotlib, it says what to install


def _wrong_kind(path: Path, flag: str) -> str | None:
    *first, last = SUFFIXES[flag]
    if path.is_dir():
        return "is a folder; give the name of a file"
    if path.suffix.lower() not in SUFFIXES[flag]:
        return f"is not a known kind of file; end its name in {', '.join(first)} or {last}"
    return None


def _is_input(path: Path, flags: Mapping[str, Any]) -> str | None:
    for flag in INPUT_FLAGS if path.exists() else ():
        text = os.path.expanduser(flags.get(flag) or "")
        # An array in an archive is given as FILE.npz:NAME.
        if any(os.path.exists(x) and path.samefile(x) for x in (text, text.rpartition(":")[0])):
            source = "MODEL" if flag == "model" else f"--{flag}"
            return f"would overwrite {source}; choose another name"
    return None


def _unwritable(path: Path) -> str | None:
    if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
        return "cannot be replaced; choose another name"
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        return f"cannot be written in {path.parent} ({error.strerror}); choose another folder"
    return None
