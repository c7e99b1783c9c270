"""One `stockade api` process, and the requests that are in flight on it. docs/api.md has the protocol."""

import base64
import contextlib
import errno
import itertools
import json
import math
import os
import queue
import struct
import subprocess
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

from ._errors import Error, failure

VERSION = 1
MESSAGE, INPUT, STDOUT, STDERR = range(4)
HEADER = struct.Struct(">BII")
WINDOW = 1 << 20
LONGEST_FRAME = 8 << 20

# A stream's credit is renewed in steps of this size, so that the sender need not wait for it.
STEP = WINDOW // 4

Sink = Callable[["Request", int, bytes], None]
"""Takes each piece of a lane, and an empty one at the end. It runs in the connection's thread, and must not wait."""


def _plain(value: object) -> object:
    """Makes JSON of a value. Text that is not UTF-8, as `os.fsdecode` gives it, keeps its bytes."""
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    data = os.fsencode(value if isinstance(value, bytes | os.PathLike) else str(value))
    if b"\0" in data:
        raise ValueError("embedded null byte")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(data).decode()}


def _folder_identity() -> tuple[int, int]:
    found = os.stat("/proc/self/cwd")
    return found.st_dev, found.st_ino


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        # A folder that was removed has no other name.
        return f"/proc/{os.getpid()}/cwd"


class Request:
    """One request, from its first frame to its answer."""

    def __init__(self, connection: "Connection", number: int, sink: Sink | None) -> None:
        self.connection, self.number, self.sink = connection, number, sink
        self.answer: dict[str, Any] | None = None
        self.warnings: list[str] = []
        self._changed = threading.Condition()
        self._credit, self._takes_input = WINDOW, True
        self._owed = {STDOUT: 0, STDERR: 0}

    def say(self, kind: str, **fields: object) -> None:
        if self.answer is None:
            self.connection.send(MESSAGE, self.number, json.dumps({"type": kind, **fields}).encode())

    def write(self, data: bytes) -> None:
        """Waits for credit. It raises `BrokenPipeError` once the request takes no more input."""
        self.connection.ensure_usable()
        rest = memoryview(data).cast("B")
        while rest:
            with self._changed:
                self._changed.wait_for(lambda: self._credit or not self._takes_input)
                if not self._takes_input:
                    raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
                count = min(len(rest), self._credit, STEP)
                self._credit -= count
            self.connection.send(INPUT, self.number, rest[:count])
            rest = rest[count:]

    def end_input(self) -> None:
        self.connection.send(INPUT, self.number, b"")

    def repay(self, lane: int, count: int) -> None:
        """Says that the sink is done with this many bytes."""
        self._owed[lane] += count
        if self._owed[lane] >= STEP:
            self.say("credit", lane=lane, bytes=self._owed[lane])
            self._owed[lane] = 0

    def hear(self, message: dict[str, Any]) -> None:
        is_last = message["type"] in ("result", "error")
        if is_last and self.sink:
            self.sink(self, STDOUT, b"")
            self.sink(self, STDERR, b"")
        with self._changed:
            if is_last:
                self.answer, self._takes_input = message, False
            elif message["type"] == "warning":
                self.warnings.append(message["message"])
            elif message["type"] == "credit":
                self._credit += message["bytes"]
            elif message["type"] == "input_closed":
                self._takes_input = False
            self._changed.notify_all()

    def wait(self, timeout: float | None = None) -> dict[str, Any] | None:
        """Returns the answer, or None if the time is over first."""
        if self.answer is None:
            self.connection.ensure_usable()
            with self._changed:
                self._changed.wait_for(lambda: self.answer, timeout)
        return self.answer

    def value(self, path: str | None = None) -> Any:
        """Waits for the result, and gives the warnings in the caller's thread."""
        answer = self.wait()
        assert answer
        heard, self.warnings = self.warnings, []
        if answer["type"] == "error" and path is not None:
            # A copy's warnings name the entries for which it fails.
            raise failure(answer | {"message": "\n".join([*heard, answer["message"]])}, path)
        for text in heard:
            warnings.warn(text, RuntimeWarning, stacklevel=4)
        if answer["type"] == "error":
            raise failure(answer)
        return answer["value"]


