"""One rank's hands: it does to the disk what script.rs says, a line at a time."""

import os
import select
import signal
import socket
import sys

port, handles_sigterm = int(sys.argv[1]), sys.argv[2] == "true"
stopped, waker = os.pipe()
if handles_sigterm:
    signal.signal(signal.SIGTERM, lambda *_: os.write(waker, b"."))

link = socket.socket()
link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
link.connect(("127.0.0.1", port))
orders = link.makefile("rb")
facts = ["RANK", "LIFE", "TRAINIT_ATTEMPT", "TRAINIT_RESUME_FROM"]
link.sendall(f"{os.getpid()}\t{chr(9).join(os.environ.get(name, '') for name in facts)}\n".encode())

file = None
for line in orders:
    match line.decode().rstrip("\n").split("\t"):
        case ["sleep", seconds]:
            select.select([], [], [], float(seconds))
        case ["train", seconds]:
            select.select([stopped], [], [], float(seconds))
        case ["open", path, mode]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = open(path, mode)
        case ["write", length]:
            file.write(orders.read(int(length)))
            file.flush()
        case ["close"]:
            file.close()
        case ["rename", old, new]:
            os.rename(old, new)
        case ["remove", path]:
            # Like the Hugging Face Trainer, it rotates without minding errors.
            try:
                os.rmdir(path) if os.path.isdir(path) else os.unlink(path)
            except OSError:
                pass
        case ["exit", code]:
            os._exit(int(code))
        case order:
            raise ValueError(order)
    link.sendall(b"S" if select.select([stopped], [], [], 0)[0] else b".")
os._exit(1)
