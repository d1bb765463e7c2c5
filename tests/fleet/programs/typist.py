"""Runs a command on a terminal and types the password at each prompt: typist.py COMMAND..."""

import os
import pty
import sys
from contextlib import suppress
from pathlib import Path

PROMPTS = b"password: ", b"Enter passphrase", b"Password for all hosts: "

pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[1], sys.argv[1:])
screen, answered = b"", 0
with suppress(OSError):  # The command has closed the terminal.
    while chunk := os.read(terminal, 4096):
        screen += chunk
        while answered < sum(screen.count(prompt) for prompt in PROMPTS):
            os.write(terminal, Path("/shared/password").read_bytes() + b"\n")
            answered += 1
sys.stdout.buffer.write(screen)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
