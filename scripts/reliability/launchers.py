"""How each launcher starts one node of the same two-node job, with one rank a node."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from bench.harness import REPO, need, sagemaker
from bench.harness.containers import Container, Network, with_prefix

HOSTS = LEADER, WORKER = "algo-1", "algo-2"
PROGRAM = REPO / "tests/containers/rank.py"
CHECKPOINT = 5


@dataclass(frozen=True)
class Job:
    """Whatever is not set here stays at the launcher's default."""

    saves: bool = False
    join_timeout: int | None = None
    data: str | None = None

    def command(self, net: Network, collective: str) -> list[str]:
        shutil.copy(PROGRAM, net.shared)
        saving = [f"--checkpoint={CHECKPOINT}"] * self.saves
        return ["/shared/rank.py", f"--collective={collective}", *saving]


def trainit(net: Network, host: str, job: Job, launcher: str) -> Container:
    argv = ["trainit", f"--hosts={','.join(HOSTS)}", f"--launcher={launcher}"]
    argv += [f"--join-timeout={job.join_timeout}s"] if job.join_timeout else []
    argv += [f"--data={job.data}"] if job.data else []
    argv += ["--", "python3", *job.command(net, "mpi" if launcher == "mpi" else "gloo")]
    options = [] if launcher == "mpi" else with_prefix(need("torch"))
    return net.start(host, "image-mpi", argv, options=options)


def torchrun(net: Network, host: str, job: Job) -> Container:
    argv = ["torchrun", "--nnodes=2", f"--node-rank={HOSTS.index(host)}", f"--master-addr={LEADER}"]
    argv += [f"--rdzv-conf=timeout={job.join_timeout}"] if job.join_timeout else []
    argv += job.command(net, "gloo")
    return net.start(host, "image-mpi", argv, options=with_prefix(need("torch")))


def toolkit(net: Network, host: str, job: Job) -> Container:
    settings = {"sagemaker_program": "rank.py", "sagemaker_mpi_enabled": True, "collective": "mpi"}
    saving = {"checkpoint": CHECKPOINT} if job.saves else {}
    shutil.copy(PROGRAM, sagemaker.lay_out(net.shared / host, host, HOSTS, settings | saving))
    options = [f"--volume={net.shared / host}:/opt/ml", *with_prefix(need("sagemaker-mpi"))]
    return net.start(host, "image-mpi-keys", ["train"], sagemaker.AWS, options)


@dataclass(frozen=True)
class Launcher:
    key: str
    title: str
    start: Callable[[Network, str, Job], Container]
    needs: Sequence[str]

    @property
    def is_trainit(self) -> bool:
        return self.title.startswith("trainit")


LAUNCHERS = [
    Launcher("process", "trainit, `process`", partial(trainit, launcher="process"), ["torch"]),
    Launcher("mpi", "trainit, `mpi`", partial(trainit, launcher="mpi"), []),
    Launcher("toolkit", "`sagemaker-training`", toolkit, ["sagemaker-mpi", "image-mpi-keys"]),
    Launcher("torchrun", "`torchrun`", torchrun, ["torch"]),
]
