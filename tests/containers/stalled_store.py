"""A web server that begins every download and never finishes one."""

import socket
from pathlib import Path

server = socket.create_server(("", 80))
Path("/shared/store").touch()
held = []
while True:
    client, _ = server.accept()
    held.append(client)
    request = client.recv(65536)
    client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\nConnection: close\r\n\r\n")
    if request.startswith(b"GET"):
        client.sendall(b"x" * 1000)
        Path("/shared/fetching").touch()
