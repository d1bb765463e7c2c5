"""Stands in for a training program: reports how it was started, then waits to be told to end."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

host = socket.gethostname()


def save(*_):
    time.sleep(0.3)
    print(f"checkpoint saved on {host}")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
report = {
    "host": host,
    "pid": os.getpid(),
    "cwd": os.getcwd(),
    "argv": sys.orig_argv,
    "env": dict(os.environ),
}
draft = Path(f"/shared/probes/.{host}-{os.getpid()}")
draft.write_text(json.dumps(report))
draft.rename(draft.with_name(draft.name[1:]))
print(f"probe is up on {host}")

flags = dict(word.split("=", 1) for word in sys.argv if word.startswith("--") and "=" in word)
serves = "worker" if "--variable_update" in flags else "ps"
orders = [Path(f"/shared/exit-{host}"), Path("/shared/exit")]
while flags.get("--job_name") == serves or not any(order.exists() for order in orders):
    time.sleep(0.05)

for flag in ["--trace_file", "--graph_file"]:
    if flag in flags:
        Path(flags[flag]).write_text(host)
print(f"total images/sec: {host[-1]}00.5")
code = int(next(order for order in orders if order.exists()).read_text() or 0)
if code:
    print("RuntimeError: the probe was told to fail", file=sys.stderr)
sys.exit(code)
