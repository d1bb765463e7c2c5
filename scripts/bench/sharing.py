"""What sharing a download between nodes saves the store, and what it costs in time and memory."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .harness import Sample, Table, family, interleave, mib, need, output, seconds
from .harness.containers import Container, Network, network, wait_until, with_prefix

MIB = 2**20
KEYS = {
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://store:9000",
}
FILL = """for try in $(seq 100); do s5cmd --retry-count 0 mb s3://bench && break; sleep 0.2; done
    mkdir /disk/new; cd /disk/new
    head -c 512M /dev/urandom >large; head -c 128M large >medium
    mkdir files; head -c 256M large | split -b 128K -a 4 - files/
    tar -c files | gzip -1 >files.tar.gz
    s5cmd --log error cp ./ s3://bench/; cd; rm -r /disk/new"""
SOURCES = {
    "large": ("a file of 512 MiB", 512 * MIB),
    "medium": ("a file of 128 MiB", 128 * MIB),
    "files/": ("2,048 files of 128 KiB", 256 * MIB),
    "files.tar.gz": ("the same as a tar.gz", 256 * MIB),
}
# Containers start slowly, so they wait, and then run one job after the other.
NODE = """while read -r options </shared/go-$(hostname); do
        trainit --data=/data=$options -- sh -c 'echo >/shared/up-$(hostname)
            read -r _ </shared/go-$(hostname)' || echo >/shared/failed
        rm -rf /data/* /data/.trainit*; echo >/shared/clear-$(hostname)
    done"""


@dataclass
class Run:
    seconds: float
    copies: float
    memory: int


def limit(container: Container, megabits: int | None) -> None:
    shape = f"tbf rate {megabits}mbit burst 512kb latency 100ms" if megabits else "pfifo"
    output(["docker", "exec", container.id, *f"tc qdisc replace dev eth0 root {shape}".split()])


def peak_memory(node: Container) -> int:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in family(node.pid))
    lines = (line for status in statuses for line in status.splitlines())
    return max(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:"))


class Cluster:
    def __init__(self, net: Network) -> None:
        self.net, self.nodes = net, list[Container]()
        server = {"MINIO_ROOT_USER": "benchmark", "MINIO_ROOT_PASSWORD": "benchmark", "CI": "true"}
        server |= {f"MINIO_{name}": "off" for name in ["UPDATE", "CALLHOME_ENABLE", "BROWSER"]}
        server |= KEYS | {"S3_ENDPOINT_URL": "http://127.0.0.1:9000"}
        options = ["--cap-add=NET_ADMIN", "--tmpfs=/disk", *with_prefix(need("minio"))]
        argv = ["minio", "server", "/disk/store"]
        self.store = net.start("store", "image-shaping", argv, server, options)
        output(["docker", "exec", self.store.id, "sh", "-ec", FILL])

    def grow(self, count: int) -> None:
        for name in (f"n{rank}" for rank in range(len(self.nodes), count)):
            output(["mkfifo", self.net.shared / f"go-{name}"])
            argv, options = ["sh", "-c", NODE], ["--cap-add=NET_ADMIN", "--volume=/data"]
            self.nodes.append(self.net.start(name, "image-shaping", argv, KEYS, options))

    def sent(self) -> int:
        rows = Path(f"/proc/{self.store.pid}/net/dev").read_text().splitlines()
        return next(int(row.split()[9]) for row in rows if "eth0:" in row)

    def wait_for(self, sign: str, nodes: list[Container]) -> float:
        """Returns when the last node left its sign."""
        paths = [self.net.shared / f"{sign}-{node.name}" for node in nodes]
        failed = self.net.shared / "failed"
        wait_until(f"all nodes are {sign}", lambda: failed.exists() or all(map(Path.exists, paths)))
        if failed.exists():
            raise RuntimeError(f"a job failed:\n{nodes[0].log()[-2000:]}")
        last = max(path.stat().st_mtime for path in paths)
        for path in paths:
            path.unlink()
        return last

    def tell(self, nodes: list[Container], line: str) -> None:
        with ExitStack() as pipes:
            paths = (self.net.shared / f"go-{node.name}" for node in nodes)
            for pipe in [pipes.enter_context(path.open("w")) for path in paths]:
                print(line, file=pipe, flush=True)

    def run(self, count: int, source: str, sharing: str) -> Run:
        """From the start of trainit on all nodes until the last rank runs."""
        nodes = self.nodes[:count]
        hosts = ",".join(node.name for node in nodes)
        sent, start = self.sent(), time.time()
        self.tell(nodes, f"s3://bench/{source} --hosts={hosts} --share-downloads={sharing}")
        took = self.wait_for("up", nodes) - start
        run = Run(took, (self.sent() - sent) / SOURCES[source][1], max(map(peak_memory, nodes)))
        self.tell(nodes, "")
        self.wait_for("clear", nodes)
        return run


class Race:
    """Times runs side by side, and keeps the worst of what else they show."""

    def __init__(self, cluster: Cluster, source: str, **runs: tuple[int, str]) -> None:
        self.cluster, self.source = cluster, source
        self.copies, self.memory = dict.fromkeys(runs, 0.0), 0
        contenders = {name: partial(self.once, name, *run) for name, run in runs.items()}
        self.times: dict[str, Sample] = interleave(contenders, rounds=3, warmup=0)

    def once(self, name: str, count: int, sharing: str) -> float:
        run = self.cluster.run(count, self.source, sharing)
        self.copies[name] = max(self.copies[name], run.copies)
        self.memory = max(self.memory, run.memory)
        return run.seconds

    def judge(self, table: Table, label: str, most: float, peer: str) -> None:
        ours, theirs, copies = self.times["shared"], self.times["peer"], self.copies["shared"]
        table.row(
            label, ours.show(seconds), theirs.show(seconds), f"{copies:.2f}", mib(self.memory)
        )
        ratio = ours.median / theirs.median
        table.target(f"{label}: at most {most} times {peer}", f"{ratio:.2f}×", ratio <= most)
        table.target(f"{label}: at most 1.25 copies", f"{copies:.2f}", copies <= 1.25)
        table.target(f"{label}: under 256 MiB", mib(self.memory), self.memory < 256 * MIB)


def limited(cluster: Cluster) -> Table:
    title = "8 nodes, with the store and each node limited to 400 Mbit/s"
    table = Table(title, "Source", "8 nodes", "1 node", "Most copies", "Peak memory")
    for container in [cluster.store, *cluster.nodes]:
        limit(container, 400)
    for source in ["large", "files/", "files.tar.gz"]:
        race = Race(cluster, source, shared=(8, "on"), peer=(1, "off"))
        race.judge(table, SOURCES[source][0], 1.5, "one node")
    for container in [cluster.store, *cluster.nodes]:
        limit(container, None)
    return table


def unlimited(cluster: Cluster) -> Table:
    table = Table("No limit", "Source", "Shared", "Not shared", "Most copies", "Peak memory")
    for count, source in [(8, "large"), (8, "files/"), (8, "files.tar.gz"), (32, "medium")]:
        cluster.grow(count)
        race = Race(cluster, source, shared=(count, "on"), peer=(count, "off"))
        race.judge(table, f"{count} nodes, {SOURCES[source][0]}", 1.2, "not sharing")
    return table


def run() -> Iterator[Table]:
    with network() as net:
        cluster = Cluster(net)
        cluster.grow(8)
        yield limited(cluster)
        yield unlimited(cluster)
