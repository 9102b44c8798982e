"""The processes that share a run, and the few messages that they exchange."""

import json
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxpg.cli._options import Flags, count

COURIER = Path(__file__).with_name("_courier.py")
PLACE_FLAGS = ("coordinator", "processes", "process")
FAREWELL_SECONDS = 5
DAY = 24 * 3600


@dataclass
class HostFlags(Flags):
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="To span hosts: where process 0 is.")
    ] = None
    processes: Annotated[int | None, count(1, "To span hosts: how many there are.")] = None
    process: Annotated[int | None, count(0, "To span hosts: which this is, from 0.")] = None
    timeout: Annotated[int, count(1, "Seconds that hosts wait to meet.", most=DAY)] = 60
    heartbeat: Annotated[int, count(2, "Seconds of silence that mean a dead host.", most=DAY)] = 20


class Hosts:
    """Process `number` of `count`. With no courier, it is alone."""

    def __init__(self, flags: HostFlags, courier: subprocess.Popen[str] | None = None) -> None:
        self.count, self.number = flags.processes or 1, flags.process or 0
        self._courier = courier
        self._trouble = (
            f"the {self.count} processes did not meet at {flags.coordinator} within "
            f"{flags.timeout} s; start each once, with its own --process and the same "
            "--coordinator and --processes, or raise --timeout."
        )

    def exchange(self, message: Any) -> list[Any]:
        """Every process's message, in order, once they have all given one."""
        if self._courier is None:
            return [message]
        assert self._courier.stdin and self._courier.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(message), file=self._courier.stdin, flush=True)
        answer = self._courier.stdout.readline()
        if not answer.endswith("\n"):
            raise ConnectionError(self._trouble)
        self._trouble = (
            f"process {self.number} lost contact with another of the {self.count}, so the run is "
            "incomplete; see their output for the cause, and start them all again."
        )
        return json.loads(answer)

    def check_alive(self) -> None:
        if self._courier is not None and self._courier.poll() is not None:
            raise ConnectionError(self._trouble)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A step whose bad input, in any process, stops them all with its message."""
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            with suppress(ConnectionError):
                self.exchange(str(error))
            raise
        for number, problem in enumerate(self.exchange(None)):
            if problem is not None:
                raise ValueError(f"process {number} stopped: {problem}")

    def check_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.exchange(settings)
        for number, other in enumerate(others, 1):
            for name in first:
                if other.get(name) != first[name]:
                    raise ValueError(
                        f"{name} is {other.get(name)} in process {number}, but {first[name]} in "
                        "process 0; give them all the same."
                    )


@contextmanager
def joined(flags: HostFlags) -> Iterator[Hosts]:
    """The processes that the flags name. They meet at their first exchange."""
    _check_flags(flags)
    if flags.coordinator is None:
        yield Hosts(flags)
        return
    if flags.process == 0:
        _check_can_listen(flags.coordinator)
    values = [str(getattr(flags, name)) for name in (*PLACE_FLAGS, "timeout", "heartbeat")]
    # Without -P, the courier's folder would come first on its import path.
    courier = subprocess.Popen(
        [sys.executable, "-P", COURIER, *values],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    try:
        yield Hosts(flags, courier)
    finally:
        # An empty line asks it to leave, but not before the others have read the last message.
        with suppress(subprocess.TimeoutExpired):
            courier.communicate("\n", FAREWELL_SECONDS)
        courier.kill()
        courier.wait()


def _check_flags(flags: HostFlags) -> None:
    missing = [f"--{name}" for name in PLACE_FLAGS if getattr(flags, name) is None]
    if len(missing) == len(PLACE_FLAGS):
        return
    if missing:
        raise ValueError(f"a run on several hosts also needs {' and '.join(missing)}.")
    if flags.process >= flags.processes:
        raise ValueError(
            f"--process is {flags.process}; give a number from 0 to {flags.processes - 1}."
        )
    found = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", flags.coordinator)
    if not (found and 0 < int(found[1]) < 2**16):
        raise ValueError(
            f"--coordinator is {flags.coordinator!r}; give the address of process 0 and a free "
            "port, as HOST:PORT."
        )


def _check_can_listen(address: str) -> None:
    """JAX would crash on a bad address, and would share a port with another run."""
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise ValueError(
            f"process 0 cannot listen at {address}: {reason}; give --coordinator an address of "
            "this host and a free port."
        ) from error
