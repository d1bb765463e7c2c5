"""Each fault, how it is brought about, and what trainit promises for it."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bench.harness.containers import Container, Network, wait_until

from .launchers import CHECKPOINT, HOSTS, LEADER, WORKER, Job, Launcher

PEER_TIMEOUT = 30  # trainit's default.
JOIN_TIMEOUT = 10
LATE = 60
# Enough for each launcher to load and begin waiting.
SETTLE = 4

STALLED_STORE = """
import pathlib, socket, time
server = socket.create_server(("", 80))
pathlib.Path("/shared/store").touch()
held = []
while True:
    held.append(server.accept()[0])
    held[-1].recv(65536)
    held[-1].sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 1000000\\r\\n\\r\\n" + bytes(1000))
    pathlib.Path("/shared/fetching").touch()
"""

# Jobs start one at a time, since loading is what takes the processor.
starting = threading.Lock()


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

    @contextmanager
    def training(self, saves: bool = False) -> Iterator[None]:
        with starting:
            self.start(Job(saves=saves), *HOSTS)
            self.wait_for("training-0", "training-1")
            yield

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


def rank_ends(order: str) -> Callable[[Trial], None]:
    def strike(trial: Trial) -> None:
        with trial.training():
            trial.order(order)

    return strike


def node_killed(host: str) -> Callable[[Trial], None]:
    def strike(trial: Trial) -> None:
        with trial.training():
            trial.nodes[host].signal("KILL")
            trial.struck = trial.nodes[host].ending.wait(30) or 0
            trial.survivors = tuple(other for other in HOSTS if other != host)

    return strike


def cut_off(trial: Trial) -> None:
    with trial.training():
        trial.struck = trial.nodes[WORKER].cut_off()


def late(trial: Trial) -> None:
    (trial.net.shared / "finish").touch()
    with starting:
        trial.start(Job(), LEADER)
    time.sleep(LATE)
    trial.struck = time.time()
    trial.start(Job(), WORKER)


def never(trial: Trial) -> None:
    with starting:
        trial.start(Job(join_timeout=JOIN_TIMEOUT), LEADER)
    trial.struck, trial.survivors = time.time(), (LEADER,)


def stop_waiting(trial: Trial) -> None:
    with starting:
        trial.start(Job(), LEADER)
        time.sleep(1 if trial.launcher.is_trainit else SETTLE)
        trial.stop(LEADER)
    trial.survivors = (LEADER,)


def stop_fetching(trial: Trial) -> None:
    trial.net.start("store", "image-mpi", ["python3", "-c", STALLED_STORE])
    trial.wait_for("store")
    trial.start(Job(data="http://store/data.bin"), *HOSTS)
    trial.wait_for("fetching")
    time.sleep(1)
    trial.stop(WORKER)


def stop_training(*hosts: str) -> Callable[[Trial], None]:
    def strike(trial: Trial) -> None:
        with trial.training(saves=True):
            trial.stop(*hosts)

    return strike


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
    def is_slow(self) -> bool:
        return self.within is None or self.within > CHECKPOINT + 1


NAN, TERM, SAVED = "the loss is NaN", "SIGTERM", CHECKPOINT + 1
FAULTS = [
    Fault("late", "The worker starts a minute late", late, 0, None),
    Fault("never", "The worker never starts", never, 75, JOIN_TIMEOUT + 1, WORKER),
    Fault("cut", "The worker is cut off silently", cut_off, 75, PEER_TIMEOUT + 1, "algo-"),
    Fault("exit", "The worker's rank exits 3", rank_ends("die(3)"), 3, 1, NAN),
    Fault("kill", "The worker's rank is killed", rank_ends("die()"), 137, 1, "SIGKILL"),
    Fault("leader", "The leader is killed", node_killed(LEADER), 75, 1, LEADER),
    Fault("worker", "The worker is killed", node_killed(WORKER), 75, 1, WORKER),
    Fault("waiting", "SIGTERM while waiting", stop_waiting, 143, 1, TERM),
    Fault("fetching", "SIGTERM while fetching", stop_fetching, 143, 1, TERM, peers_too=False),
    Fault("stop", "SIGTERM to both, training", stop_training(*HOSTS), 143, SAVED, TERM, True),
    Fault("stop-one", "SIGTERM to the worker", stop_training(WORKER), 143, SAVED, TERM, True),
]
