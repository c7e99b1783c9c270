"""A sandbox that lasts from one command to the next."""

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

from ._binary import Binary, NotFound
from ._command import Command, Result, RunOptions
from ._options import HostPath, Options, flags

MAX_FILE = 1 << 30


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int


def _host_path(path: HostPath) -> str:
    """A file called `-` is not standard input."""
    return os.path.join(os.curdir, path)


class Sandbox:
    """Makes a sandbox, or claims one from `pool`. Leaving `with` deletes it. Otherwise it stays until it is idle.

    The methods for files act as the sandbox's user, or as `user`, and raise an `OSError` as `open` would.
    """

    def __init__(self, name: str | None = None, *, pool: str | None = None, **options: Unpack[Options]) -> None:
        self._binary, self._is_own = Binary(options.get("runtime")), True
        words = flags(options) + ([] if pool is None else [f"--from-pool={pool}"])
        named = [] if name is None else ["--", name]
        self.name = self._binary.call("sandbox", "create", *words, *named).decode().strip()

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
        for row in self._binary.rows("sandbox"):
            if row["name"] == self.name:
                return row
        raise NotFound(f"there is no sandbox {self.name!r}")

    def _words(self, verb: str, user: str | None, *options: str) -> Sequence[str]:
        return ["sandbox", verb, *options, *([] if user is None else [f"--user={user}"]), "--", self.name]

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
        self._binary.call(*self._words("put", user), "-", path, input=content, path=path)

    def read(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> str:
        return self.read_bytes(path, user=user, max_size=max_size).decode()

    def read_bytes(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> bytes:
        """A file of more than `max_size` bytes is an `OSError` with `EFBIG`."""
        return self._binary.call(*self._words("get", user, "--file"), path, "-", path=path, limit=max_size)

    def list(self, path: str = ".", *, user: str | None = None) -> Sequence[Entry]:
        rows = json.loads(self._binary.call(*self._words("ls", user, "--format=json"), path, path=path))
        return [Entry(row["name"], row["kind"], row["size"]) for row in rows]

    def put(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        """Copies a file or a folder of the host's in, as `cp -a` would."""
        os.stat(source)
        self._binary.call(*self._words("put", user), _host_path(source), path, path=path)

    def get(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        """Copies a file or a folder out. Nothing is written outside `target`, whatever links it has."""
        self._binary.call(*self._words("get", user), path, _host_path(target), path=path)

    def delete(self) -> None:
        """Ends its processes and removes its files. It is no error if it has gone already."""
        with contextlib.suppress(NotFound):
            self._binary.call("sandbox", "delete", "--", self.name)
