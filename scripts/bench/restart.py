"""From a crash to the next training step, beside torchrun and ft_launcher; and from a killed node to its spare."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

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
    pss,
    running,
    seconds,
)
from .harness.containers import network, wait_until, with_prefix

SCRIPT = Path(__file__).parent / "harness/crashing.py"
RANKS, ROUNDS = 2, 5
# Cold restarts differ by less than one varies, so their medians need more rounds.
ROUNDS_BESIDE_PEERS = 13
# Long enough for the next attempt's imports to end, and too short for that.
LATE, EARLY = 12.0, 0.5
COLD, WARM = "`trainit`", "`trainit --preload auto`"
TORCHRUN, FT_LAUNCHER = "`torchrun`", "`ft_launcher`"
ENV = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    # Without it, torchrun's second attempt finds the first one's keys and fails.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


def python() -> Path:
    return need("trainers") / "bin/python"


def trainit(*options: str) -> Command:
    job = [f"--nproc-per-node={RANKS}", "--max-restarts=1", f"--base-port={free_port()}"]
    return [binary(), *job, *options, "--", python()]


def elastic_agent(*module: str) -> Command:
    job = [f"--nproc-per-node={RANKS}", "--max-restarts=1", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    return [python(), "-m", *module, *job, *meeting]


LAUNCHERS: dict[str, Callable[[], Command]] = {
    WARM: partial(trainit, "--preload=auto"),
    COLD: trainit,
    TORCHRUN: partial(elastic_agent, "torch.distributed.run"),
    FT_LAUNCHER: partial(
        elastic_agent,
        "nvidia_resiliency_ext.fault_tolerance.launcher",
        "--ignore-missing-fault-tol-cfg",
        "--monitor-interval=0.1",
    ),
}


def stamps(text: str, event: str) -> list[float]:
    return [float(stamp) for stamp in re.findall(rf"\b{event} (\d+\.\d+)", text)]


def recovery(name: str, crash_after: float, memory: Sample) -> float:
    """Also adds the memory of all its processes shortly before a late crash."""
    env = bare_env(
        **ENV, **({"PYTHONPATH": str(need("ft-launcher"))} if name == FT_LAUNCHER else {})
    )
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        command = [*LAUNCHERS[name](), SCRIPT, f"{folder}/crashed", str(crash_after)]
        with running(command, env=env, cwd=folder, stdout=log, stderr=subprocess.STDOUT) as job:

            def times(event: str) -> list[float]:
                text = Path(log.name).read_text(errors="replace")
                if job.poll() is not None or "starting cold" in text:
                    raise RuntimeError(f"{name} printed:\n{text[-4000:]}")
                return stamps(text, event)

            wait_until(f"{name} trains", lambda: times("training"))
            if crash_after == LATE:
                time.sleep(LATE - 2)
                memory.values.append(pss(family(job.pid)))
            wait_until(f"{name} trains again", lambda: len(times("resumed")) == RANKS)
            return max(times("resumed")) - times("crashing")[0]


def after_a_crash() -> Table:
    # Every contender then finds the libraries in the page cache, and their byte code compiled.
    output([python(), "-c", "from transformers import GPT2LMHeadModel"], env=bare_env(**ENV))
    memory = {name: Sample() for name in LAUNCHERS}
    measures = {name: partial(recovery, name, LATE, memory[name]) for name in LAUNCHERS}
    times = interleave(measures, ROUNDS_BESIDE_PEERS, 0)
    peer = times[TORCHRUN].median
    table = Table("From a crash to the next step", "Launcher", "Time", "Of torchrun's", "Memory")
    for name, sample in times.items():
        held = mib(memory[name].median)
        table.row(name, sample.show(seconds), f"{sample.median / peer:.2f}", held)
    for name, most in (WARM, 0.25), (COLD, 1):
        share = times[name].median / peer
        table.target(f"{name} in at most {most} of torchrun's time", f"{share:.2f}", share <= most)
    return table


def after_an_early_crash() -> Table:
    measures = {name: partial(recovery, name, EARLY, Sample()) for name in (WARM, COLD)}
    table = Table(f"From a crash {EARLY} s after the first step to the next", "Launcher", "Time")
    for name, sample in interleave(measures, ROUNDS, 0).items():
        table.row(name, sample.show(seconds))
    return table


def takeover(to_first_step: Sample) -> float:
    """Kills one of two training containers, and returns the time until the spare's script starts."""
    options = [*with_prefix(need("torch")), *with_prefix(need("trainers"))]
    options += [f"--volume={SCRIPT}:/job/train.py:ro"]
    job = ["trainit", "--leader=a", "--nnodes=2:2", "--preload=auto"]
    job += ["--", "python", "/job/train.py", "/crashed", "inf"]
    with network() as net:
        start = partial(net.start, recipe="image-base", argv=job, options=options)
        start("a")
        worker = start("b")
        wait_until("the worker trains", lambda: stamps(worker.log(), "training"))
        spare = start("c")
        time.sleep(LATE)
        killed = time.time()
        os.kill(worker.pid, signal.SIGKILL)
        # Asking Docker takes processor time from what is measured.
        time.sleep(2)
        wait_until("the spare trains", lambda: stamps(spare.log(), "training"))
        to_first_step.values.append(stamps(spare.log(), "training")[0] - killed)
        return stamps(spare.log(), "started")[0] - killed


def after_a_kill() -> Table:
    to_first_step = Sample()
    to_start = Sample([takeover(to_first_step) for _ in range(ROUNDS)])
    table = Table("From a killed node to its spare", "Until", "Time")
    table.row("The spare's rank has started and imported", to_start.show(seconds))
    table.row("Its first step", to_first_step.show(seconds))
    slowest = max(to_start.values)
    table.target("A spare's rank starts within 1 s, every time", seconds(slowest), slowest < 1)
    return table


def run() -> Iterator[Table]:
    yield after_a_crash()
    yield after_an_early_crash()
    yield after_a_kill()
