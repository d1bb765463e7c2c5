"""The time from exec to the first rank's start, beside torchrun, on one node and on two."""

import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from .harness import Command, Table, bare_env, binary, free_port, interleave, ms, need, running

RANKS_A_NODE = 2
# The rank reports when it ran, and has no interpreter of its own to start.
RANK = ["date", "+started %s.%N"]
TRAINIT, TORCHRUN = "`trainit`", "`torchrun`"


def trainit(nodes: int) -> list[Command]:
    cluster = [f"--hosts={','.join(['127.0.0.1'] * nodes)}", f"--gang-port={free_port()}"]
    ranks = [f"--nproc-per-node={RANKS_A_NODE}", "--", *RANK]
    return [[binary(), *cluster, f"--node-rank={node}", *ranks] for node in range(nodes)]


def torchrun(nodes: int) -> list[Command]:
    program = need("torch") / "bin/torchrun"
    cluster = [f"--nnodes={nodes}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    ranks = [f"--nproc-per-node={RANKS_A_NODE}", "--no-python", *RANK]
    return [[program, *cluster, f"--node-rank={node}", *ranks] for node in range(nodes)]


def time_to_first_rank(launcher: Callable[[int], list[Command]], nodes: int) -> float:
    commands = launcher(nodes)
    options = {"env": bare_env(), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        began = time.time()
        started = [stack.enter_context(running(command, **options)) for command in commands]
        printed = "".join(node.communicate(timeout=120)[0].decode() for node in started)
    stamps = [float(stamp) for stamp in re.findall(r"started (\d+\.\d+)", printed)]
    if len(stamps) != nodes * RANKS_A_NODE or any(node.returncode for node in started):
        raise RuntimeError(f"{commands[0]} printed:\n{printed}")
    return min(stamps) - began


def run() -> Iterator[Table]:
    table = Table("Exec to the first rank's start", "Nodes", TRAINIT, TORCHRUN)
    for nodes in 1, 2:
        launchers = {TRAINIT: trainit, TORCHRUN: torchrun}
        measures = {name: partial(time_to_first_rank, launchers[name], nodes) for name in launchers}
        times = interleave(measures, 7)
        table.row(nodes, times[TRAINIT].show(ms), times[TORCHRUN].show(ms))
        ratio = times[TORCHRUN].median / times[TRAINIT].median
        where = "one node" if nodes == 1 else "two nodes"
        table.target(f"50 times sooner than `torchrun` on {where}", f"{ratio:.0f}×", ratio >= 50)
    yield table
