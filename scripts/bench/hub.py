"""A model from the Hugging Face hub into an empty cache, beside `hf download`.

It uses the network. HUB_MODEL names another model, and HF_ENDPOINT a mirror.
"""

import os
from collections.abc import Iterator
from functools import partial

from .checkpoint import scratch, with_peak
from .data import MEMORY_LIMIT, judge
from .harness import Command, Table, binary, interleave, mib, need, output, seconds, timed

MODEL = os.environ.get("HUB_MODEL", "distilbert/distilgpt2")
# What `from_pretrained` reads. A repository often has its weights in other formats too.
PATTERNS = ["*.json", "*.txt", "*.safetensors"]
ROUNDS = 5


def download(command: Command, peaks: list[int], results: set[str]) -> float:
    """The command's last word is the cache."""
    with scratch() as home:
        env = dict(os.environ, HF_HOME=str(home), HF_HUB_CACHE=str(home / "hub"))
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
        elapsed = timed([*with_peak(home / "peak"), *command, home / "hub"], env=env)
        peaks.append(int((home / "peak").read_text()) << 10)
        results.add(output(["sh", "-c", "cksum */snapshots/*/* */refs/main"], cwd=home / "hub"))
    return elapsed


def run() -> Iterator[Table]:
    included = [f"--include={pattern}" for pattern in PATTERNS]
    commands: dict[str, Command] = {
        "trainit": [binary(), "fetch", f"hf://{MODEL}/{{{','.join(PATTERNS)}}}"],
        "peer": [
            need("hub") / "bin/hf",
            "download",
            MODEL,
            *included,
            "--exclude=*/*",
            "--cache-dir",
        ],
    }
    peaks: dict[str, list[int]] = {name: [] for name in commands}
    results: set[str] = set()
    measures = {name: partial(download, it, peaks[name], results) for name, it in commands.items()}
    times = interleave(measures, ROUNDS)
    if len(results) != 1:
        raise RuntimeError(f"the results differ: {results}")
    size = sum(int(line.split()[1]) for line in results.pop().splitlines())
    table = Table(f"{MODEL}, {size / 1e6:.0f} MB, into memory", "", "trainit", "hf download")
    table.row("Time", *(sample.show(seconds) for sample in times.values()))
    table.row("Peak memory", *(mib(max(each)) for each in peaks.values()))
    judge(table, "against `hf download`", times["trainit"], times["peer"], 1.0)
    most = max(peaks["trainit"])
    table.target("under 256 MiB", mib(most), most < MEMORY_LIMIT)
    yield table
