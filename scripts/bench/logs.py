"""How fast prefixed log lines pass through, and whether all arrive whole."""

import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .harness import Command, Table, bare_env, binary, interleave, output, running

RANKS, LINES = 4, 1_500_000
TRAINIT = "trainit, four ranks at once"


def line(number: int) -> bytes:
    """Numbered lines of 60 to 140 bytes, so that reads end anywhere in a line."""
    return b"step=%08d %s\n" % (number, b"x" * (45 + number * 7 % 81))


def rate(command: Command, size: int) -> float:
    """The ranks' own bytes a second, prefixes not counted, into a pipe that `wc` reads."""
    began = time.perf_counter()
    with running(command, env=bare_env(), stdout=subprocess.PIPE) as process:
        counted = int(output(["wc", "-l"], stdin=process.stdout))
        code = process.wait(60)
    if (code, counted) != (0, RANKS * LINES):
        raise RuntimeError(f"{command} exited with {code} after {counted} lines")
    return size / (time.perf_counter() - began)


def faulty_lines(command: Command, expected: list[bytes]) -> int:
    """Lines that are missing, torn, out of order or without their rank's prefix."""
    seen: dict[bytes, int] = defaultdict(int)
    whole = total = 0
    with running(command, env=bare_env(), stdout=subprocess.PIPE) as process:
        for text in process.stdout or []:
            start = text.find(b"step=")
            prefix = text[:start]
            whole += start > 0 and seen[prefix] < LINES and text[start:] == expected[seen[prefix]]
            seen[prefix] += 1
            total += 1
    return max(total, RANKS * LINES) - whole


def run() -> Iterator[Table]:
    expected = [line(number) for number in range(LINES)]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "lines")
        size = source.write_bytes(b"".join(expected)) * RANKS
        trainit: Command = [
            binary(),
            "--log-level=warn",
            f"--nproc-per-node={RANKS}",
            "--log-prefix=on",
            "--",
            "cat",
        ]
        commands: dict[str, Command] = {
            "`cat`, no prefix": ["cat", *[source] * RANKS],
            "`sed`, one stream": ["sed", "s/^/[host:0] /", *[source] * RANKS],
            TRAINIT: [*trainit, source],
        }
        rates = interleave({name: partial(rate, commands[name], size) for name in commands}, 5)
        faulty = faulty_lines(commands[TRAINIT], expected)

    def speed(value: float) -> str:
        return f"{value / 1e6:.0f} MB/s"

    table = Table(f"{RANKS * LINES:,} lines, {size / 1e6:.0f} MB", "Through", "Throughput")
    for name, sample in rates.items():
        table.row(name, sample.show(speed))
    ours = rates[TRAINIT].median
    table.target("500 MB/s of prefixed lines", speed(ours), ours >= 500e6)
    table.target("No line lost, torn or out of order", f"{faulty} lines", faulty == 0)
    yield table
