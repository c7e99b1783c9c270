"""The servers of the test internet. Each thing that reaches one is a line in FOLDER/log.

usage: serve.py FOLDER, in a network namespace that has the addresses of ZONE.
FOLDER has the certificate and www/. It prints "ready" once everything listens.
"""

import gzip
import hashlib
import http.server
import os
import socket
import socketserver
import ssl
import struct
import subprocess
import sys
import threading

import api

FOLDER = sys.argv[1]
WEB, OTHER, PRIVATE, WEB6 = "203.0.113.10", "203.0.113.20", "10.99.0.1", "2001:db8:1::10"
# Stands for a metadata service, which is never at its real address here.
LINK_LOCAL = "169.254.77.7"
RESOLVER = "203.0.113.53"
ZONE = {
    "example.com": [WEB],
    "api.example.com": [WEB],
    "packages.example.com": [WEB, WEB6],
    "a.b.example.com": [WEB],
    "six.example.com": [WEB6],
    "xn--bcher-kva.example.com": [WEB],
    "badexample.com": [OTHER],
    "other.test": [OTHER],
    "neighbour.test": [WEB],
    "db.team.svc.test": [PRIVATE],
    "private.example.com": [PRIVATE],
    "metadata.example.com": [LINK_LOCAL],
    "mapped.example.com": ["::ffff:" + PRIVATE],
    "mixed.example.com": [PRIVATE, WEB],
    "turns.example.com": [WEB],
    "long.example.com": [WEB],
    "kept.example.com": [WEB],
    "host.hidden.test": [OTHER],
}
ALIASES = {"alias.example.com": "host.hidden.test"}
LOG = os.open(f"{FOLDER}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def log(*words):
    os.write(LOG, " ".join(map(str, words)).encode() + b"\n")


def plain(address):
    return address[0].removeprefix("::ffff:")


def resolve(query, room):
    labels, at = [], 12
    while query[at]:
        labels.append(query[at + 1 : at + 1 + query[at]].decode("latin-1"))
        at += 1 + query[at]
    name, (kind,) = ".".join(labels), struct.unpack("!H", query[at + 1 : at + 3])
    log("dns", name, kind)
    addresses = ZONE.get(ALIASES.get(name, name), [])
    if name == "turns.example.com" and os.path.exists(f"{FOLDER}/www/turned"):
        addresses = [PRIVATE]
    family = {1: socket.AF_INET, 28: socket.AF_INET6}.get(kind)
    data = [socket.inet_pton(family, it) for it in addresses if family and (":" in it) == (kind == 28)]
    if kind == 16 and addresses:
        data = [b"\x04text"] if name != "long.example.com" else [bytes([255, *[65 + n] * 255]) for n in range(9)]
    seconds = 300 if name == "kept.example.com" else 0
    owner, records = b"\xc0\x0c", b""
    if name in ALIASES:
        owner = b"".join(bytes([len(it)]) + it.encode() for it in ALIASES[name].split(".")) + b"\0"
        records = struct.pack("!HHHIH", 0xC00C, 5, 1, seconds, len(owner)) + owner
    records += b"".join(owner + struct.pack("!HHIH", kind, 1, seconds, len(it)) + it for it in data)
    flags = 0x8180 if addresses else 0x8183
    if len(records) > room:
        flags, data, records = flags | 0x200, [], b""
    return query[:2] + struct.pack("!5H", flags, 1, len(data) + (name in ALIASES), 0, 0) + query[12 : at + 5] + records


class Dns(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(resolve(self.request[0], 1000), self.client_address)


class DnsOverTcp(socketserver.StreamRequestHandler):
    def handle(self):
        answer = resolve(self.rfile.read(int.from_bytes(self.rfile.read(2), "big")), 60000)
        self.wfile.write(struct.pack("!H", len(answer)) + answer)


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        log("udp", plain(self.server.server_address), plain(self.client_address))
        self.request[1].sendto(self.request[0].upper(), self.client_address)


class Greeter(socketserver.StreamRequestHandler):
    """Speaks first, and says how much it heard only after the client has closed its half."""

    def handle(self):
        log("greet", plain(self.request.getsockname()), plain(self.client_address))
        self.wfile.write(b"220 hello\n")
        count = sum(map(len, iter(lambda: self.rfile.read1(1 << 20), b"")))
        log("heard", count)
        self.wfile.write(b"%d\n" % count)


class Web(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *args):
        super().__init__(*args, directory=f"{FOLDER}/www")

    def log_message(self, *_):
        pass

    def parse_request(self):
        is_parsed = super().parse_request()
        ends = plain(self.request.getsockname()), plain(self.client_address)
        log("http", self.headers.get("Host") if is_parsed else "-", getattr(self, "path", "-"), *ends)
        return is_parsed

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path.startswith("/api/"):
            api.serve(self, SEEN)
        elif self.path == "/":
            self.answer(b"hello\n")
        elif self.path == "/turn":
            open(f"{FOLDER}/www/turned", "w").close()
            self.answer(b"turned\n")
        elif self.path == "/away":
            self.answer(b"", 302, Location="http://other.test/")
        elif self.path == "/events":
            # The second event comes only once the client has answered the first.
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n")
            SEEN.wait()
            self.wfile.write(b"data: two\n\n")
            self.close_connection = True
        elif self.path == "/seen":
            SEEN.set()
            self.answer(b"")
        elif self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n")
            for frame in iter(lambda: self.rfile.read1(1 << 16), b""):
                self.wfile.write(frame)
            self.close_connection = True
        elif self.path == "/endless":
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                self.wfile.write(gzip.compress(os.urandom(1 << 14)))
                threading.Event().wait(0.01)
        else:
            self.send_file()

    def send_file(self):
        super().do_GET()

    def do_POST(self):
        if self.path.startswith("/api/"):
            return api.serve(self, SEEN)
        digest, left = hashlib.sha256(), int(self.headers["Content-Length"])
        while left and (part := self.rfile.read1(min(left, 1 << 20))):
            digest.update(part)
            left -= len(part)
        self.answer(digest.hexdigest().encode())


class SecureWeb(Web):
    def setup(self):
        self.request = TLS.wrap_socket(self.request, server_side=True)
        super().setup()


class Program(socketserver.BaseRequestHandler):
    """As inetd would run it."""

    def handle(self):
        ssh = ["dropbear", "-i", "-r", f"{FOLDER}/host-key"]
        git = ["git", "-c", "safe.directory=*", "daemon", "--inetd", "--export-all", f"--base-path={FOLDER}/www"]
        command = {22: ssh, 9418: git}[self.server.server_address[1]]
        subprocess.run(command, stdin=self.request, stdout=self.request, stderr=subprocess.DEVNULL, check=False)


class Proxy(socketserver.StreamRequestHandler):
    """It alone knows where proxied.example.com is."""

    def handle(self):
        target = self.rfile.readline().split()[1].decode()
        while self.rfile.readline().strip():
            pass
        log("proxy", target)
        host, port = target.replace("proxied.example.com", WEB).rsplit(":", 1)
        server = socket.create_connection((host.strip("[]"), int(port)))
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

        def copy(read, to):
            for part in iter(lambda: read(1 << 16), b""):
                to.sendall(part)
            to.shutdown(socket.SHUT_WR)

        threading.Thread(target=copy, args=(self.rfile.read1, server), daemon=True).start()
        copy(server.recv, self.request)


def listen(base, address, port, handler):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    settings = {"address_family": family, "daemon_threads": True, "request_queue_size": 2048, "max_packet_size": 65535}
    server = type("Server", (base,), {**settings, "handle_error": lambda *_: None})((address, port), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()


SEEN = threading.Event()
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
TLS.load_cert_chain(f"{FOLDER}/server.pem", f"{FOLDER}/server.key")
TLS.sni_callback = lambda _connection, name, _context: log("tls", name)
for port, handler in {80: Web, 8080: Web, 443: SecureWeb, 25: Greeter, 22: Program, 9418: Program}.items():
    listen(socketserver.ThreadingTCPServer, "::", port, handler)
listen(socketserver.ThreadingTCPServer, PRIVATE, 3128, Proxy)
listen(socketserver.ThreadingTCPServer, RESOLVER, 53, DnsOverTcp)
for address in RESOLVER, OTHER:
    listen(socketserver.UDPServer, address, 53, Dns)
for address in WEB, OTHER, WEB6:
    listen(socketserver.UDPServer, address, 7, Echo)
print("ready", flush=True)
threading.Event().wait()
