"""Uploads of many tiny files to HDFS, beside `hadoop fs -put`.

Hadoop's client may sleep 0.4 s for each file, so it runs once, and is stopped after HDFS_PATIENCE
seconds (120).
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .data import MEMORY_LIMIT, hdfs_ports
from .harness import REPO, Command, Table, binary, interleave, mib, need, running, seconds
from .harness.corpus import shell

FILES = 2000
SIZE = 100
PATIENCE = int(os.environ.get("HDFS_PATIENCE", "120"))
OURS = 'exec "$TRAINIT" --output "$1=$2" -- true'
PEER = f'timeout --foreground -s KILL {PATIENCE} "$HADOOP" fs -put "$1" "$2" || [ $? = 137 ]'


@dataclass
class Client:
    """A script that uploads the folder `$1` to `$2`, which is new each time."""

    script: str
    files: Path
    url: str
    env: dict[str, str]
    peak: int = 0
    targets: list[str] = field(default_factory=list)

    def measure(self) -> float:
        self.targets.append(f"{self.url}-{len(self.targets)}")
        watched = 'exec "$3" -f %M bash -c "$4" bash "$1" "$2" 2>&1'
        timer = need("gnu-time") / "bin/time"
        start = time.perf_counter()
        said = shell(watched, self.files, self.targets[-1], timer, self.script, **self.env)
        self.peak = max(self.peak, int(said.split()[-1]) << 10)
        return time.perf_counter() - start

    def stored(self) -> int:
        """How many files the least complete upload has."""
        rows = shell('"$HADOOP" fs -count "$@"', *self.targets, **self.env).splitlines()
        return min(int(row.split()[2]) // SIZE for row in rows)


def run() -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as home:
        files = Path(home) / "files"
        for index in range(FILES):
            (files / str(index % 20)).mkdir(parents=True, exist_ok=True)
            (files / str(index % 20) / f"{index}.json").write_text(str(index).rjust(SIZE))
        env = {
            "TRAINIT": str(binary()),
            "HADOOP": str(need("hadoop") / "bin/hadoop"),
            "HADOOP_CONF_DIR": f"{home}/conf",
        }
        command: Command = [REPO / "scripts/hdfs", "-p", str(hdfs_ports()), Path(home)]
        with running(command, stdout=subprocess.PIPE, text=True) as servers:
            assert servers.stdout is not None
            url = servers.stdout.readline().split()[1]
            ours = Client(OURS, files, f"{url}/ours", env)
            peer = Client(PEER, files, f"{url}/peer", env)
            times = interleave({"trainit": ours.measure}, 3, warmup=0)["trainit"]
            peers_time, peers_files = peer.measure(), peer.stored()
            if ours.stored() != FILES:
                raise RuntimeError("not every file arrived")
    title = f"{FILES:,} files of {SIZE} bytes to HDFS"
    table = Table(title, "Client", "Time", "Files stored", "Peak memory")
    table.row("trainit", times.show(seconds), str(FILES), mib(ours.peak))
    stopped = "stopped after " if peers_files < FILES else ""
    table.row("hadoop fs -put", stopped + seconds(peers_time), str(peers_files), mib(peer.peak))
    ratio = times.median / peers_time
    shown = f"{'under ' if stopped else ''}{ratio:.2f}x"
    table.target("against `hadoop fs -put`: at most 1.0x", shown, ratio <= 1)
    table.target("under 256 MiB", mib(ours.peak), ours.peak < MEMORY_LIMIT)
    yield table
