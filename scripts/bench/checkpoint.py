"""Checkpoints: saving and restoring beside s5cmd, and what watching costs the script.

CHECKPOINT_PARTS sets which of `save restore idle slowdown` run. CHECKPOINT_SCALE, such as 0.05,
shrinks the work for a trial.
"""

import os
import queue
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .data import MEMORY, MEMORY_LIMIT, judge, listens
from .harness import (
    Command,
    Sample,
    Table,
    bare_env,
    binary,
    family,
    free_port,
    interleave,
    mib,
    need,
    output,
    running,
    seconds,
    timed,
)
from .harness.containers import wait_until
from .harness.system import DEADLINE

SCALE = float(os.environ.get("CHECKPOINT_SCALE", "1"))
MARKER = "_SUCCESS"
IDLE_SECONDS = 10
peaks: dict[str, int] = {}

# Runs each line of its input, so it lives on after a save: an exit would stand in for the quiet.
OBEY = ["bash", "-ec", 'while read -r line; do eval "$line"; done']
# For each line of its input, hashes on every core for 0.2 s and says how many blocks a second.
SPIN = """
import hashlib, os, sys, time
from concurrent.futures import ThreadPoolExecutor

def spin(until):
    block, count = bytes(1 << 18), 0
    while time.perf_counter() < until:
        hashlib.sha256(block)
        count += 1
    return count

cores = len(os.sched_getaffinity(0))
with ThreadPoolExecutor(cores) as pool, open("out/train.log", "a") as log:
    for _ in sys.stdin:
        start, blocks = time.perf_counter(), 0
        for until in (start + 0.1, start + 0.2):
            print("step", file=log, flush=True)
            blocks += sum(pool.map(spin, [until] * cores))
        print("rate", blocks / (time.perf_counter() - start), flush=True)
"""


def scaled(amount: int) -> int:
    return max(1, round(amount * SCALE))


@dataclass(frozen=True)
class Shape:
    """The files of a save, with their sizes."""

    label: str
    sizes: dict[str, int]

    def write(self, folder: Path) -> Path:
        """Fills a new folder with random bytes, as weights nearly are."""
        source = random.Random(0)
        for name, size in self.sizes.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                while file.tell() < size:
                    file.write(source.randbytes(min(size - file.tell(), 1 << 24)))
        return folder


def few_large() -> Shape:
    """Weights, an optimizer's two moments, and what a trainer keeps beside them."""
    large = {"weights-a.raw": 200, "weights-b.raw": 200, "optimizer.raw": 800}
    sizes = {name: scaled(megabytes * 10**6) for name, megabytes in large.items()}
    sizes |= {f"state-{letter}.raw": 1000 << at for at, letter in enumerate("abcdefghi")}
    return Shape(f"{sum(sizes.values()) / 1e9:.2g} GB in {len(sizes)} files", sizes)


def many_small(count: int, size: int) -> Shape:
    names = (f"part-{index // 1000}/tensor-{index}.raw" for index in range(scaled(count)))
    return Shape(f"{scaled(count):,} files of {size / 1000:g} kB", dict.fromkeys(names, size))


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=MEMORY) as folder:
        yield Path(folder)


def require_equal(expected: Path, found: Path) -> None:
    output(["bash", "-c", 'diff -rq "$1" "$2" >&2', "bash", expected, found])


class Minio:
    def __init__(self, data: Path, port: int) -> None:
        self.data = data
        self.env = bare_env(
            AWS_ACCESS_KEY_ID="benchmark",
            AWS_SECRET_ACCESS_KEY="benchmark",
            AWS_REGION="us-east-1",
            S3_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        )

    def s5cmd(self, *args: str) -> float:
        """The seconds that it takes, under the same wrapper as trainit."""
        program = need("minio") / "bin/s5cmd"
        return timed([*with_peak(Path(os.devnull)), program, "--log=error", *args], env=self.env)

    def empty(self) -> None:
        self.s5cmd("rm", "s3://bench/*")
        # MinIO would hold on to the bytes for minutes.
        output(["bash", "-c", 'rm -rf "$1"/.minio.sys/tmp/.trash/* || true', "bash", self.data])


