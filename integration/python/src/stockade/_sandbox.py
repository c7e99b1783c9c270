"""A sandbox that lasts from one command to the next."""

import contextlib
import errno
import io
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

from ._binary import Binary
from ._command import Command, Result, RunOptions
from ._connection import Request
from ._errors import Error, NotFound
from ._options import HostPath, Options, fields

MAX_FILE = 1 << 30


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int


class Sandbox:
    """Makes a sandbox, or claims one from `pool`. Leaving `with` deletes it. Otherwise it stays until it is idle.

    The methods for files act as the sandbox's user, or as `user`, and raise an `OSError` as `open` would.
    """

    def __init__(self, name: str | None = None, *, pool: str | None = None, **options: Unpack[Options]) -> None:
        self._binary, self._is_own = Binary(options.get("runtime")), True
        self.name: str = self._binary.call("sandbox.create", name=name, **fields(options, from_pool=pool))["name"]

    @classmethod
    def connect(cls, name: str, *, runtime: Sequence[str] | None = None) -> Self:
        """Finds one that any process of this user's has made. Leaving `with` does not delete it."""
        sandbox = cls.__new__(cls)
        sandbox._binary, sandbox._is_own, sandbox.name = Binary(runtime), False, name
        sandbox._row()
        return sandbox

    def __repr__(self) -> str:
        return f"Sandbox({self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_own:
            self.delete()

    def _row(self) -> dict[str, Any]:
        for row in self._binary.call("sandbox.list"):
            if row["name"] == self.name:
                return dict(row)
        raise NotFound(f"there is no sandbox {self.name!r}")

    def _about(self, path: str, user: str | None) -> dict[str, Any]:
        return {"name": self.name, "path": path, "user": None if user is None else str(user)}

    def port(self, port: int) -> int:
        """The port on the host's loopback that leads to this published one."""
        for each in self._row()["ports"]:
            if each["sandbox"] == port:
                return int(each["host"])
        raise ValueError(f"port {port} is not published")

    def run(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Result:
        """Runs a list of words, or a string in `/bin/sh`. What it leaves in the background goes on."""
        started = self.start(command, **options)
        try:
            return started.wait()
        finally:
            started.kill()

    def start(
        self, command: str | Sequence[str], *, keep_stdin: bool = False, **options: Unpack[RunOptions]
    ) -> Command:
        """Returns at once, with a handle to feed, watch, end or wait for the command."""
        return Command(self._binary, self.name, command, options, keep_stdin)

    def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        """Also makes the folders on the way."""
        content = data.encode() if isinstance(data, str) else data
        self._binary.call("sandbox.put", input=content, **self._about(path, user))

    def read(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> str:
        return self.read_bytes(path, user=user, max_size=max_size).decode()

    def read_bytes(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> bytes:
        """A file of more than `max_size` bytes is an `OSError` with `EFBIG`."""
        content = io.BytesIO()

        def take(request: Request, lane: int, piece: bytes) -> None:
            content.write(piece)
            if content.tell() > limit:
                request.say("cancel")
            else:
                request.repay(lane, len(piece))

        limit = operator.index(max_size)
        try:
            self._binary.call("sandbox.get", take, only_file=True, **self._about(path, user))
        except Error:
            if content.tell() <= limit:
                raise
        if content.tell() > limit:
            raise OSError(errno.EFBIG, f"it has more than {limit} bytes", path)
        return content.getvalue()

    def list(self, path: str = ".", *, user: str | None = None) -> Sequence[Entry]:
        rows = self._binary.call("sandbox.ls", **self._about(path, user))
        return [Entry(row["name"], row["kind"], row["size"]) for row in rows]

    def put(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        """Copies a file or a folder of the host's in, as `cp -a` would."""
        os.stat(source)
        self._binary.call("sandbox.put", source=source, **self._about(path, user))

    def get(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        """Copies a file or a folder out. Nothing is written outside `target`, whatever links it has."""
        self._binary.call("sandbox.get", target=os.fspath(target), **self._about(path, user))

    def delete(self) -> None:
        """Ends its processes and removes its files. It is no error if it has gone already."""
        with contextlib.suppress(NotFound):
            self._binary.call("sandbox.delete", name=self.name)
