"""Stands in for CodeArtifact, a container's credential endpoint and S3's region header.

Usage: aws_mock.py WHEEL. Signatures are checked by signing each request again with botocore.
"""

import base64
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

WHEEL = Path(sys.argv[1])
ROLE = Credentials("ROLEKEY", "role-secret", "role-session")
TOKEN = "hunter2+/="
DOMAIN = {"domain": "corp", "domain-owner": "111122223333"}


class Handler(BaseHTTPRequestHandler):
    def send(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def is_signed(self, query):
        claim = (
            r"Credential=ROLEKEY/\d+/eu-west-1/codeartifact/aws4_request, ?SignedHeaders=(.+), ?"
        )
        found = re.search(claim + r"Signature=(\w+)", self.headers.get("authorization", ""))
        if not found or self.headers["x-amz-security-token"] != ROLE.token:
            return False
        url = f"http://{self.headers['host']}{urlsplit(self.path).path}"
        signed = {name: self.headers[name] for name in found[1].split(";")}
        request = AWSRequest(self.command, url, signed, params=query)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = SigV4Auth(ROLE, "codeartifact", "eu-west-1")
        text = signer.string_to_sign(request, signer.canonical_request(request))
        return signer.signature(text, request) == found[2]

    def index(self, path):
        login = base64.b64encode(f"aws:{TOKEN}".encode()).decode()
        if self.headers.get("authorization") != f"Basic {login}":
            self.send(401, b"")
        elif path == "helper/":
            self.send(200, f'<a href="{WHEEL.name}">x</a>'.encode(), content_type="text/html")
        elif path == f"helper/{WHEEL.name}":
            self.send(200, WHEEL.read_bytes())
        else:
            self.send(404, b"")

    def do_GET(self):
        url = urlsplit(self.path)
        call = (self.command, url.path, dict(parse_qsl(url.query)))
        if url.path == "/credentials":
            keys = {"AccessKeyId": ROLE.access_key, "SecretAccessKey": ROLE.secret_key}
            self.send(200, keys | {"Token": ROLE.token, "Expiration": "2999-01-01T00:00:00Z"})
        elif url.path.startswith("/pypi/wheels/simple/"):
            self.index(url.path.removeprefix("/pypi/wheels/simple/"))
        elif not self.is_signed(call[2]):
            self.send(403, {"message": "The signature does not match"})
        elif call == ("POST", "/v1/authorization-token", DOMAIN):
            self.send(200, {"authorizationToken": TOKEN})
        elif call == (
            "GET",
            "/v1/repository/endpoint",
            DOMAIN | {"repository": "wheels", "format": "pypi"},
        ):
            self.send(200, {"repositoryEndpoint": f"http://{self.headers['host']}/pypi/wheels/"})
        else:
            self.send(404, {"message": "Repository not found"})

    do_POST = do_GET

    def do_HEAD(self):
        region = {"x_amz_bucket_region": "ap-south-1"} if self.path == "/faraway" else {}
        self.send(403, b"", **region)


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(f"serving http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
