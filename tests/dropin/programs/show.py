"""Prints what it was started with, as one line."""

import json
import os
import socket
import sys

seen = {
    "argv": sys.orig_argv,
    "args": sys.argv[1:],
    "env": dict(os.environ),
    "cwd": os.getcwd(),
    "hostname": socket.gethostname(),
}
sys.stdout.write(f"SEEN {json.dumps(seen)}\n")
