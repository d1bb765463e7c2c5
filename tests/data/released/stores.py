#!/usr/bin/env python3
"""Runs a command for which ./store is a bucket in each cloud, a web site and a Hadoop cluster.

Under the name `hadoop` it is that cluster's client. Its answers are the same on any machine.
"""

import glob
import hashlib
import http.server
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

STORE = Path("store")
MODIFIED = "Wed, 01 Jan 2020 00:00:00 GMT"


def tag(path: Path) -> str:
    return hashlib.md5(path.read_bytes()).hexdigest()


def listing(prefix: str, azure: bool) -> bytes:
    rows = ""
    for path in sorted(STORE.glob(f"{prefix}**/*")):
        if not path.is_file():
            continue
        key, size = path.relative_to(STORE), path.stat().st_size
        rows += (
            f"<Blob><Name>{key}</Name><Properties><Etag>{tag(path)}</Etag>"
            f"<Content-Length>{size}</Content-Length><Content-Type>any</Content-Type>"
            f"<Last-Modified>{MODIFIED}</Last-Modified></Properties></Blob>"
            if azure
            else f'<Contents><Key>{key}</Key><Size>{size}</Size><ETag>"{tag(path)}"</ETag>'
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
        )
    if azure:
        return f"<EnumerationResults><Blobs>{rows}</Blobs></EnumerationResults>".encode()
    return f"<ListBucketResult>{rows}</ListBucketResult>".encode()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query, path = parse_qs(url.query), STORE / unquote(url.path).removeprefix("/box").strip("/")
        status, body, headers = 404, b"", {"Last-Modified": MODIFIED}
        if "prefix" in query:
            status, body = 200, listing(query["prefix"][0], "comp" in query)
        elif path.is_file():
            status, body = 200, path.read_bytes()
            if "without" not in query:
                headers["ETag"] = f'"{tag(path)}"'
            if wanted := self.headers["Range"]:
                first, last = map(int, wanted.removeprefix("bytes=").split("-"))
                headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
                status, body = 206, body[first : last + 1]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


def hadoop(verb: str, arguments: list[str]) -> None:
    os.chdir(STORE)
    patterns = [unquote(urlsplit(word).path).strip("/") for word in arguments if "://" in word]
    for path in (Path(name) for pattern in patterns for name in sorted(glob.glob(pattern))):
        if verb == "-cat":
            sys.stdout.buffer.write(path.read_bytes())
        elif verb == "-stat":
            print(1577836800000)
        else:
            for found in sorted(path.rglob("*")) if path.is_dir() else [path]:
                kind, size = ("d", 0) if found.is_dir() else ("-", found.stat().st_size)
                print(f"{kind}rwxr-xr-x 1 me us {size} 2020-01-01 00:00 afs://cluster/{found}")


def serve(command: list[str]) -> int:
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    with tempfile.TemporaryDirectory() as programs:
        Path(programs, "hadoop").symlink_to(Path(__file__).resolve())
        variables = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "HOME": programs,
            "HTTP_PROXY": url,
            "HTTPS_PROXY": url,
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "any",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": url,
            "GOOGLE_SKIP_SIGNATURE": "true",
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=lab;AccountKey=a2V5;BlobEndpoint={url}",
        }
        return subprocess.call(command, env=variables)


if Path(sys.argv[0]).name == "hadoop":
    hadoop(sys.argv[2], sys.argv[3:])
else:
    sys.exit(serve(sys.argv[1:]))
