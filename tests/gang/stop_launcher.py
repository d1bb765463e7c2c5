"""Stands in for torchrun and its like: it answers a signal by killing its ranks, and the failure
of one by signalling the rest.

Usage: stop_launcher.py [launch] COMMAND...
"""

import os
import signal
import subprocess
import sys
import time

command = sys.argv[2:] if sys.argv[1] == "launch" else sys.argv[1:]


def kill_ranks(*_):
    for rank in ranks:
        os.killpg(rank.pid, signal.SIGKILL)
    sys.exit(1)


ranks = []
signal.signal(signal.SIGTERM, kill_ranks)
for number in "01":
    env = os.environ | {"LOCAL_RANK": number, "RANK": number}
    ranks.append(subprocess.Popen(command, env=env, start_new_session=True))
while ranks:
    codes = [rank.poll() for rank in ranks]
    ranks = [rank for rank, code in zip(ranks, codes, strict=True) if code is None]
    if any(codes):
        for rank in ranks:
            rank.terminate()
        open("cleaned-up", "w").close()
    time.sleep(0.02)
