"""One command in a sandbox, from its start to its result."""

import codecs
import contextlib
import errno
import operator
import os
import queue
import signal
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from ._connection import STDERR, STDOUT, WINDOW, Request
from ._errors import failure
from ._options import duration, variables
from ._target import Target

MAX_OUTPUT = 10 << 20
USUAL_TERMINAL = (24, 80)

Listener = Callable[[str], object]


class SpawnOptions(TypedDict, total=False):
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    """A name or a number. Any but the sandbox's own takes a contained root."""
    timeout: float | None
    """In seconds. It ends all that the command started."""


class RunOptions(SpawnOptions, total=False):
    stdin: str | bytes | None
    on_stdout: Listener | None
    """Called with each piece of text as it comes. An exception ends the command."""
    on_stderr: Listener | None
    max_output: int
    """How many bytes of each stream are kept: the last ones. The default is 10 MiB."""


@dataclass(frozen=True)
class Denied:
    destination: str
    count: int


@dataclass(frozen=True)
class Result:
    ended: Literal["exited", "signaled", "timeout", "out_of_memory", "reclaimed"]
    exit_status: int | None
    """The command's own. It has none if a signal ended it."""
    signal: int | None
    status: int
    """As a shell would see it: 128 more than a signal, and 124 after a timeout."""
    reason: str | None
    """A sentence for a person or a model, unless the command ended by itself."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    truncated: bool
    """Whether `max_output` has cut off the start of a stream."""
    denied: list[Denied]
    """The destinations that the sandbox was denied meanwhile."""
    wall_seconds: float | None
    cpu_seconds: float | None
    peak_memory: int | None
    job: str | None = None
    """The id of the job that keeps the output of what the command has left running."""
    shell_lost: bool = False
    """Whether the session's earlier shell had ended, so that this call ran in a new one."""
    shell_ended: bool = False
    """Whether the session's shell has ended with this call."""
    lost_changes: bool = False
    """Whether a sandbox with `fast_root` was started for it, without the changes that its guest had not saved."""

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Output:
    """Keeps the end of one stream. A listener gets a thread, so that a slow one holds up only this stream."""

    def __init__(self, lane: int, limit: int, listener: Listener | None) -> None:
        self.lane, self.limit, self.listener = lane, limit, listener
        self.kept = bytearray()
        self.truncated = False
        self.error: BaseException | None = None
        self.untold: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.teller: threading.Thread | None = None

    def take(self, request: Request, piece: bytes) -> None:
        self.kept += piece
        if len(self.kept) > self.limit:
            self.truncated = True
            del self.kept[: len(self.kept) - self.limit]
        if self.listener:
            self.untold.put(piece)
        else:
            request.repay(self.lane, len(piece))

    def start_telling(self, request: Request) -> None:
        if self.listener:
            self.teller = threading.Thread(target=self.tell_all, args=[request], daemon=True)
            self.teller.start()

    def tell_all(self, request: Request) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while piece := self.untold.get():
            self.tell(request, decoder.decode(piece))
            request.repay(self.lane, len(piece))
        self.tell(request, decoder.decode(b"", final=True))

    def tell(self, request: Request, text: str) -> None:
        try:
            if text and self.listener and not self.error:
                self.listener(text)
        except BaseException as error:  # noqa: BLE001 `wait` raises it.
            self.error = error
            request.say("cancel")

    def finish(self) -> None:
        """Call it once the request has its answer. It raises what the listener has raised."""
        if self.teller:
            self.teller.join()
        if self.error:
            raise self.error


def command_fields(
    command: str | Sequence[str], options: SpawnOptions, known: Collection[str], shell: str | None = None
) -> dict[str, Any]:
    """The fields of a request that starts a command. `known` are the options that it may have."""
    for key in options.keys() - known:
        raise TypeError(f"there is no option {key!r}")
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise ValueError("the command is empty")
    user, timeout = options.get("user"), options.get("timeout")
    sent = {
        "workdir": options.get("cwd"),
        "timeout": None if timeout is None else duration(timeout),
        "env": variables(options.get("env") or {}),
        "shell": shell,
    }
    return {"user": None if user is None else str(user), "command": words, "options": sent}


def _size(rows: int, columns: int) -> dict[str, int]:
    if not all(0 < operator.index(each) < 1 << 16 for each in (rows, columns)):
        raise ValueError(f"a terminal can't have {rows} rows and {columns} columns")
    return {"rows": rows, "columns": columns}


