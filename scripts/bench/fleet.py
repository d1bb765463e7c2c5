"""What `trainit fleet` adds to the cost of logging in, on twenty hosts."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .harness import Table, bare_env, binary, interleave, need, output, running, seconds, timed
from .harness.containers import network, wait_until

HOSTS, ROUNDS = 20, 7
PLAIN = "`ssh HOST true`, all at once"
SSHD = """
install -D -o ada /shared/key.pub /home/ada/.ssh/authorized_keys
exec /usr/sbin/sshd -D -e -f /dev/null -h /shared/host-key
"""
JOB = """
hosts: [{hosts}]
data: [/usr/include/linux]
setup: [{{run: wc -l data/*.h >lines, inputs: [data/types.h]}}]
fleet: {{ssh-config: ssh.conf, paths: {{PYTHONPATH: lib}}}}
"""


def plain(hosts: list[str], config: Path, env: dict[str, str]) -> float:
    began = time.perf_counter()
    with ExitStack() as logins:
        commands = (["ssh", "-F", str(config), host, "true"] for host in hosts)
        started = [logins.enter_context(running(command, env=env)) for command in commands]
        # With a timeout, `wait` would poll, and be late by up to 50 ms.
        if any(login.wait() for login in started):
            raise RuntimeError("a plain login failed")
    return time.perf_counter() - began


def run() -> Iterator[Table]:
    env = bare_env()
    env["PATH"] = f"{need('openssh')}/bin:{env['PATH']}"
    with network() as net, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for key in ["key", "host-key"]:
            output(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", net.shared / key], env=env)
        net.shared.chmod(0o755)
        start = partial(net.start, recipe="image-fleet", argv=["sh", "-c", SSHD])
        machines = [start(f"host{n}", options=["--volume=/home"]) for n in range(HOSTS)]
        wait_until("sshd listens", lambda: all("listening" in host.log() for host in machines))
        address = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
        hosts = output(["docker", "inspect", address, *(host.id for host in machines)]).split()

        config = folder / "ssh.conf"
        config.write_text(
            f"User ada\nIdentityFile {net.shared}/key\nUserKnownHostsFile {folder}/known\n"
            "ConnectTimeout 60\nServerAliveInterval 20\n"
        )
        (folder / "job.yaml").write_text(JOB.format(hosts=", ".join(hosts)))

        def fleet(*words: str) -> float:
            return timed([binary(), "fleet", "-f", folder / "job.yaml", *words], env=env)

        first = fleet("init")
        contenders = {
            PLAIN: partial(plain, hosts, config, env),
            "`fleet init`, with nothing to do": partial(fleet, "init"),
            "`fleet run true`, with its record collected": partial(fleet, "run", "true"),
        }
        samples = interleave(contenders, ROUNDS)

    version = subprocess.check_output(["ssh", "-V"], env=env, stderr=subprocess.STDOUT, text=True)
    table = Table(f"A fleet of {HOSTS} hosts ({version.split()[0]})", "Command", "Time", "Ratio")
    for label, sample in samples.items():
        ratio = sample.median / samples[PLAIN].median
        table.row(label, sample.show(seconds), f"{ratio:.2f}")
        if label != PLAIN:
            table.target(f"{label}: at most twice plain ssh", f"{ratio:.2f} times", ratio <= 2)
    table.row("The first `fleet init`: the binary, the data and a step", seconds(first), "")
    yield table