class Connection:
    """Only threads of its own touch the pipes, so an exception such as ^C can't cut a frame short."""

    def __init__(self, words: Sequence[str]) -> None:
        self._owner, self._first_folder = os.getpid(), _folder_identity()
        self.first_environment = dict(os.environ)
        try:
            # In its own session, the terminal's ^C reaches only Python, which decides what to end.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                [*words, "api"], bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except FileNotFoundError:
            raise Error(f"{words[0]} was not found. Install Stockade, or set $STOCKADE to its path") from None
        self._numbers = itertools.count()
        self._requests: dict[int, Request] = {}
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._ending: str | None = None
        self._complaint = b""
        self._complaints = self._thread(self._read_complaints, self._process.stderr)
        self._thread(self._write, self._process.stdin)
        self._thread(self._read, self._process.stdout)

    @staticmethod
    def _thread(work: Callable[[IO[bytes]], None], pipe: IO[bytes] | None) -> threading.Thread:
        thread = threading.Thread(target=work, args=[pipe], name="stockade-api", daemon=True)
        thread.start()
        return thread

    @property
    def is_alive(self) -> bool:
        return self._ending is None and self._process.poll() is None

    def ensure_usable(self) -> None:
        if os.getpid() != self._owner:
            raise Error("this command belongs to the process that this one was forked from")

    def disown(self) -> None:
        """For a forked child. If it kept the pipes, the server would not notice the end of its parent."""
        for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
            assert pipe
            pipe.close()
        self._process.returncode = 0

    def send(self, lane: int, number: int, payload: bytes | memoryview) -> None:
        self._outbox.put(HEADER.pack(lane, number, len(payload)) + payload)

    def begin(self, method: str, fields: Mapping[str, object], sink: Sink | None) -> Request:
        message = {"type": "request", "method": method, **fields}
        if _folder_identity() != self._first_folder:
            message["cwd"] = _working_folder()
        payload = json.dumps(_plain(message), ensure_ascii=False).encode()
        if len(payload) > LONGEST_FRAME:
            raise OSError(errno.E2BIG, f"a request has at most {LONGEST_FRAME} bytes")
        with self._lock:
            if self._ending is not None:
                raise Error(self._ending)
            numbers = (count % 0xFFFF_FFFF + 1 for count in self._numbers)
            number = next(each for each in numbers if each not in self._requests)
            request = self._requests[number] = Request(self, number, sink)
        self.send(MESSAGE, number, payload)
        return request

    def _write(self, pipe: IO[bytes]) -> None:
        # If the server has ended, the reader says why.
        with pipe, contextlib.suppress(BrokenPipeError):
            while frame := self._outbox.get():
                rest = memoryview(frame)
                while rest:
                    rest = rest[pipe.write(rest) :]

    def _read_complaints(self, pipe: IO[bytes]) -> None:
        with pipe:
            while piece := pipe.read(4096):
                self._complaint = (self._complaint + piece)[-4096:]

    def _read(self, pipe: IO[bytes]) -> None:
        def take(count: int) -> bytes:
            data = b""
            while len(data) < count:
                if not (piece := pipe.read(count - len(data))):
                    raise EOFError
                data += piece
            return data

        try:
            while True:
                lane, number, length = HEADER.unpack(take(HEADER.size))
                if length > LONGEST_FRAME:
                    raise ValueError("it wrote something that is no frame")
                self._hear(lane, number, take(length))
        except EOFError:
            self._complaints.join(5)
            ending = self._complaint.decode(errors="replace").strip()
        except Exception as error:  # noqa: BLE001 Otherwise every request would wait for ever.
            ending = str(error)
        with self._lock:
            self._ending = f"`stockade api` has ended: {ending or 'it was killed'}"
        self._outbox.put(None)
        pipe.close()
        while self._requests:
            self._requests.popitem()[1].hear({"type": "error", "kind": "failed", "message": self._ending})
        self._process.wait()

    def _hear(self, lane: int, number: int, payload: bytes) -> None:
        if lane != MESSAGE:
            request = self._requests[number]
            if request.sink:
                request.sink(request, lane, payload)
            return
        message = json.loads(payload)
        if number:
            self._requests[number].hear(message)
            if self._requests[number].answer:
                del self._requests[number]
        elif message["type"] == "error":
            raise ValueError(message["message"])
        elif message["type"] == "hello" and VERSION not in message["versions"]:
            raise ValueError(f"Stockade {message['release']} does not speak version {VERSION}. Upgrade the SDK")
