"""Runs each fault against each launcher, prints the table, and exits 1 if trainit broke a promise."""

import argparse
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench.harness import need
from bench.harness.containers import network
from bench.harness.table import markdown

from .faults import FAULTS, NAN, Fault, Trial, stage
from .launchers import HOSTS, LAUNCHERS, LEADER, Launcher

# How long after a fault a node counts as still running. The toolkit sleeps for 30 s at times.
PATIENCE = 45
OVERLAP = 16

# Trials under way then still end by themselves, and remove their containers.
interrupted = threading.Event()


@dataclass
class Ended:
    host: str
    code: int | None
    after: float
    log: str

    def __str__(self) -> str:
        role = "leader" if self.host == LEADER else "worker"
        if self.code is None:
            return f"{role} **still running**"
        return f"{role} {self.code} in {self.after:.{2 if self.after < 2 else 1}f} s"


@dataclass
class Result:
    fault: Fault
    launcher: Launcher
    nodes: list[Ended]
    checkpoints: int

    def __str__(self) -> str:
        parts = [str(node) for node in self.nodes]
        if self.fault.saves:
            parts.append(f"{self.checkpoints} of {len(HOSTS)} saved")
        if self.fault.cause == NAN:
            parts.append(f"error text on {sum(NAN in node.log for node in self.nodes)} of 2")
        return "; ".join(parts)

    def keeps_promise(self) -> bool:
        fault = self.fault
        return (not fault.saves or self.checkpoints == len(HOSTS)) and all(
            node.code == fault.code
            and node.after <= (fault.within or PATIENCE)
            and fault.cause in node.log.rpartition("error")[2]
            for node in self.nodes
        )


def attempt(fault: Fault, launcher: Launcher, logs: Path | None) -> Result:
    with network() as net:
        trial = Trial(launcher, net)
        try:
            with stage:
                if interrupted.is_set():
                    sys.exit("interrupted")
                fault.strike(trial)
                for host in trial.survivors:
                    trial.nodes[host].ending.wait(trial.struck + fault.quiet - time.time())
            nodes = []
            for node in (trial.nodes[host] for host in trial.survivors):
                end = node.ending.wait(trial.struck + PATIENCE - time.time())
                code, after = (node.code(), end - trial.struck) if end else (None, PATIENCE)
                nodes.append(Ended(node.name, code, after, node.log()))
        finally:
            for node in trial.nodes.values() if logs else []:
                Path(f"{logs}/{fault.key}-{launcher.key}-{node.name}.log").write_text(node.log())
        saved = sum(path.read_text() == "begun\nwhole\n" for path in net.shared.glob("checkpoint*"))
    result = Result(fault, launcher, nodes, saved)
    print(f"{fault.key}, {launcher.key}: {result}", file=sys.stderr, flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(prog="make reliability", description=__doc__)
    parser.add_argument("--fault", action="append", choices=[fault.key for fault in FAULTS])
    parser.add_argument("--launcher", action="append", choices=[each.key for each in LAUNCHERS])
    parser.add_argument("--logs", type=Path, help="keep the nodes' logs in this folder")
    args = parser.parse_args()
    faults = [fault for fault in FAULTS if fault.key in (args.fault or [fault.key])]
    launchers = [each for each in LAUNCHERS if each.key in (args.launcher or [each.key])]
    for name in ["image-mpi", "image-busybox", *(n for each in launchers for n in each.needs)]:
        need(name)
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)

    cases = [(f, each) for f in faults for each in launchers if f.peers_too or each.is_trainit]
    # Trials that only wait overlap, so those likely to wait long go first.
    cases.sort(
        key=lambda case: (case[0].key != "late", case[1].key != "toolkit", case[0].quiet > 0)
    )
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: interrupted.set())
    with ThreadPoolExecutor(OVERLAP) as pool:
        results = list(pool.map(lambda case: attempt(case[0], case[1], args.logs), cases))

    cells = {(result.fault.key, result.launcher.key): str(result) for result in results}
    rows = [[f.title, *(cells.get((f.key, e.key), "n/a") for e in launchers)] for f in faults]
    print(markdown([["Fault", *(each.title for each in launchers)], *rows]), end="\n\n")
    broken = [each for each in results if each.launcher.is_trainit and not each.keeps_promise()]
    for each in broken:
        print(f"missed: {each.launcher.title}: {each.fault.title}: {each}")
    if not broken and any(each.is_trainit for each in launchers):
        print("trainit met every bound.")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
