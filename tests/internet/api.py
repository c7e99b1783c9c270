"""An API that wants a key, and gives back all that it is sent in every way that a server can.

It is under /api/ on each web server of the test internet, and logs each request whole to FOLDER/api.log.
"""

import base64
import gzip
import hashlib
import html
import json
import quopri
import time
import urllib.parse
import zlib
from pathlib import Path


def key(request):
    text = request.headers.get("X-Api-Key") or request.headers.get("Authorization", "")
    if text.startswith("Basic "):
        return base64.b64decode(text[6:]).decode().split(":", 1)[1]
    return text.removeprefix("Bearer ")


def is_known(request):
    """The key is FOLDER/key, or else the rigs' own."""
    path = Path(request.directory, "../key")
    return key(request) == (path.read_text() if path.exists() else "the-key-of-the-rigs-api")


def chunks(request, parts, head=""):
    request.wfile.write(f"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n{head}\r\n".encode())
    for part in parts:
        request.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))


def frame(kind, payload, is_final=True):
    size = len(payload)
    length = (
        bytes([size]) if size < 126 else b"\x7e" + size.to_bytes(2) if size < 1 << 16 else b"\x7f" + size.to_bytes(8)
    )
    return bytes([is_final << 7 | kind]) + length + payload


def websocket(request):
    digest = hashlib.sha1((request.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11").encode())
    head = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: "
    own, write = key(request).encode(), request.wfile.write
    write(head.encode() + base64.b64encode(digest.digest()) + b"\r\n\r\n" + frame(1, b"whole " + own))
    write(frame(1, b"split " + own[:9], False) + frame(9, own[:100]) + frame(0, own[9:]))
    write(frame(1, b"-" * ((256 << 10) - 5) + own))
    while start := request.rfile.read(2):
        mask, payload = request.rfile.read(4), request.rfile.read(start[1] & 127)
        if start[0] & 15 != 10:
            write(frame(start[0] & 15, bytes(it ^ mask[index % 4] for index, it in enumerate(payload))))
        if start[0] & 15 == 8:
            break
    request.close_connection = True


def slowly(text):
    for index in range(0, len(text), 5):
        yield text[index : index + 5]
        time.sleep(0.01)
    yield b""


def events(request, seen):
    """The second comes only once the client has answered the first."""
    yield b"data: " + key(request).encode() + b"\n\n" + key(request).encode()[:1]
    seen.wait()
    yield from (b"\ndata: two\n\n", b"")


def model(request, path):
    text = "welcome" if is_known(request) else "who?"
    if path == "v1/messages":
        return {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
    return {"object": "chat.completion", "choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}


def spell(form: str, text: str) -> bytes:
    raw = text.encode()
    match form:
        case "mime":
            return base64.encodebytes(raw)
        case "narrow":
            return b"\r\n".join(bytes([it]) for it in base64.b64encode(raw))
        case "json-lines":
            return spell("json", base64.encodebytes(raw).decode())
        case "url-safe":
            return base64.urlsafe_b64encode(raw)
        case "percent":
            return urllib.parse.quote(text, safe="").encode()
        case "json":
            return json.dumps(text).replace("/", "\\/").replace("&", "\\u0026").encode()
        case "html":
            return html.escape(text).encode()
        case "mail":
            return quopri.encodestring(raw)
        case "base32":
            return base64.b32encode(raw)
        case "hex":
            return raw.hex().encode()
        case "basic-in-mime":
            return base64.encodebytes(b"Basic " + base64.b64encode(raw))
        case "capitals":
            return raw.upper()
        case _:
            return text.encode(form)


def serve(request, seen):
    if request.path == "/api/early":
        return request.answer(b"", 413, Connection="close")
    body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
    whole = f"{request.requestline}\n{request.headers}".encode() + body[: 1 << 16]
    with open(f"{request.directory}/../api.log", "ab") as log:
        log.write(json.dumps([request.headers["Host"], request.client_address[1], whole.decode()]).encode() + b"\n")
    own = key(request)
    match request.path.removeprefix("/api/").split("?")[0].split("/", 1):
        case ["whoami"]:
            request.answer(b"welcome\n" if is_known(request) else b"who?\n")
        case ["v1", _]:
            answer = model(request, request.path.removeprefix("/api/"))
            request.answer(json.dumps(answer).encode(), Content_Type="application/json")
        case ["git", _] if not is_known(request):
            request.answer(b"", 401, WWW_Authenticate='Basic realm="git"')
        case ["git", path]:
            request.path = "/" + path
            request.send_file()
        case ["echo"]:
            request.answer(whole, X_Echo=own)
        case ["spell", form]:
            text = "." * (50 + int(request.path.split("?")[1])) + own + "..."
            request.answer(spell(form, text), Content_Type=f"text/plain; charset={form}")
        case ["head"]:
            request.wfile.write(f"HTTP/1.1 200 {own}\r\n{own}: name\r\nContent-Length: 0\r\n\r\n".encode())
        case ["log"]:
            request.answer(Path(request.directory, "../api.log").read_bytes())
        case ["slowly"]:
            chunks(request, slowly(whole))
        case ["trailer"]:
            chunks(request, [b"body"], "Trailer: X-Last\r\n")
            request.wfile.write(f"0\r\nX-Last: {own}\r\n\r\n".encode())
        case ["events"]:
            chunks(request, events(request, seen), "Content-Type: text/event-stream\r\n")
        case ["gzip"]:
            chunks(request, slowly(gzip.compress(whole[:40]) + gzip.compress(whole[40:])), "Content-Encoding: gzip\r\n")
        case ["deflate"]:
            request.answer(zlib.compress(whole), Content_Encoding="deflate")
        case ["bomb"]:
            request.answer(gzip.compress(bytes(1 << 20)) * 64, Content_Encoding="gzip")
        case ["grpc"]:
            request.answer(gzip.compress(whole), Grpc_Encoding="gzip")
        case ["unmeasured"]:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + own.encode())
            request.close_connection = True
        case ["patient"]:
            request.rfile.read()
            Path(request.directory, "../left").touch()
        case ["say"]:
            chunks(request, [body])
            request.close_connection = True
        case ["unknown"]:
            request.answer(whole[::-1], Content_Encoding="backwards")
        case ["away"]:
            request.answer(b"", 302, Location=f"https://other.test/api/echo?{own}")
        case ["socket"]:
            websocket(request)
        case _:
            request.answer(b"", 404)
