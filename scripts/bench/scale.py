"""How the time to join, run `true` and exit grows with the number of nodes."""

from collections.abc import Iterator
from functools import partial

from .harness import Table, bare_env, binary, interleave, ms, output, seconds, timed

SIZES = [20, 50, 100, 200]


def job(nodes: int, *command: str) -> list[str]:
    return [str(binary()), "local", "-n", str(nodes), "--log-prefix=off", "--", *command]


def run() -> Iterator[Table]:
    small, large = SIZES[0], SIZES[-1]
    ranks = output(job(large, "echo", "%{rank}/%{world_size}"), env=bare_env()).split()
    if sorted(ranks) != sorted(f"{rank}/{large}" for rank in range(large)):
        raise RuntimeError(f"{large} nodes did not form one job: {ranks}")

    runs = {str(nodes): partial(timed, job(nodes, "true"), env=bare_env()) for nodes in SIZES}
    times = interleave(runs, rounds=5)
    each = {nodes: times[str(nodes)].median / nodes for nodes in SIZES}
    table = Table("`trainit local -n N -- true`", "Nodes", "Whole job", "Per node")
    for nodes in SIZES:
        table.row(nodes, times[str(nodes)].show(seconds), ms(each[nodes]))
    whole, growth = times[str(large)].median, each[large] / each[small]
    table.target(f"{large} nodes within 5 s", seconds(whole), whole <= 5)
    claim = f"Linear: a node costs at most 1.5 times as much at {large} as at {small}"
    table.target(claim, f"{growth:.2f}×", growth <= 1.5)
    yield table
