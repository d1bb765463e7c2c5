"""Uploading a job's results to S3, beside s5cmd.

UPLOADS_PARTS sets which of `one few middling small` run. CHECKPOINT_SCALE shrinks the work for a trial.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import (
    Minio,
    Shape,
    few_large,
    many_small,
    minio,
    require_equal,
    scaled,
    scratch,
    with_peak,
)
from .data import MEMORY_LIMIT, judge
from .harness import Table, binary, interleave, mib, seconds, timed

ROUNDS = 5
URL = "s3://bench/run"


def one_large() -> Shape:
    size = scaled(10**9)
    return Shape(f"One file of {size / 1e9:.2g} GB", {"weights.raw": size})


def middling() -> Shape:
    """Each goes in one request, from memory."""
    sizes = {f"shard-{index}.raw": (index * 5 % 8 + 1) * 10**6 for index in range(scaled(160))}
    return Shape(f"{len(sizes)} files of 1 to 8 MB", sizes)


class Uploads:
    """Sends `home/out` to an empty bucket."""

    def __init__(self, store: Minio, home: Path) -> None:
        self.store, self.home = store, home
        self.peak = 0

    def by_trainit(self, check: bool = False) -> float:
        """A whole job whose command does nothing, so its start and its probe of the bucket count."""
        report = self.home / "peak"
        job = [*with_peak(report), binary(), "--output", f"out={URL}", "--", "true"]
        elapsed = timed(job, cwd=self.home, env=self.store.env)
        self.peak = max(self.peak, int(report.read_text()) << 10)
        if check:
            with scratch() as fetched:
                self.store.s5cmd("cp", f"{URL}/*", f"{fetched}/")
                require_equal(self.home / "out", fetched)
        self.store.empty()
        return elapsed

    def by_s5cmd(self) -> float:
        elapsed = self.store.s5cmd("cp", f"{self.home}/out/", f"{URL}/")
        self.store.empty()
        return elapsed


def run() -> Iterator[Table]:
    small = many_small(3000, 16_000)
    shapes = {"one": one_large(), "few": few_large(), "middling": middling(), "small": small}
    table = Table("Results to S3 (MinIO)", "Files", "trainit", "s5cmd cp", "trainit's memory")
    for name in os.environ.get("UPLOADS_PARTS", " ".join(shapes)).split():
        label = shapes[name].label
        with minio() as store, scratch() as home:
            shapes[name].write(home / "out")
            uploads = Uploads(store, home)
            # These two also warm the server up.
            uploads.by_trainit(check=True)
            uploads.by_s5cmd()
            times = interleave({"ours": uploads.by_trainit, "peer": uploads.by_s5cmd}, ROUNDS, 0)
        table.row(label, *(sample.show(seconds) for sample in times.values()), mib(uploads.peak))
        judge(table, f"{label}, against s5cmd", times["ours"], times["peer"], 1.0)
        table.target(f"{label}: under 256 MiB", mib(uploads.peak), uploads.peak < MEMORY_LIMIT)
    yield table
