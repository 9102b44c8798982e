"""NumPy's files, read without pickle, and sized from their headers before they are unpacked."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from jaxpg.io._memory import BYTES_PER_ENTRY, check_fits

_LISTED = 20


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Archive:
    """The arrays in an `.npz` file, or the only one in an `.npy` file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._single = path.suffix.lower() == ".npy"
        names = [path.stem]
        if not self._single:
            with self._opened() as file, zipfile.ZipFile(file) as zipped:
                for entry in zipped.infolist():
                    zipped.open(entry).close()  # a damaged name would otherwise hide an array
                names = [name[:-4] for name in zipped.namelist() if name.endswith(".npy")]
        # Zipping on macOS adds a folder of attributes under the same suffixes.
        self.headers = {name: self._header(name) for name in names if "__MACOSX" not in name}

    def find(self, name: str) -> str | None:
        """The file's own spelling of `name`, if it has such an array."""
        if name in self.headers:
            return name
        alike = [own for own in self.headers if own.casefold() == name.casefold()]
        if len(alike) > 1:
            raise ValueError(f"{self.path} holds both {alike[0]!r} and {alike[1]!r}; name one.")
        return alike[0] if alike else None

    def require(self, name: str, remedy: str) -> str:
        if (own := self.find(name)) is None:
            raise ValueError(f"{self.path} has no array {name!r}; {self.contents()}. {remedy}.")
        return own

    def contents(self) -> str:
        listed = [f"{name!r} {list(header.shape)}" for name, header in self.headers.items()]
        more = f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else ""
        return f"it holds {', '.join(listed[:_LISTED]) or 'no arrays'}{more}"

    def read(self, *names: str) -> list[np.ndarray]:
        for name in names:
            if (dtype := self.headers[name].dtype).kind not in "biuf":
                held = "pickled objects, which are never loaded" if dtype.hasobject else dtype
                raise ValueError(f"{self.path}: {name!r} holds {held}; save it as real numbers.")
        entries = sum(math.prod(self.headers[name].shape) for name in names)
        check_fits(f"Reading {self.path}", entries * BYTES_PER_ENTRY, "use a smaller model")
        return [self._array(name) for name in names]

    def _header(self, name: str) -> Header:
        with self._opened(name) as member:
            short = npy.read_magic(member) == (1, 0)
            read = npy.read_array_header_1_0 if short else npy.read_array_header_2_0
            shape, _, dtype = read(member)
        return Header(shape, dtype)

    def _array(self, name: str) -> np.ndarray:
        with self._opened(name) as member:
            array = npy.read_array(member, allow_pickle=False)
            if member.read(1):
                raise ValueError("an array is longer than its header says")
        return array

    @contextmanager
    def _opened(self, name: str | None = None) -> Iterator[IO[bytes]]:
        """The bytes of one array, or of the whole file."""
        with self.path.open("rb") as file:
            try:
                if self._single or name is None:
                    yield file
                else:
                    with zipfile.ZipFile(file) as zipped, zipped.open(f"{name}.npy") as member:
                        yield member
            except MemoryError:
                raise
            except Exception as error:  # zipfile and NumPy raise many kinds for damaged bytes
                cause = error if self.path.stat().st_size else "it is empty"
                raise ValueError(
                    f"{self.path} is damaged, cut short or not an {self.path.suffix} file "
                    f"({cause}); copy it again, or write it with "
                    f"numpy.{'save' if self._single else 'savez'}."
                ) from None
