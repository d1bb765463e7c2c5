"""Staging data, beside the shell pipelines and the stores' own tools.

DATA_MB sets the size of each corpus (1000), and DATA_PARTS which of `local disk hdfs s3 growth` run.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from .harness import (
    REPO,
    Command,
    Sample,
    Table,
    bare_env,
    binary,
    corpus,
    free_port,
    interleave,
    mib,
    need,
    running,
    seconds,
)
from .harness.containers import wait_until
from .harness.corpus import shell
from .harness.relay import relay

SIZE = int(os.environ.get("DATA_MB", "1000")) * 10**6
MEMORY = Path("/dev/shm")
MEMORY_LIMIT = 256 << 20
FETCH = 'exec "$TRAINIT" fetch "$1" "$2"'
FETCH_UNFLUSHED = 'exec "$TRAINIT" fetch --no-flush "$1" "$2"'
PIPELINES = {
    "tar -xzf": 'tar -xzf "$1" -C "$2"',
    "igzip | tar": 'igzip -dc "$1" | tar -xC "$2"',
    "pigz | tar": 'pigz -dc "$1" | tar -xC "$2"',
}
peaks: dict[str, int] = {}


def contents(folder: str) -> tuple[int, int]:
    """How many files a folder holds, and how many bytes."""
    sizes = shell('find "$1" -type f -printf "%s\\n"', folder).split()
    return len(sizes), sum(map(int, sizes))


@dataclass
class Contender:
    """A script that stages `$1` into the empty folder `$2`."""

    script: str
    source: str | Path
    place: Path = MEMORY
    env: Mapping[str, str] | None = None
    peak: int = 0
    staged: tuple[int, int] | None = None

    def measure(self) -> float:
        variables = {"TRAINIT": str(binary()), **(self.env or {})}
        with tempfile.TemporaryDirectory(dir=self.place) as parent:
            # trainit keeps its bookkeeping beside the destination.
            dest = f"{parent}/data"
            shell('mkdir "$1"; sync -f "$1"', dest)
            watched = 'exec "$3" -f %M bash -eo pipefail -c "$4" bash "$1" "$2" 2>&1'
            timer = need("gnu-time") / "bin/time"
            start = time.perf_counter()
            said = shell(watched, self.source, dest, timer, self.script, **variables)
            elapsed = time.perf_counter() - start
            self.peak = max(self.peak, int(said.split()[-1]) << 10)
            self.staged = self.staged or contents(dest)
        return elapsed

    def report(self, label: str) -> None:
        assert self.staged is not None
        files, size = self.staged
        print(f"{label}: {files} files, {size / 1e6:.0f} MB", flush=True)
        peaks[label] = self.peak


def race(
    label: str,
    scripts: Mapping[str, str],
    source: str | Path,
    rounds: int = 3,
    place: Path = MEMORY,
    env: Mapping[str, str] | None = None,
) -> dict[str, Sample]:
    """Times each script on one source. All must give the same files."""
    contenders = {name: Contender(script, source, place, env) for name, script in scripts.items()}
    measures = {name: contender.measure for name, contender in contenders.items()}
    samples = interleave(measures, rounds, warmup=1 if place == MEMORY else 0)
    results = {name: contender.staged for name, contender in contenders.items()}
    if len(set(results.values())) != 1:
        raise RuntimeError(f"{label}: the results differ: {results}")
    contenders["trainit"].report(label)
    return samples


def judge(table: Table, claim: str, ours: Sample, peer: Sample, most: float) -> None:
    ratio = ours.median / peer.median
    table.target(f"{claim}: at most {most}x", f"{ratio:.2f}x", ratio <= most)


def local() -> Table:
    table = Table("A local tar.gz, into memory", "Corpus", "trainit", *PIPELINES)
    for kind, most in [("small", 0.65), ("large", 1.0)]:
        label = f"{kind} files"
        times = race(f"Local, {label}", {"trainit": FETCH, **PIPELINES}, corpus.archive(kind, SIZE))
        table.row(label, *(sample.show(seconds) for sample in times.values()))
        best = min(times["igzip | tar"], times["pigz | tar"], key=lambda sample: sample.median)
        judge(table, f"{label}, against `tar -xzf`", times["trainit"], times["tar -xzf"], 0.4)
        judge(table, f"{label}, against the faster pipeline", times["trainit"], best, most)
    return table


def disk() -> Table:
    names = ["tar -xzf", "igzip | tar"]
    unflushed = {"trainit": FETCH_UNFLUSHED} | {name: PIPELINES[name] for name in names}
    flushed = {"trainit": FETCH} | {name: f'{PIPELINES[name]}; sync -f "$2"' for name in names}
    table = Table("A local tar.gz, onto the disk", "Corpus", "trainit", *names)
    for kind, label, scripts in [
        ("small", "small files", unflushed),
        ("small", "small files, flushed", flushed),
        ("large", "large files, flushed", flushed),
    ]:
        source = corpus.archive(kind, SIZE)
        times = race(f"Disk, {label}", scripts, source, 3, source.parent)
        table.row(label, *(sample.show(seconds) for sample in times.values()))
        if kind == "small":
            for name, most in zip(names, [0.4, 0.6], strict=True):
                judge(table, f"{label}, against `{name}`", times["trainit"], times[name], most)
    return table


def hdfs_ports() -> int:
    """The first of five free ports, below the range that outgoing connections take theirs from."""
    blocks = range(19000, 20000, 5)
    return next(first for first in blocks if not any(map(listens, range(first, first + 5))))


def hdfs() -> Table:
    peer = """"$HADOOP" fs -get "$1" "$2/got"
        for tarball in "$2"/got/*.tgz; do tar -xzf "$tarball" -C "$2"; done; rm -r "$2/got\""""
    table = Table("A folder of 8 tarballs on HDFS", "trainit", "hadoop fs -get, then tar -xzf")
    hadoop, folder = need("hadoop") / "bin/hadoop", corpus.tarballs(SIZE, 8)
    with tempfile.TemporaryDirectory() as home:
        command: Command = [REPO / "scripts/hdfs", "-p", str(hdfs_ports()), Path(home)]
        with running(command, stdout=subprocess.PIPE, text=True) as servers:
            assert servers.stdout is not None
            url = f"{servers.stdout.readline().split()[1]}/tarballs"
            env = {"HADOOP": str(hadoop), "HADOOP_CONF_DIR": f"{home}/conf"}
            shell('"$HADOOP" fs -put "$1" "$2"', folder, url, **env)
            scripts = {"trainit": FETCH, "peer": peer}
            times = race("HDFS", scripts, url, env=env)
    table.row(*(sample.show(seconds) for sample in times.values()))
    judge(table, "against Hadoop and tar", times["trainit"], times["peer"], 0.33)
    return table


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def s3() -> Table:
    table = Table("Objects on S3 (MinIO)", "Objects", "trainit", "s5cmd cp")
    programs, port = need("minio") / "bin", free_port()
    env = {
        "AWS_ACCESS_KEY_ID": "benchmark",
        "AWS_SECRET_ACCESS_KEY": "benchmark",
        "AWS_REGION": "us-east-1",
        "S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "S5CMD": str(programs / "s5cmd"),
    }
    server = bare_env(MINIO_ROOT_USER="benchmark", MINIO_ROOT_PASSWORD="benchmark")
    server |= {f"MINIO_{name}": "off" for name in ["UPDATE", "CALLHOME_ENABLE", "BROWSER"]}
    fill = """for try in {1..50}; do "$S5CMD" mb s3://bench && break; sleep 0.2; done
        "$S5CMD" cp "$1/" s3://bench/small/
        tar -xzOf "$2" >"$3/text"; "$S5CMD" cp "$3/text" s3://bench/large; rm "$3/text\""""
    with tempfile.TemporaryDirectory(dir=MEMORY) as home:
        data = Path(home) / "data"
        command: Command = [programs / "minio", "server", f"--address=127.0.0.1:{port}", data]
        quiet = subprocess.DEVNULL
        with running(command, env=server | {"HOME": home}, stdout=quiet, stderr=quiet):
            wait_until("MinIO listens", lambda: listens(port))
            shell(fill, corpus.objects(2000), corpus.archive("large", SIZE), home, **env)
            with relay(port, delay=0.03, rate=80e6) as far:
                for label, key, glob, at, most in [
                    ("2,000 small", "small/", "*", port, 1.0),
                    ("one large", "large", "", port, 0.95),
                    ("one large, 30 ms away at 80 MB/s a connection", "large", "", far, 0.95),
                ]:
                    peer = f'"$S5CMD" --log error cp "$1{glob}" "$2/"'
                    scripts, url = {"trainit": FETCH, "peer": peer}, f"s3://bench/{key}"
                    env["S3_ENDPOINT_URL"] = f"http://127.0.0.1:{at}"
                    times = race(f"S3, {label}", scripts, url, 7, env=env)
                    table.row(label, *(sample.show(seconds) for sample in times.values()))
                    judge(table, f"{label}, against s5cmd", times["trainit"], times["peer"], most)
    return table


def growth() -> Table:
    base = SIZE * 2 // 5
    sizes = [f"{size / 1e9:g} GB" for size in (base, 10 * base)]
    table = Table("Ten times the size", "Corpus", *sizes, *(f"Memory at {s}" for s in sizes))
    for kind in ["small", "large"]:
        contenders = {
            shown: Contender(FETCH, corpus.archive(kind, size, "igzip"))
            for size, shown in zip((base, 10 * base), sizes, strict=True)
        }
        samples = interleave({shown: each.measure for shown, each in contenders.items()}, rounds=5)
        for shown, contender in contenders.items():
            contender.report(f"Local, {shown} of {kind} files")
        times = [sample.median for sample in samples.values()]
        memory = [contender.peak for contender in contenders.values()]
        table.row(f"{kind} files", *map(seconds, times), *map(mib, memory))
        slower, more = times[1] / times[0], memory[1] - memory[0]
        table.target(f"{kind} files: at most 12x the time", f"{slower:.1f}x", slower <= 12)
        table.target(f"{kind} files: at most 48 MiB more", mib(more), more <= 48 << 20)
    return table


def run() -> Iterator[Table]:
    parts = {part.__name__: part for part in [local, disk, hdfs, s3, growth]}
    if shutil.disk_usage(MEMORY).free < 6 * SIZE:
        raise RuntimeError(
            f"{MEMORY} needs {6 * SIZE / 1e9:g} GB free; DATA_MB sets a smaller size"
        )
    for name in os.environ.get("DATA_PARTS", " ".join(parts)).split():
        yield parts[name]()
    table = Table("Peak memory while staging", "Work", "Resident")
    for label, peak in peaks.items():
        table.row(label, mib(peak))
    most = max(peaks.values())
    table.target("under 256 MiB", mib(most), most < MEMORY_LIMIT)
    yield table
