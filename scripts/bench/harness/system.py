"""Finding and running programs."""

import os
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

REPO = Path(__file__).resolve().parents[3]
DEADLINE = 300.0

Command = Sequence[str | Path]


def binary() -> Path:
    """The binary to measure: TRAINIT_BIN, else the one that `make build` leaves."""
    return Path(os.environ.get("TRAINIT_BIN") or REPO / "dist/trainit").resolve(strict=True)


@cache
def need(name: str) -> Path:
    """Installs scripts/lab/NAME.sh and returns its prefix."""
    return Path(subprocess.check_output([REPO / "scripts/need", name], text=True).strip())


def bare_env(**extra: str) -> dict[str, str]:
    """An environment in which no launcher detects the platform that the benchmark runs on."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    return kept | {"AWS_EC2_METADATA_DISABLED": "true"} | extra


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    parents: dict[int, int] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # It has just ended.
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b") ")[2].split()[1])
    found = [pid]
    for elder in found:
        found += [child for child, parent in parents.items() if parent == elder]
    return found


@contextmanager
def running(command: Command, **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    """Starts a command, with `Popen`'s options, and kills it and its descendants afterwards."""
    options.setdefault("stdin", subprocess.DEVNULL)
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            for pid in family(process.pid) if process.poll() is None else []:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def output(command: Command, **options: Any) -> str:
    """Runs a command that must succeed, and returns its stdout."""
    pipe = subprocess.PIPE
    with running(command, stdout=pipe, stderr=pipe, text=True, **options) as process:
        stdout, stderr = process.communicate(timeout=DEADLINE)
    if process.returncode != 0:
        raise RuntimeError(f"{command} exited with {process.returncode}:\n{stderr[-4000:]}")
    return str(stdout)
