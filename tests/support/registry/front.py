"""Stands in front of the registry. It is the token server and a proxy too, and logs each request in FOLDER/log.

It misbehaves as FOLDER/fault says. A layer is a blob of more than 64 KiB.

  limit N    answers N requests for a manifest with 429
  redirect   sends each blob's client to the storage at other.test
  two-hops   does the same, and the storage redirects once more, to itself
  moved      sends the client of /v2/ to the storage, which names itself as the token server
  realm URL  names this token server
  cut        ends each layer's first connection half way
  no-ranges  does the same, and then ignores the range that is asked for
  stall      sends half of each layer, and then nothing
  meet N     sends no layer until N have been asked for
  flood      never ends a manifest
"""

import base64
import http.client
import http.server
import json
import pathlib
import select
import socket
import ssl
import subprocess
import threading
import time
import urllib.parse

import store

USER, PASSWORD, IDENTITY_TOKEN = "ada", "open-sesame", "refresh-me"
REGISTRY_PORT, FRONT_PORT, STORAGE_PORT, PROXY_PORT = 5000, 5001, 5002, 5003
STORAGE = f"https://other.test:{STORAGE_PORT}"


def unpadded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def parse_request(self):
        if not super().parse_request():
            return False
        headers = [self.headers.get(it, "-") for it in ("Host", "Range", "Authorization")]
        with open("log", "a") as log:
            log.write(" ".join([self.command, self.path, *headers]) + "\n")
        return True

    def answer(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])

    def challenge(self, realm):
        self.answer(401, headers=[("WWW-Authenticate", f'Bearer realm="{realm}",service="registry"')])


class Storage(Handler):
    def do_GET(self):
        if self.path.startswith("/hop/"):
            return self.answer(307, headers=[("Location", self.path.removeprefix("/hop"))])
        if self.path == "/v2/" or self.path.startswith("/token"):
            return self.challenge(f"{STORAGE}/token")
        self.answer(200, store.blob_file(".", self.path[1:]).read_bytes())


class Proxy(Handler):
    def do_CONNECT(self):
        with socket.create_connection((self.server.server_address[0], self.path.split(":")[1])) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (near := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[near].sendall(data)
        self.close_connection = True


class Front(Handler):
    seen, has_seen = [], threading.Condition()

    def give_token(self, scope, is_known):
        """Anybody may pull from `public/`."""
        name = scope.split(":")[1]
        access = [{"type": "repository", "name": name, "actions": ["pull"]}] * (is_known or name.startswith("public/"))
        certificate = base64.b64encode(ssl.PEM_cert_to_DER_cert(pathlib.Path("token.pem").read_text())).decode()
        now = int(time.time())
        claims = {"iss": "tokens", "aud": "registry", "nbf": now - 60, "exp": now + 3600, "access": access}
        signed = b".".join(unpadded(json.dumps(it).encode()) for it in ({"alg": "RS256", "x5c": [certificate]}, claims))
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", "token.key"], input=signed)
        self.answer(200, b'{"access_token": "%s.%s"}' % (signed, unpadded(signature)))

    def do_POST(self):
        form = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if (form["grant_type"], form["refresh_token"]) != ("refresh_token", IDENTITY_TOKEN):
            return self.answer(400, b'{"error": "invalid_grant"}')
        self.give_token(form["scope"], True)

    def ask_registry(self, withheld):
        place = self.server.server_address[0], REGISTRY_PORT
        if isinstance(self.connection, ssl.SSLSocket):
            registry = http.client.HTTPSConnection(*place, context=ssl._create_unverified_context())
        else:
            registry = http.client.HTTPConnection(*place)
        registry.request("GET", self.path, headers={k: v for k, v in self.headers.items() if k.lower() != withheld})
        answer = registry.getresponse()
        headers = [it for it in answer.getheaders() if it[0] not in ("Content-Length", "Transfer-Encoding")]
        return answer.status, answer.read(), headers

    def count(self):
        with self.has_seen:
            self.seen.append(self.path)
            self.has_seen.notify_all()
            return self.seen.count(self.path)

    def do_GET(self):
        if self.path.startswith("/token?"):
            given = self.headers.get("Authorization")
            if given not in (None, "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()):
                return self.answer(401, b"wrong password")
            return self.give_token(dict(urllib.parse.parse_qsl(self.path[7:]))["scope"], given is not None)
        fault, _, argument = pathlib.Path("fault").read_text().partition(" ")
        if fault == "moved" and self.path == "/v2/":
            return self.answer(307, headers=[("Location", f"{STORAGE}/v2/")])
        if fault == "realm" and self.path == "/v2/":
            return self.challenge(argument)
        status, body, headers = self.ask_registry("range" if fault == "no-ranges" else None)
        is_manifest, is_layer = "/manifests/" in self.path, len(body) > 1 << 16
        if fault == "limit" and is_manifest and self.count() <= int(argument):
            return self.answer(429, b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down"}]}')
        if fault == "flood" and is_manifest:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                self.wfile.write(b" " * (1 << 20))
        if fault in ("redirect", "two-hops") and "/blobs/" in self.path and status == 200:
            place = f"{STORAGE}{'/hop' * (fault == 'two-hops')}/{self.path.split('/')[-1]}"
            return self.answer(307, headers=[("Location", place)])
        if is_layer and (fault == "stall" or fault in ("cut", "no-ranges") and self.count() == 1):
            self.answer(status, body, headers, len(body) // 2)
            self.close_connection = True
            return fault == "stall" and self.rfile.read(1)
        if is_layer and fault == "meet":
            self.count()
            with self.has_seen:
                self.has_seen.wait_for(lambda: len(set(self.seen)) >= int(argument))
        self.answer(status, body, headers)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self):
        """HTTPServer's own would look up the address's name."""
        self.socket.bind(self.server_address)

    def handle_error(self, *_):
        """Clients are killed, and reject the certificate."""


def serve(handler, address, port, certificates=None):
    server = Server((address, port), handler)
    if certificates:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{certificates}/server.pem", f"{certificates}/server.key")
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()
