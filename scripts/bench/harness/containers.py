"""Containers on a private network, with the kernel's own times for their ends."""

import itertools
import os
import select
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .system import DEADLINE, binary, family, need, output

LABEL = "--label=trainit-lab"
SYSTEM_PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
serial = itertools.count()


def image(recipe: str) -> str:
    return (need(recipe) / "image").read_text().strip()


def with_prefix(prefix: Path) -> list[str]:
    """Options that mount a prerequisite and put its programs first on PATH."""
    return [f"--volume={prefix}:{prefix}:ro", f"--env=PATH={prefix}/bin:{SYSTEM_PATH}"]


def wait_until(what: str, condition: Callable[[], object], limit: float = DEADLINE) -> None:
    deadline = time.monotonic() + limit
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting until {what}")
        time.sleep(0.05)


class Ending:
    """When a process ends, on the clock of `time.time`. It need not be our child."""

    def __init__(self, pid: int) -> None:
        self.time: float | None = None
        self.watcher = threading.Thread(target=self.watch, args=[os.pidfd_open(pid)], daemon=True)
        self.watcher.start()

    def watch(self, handle: int) -> None:
        select.select([handle], [], [])
        self.time = time.time()
        os.close(handle)

    def wait(self, limit: float) -> float | None:
        self.watcher.join(max(limit, 0))
        return self.time


class Container:
    def __init__(self, name: str, identity: str) -> None:
        self.name, self.id = name, identity
        self.pid = int(output(["docker", "inspect", "--format={{.State.Pid}}", identity]))
        if self.pid == 0:
            raise RuntimeError(f"{name} ended at once:\n{self.log()}")
        # PID 1 is the last process of a container to end.
        self.ending = Ending(self.pid)

    def log(self) -> str:
        command = ["docker", "logs", self.id]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")

    def code(self) -> int:
        return int(output(["docker", "wait", self.id]))

    def signal(self, name: str) -> None:
        output(["docker", "kill", f"--signal={name}", self.id])

    def processes(self, program: str) -> list[int]:
        """Its processes whose executable has this name, by this machine's numbering."""
        found = []
        for pid in family(self.pid):
            with suppress(OSError):  # It has just ended.
                if Path(f"/proc/{pid}/exe").readlink().name == program:
                    found.append(pid)
        return found

    def cpu_ticks(self) -> int:
        """The processor time that PID 1 has used, in hundredths of a second."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2].split()
        return int(fields[11]) + int(fields[12])

    def cut_off(self) -> float:
        """Drops its traffic both ways with no reset, as in tests/support/rig.rs, and says when."""
        cut = "ip link set dev eth0 address 02:00:00:00:00:01 arp off && cat /proc/uptime"
        beside = ["--rm", LABEL, "--cap-add=NET_ADMIN", f"--network=container:{self.id}"]
        uptime = output(["docker", "run", *beside, image("image-busybox"), "sh", "-c", cut])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + float(uptime.split()[0])


class Network:
    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.name = f"trainit-bench-{os.getpid()}-{next(serial)}"
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.shared = Path(cleanup.enter_context(folder))
        # Docker's own pool has room for only some 30 networks.
        for _ in range(256):
            subnet = f"--subnet=10.214.{(os.getpid() + next(serial)) % 256}.0/24"
            try:
                output(["docker", "network", "create", "--internal", LABEL, subnet, self.name])
            except RuntimeError as error:
                if "overlap" not in str(error):
                    raise
            else:
                cleanup.callback(output, ["docker", "network", "rm", self.name])
                return
        raise RuntimeError("every subnet of 10.214.0.0/16 is taken")

    def start(
        self,
        name: str,
        recipe: str,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
    ) -> Container:
        """Starts `argv` as PID 1, with trainit on PATH and the shared folder at /shared."""
        identity = f"{self.name}-{name}"
        self.cleanup.callback(output, ["docker", "rm", "--force", "--volumes", identity])
        # Nodes that shared one file would share its pages, and each look smaller than it is.
        own = shutil.copy(binary(), self.shared / f"trainit-{name}")
        variables = {"AWS_EC2_METADATA_DISABLED": "true", **(env or {})}
        output(
            ["docker", "run", "--detach", LABEL, f"--name={identity}", f"--hostname={name}"]
            + [f"--network={self.name}", f"--network-alias={name}", "--dns=127.0.0.1"]
            + [f"--volume={own}:/usr/local/bin/trainit:ro", f"--volume={self.shared}:/shared"]
            + ["--dns-option=timeout:1", "--dns-option=attempts:1"]
            + [f"--env={key}={value}" for key, value in variables.items()]
            + [*options, image(recipe), *argv]
        )
        return Container(name, identity)


@contextmanager
def network() -> Iterator[Network]:
    """A network that reaches nothing else. It and its containers are removed afterwards."""
    with ExitStack() as cleanup:
        yield Network(cleanup)
