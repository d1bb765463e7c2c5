"""What trainit adds to a two-container MPI job, against bare mpirun over sshds that are ready."""

import fcntl
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from .harness import Sample, Table, interleave, mib, ms, pss
from .harness.containers import Container, Ending, Network, network, wait_until

BARE, SSHD, BUILTIN = "`mpirun`, sshds ready", "trainit, sshd", "trainit, built-in shell"
FIRST, LAST, EXIT, MEMORY = range(4)

# Both containers wait at this gate, so that Docker's start-up is not measured.
GATE = 'touch /shared/$HOSTNAME; flock -s /shared/gate true; echo opened $EPOCHREALTIME; exec "$@"'
RANK = """
echo began $EPOCHREALTIME
exec python3 -c '
from mpi4py import MPI
import os
MPI.COMM_WORLD.Barrier()
os.system("touch /shared/running; flock -s /shared/hold true")
'
"""


def start(net: Network, contender: str) -> list[Container]:
    rank = ["bash", "/shared/rank"]
    gate = ["bash", "-c", GATE, "gate"]
    if contender == BARE:
        worker = net.start("b", "image-mpi-keys", ["/usr/sbin/sshd", "-De"])
        wait_until("sshd listens", lambda: "listening" in worker.log())
        mpirun = "mpirun --allow-run-as-root --host a:2,b:2 --bind-to none --mca pml ob1".split()
        return [net.start("a", "image-mpi-keys", [*gate, *mpirun, *rank])]
    shell = "sshd" if contender == SSHD else "builtin"
    trainit = f"trainit --hosts a,b --launcher mpi --nproc-per-node 2 --remote-shell {shell} --"
    return [net.start(name, "image-mpi", [*gate, *trainit.split(), *rank]) for name in "ab"]


def one_job(contender: str) -> dict[int, float]:
    with network() as net, open(net.shared / "gate", "w") as gate:
        (net.shared / "rank").write_text(RANK)
        with open(net.shared / "hold", "w") as hold:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(hold, fcntl.LOCK_EX)
            nodes = start(net, contender)
            wait_until("all wait", lambda: all((net.shared / n.name).exists() for n in nodes))
            time.sleep(0.2)
            gate.close()
            wait_until("ranks run", lambda: (net.shared / "running").exists(), limit=60)
            mpirun = Ending(nodes[0].processes("orterun")[0])
            memory = max(pss(node.processes("trainit")) for node in nodes)
        ends = [ending.wait(60) for ending in [mpirun, *(node.ending for node in nodes)]]
        log = "".join(node.log() for node in nodes)
        opened, began = (
            [float(stamp) for stamp in re.findall(rf"{word} (\d+\.\d+)", log)]
            for word in ("opened", "began")
        )
        if None in ends or len(began) != 4 or any(node.code() for node in nodes):
            raise RuntimeError(f"{contender} did not run four ranks to success:\n{log}")
        mpirun_end, *node_ends = (end for end in ends if end is not None)
        return {
            FIRST: min(began) - min(opened),
            LAST: max(began) - min(opened),
            EXIT: max(node_ends) - mpirun_end,
            MEMORY: memory,
        }


def run() -> Iterator[Table]:
    jobs: dict[str, list[dict[int, float]]] = defaultdict(list)

    def measure(contender: str) -> float:
        jobs[contender].append(one_job(contender))
        return jobs[contender][-1][FIRST]

    def sample(contender: str, figure: int) -> Sample:
        return Sample([job[figure] for job in jobs[contender][1:]])  # Without the warm-up.

    first = interleave({name: partial(measure, name) for name in (BARE, SSHD, BUILTIN)}, rounds=5)
    columns = ["First rank starts", "Last rank starts", "mpirun's end to last exit", "PSS a node"]
    table = Table("Two containers, four ranks", "Launcher", *columns)
    table.row(BARE, first[BARE].show(ms), sample(BARE, LAST).show(ms), "", "")
    for name in SSHD, BUILTIN:
        leaving, memory = sample(name, EXIT), sample(name, MEMORY).median
        starts = [first[name].show(ms), sample(name, LAST).show(ms)]
        table.row(name, *starts, leaving.show(ms), mib(memory))
        extra, slowest = first[name].median - first[BARE].median, max(leaving.values)
        table.target(f"{name}: first rank within 0.3 s of bare mpirun", ms(extra), extra <= 0.3)
        table.target(f"{name}: every exit within 0.2 s of mpirun's", ms(slowest), slowest <= 0.2)
        table.target(f"{name}: under 12 MiB", mib(memory), memory < 12 * 2**20)
    yield table
