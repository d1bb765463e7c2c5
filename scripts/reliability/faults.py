"""Each fault, how it is brought about, and what trainit promises for it."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from bench.harness import REPO
from bench.harness.containers import Container, Network, wait_until

from .launchers import CHECKPOINT, HOSTS, LEADER, WORKER, Job, Launcher

PEER_TIMEOUT = 30  # trainit's default.
JOIN_TIMEOUT = 10
LATE = 60

# A trial holds this while it starts and strikes, so that it has the processors to itself.
stage = threading.Lock()


@dataclass
class Trial:
    launcher: Launcher
    net: Network
    nodes: dict[str, Container] = field(default_factory=dict)
    # The time of the fault, and the nodes that are left to react to it.
    struck: float = 0.0
    survivors: tuple[str, ...] = HOSTS

    def start(self, job: Job, *hosts: str) -> None:
        for host in hosts:
            self.nodes[host] = self.launcher.start(self.net, host, job)

    def wait_for(self, *files: str) -> None:
        paths = [self.net.shared / name for name in files]
        wait_until(f"{files} exist", lambda: all(path.exists() for path in paths), limit=120)

    def train(self, saves: bool = False) -> None:
        self.start(Job(saves=saves), *HOSTS)
        self.wait_for("training-0", "training-1")

    def start_alone(self, job: Job) -> None:
        """Starts the leader, and returns once it has loaded and only waits."""
        self.start(job, LEADER)
        self.struck, self.survivors = time.time(), (LEADER,)

        def is_idle() -> bool:
            before = self.nodes[LEADER].cpu_ticks()
            time.sleep(0.5)
            return self.nodes[LEADER].cpu_ticks() - before <= 1

        wait_until("the leader waits", is_idle, limit=60)

    def order(self, code: str) -> None:
        """Has the worker's rank run `die(...)`."""
        (draft := self.net.shared / "draft").write_text(code)
        draft.rename(self.net.shared / "order-1")
        died = self.net.shared / "died"
        wait_until("the rank dies", lambda: died.exists() and died.read_text())
        self.struck = float(died.read_text())

    def stop(self, *hosts: str) -> None:
        # Taken first, so the time that Docker needs counts against the launcher.
        self.struck = time.time()
        for host in hosts:
            if self.nodes[host].ending.time is None:
                self.nodes[host].signal("TERM")


def rank_ends(order: str, trial: Trial) -> None:
    trial.train()
    trial.order(order)


def node_killed(host: str, trial: Trial) -> None:
    trial.train()
    trial.nodes[host].signal("KILL")
    trial.struck = trial.nodes[host].ending.wait(30) or 0
    trial.survivors = tuple(other for other in HOSTS if other != host)


def cut_off(trial: Trial) -> None:
    trial.train()
    trial.struck = trial.nodes[WORKER].cut_off()


def late(trial: Trial) -> None:
    (trial.net.shared / "finish").touch()
    trial.start_alone(Job())
    stage.release()
    time.sleep(LATE)
    stage.acquire()
    trial.start(Job(), WORKER)
    trial.struck, trial.survivors = time.time(), HOSTS


def never(trial: Trial) -> None:
    trial.start_alone(Job(join_timeout=JOIN_TIMEOUT))


def stop_waiting(trial: Trial) -> None:
    trial.start_alone(Job())
    trial.stop(LEADER)


def stop_fetching(trial: Trial) -> None:
    program = (REPO / "tests/containers/stalled_store.py").read_text()
    trial.net.start("store", "image-mpi", ["python3", "-c", program])
    trial.wait_for("store")
    trial.start(Job(data="http://store/data.bin"), *HOSTS)
    trial.wait_for("fetching")
    time.sleep(1)
    trial.stop(WORKER)


def stop_training(hosts: Sequence[str], trial: Trial) -> None:
    trial.train(saves=True)
    trial.stop(*hosts)


@dataclass(frozen=True)
class Fault:
    key: str
    title: str
    strike: Callable[[Trial], None]
    # What trainit promises: every survivor's code, within this many seconds, with this in its log.
    code: int
    within: float | None
    cause: str = ""
    saves: bool = False
    peers_too: bool = True

    @property
    def quiet(self) -> float:
        """How long after the fault no other trial starts, unless this one ends sooner."""
        is_only_waiting = (self.within or 0) > SAVED
        return 0 if is_only_waiting else 3 + CHECKPOINT * self.saves


NAN, TERM, SAVED = "the loss is NaN", "SIGTERM", CHECKPOINT + 1
FAULTS = [
    Fault("late", "The worker starts a minute late", late, 0, None),
    Fault("never", "The worker never starts", never, 75, JOIN_TIMEOUT + 1, WORKER),
    Fault("cut", "The worker is cut off silently", cut_off, 75, PEER_TIMEOUT + 1, "algo-"),
    Fault("exit", "The worker's rank exits 3", partial(rank_ends, "die(3)"), 3, 1, NAN),
    Fault("kill", "The worker's rank is killed", partial(rank_ends, "die()"), 137, 1, "SIGKILL"),
    Fault("leader", "The leader is killed", partial(node_killed, LEADER), 75, 1, LEADER),
    Fault("worker", "The worker is killed", partial(node_killed, WORKER), 75, 1, WORKER),
    Fault("waiting", "SIGTERM while waiting", stop_waiting, 143, 1, TERM),
    Fault("fetching", "SIGTERM while fetching", stop_fetching, 143, 1, TERM, peers_too=False),
    Fault(
        "stop", "SIGTERM to both, training", partial(stop_training, HOSTS), 143, SAVED, TERM, True
    ),
    Fault(
        "stop-one",
        "SIGTERM to the worker",
        partial(stop_training, [WORKER]),
        143,
        SAVED,
        TERM,
        True,
    ),
]
