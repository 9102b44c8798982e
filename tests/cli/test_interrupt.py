"""Ctrl-C, sent to real processes."""

import signal
import subprocess
import sys

import pytest

from jaxpg.cli import main

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")

# `main`, running a step that says when it has begun.
STALLED = """
import signal, sys, time, jax
from jaxpg import cli
from jaxpg.io._paths import replacing
from pathlib import Path

def looping(*_, **__):
    def step(x):
        jax.lax.cond(x == 0, lambda: jax.debug.callback(lambda: print(flush=True)), lambda: None)
        return x | 1

    jax.lax.while_loop(lambda x: x < 2, step, 0).block_until_ready()

def writing(*_, **__):
    with replacing(Path("policy.csv")) as file:
        file.write(b"half")
        print(flush=True)
        time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
cli.app = globals()[sys.argv[1]]
cli.main()
"""


@pytest.mark.parametrize("step", ["looping", "writing"])
def test_ctrl_c_stops_at_once_and_leaves_only_the_earlier_file(step, tmp_path):
    (tmp_path / "policy.csv").write_text("whole")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STALLED, step], cwd=tmp_path, **pipes) as process:
        try:
            assert process.stdout.readline() == b"\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(2) == -signal.SIGINT
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"policy.csv": "whole"}


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN, signal.SIG_DFL])
def test_main_leaves_the_handler_as_it_was(handler, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["jaxpg", "solve", "example:jungle"])
    monkeypatch.setattr("gc.freeze", lambda: None)
    before = signal.signal(signal.SIGINT, handler)
    try:
        assert main() == 2 and signal.getsignal(signal.SIGINT) == handler
    finally:
        signal.signal(signal.SIGINT, before)
