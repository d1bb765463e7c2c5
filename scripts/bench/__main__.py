"""Runs the benchmark suites, prints Markdown, and exits 1 if a target is missed or a suite breaks."""

import argparse
import importlib
import os
import platform
import signal
import sys
import traceback
from pathlib import Path


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return f"{model}, {cores} cores, Linux {platform.release()}, load {os.getloadavg()[0]:.1f}"


def run_suite(name: str) -> list[str]:
    """Prints a suite's tables and returns what went wrong."""
    print(f"\n## {name}", flush=True)
    missed: list[str] = []
    try:
        for table in importlib.import_module(f"{__package__}.{name}").run():
            print(f"\n{table}", flush=True)
            missed += [f"{name}: missed: {claim}" for claim in table.missed()]
    except Exception as error:  # The other suites should still run.
        traceback.print_exc()
        missed.append(f"{name}: broke: {type(error).__name__}")
    return missed


def main() -> int:
    suites = sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py"))
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("suite", nargs="*", help=f"any of {', '.join(suites)}; all by default")
    chosen = parser.parse_args().suite or suites
    if unknown := set(chosen) - set(suites):
        parser.error(f"no suite {', '.join(sorted(unknown))}; there are {', '.join(suites)}")
    # Unwinding lets a suite remove its containers and servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    print(machine())
    problems = [problem for name in chosen for problem in run_suite(name)]
    print("", *problems or ["Every target was met."], sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
