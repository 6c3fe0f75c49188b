"""A signal ends a command and every process that it started."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from support.cli import THINKCHECK
from support.client import Chat
from support.upstream import record_chat

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists a process's descendants.")

# The parent and its child share one connection, which closes when both have exited. Both ignore catchable signals.
SLEEPER = """
import os, signal, socket, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
connection = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
if os.fork() == 0:
    if sys.argv[2] == "True":
        os.setsid()
    connection.send(b"started")
connection.recv(1)
"""


@pytest.fixture
def start_command(tmp_path, mock):
    """Start a thinkcheck command on `SLEEPER`, and yield its process once both sleepers run."""
    record_chat(tmp_path / "chat.json")
    arguments = {"record": ["chat.json", "--upstream", mock.url], "replay": ["chat.json"]}

    @contextmanager
    def start(name, *options, new_session=True, prefix=(), stdin=subprocess.DEVNULL):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(60)
            sleeper = [sys.executable, "-c", SLEEPER, str(listener.getsockname()[1]), str(new_session)]
            command = [*prefix, *THINKCHECK, name, *arguments.get(name, ()), *options, "--", *sleeper]
            with subprocess.Popen(command, cwd=tmp_path, stdin=stdin) as process, listener.accept()[0] as connection:
                connection.settimeout(30)
                assert connection.recv(7) == b"started"
                yield process
                assert connection.recv(1) == b""

    return start


@pytest.mark.parametrize(
    ("name", "signal_number"),
    [
        *(("run", number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)),
        ("fuzz", signal.SIGHUP),
        ("record", signal.SIGHUP),
        ("replay", signal.SIGTERM),
    ],
)
def test_a_repeated_signal_kills_all_descendants(start_command, tmp_path, name, signal_number):
    cassette = (tmp_path / "chat.json").read_bytes()
    with start_command(name) as process:
        process.send_signal(signal_number)
        process.send_signal(signal_number)
    assert (process.returncode, (tmp_path / "chat.json").read_bytes()) == (130, cassette)


def test_a_signal_kills_the_descendants_of_a_command_that_has_the_terminal(start_command):
    controller, terminal = os.openpty()
    with open(controller, "rb"), open(terminal, "rb") as stdin, start_command("replay", stdin=stdin) as process:
        process.terminate()
    assert process.returncode == 130


@pytest.mark.parametrize("name", ["run", "replay"])
def test_a_signal_that_another_thread_receives_is_not_deferred(start_command, name):
    with start_command(name) as process:
        thread_id = max(map(int, os.listdir(f"/proc/{process.pid}/task")))
        assert thread_id != process.pid
        assert ctypes.CDLL(None).tgkill(process.pid, thread_id, signal.SIGINT) == 0
    assert process.returncode == 130


def test_sigkill_leaves_no_process_in_the_commands_group(start_command):
    with start_command("run", new_session=False) as process:
        process.kill()


def test_a_timeout_kills_a_descendant_in_another_session(start_command):
    with start_command("run", "--timeout", "3") as process:
        pass
    assert process.returncode == 3


def test_nohup_still_ignores_sighup(start_command):
    with start_command("run", "--timeout", "3", prefix=["nohup"]) as process:
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 3


def test_sighup_does_not_replace_a_cassette_with_an_unfinished_recording(tmp_path, mock):
    record_chat(path := tmp_path / "chat.json")
    cassette = path.read_bytes()
    command = [*THINKCHECK, "record", path, "--upstream", mock.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            Chat(SimpleNamespace(url=process.stdout.readline().split()[-1])).add_turns(2)
        finally:
            process.send_signal(signal.SIGHUP)
    assert (process.returncode, path.read_bytes()) == (130, cassette)


def test_a_signal_that_is_handled_inside_a_finalizer_is_not_lost():
    source = """
import click, signal, time
from thinkcheck.cli.signals import interrupt_on_termination

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

with click.Context(click.Command("test")):
    interrupt_on_termination()
    try:
        Garbage()
        time.sleep(30)
    except KeyboardInterrupt:
        print("interrupted")
"""
    assert subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stdout == "interrupted\n"
