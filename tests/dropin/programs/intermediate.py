"""Leaves intermediate output in each way that programs do, before and after a stop."""

import os
import signal
from pathlib import Path

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
staging = Path("staging").absolute()
staging.mkdir()
(staging / "in.txt").write_text("moved")
os.chdir(os.environ["SM_OUTPUT_INTERMEDIATE_DIR"])
Path("a/b").mkdir(parents=True)
Path("a/b/é #1%41*.txt").write_text("deep")
staging.rename("moved")
os.mkfifo("pipe")
print("training", flush=True)

signal.sigwait([signal.SIGTERM])
for step in range(200):
    Path("step.txt").write_text(str(step))
Path("many").mkdir()
for number in range(50):
    Path(f"many/{number}").write_text("x")
Path("partial").write_text("whole")
Path("partial").rename("renamed.txt")
Path("moved/late.txt").write_text("late")
raise SystemExit(3)