class Command:
    """A command that is under way. It ends with this Python process, and until then its sandbox is not idle."""

    def __init__(
        self,
        sandbox: Target,
        command: str | Sequence[str],
        options: RunOptions,
        *,
        keep_stdin: bool = False,
        tty: bool | tuple[int, int] = False,
        shell: str | None = None,
    ) -> None:
        fields = command_fields(command, options, RunOptions.__annotations__, shell)
        if tty:
            fields["terminal"] = _size(*(USUAL_TERMINAL if tty is True else tty))
        self._has_terminal, limit = bool(tty), options.get("max_output", MAX_OUTPUT)
        self._stdout = Output(STDOUT, limit, options.get("on_stdout"))
        self._stderr = Output(STDERR, limit, options.get("on_stderr"))
        outputs = {STDOUT: self._stdout, STDERR: self._stderr}
        self._writing, self._is_stdin_open = threading.RLock(), True
        if not isinstance(limit, int):
            raise TypeError("max_output is a number of bytes")
        given = options.get("stdin") or b""
        given = given.encode() if isinstance(given, str) else given
        self._request = sandbox.begin(
            "sandbox.exec", lambda request, lane, piece: outputs[lane].take(request, piece), **fields
        )
        feeding = threading.Event()
        try:
            for output in outputs.values():
                output.start_telling(self._request)
            if len(given) <= WINDOW:
                self._feed(given, keep_stdin, feeding)
            else:
                threading.Thread(target=self._feed, args=(given, keep_stdin, feeding), daemon=True).start()
                feeding.wait()
        except BaseException:
            self.kill()
            raise

    def _feed(self, given: bytes, keep_stdin: bool, feeding: threading.Event) -> None:
        with self._writing:
            feeding.set()
            # A command need not read all of its input.
            with contextlib.suppress(BrokenPipeError):
                self.write(given)
            if not keep_stdin:
                self.close_stdin()

    def write(self, data: str | bytes) -> None:
        """Sends more input, if it was started with `keep_stdin`."""
        with self._writing:
            if not self._is_stdin_open:
                raise ValueError("write to closed file")
            self._request.write(data.encode() if isinstance(data, str) else data)

    def close_stdin(self) -> None:
        with self._writing:
            if self._is_stdin_open:
                self._is_stdin_open = False
                self._request.end_input()

    @property
    def running(self) -> bool:
        return self._request.answer is None

    @property
    def stdout(self) -> str:
        """What it has written so far."""
        return self._stdout.kept.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.kept.decode(errors="replace")

    def send_signal(self, number: int) -> None:
        if not 0 <= number < signal.NSIG:
            raise OSError(errno.EINVAL, f"{number} is not a signal")
        if number:
            self._request.say("signal", number=int(number))

    def resize(self, rows: int, columns: int) -> None:
        if not self._has_terminal:
            raise ValueError("the command has no terminal")
        self._request.say("resize", **_size(rows, columns))

    def kill(self) -> None:
        """Ends all that it started, as its timeout would."""
        self._request.say("cancel")

    def wait(self, timeout: float | None = None) -> Result:
        """If it still runs after `timeout` seconds, this raises `TimeoutError` and leaves it running."""
        if not (answer := self._request.wait(timeout)):
            raise TimeoutError(f"the command still runs after {timeout} seconds")
        for output in (self._stdout, self._stderr):
            output.finish()
        report: dict[str, Any]
        if answer.get("kind") == "cancelled":
            report = {"ended": "timeout", "reason": answer["message"], "status": 124}
        else:
            report = self._request.value()
        if report["ended"] in ("refused", "failed"):
            raise failure({"kind": report["ended"], "message": report["reason"]})
        return Result(
            ended=report["ended"],
            exit_status=report.get("exit_status"),
            signal=report.get("signal"),
            status=report["status"],
            reason=report.get("reason"),
            stdout_bytes=bytes(self._stdout.kept),
            stderr_bytes=bytes(self._stderr.kept),
            truncated=self._stdout.truncated or self._stderr.truncated,
            denied=[Denied(each["destination"], each["count"]) for each in report.get("denied", [])],
            wall_seconds=report.get("wall_seconds"),
            cpu_seconds=report.get("cpu_seconds"),
            peak_memory=report.get("peak_memory"),
            job=report.get("job"),
            shell_lost=report.get("shell", {}).get("lost", False),
            shell_ended=report.get("shell", {}).get("ended", False),
            lost_changes=report.get("lost_changes", False),
        )

    def _finish(self) -> Result:
        """Waits for it, and ends it if that is interrupted."""
        try:
            return self.wait()
        finally:
            self.kill()
