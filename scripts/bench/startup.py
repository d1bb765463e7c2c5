"""What the entrypoint costs on one node: the time until the command starts, and memory."""

import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

from .harness import (
    Command,
    Table,
    bare_env,
    binary,
    family,
    interleave,
    mib,
    ms,
    need,
    output,
    pss,
    running,
    sagemaker,
)
from .harness.containers import wait_until

PLAIN, TRAIN, TOOLKIT = "`trainit --`", "`trainit train`", "`sagemaker-training` 5.1.4"
TINI, EIGHT = "`tini`", "`trainit --nproc-per-node 8 --`"


@dataclass
class Launch:
    command: Command
    env: dict[str, str]
    ranks: int = 1


def launches(base: Path, program: str, option: str, value: str) -> dict[str, Launch]:
    """Every contender, running `program --option value` with no interpreter of its own."""
    settings = {"sagemaker_program": program, option: value}
    code = sagemaker.lay_out(base, "localhost", ["localhost"], settings)
    command = [shutil.copy(shutil.which(program) or program, code), f"--{option}", value]
    on_sagemaker = bare_env(SAGEMAKER_BASE_DIR=str(base), **sagemaker.AWS)
    return {
        "none": Launch(command, bare_env()),
        TINI: Launch([need("tini") / "bin/tini", "-s", "--", *command], bare_env()),
        PLAIN: Launch([binary(), "--", *command], bare_env()),
        TRAIN: Launch([binary(), "train"], on_sagemaker),
        TOOLKIT: Launch([need("sagemaker-training") / "bin/train"], on_sagemaker),
        EIGHT: Launch([binary(), "--nproc-per-node=8", "--", *command], bare_env(), ranks=8),
    }


def time_to_start(launch: Launch) -> float:
    """The command is `date`, so it reports when it ran."""
    began = time.time()
    printed = output(launch.command, env=launch.env)
    stamps = re.findall(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6})\d{3}([+-]\d\d:\d\d)", printed)
    if len(stamps) != launch.ranks:
        raise RuntimeError(f"{launch.command} printed:\n{printed}")
    return max(datetime.fromisoformat("".join(stamp)).timestamp() for stamp in stamps) - began


def memory(launch: Launch) -> float:
    """The command is `tail --follow`, which waits; every other process is the launcher's."""
    quiet = subprocess.DEVNULL
    with running(launch.command, env=launch.env, stdout=quiet, stderr=quiet) as process:

        def commands() -> set[int]:
            names = {pid: Path(f"/proc/{pid}/comm") for pid in family(process.pid)}
            try:
                return {pid for pid, name in names.items() if name.read_text() == "tail\n"}
            except OSError:  # A helper has just ended.
                return set()

        wait_until("the command runs", lambda: len(commands()) == launch.ranks, limit=30)
        time.sleep(0.3)
        return pss(set(family(process.pid)) - commands())


def run() -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        quick = launches(Path(folder, "quick"), "date", "rfc-3339", "ns")
        times = interleave({name: partial(time_to_start, quick[name]) for name in quick}, 20)
        (followed := Path(folder, "followed")).touch()
        held = launches(Path(folder, "held"), "tail", "follow", str(followed))
        sizes = interleave({name: partial(memory, held[name]) for name in held}, 3, warmup=0)

    table = Table("One node", "Launcher", "Exec to the command's start", "Launcher's PSS")
    for name in quick:
        table.row(name, times[name].show(ms), mib(sizes[name].median))
    for name in PLAIN, TRAIN:
        extra = times[name].median - times[TINI].median
        ratio = times[TOOLKIT].median / times[name].median
        table.target(f"{name} starts at most 5 ms after `tini`", ms(extra), extra <= 0.005)
        table.target(
            f"{name} starts 50 times sooner than the toolkit", f"{ratio:.0f}×", ratio >= 50
        )
    most = max(sizes[name].median for name in (PLAIN, TRAIN, EIGHT))
    table.target("trainit's processes take under 12 MiB", mib(most), most < 12 * 2**20)
    yield table
