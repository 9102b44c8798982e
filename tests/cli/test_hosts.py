"""`jaxpg verify` in two real processes, on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from jaxpg.cli import main
from jaxpg.cli._hosts import HostFlags

# The command, with a verdict that compiles at once, and that fails some members.
PLANTED = """
import sys, jax.numpy as jnp, jaxpg
from jaxpg.cli import _sweep, main

def planted(mdp, policy, params, criterion):
    if "2000000000" in sys.argv:
        print("working", flush=True)
    error = abs(params[0, 0]) * mdp.transitions[0, 0, 0]
    return jaxpg.Verification(params, params, error, 0 * error + 1, error, error > 0.1, error < 1)

_sweep.verify = planted
sys.exit(main())
"""
VERIFY = ["verify", "--states", "3", "--actions", "2", "--average", "--json", "--chunk", "8"]
PATIENCE = 120  # only a hang takes this long


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def host(address, number):
    return ["--coordinator", address, "--processes", "2", "--process", str(number)]


@pytest.fixture
def start():
    started = []

    def start(*flags, **variables):
        command = [sys.executable, "-c", PLANTED, *VERIFY, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, env=os.environ | variables, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_processes_give_the_report_and_status_of_one(start, address):
    flags = ["--batch", "100", "--first", "5"]
    processes = [start(*flags, *host(address, x), "--devices", str(x + 1)) for x in (0, 1)]
    processes.append(start(*flags, "--devices", "1"))
    (first, _), (second, _), (alone, _) = (x.communicate(timeout=PATIENCE) for x in processes)
    assert [process.returncode for process in processes] == [1, 1, 1] and not second
    together, alone = json.loads(first), json.loads(alone)
    for report, spread in ((together, (2, 3)), (alone, (1, 1))):
        assert (report.pop("processes"), report.pop("devices")) == spread
        del report["seconds"], report["per_second"]
    assert together == alone and alone["checked"] == 100 and alone["inconclusive"]
    assert {failure["member"] // 8 % 2 for failure in alone["failures"]} == {0, 1}


@pytest.mark.thorough
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_says_so(start, address, victim):
    flags = ["--batch", "2000000000", "--devices", "1", "--heartbeat", "3"]
    processes = [start(*flags, *host(address, number)) for number in (0, 1)]
    assert [process.stdout.readline() for process in processes] == ["working\n"] * 2
    processes.pop(victim).kill()
    out, err = processes[0].communicate(timeout=PATIENCE)
    assert processes[0].returncode not in (0, 1) and not out
    assert "another task died" in err


@pytest.mark.slow
def test_a_proxy_that_keeps_them_apart_is_named_and_not_awaited_for_ever(start, address):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        proxies = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], proxy)
        process = start(*host(address, 0), "--timeout", "1", **proxies)
        out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode not in (0, 1) and not out
    assert "http_proxy" in err and "DEADLINE_EXCEEDED" in err


@pytest.mark.slow
def test_bad_input_in_one_process_stops_both(start, address):
    processes = [start(*host(address, 0)), start(*host(address, 1), "--gamma", "2")]
    (out, first), (_, second) = (x.communicate(timeout=PATIENCE) for x in processes)
    assert [process.returncode for process in processes] == [2, 2] and not out
    assert "jaxpg: error: process 1 stopped: --gamma is 2.0; give" in first
    assert "jaxpg: error: --gamma is 2.0; give" in second


def test_a_setting_that_differs_is_named(monkeypatch, command_line):
    def exchange(self, message):
        return [message, message and message | {"--seed": 1}]

    monkeypatch.setattr(HostFlags, "exchange", exchange)
    assert "--seed is 1 in process 1, but 0 in process 0" in command_line("verify", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--processes 2", "also needs --coordinator and --process."),
        ("--coordinator 127.0.0.1 --processes 2 --process 0", "as HOST:PORT"),
        ("--coordinator 127.0.0.1:70000 --processes 2 --process 0", "as HOST:PORT"),
        ("--coordinator {busy} --processes 2 --process 2", "from 0 to 1"),
        ("--coordinator {busy} --processes 2 --process 0", "already in use"),
    ],
)
def test_bad_flags_are_explained(flags, message, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        busy = f"127.0.0.1:{server.getsockname()[1]}"
        assert main(["verify", *flags.format(busy=busy).split()]) == 2
    assert message in capsys.readouterr().err
