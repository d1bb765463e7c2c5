"""What the suites share: prerequisites, interleaved measuring and tables."""

from .measure import Sample, interleave, pss, timed
from .system import REPO, Command, bare_env, binary, family, free_port, need, output, running
from .table import Table, mib, ms, seconds

__all__ = [
    "REPO",
    "Command",
    "Sample",
    "Table",
    "bare_env",
    "binary",
    "family",
    "free_port",
    "interleave",
    "mib",
    "ms",
    "need",
    "output",
    "pss",
    "running",
    "seconds",
    "timed",
]
