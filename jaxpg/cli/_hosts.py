"""The processes that share a run, and the few messages that they exchange."""

import json
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxpg.cli._options import Flags, count, flag

DAY = 24 * 3600
# Hosts may finish far apart, and by default a CPU's collective waits for half an hour.
LONG_TIMEOUT = f"--xla_cpu_collective_timeout_seconds={365 * DAY}"


@dataclass
class HostFlags(Flags):
    coordinator: str | None = flag("To span hosts: where process 0 is.", "HOST:PORT")
    processes: int | None = count(1, "To span hosts: how many there are.")
    process: int | None = count(0, "To span hosts: which this is, from 0.")
    timeout: int = count(1, "Seconds that hosts wait to meet.", most=DAY, default=60)
    heartbeat: int = count(2, "Seconds of silence that mean a dead host.", most=DAY, default=20)

    def prepare(self) -> None:
        """The processes must meet before JAX's first use."""
        _check_flags(self)
        if self.coordinator:
            if self.process == 0:
                _check_can_listen(self.coordinator)
            os.environ["XLA_FLAGS"] = f"{LONG_TIMEOUT} {os.environ.get('XLA_FLAGS', '')}"
            jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process,
                cluster_detection_method="deactivate",
                coordinator_bind_address=self.coordinator,  # and not every interface
                initialization_timeout=self.timeout,
                heartbeat_timeout_seconds=self.heartbeat,
                shutdown_timeout_seconds=self.heartbeat,
            )
            # The first collective waits only briefly to connect, so it precedes any slow step.
            with _stdout_to_stderr():
                self.check_same({"JAX's version": jax.__version__, "--processes": self.processes})
        with self.together():
            super().prepare()

    def exchange(self, message: Any) -> list[Any]:
        """Every process's message, in order, once they have all given one."""
        if not self.coordinator:
            return [message]
        text = json.dumps(message).encode()
        longest = _all_gather(np.int32(len(text))).max()
        rows = _all_gather(np.frombuffer(text.ljust(longest), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A step whose bad input, in any process, stops them all with its message."""
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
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


def _all_gather(own: Any) -> np.ndarray:
    """Over one device of each process, as `process_allgather` alone needs equally many in each."""
    firsts = [jax.local_devices(number)[0] for number in range(jax.process_count())]
    mesh, rows = Mesh(firsts, "hosts"), PartitionSpec("hosts")
    shared = multihost_utils.host_local_array_to_global_array(own[None], mesh, rows)
    return multihost_utils.process_allgather(shared, tiled=True)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo announces its connections on standard output, where they would spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _check_flags(flags: HostFlags) -> None:
    names = ("coordinator", "processes", "process")
    missing = [f"--{name}" for name in names if getattr(flags, name) is None]
    if len(missing) == len(names):
        return
    if flags.coordinator is None or flags.processes is None or flags.process is None:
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
