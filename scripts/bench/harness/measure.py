"""Taking measurements side by side."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .system import Command, output


@dataclass
class Sample:
    values: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def show(self, unit: Callable[[float], str]) -> str:
        """The median and the range, such as `1.2 ms (1.1 to 1.9)`."""
        low, high = (unit(pick(self.values)).split()[0] for pick in (min, max))
        return f"{unit(self.median)} ({low} to {high})"


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int, warmup: int = 1
) -> dict[str, Sample]:
    """Measures each contender once a round, in rotating order, so that drift hits all alike."""
    names = list(contenders)
    samples = {name: Sample() for name in names}
    for turn in range(-warmup, rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            value = contenders[name]()
            if turn >= 0:
                samples[name].values.append(value)
    return samples


def timed(command: Command, **options: Any) -> float:
    """The seconds that a command takes, which must succeed."""
    start = time.perf_counter()
    output(command, **options)
    return time.perf_counter() - start


def pss(pids: Iterable[int]) -> float:
    """The proportional set size of these processes together, in bytes."""
    rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    lines = (line for rollup in rollups for line in rollup.splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
