"""Passes connections on, as a mesh's sidecar does. Arguments: PORT SOURCE HOST TARGET_PORT"""

import contextlib
import socket
import sys
import threading


def pour(reader: socket.socket, writer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := reader.recv(1 << 16):
            writer.sendall(chunk)
        writer.shutdown(socket.SHUT_WR)


def main() -> None:
    port, source, host, target_port = sys.argv[1:]
    door = socket.create_server(("", int(port)))
    while True:
        caller = door.accept()[0]
        try:
            target = socket.create_connection((host, int(target_port)), source_address=(source, 0))
        except OSError:
            caller.close()
            continue
        threading.Thread(target=pour, args=(caller, target)).start()
        threading.Thread(target=pour, args=(target, caller)).start()


if __name__ == "__main__":
    main()