@contextmanager
def minio() -> Iterator[Minio]:
    """A server in memory, with the empty bucket `bench`."""
    with scratch() as home:
        port = free_port()
        store, program = Minio(home / "data", port), need("minio") / "bin/minio"
        env = bare_env(MINIO_ROOT_USER="benchmark", MINIO_ROOT_PASSWORD="benchmark", HOME=str(home))
        env |= {f"MINIO_{name}": "off" for name in ["UPDATE", "CALLHOME_ENABLE", "BROWSER"]}
        command: Command = [program, "server", f"--address=127.0.0.1:{port}", store.data]

        def has_bucket() -> bool:
            with suppress(RuntimeError):  # It listens before it is ready.
                return listens(port) and store.s5cmd("mb", "s3://bench") > 0
            return False

        with running(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            wait_until("MinIO has made a bucket", has_bucket, 30)
            yield store


def with_peak(report: Path) -> Command:
    """Goes before a command, and has its peak memory written to `report`."""
    return [need("gnu-time") / "bin/time", "--format=%M", f"--output={report}"]


def note_peak(work: str, report: Path) -> None:
    peaks[work] = max(peaks.get(work, 0), int(report.read_text()) << 10)


class Job:
    """A running trainit, whose script takes orders on its input."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process
        self.log: list[str] = []
        self.lines: queue.Queue[tuple[float, str] | None] = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self) -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            self.log.append(line)
            self.lines.put((time.time(), line))
        self.lines.put(None)

    def order(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def expect(self, pattern: str) -> tuple[float, "re.Match[str]"]:
        """The next line that matches, and when it came."""
        deadline = time.monotonic() + DEADLINE
        with suppress(queue.Empty):
            while heard := self.lines.get(timeout=max(0, deadline - time.monotonic())):
                if match := re.search(pattern, heard[1]):
                    return heard[0], match
        raise RuntimeError(f"trainit never said `{pattern}`:\n{''.join(self.log[-20:])}")

    def save(self, commands: str, name: str) -> float:
        """The seconds from the end of `commands` until the save `name` is safe."""
        self.order(f'{commands}; echo "closed $EPOCHREALTIME"')
        closed = float(self.expect(r"closed ([\d.]+)")[1][1])
        return self.expect(rf"`{name}`\) is safe at")[0] - closed

    def own_processes(self) -> list[int]:
        found = []
        for pid in family(self.process.pid):
            with suppress(OSError):  # It has just ended.
                if Path(f"/proc/{pid}/exe").samefile(binary()):
                    found.append(pid)
        if not found:
            raise RuntimeError(f"trainit has ended:\n{''.join(self.log[-20:])}")
        return found

    def cpu_seconds(self) -> float:
        """Of trainit itself, without the script."""
        stats = (Path(f"/proc/{pid}/stat").read_text() for pid in self.own_processes())
        ticks = (field for stat in stats for field in stat.rpartition(") ")[2].split()[11:13])
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def finish(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        if code := self.process.wait(DEADLINE):
            raise RuntimeError(f"trainit exited with {code}:\n{''.join(self.log[-20:])}")


@contextmanager
def job(
    home: Path, url: str | None, env: dict[str, str], script: Command = OBEY, work: str = ""
) -> Iterator[Job]:
    """Runs in `home`, and keeps `out` at `url`. Its peak memory is noted as that of `work`."""
    (home / "out").mkdir(exist_ok=True)
    flags = [f"--checkpoint=out={url}"] if url else []
    command = [*with_peak(home / "peak"), binary(), *flags, "--", *script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with running(command, cwd=home, env=env, text=True, **pipes) as process:
        started = Job(process)
        yield started
        started.finish()
    if work:
        note_peak(work, home / "peak")


def restored(url: str, env: dict[str, str], shape: Shape, expected: Path, name: str) -> float:
    """Times a restore onto an empty folder, whose save `name` must then equal `expected`."""
    with scratch() as home:
        command: Command = [binary(), f"--checkpoint=out={url}", "--", "true"]
        elapsed = timed([*with_peak(home / "peak"), *command], cwd=home, env=env)
        note_peak(f"Restoring {shape.label}", home / "peak")
        require_equal(expected, home / "out" / name)
    return elapsed


@dataclass
class Saver:
    """Has a script copy `source` into its checkpoint folder, in a new job each time."""

    store: Minio
    shape: Shape
    source: Path
    is_marked: bool
    is_checked: bool = False

    def measure(self) -> float:
        url, env = "s3://bench/run", self.store.env
        with scratch() as home:
            with job(home, url, env, work=f"Saving {self.shape.label}") as saving:
                copy = f'cp -r "{self.source}" out/step-2'
                if self.is_marked:
                    # A marker counts only once a save has shown which files go with it.
                    Shape("", dict.fromkeys(self.shape.sizes, 1)).write(home / "first")
                    saving.save(f"cp -r first out/step-1; : >out/step-1/{MARKER}", "step-1")
                    copy += f"; : >out/step-2/{MARKER}"
                elapsed = saving.save(copy, "step-2")
            if not self.is_checked:
                restored(url, env, self.shape, home / "out/step-2", "step-2")
                self.is_checked = True
        self.store.empty()
        return elapsed


def upload_by_s5cmd(store: Minio, source: Path) -> float:
    elapsed = store.s5cmd("cp", f"{source}/", "s3://bench/peer/")
    store.empty()
    return elapsed


def save() -> Table:
    table = Table("From the last close until safe on S3 (MinIO)", "Save", "trainit", "s5cmd cp")
    cases = [(few_large(), ["no marker", "a marker"]), (many_small(3000, 16_000), ["no marker"])]
    for shape, endings in cases:
        with minio() as store, scratch() as source:
            shape.write(source)
            savers = {it: Saver(store, shape, source, it == "a marker").measure for it in endings}
            peer = partial(upload_by_s5cmd, store, source)
            times = interleave({**savers, "peer": peer}, rounds=3, warmup=0)
        most = 3 + 1.1 * times["peer"].median
        for ending in endings:
            label, ours = f"{shape.label}, {ending}", times[ending]
            table.row(label, ours.show(seconds), times["peer"].show(seconds))
            claim = f"{label}: within 3 s plus 1.1x s5cmd, {seconds(most)}"
            table.target(claim, seconds(ours.median), ours.median <= most)
    return table


def download_by_s5cmd(store: Minio, url: str, expected: Path) -> float:
    with scratch() as home:
        elapsed = store.s5cmd("cp", f"{url}/*", f"{home}/")
        require_equal(expected, home)
    return elapsed


def restore() -> Table:
    table = Table("A restore from S3 (MinIO)", "Save", "trainit", "s5cmd cp")
    url = "s3://bench/run"
    for shape in [few_large(), many_small(3000, 16_000)]:
        with minio() as store, scratch() as home:
            shape.write(home / "new")
            with job(home, url, store.env, work=f"Saving {shape.label}") as saving:
                saving.order("mv new out/step-1")
            # A save under a name of its own is plain files, so both fetch the same objects.
            saved = home / "out/step-1"
            contenders = {
                "trainit": partial(restored, url, store.env, shape, saved, "step-1"),
                "peer": partial(download_by_s5cmd, store, f"{url}/step-1", saved),
            }
            times = interleave(contenders, rounds=5)
        table.row(shape.label, *(sample.show(seconds) for sample in times.values()))
        judge(table, f"{shape.label}, against s5cmd", times["trainit"], times["peer"], 1.1)
    return table


def percent(share: float) -> str:
    return f"{share * 100:.1f} %"


def share_of_a_core(watching: Job) -> float:
    used, start = watching.cpu_seconds(), time.perf_counter()
    time.sleep(IDLE_SECONDS)
    return (watching.cpu_seconds() - used) / (time.perf_counter() - start)


def idle() -> Table:
    shape = many_small(100_000, 100)
    table = Table(f"Watching {shape.label}", "Folder", "Share of a core")
    with scratch() as home:
        # MinIO would need minutes for them, and an idle job does not talk to its store.
        url, env = str(home / "store"), bare_env()
        shape.write(home / "new")
        with job(home, url, env, work=f"Saving and watching {shape.label}") as watching:
            watching.save("mv new out/step-1", "step-1")
            time.sleep(2)  # The tidying after a commit belongs to the upload.
            shares = {"idle": share_of_a_core(watching)}
            watching.order("until read -t 0.1; do echo step >>out/train.log; done")
            shares["with a log written ten times a second"] = share_of_a_core(watching)
            watching.order("stop")
        if (lines := (home / "out/train.log").read_text().count("\n")) < 9 * IDLE_SECONDS:
            raise RuntimeError(f"the script logged only {lines} lines in {IDLE_SECONDS} s")
        restored(url, env, shape, home / "out", ".")
    for label, share in shares.items():
        table.row(label, percent(share))
        table.target(f"{label}: under 1% of a core", percent(share), share < 0.01)
    return table


def spin_once(spinning: Job, own: list[int]) -> float:
    """Blocks a second. trainit is stopped between its turns, so that it takes from no other's."""
    for pid in own:
        os.kill(pid, signal.SIGCONT)
    spinning.order("spin")
    rate = float(spinning.expect(r"rate ([\d.]+)")[1][1])
    for pid in own:
        os.kill(pid, signal.SIGSTOP)
    return rate


def slowdown() -> Table:
    shape, url = many_small(3000, 100), "s3://bench/run"
    with minio() as store, scratch() as plain, scratch() as kept, ExitStack() as jobs:
        with job(kept, url, store.env) as saving:
            shape.write(kept / "new")
            saving.order("mv new out/step-1")
        turns = {}
        for name, home, target in [("without", plain, None), ("with", kept, url)]:
            spinning = jobs.enter_context(
                job(home, target, store.env, [sys.executable, "-c", SPIN])
            )
            spinning.order("spin")
            spinning.expect("rate")
            own = spinning.own_processes()
            for pid in own:
                jobs.callback(os.kill, pid, signal.SIGCONT)
            turns[name] = partial(spin_once, spinning, own)
        # Short turns share the machine's drift. Within a set every pause counts, as a median of
        # turns would hide those that are rare, and the median of the sets drops a disturbed one.
        sets = [interleave(turns, rounds=2 * scaled(6), warmup=0) for _ in range(7)]
    slower = Sample([sum(it["without"].values) / sum(it["with"].values) - 1 for it in sets])
    table = Table("A script that keeps every core busy, between uploads", "Slower by")
    table.row(slower.show(percent))
    # trainit speeds nothing up, so a gain of that size says that the machine is too busy to tell.
    table.target(
        "within 2% of the speed without", percent(slower.median), abs(slower.median) < 0.02
    )
    return table


def run() -> Iterator[Table]:
    parts = {part.__name__: part for part in [save, restore, idle, slowdown]}
    chosen = os.environ.get("CHECKPOINT_PARTS", " ".join(parts)).split()
    if unknown := set(chosen) - set(parts):
        raise RuntimeError(f"no part {', '.join(sorted(unknown))}; there are {', '.join(parts)}")
    # The save, the script's copy, the store's and a restored one, with room to spare.
    needed = 5 * sum(few_large().sizes.values())
    if shutil.disk_usage(MEMORY).free < needed:
        raise RuntimeError(f"{MEMORY} needs {needed / 1e9:.1f} GB free; CHECKPOINT_SCALE sets less")
    for name in chosen:
        yield parts[name]()
    if peaks:
        table = Table("Peak memory with checkpoints", "Work", "Resident")
        for work, peak in peaks.items():
            table.row(work, mib(peak))
            table.target(f"{work}: under 256 MiB", mib(peak), peak < MEMORY_LIMIT)
        yield table
