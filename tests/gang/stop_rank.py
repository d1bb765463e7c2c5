"""A rank that counts its stop signals, and saves only when the test lets it.

Usage: stop_rank.py [ROLE]. It tells of each step with a file `STEP.NAME` in the working directory.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

role = sys.argv[1] if len(sys.argv) > 1 else "plain"
name = "-".join([role, os.environ.get("NODE", "0"), os.environ.get("LOCAL_RANK", "0")])
stops = []
child = None


def mark(step, text=""):
    with open(f".{step}.{name}", "w") as file:
        file.write(text)
    os.rename(file.name, f"{step}.{name}")


def wait_for(condition):
    while not condition():
        time.sleep(0.02)


def on_stop(*_):
    stops.append(1)
    if role == "passes-on" and len(stops) == 1:
        # Two signals that come together would count as one.
        time.sleep(0.3)
        child.terminate()


if role in ("passes-on", "keeps-it", "passes-on-late"):
    own = {"LOCAL_RANK": "1"}
    if "AS_LIGHTNING" in os.environ:
        own |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "NODE_RANK": "0"}
    child = subprocess.Popen([sys.executable, __file__], env=os.environ | own)
elif role == "with-helpers":
    pool = multiprocessing.get_context("fork").Pool(1)
    source = subprocess.Popen(["yes"], stdout=subprocess.PIPE)
    sink = subprocess.Popen(["sh", "-c", "cat >/dev/null"], stdin=subprocess.PIPE)
elif role == "with-stubborn-source":
    endless = "trap : TERM; while echo data; do sleep 0.02; done"
    source = subprocess.Popen(["sh", "-c", endless], stdout=subprocess.PIPE)
    source.stdout.readline()

for stop in signal.SIGTERM, signal.SIGINT:
    signal.signal(stop, on_stop)
mark("armed")
wait_for(lambda: stops)
mark("told")
wait_for(lambda: os.path.exists("go"))
if role == "passes-on-late":
    child.terminate()
    mark("passed-on")
if role == "with-helpers":
    assert pool.apply(abs, [-1]) == 1 and len(source.stdout.read(1 << 20)) == 1 << 20
    sink.communicate(b"weights")
    assert sink.returncode == 0
wait_for(lambda: not os.path.exists(f"stay.{role}"))
# A broken pipe may take one line to travel up each stage.
for _ in range(5):
    print("saving", flush=True)
    time.sleep(0.02)
os.write(1, f"last line of {name}\n".encode())
mark("saved", str(len(stops)))
sys.exit(int(os.environ.get("CODE", 0)))
