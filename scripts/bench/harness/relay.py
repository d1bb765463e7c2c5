"""Makes a server on loopback look far away: each request waits, and each connection has a top speed."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PIECE = 1 << 20


def pass_requests(client: socket.socket, server: socket.socket, delay: float) -> None:
    """For requests with no body, which arrive in one piece."""
    with suppress(OSError):  # Either side has hung up.
        while request := client.recv(1 << 16):
            time.sleep(delay)
            server.sendall(request)
    with suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def pass_answers(server: socket.socket, client: socket.socket, rate: float) -> None:
    """The bytes stay in the kernel, so that the relay takes little from the contenders."""
    out, into = os.pipe()
    with suppress(OSError):  # A smaller pipe only takes more calls.
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIECE)
    due = 0.0
    with suppress(OSError):
        while left := os.splice(server.fileno(), into, PIECE):
            # A late wake-up is made good, but an idle connection saves up no more than one piece.
            due = max(due, time.monotonic() - PIECE / rate) + left / rate
            while left:
                left -= os.splice(out, client.fileno(), left)
            time.sleep(max(0.0, due - time.monotonic()))
    os.close(out)
    os.close(into)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def serve(client: socket.socket, port: int, delay: float, rate: float) -> None:
    time.sleep(delay)  # The handshake.
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answers = threading.Thread(target=pass_answers, args=(server, client, rate), daemon=True)
        answers.start()
        pass_requests(client, server, delay)
        answers.join()


@contextmanager
def relay(port: int, delay: float, rate: float) -> Iterator[int]:
    """Gives the port that leads to `port`, with a round trip of `delay` and `rate` bytes a second."""

    def accept() -> None:
        with suppress(OSError):  # The listener was shut.
            while True:
                args = (listener.accept()[0], port, delay, rate)
                threading.Thread(target=serve, args=args, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
