"""A sandbox that lasts from one command to the next."""

import builtins
import contextlib
import errno
import io
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, Unpack

from ._binary import Binary
from ._command import Command, Result, RunOptions, SpawnOptions, command_fields
from ._connection import Request
from ._errors import Error, NotFound
from ._job import Job
from ._options import HostPath, Options, duration, fields, secrets_of
from ._shell import Shell
from ._target import Target

MAX_FILE = 1 << 30

Status = Literal["running", "paused", "stopped"]


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int


class Sandbox:
    """Makes a sandbox, or claims one from `pool`. Leaving `with` deletes it. Otherwise its files stay.

    The methods for files act as the sandbox's user, or as `user`, and raise an `OSError` as `open` would.
    """

    def __init__(self, name: str | None = None, *, pool: str | None = None, **options: Unpack[Options]) -> None:
        binary, request = Binary(options.get("runtime")), fields(options, from_pool=pool)
        made = binary.call("sandbox.create", name=name, **request)
        self._target, self._is_own = Target(binary, made["name"], secrets_of(request)), True

    @classmethod
    def _of(cls, target: Target, is_own: bool) -> Self:
        sandbox = cls.__new__(cls)
        sandbox._target, sandbox._is_own = target, is_own
        return sandbox

    @classmethod
    def connect(cls, name: str, *, runtime: Sequence[str] | None = None) -> Self:
        """Finds one that any process of this user's has made. Leaving `with` does not delete it."""
        target = Target(Binary(runtime), name, None)
        target.row()
        return cls._of(target, is_own=False)

    @staticmethod
    def prune(older_than: float | None = None, *, runtime: Sequence[str] | None = None) -> builtins.list[str]:
        """Deletes the stopped sandboxes, and returns their names."""
        age = None if older_than is None else duration(older_than)
        return list(Binary(runtime).call("sandbox.prune", older_than=age))

    @property
    def name(self) -> str:
        return self._target.name

    def __repr__(self) -> str:
        return f"Sandbox({self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_own:
            self.delete()

    def _about(self, path: str, user: str | None) -> dict[str, Any]:
        return {"path": path, "user": None if user is None else str(user)}

    def port(self, port: int) -> int:
        """The port on the host's loopback that leads to this published one."""
        for each in self._target.row()["ports"]:
            if each["sandbox"] == port:
                return int(each["host"])
        raise ValueError(f"port {port} is not published")

    def publish(self, port: int | str) -> int:
        """Takes a port of its own, or "HOST_PORT:PORT". Returns the port on the host's loopback that leads there."""
        return int(self._target.call("sandbox.publish", port=str(port))["host"])

    def status(self) -> Status:
        status: Status = self._target.row()["status"]
        return status

    def stop(self) -> None:
        """Ends its processes and keeps its files. The next command or copy starts it again."""
        self._target.call("sandbox.stop")

    def resume(self) -> None:
        """Starts it, if it is stopped."""
        self._target.call("sandbox.start")

    def snapshot(self, name: str) -> str:
        """Stores its root as an image, and returns the name to give as `image`."""
        self._target.call("sandbox.snapshot", image=name)
        return name

    def fork(self, count: int = 1) -> builtins.list[Self]:
        """Makes copies that have its files and none of its processes. Leaving a copy's `with` deletes that copy."""
        names = self._target.call("sandbox.fork", count=operator.index(count))["names"]
        return [self._of(replace(self._target, name=name), is_own=True) for name in names]

    def run(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Result:
        """Runs a list of words, or a string in `/bin/sh`. What it leaves in the background goes on."""
        return self.start(command, **options)._finish()

    def start(
        self,
        command: str | Sequence[str],
        *,
        keep_stdin: bool = False,
        tty: bool | tuple[int, int] = False,
        **options: Unpack[RunOptions],
    ) -> Command:
        """Returns at once, with a handle to feed, watch, end or wait for the command.

        `tty` gives it a terminal, whose input stays open. It may be the terminal's rows and columns.
        """
        return Command(self._target, command, options, keep_stdin=keep_stdin or bool(tty), tty=tty)

    def spawn(self, command: str | Sequence[str], **options: Unpack[SpawnOptions]) -> Job:
        """Starts a job, which outlives this process and keeps the sandbox from being idle."""
        request = command_fields(command, options, SpawnOptions.__annotations__)
        return Job(self._target, self._target.call("sandbox.spawn", **request)["job"])

    def jobs(self) -> builtins.list[Job]:
        """The oldest comes first. Those that have ended are among them."""
        return [Job(self._target, row["id"]) for row in self._target.call("sandbox.jobs")]

    def job(self, id: str) -> Job:
        job = Job(self._target, str(id))
        job.poll()
        return job

    def shell(self, name: str | None = None, *, user: str | None = None) -> Shell:
        """The shell session of this name, or else a new one."""
        return Shell(self._target, name, user)

    def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        """Also makes the folders on the way."""
        content = data.encode() if isinstance(data, str) else data
        self._target.call("sandbox.put", input=content, **self._about(path, user))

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
            self._target.call("sandbox.get", take, only_file=True, **self._about(path, user))
        except Error:
            if content.tell() <= limit:
                raise
        if content.tell() > limit:
            raise OSError(errno.EFBIG, f"it has more than {limit} bytes", path)
        return content.getvalue()

    def list(self, path: str = ".", *, user: str | None = None) -> Sequence[Entry]:
        rows = self._target.call("sandbox.ls", **self._about(path, user))
        return [Entry(row["name"], row["kind"], row["size"]) for row in rows]

    def put(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        """Copies a file or a folder of the host's in, as `cp -a` would."""
        os.stat(source)
        self._target.call("sandbox.put", source=source, **self._about(path, user))

    def get(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        """Copies a file or a folder out. Nothing is written outside `target`, whatever links it has."""
        self._target.call("sandbox.get", target=os.fspath(target), **self._about(path, user))

    def delete(self) -> None:
        """Ends its processes and removes its files. It is no error if it has gone already."""
        with contextlib.suppress(NotFound):
            self._target.call("sandbox.delete")
