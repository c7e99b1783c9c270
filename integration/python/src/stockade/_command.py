"""One command in a sandbox, from its start to its result."""

import codecs
import contextlib
import json
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Literal, TypedDict

from ._binary import Binary, Refused, failure
from ._options import duration, variables

MAX_OUTPUT = 10 << 20

Listener = Callable[[str], object]


class RunOptions(TypedDict, total=False):
    stdin: str | bytes | None
    env: Mapping[str, str] | None
    cwd: str | None
    user: str | None
    """A name or a number. Any but the sandbox's own takes a contained root."""
    timeout: float | None
    """In seconds. It ends all that the command started."""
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

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class _Output(threading.Thread):
    """Reads one stream to its end."""

    def __init__(self, stream: IO[bytes], limit: int, listener: Listener | None, cancel: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.stream, self.limit, self.listener, self.cancel = stream, limit, listener, cancel
        self.kept = bytearray()
        self.truncated = False
        self.error: BaseException | None = None
        self.start()

    def run(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with self.stream:
            while piece := os.read(self.stream.fileno(), 1 << 16):
                self.kept += piece
                if len(self.kept) > self.limit:
                    self.truncated = True
                    del self.kept[: len(self.kept) - self.limit]
                self.tell(decoder.decode(piece))
        self.tell(decoder.decode(b"", final=True))

    def tell(self, text: str) -> None:
        try:
            if text and self.listener and not self.error:
                self.listener(text)
        except BaseException as error:  # noqa: BLE001 `wait` raises it.
            self.error = error
            self.cancel()


class Command:
    """A command that is under way. It ends with this Python process, and until then its sandbox is not idle."""

    def __init__(
        self, binary: Binary, sandbox: str, command: str | Sequence[str], options: RunOptions, keep_stdin: bool
    ) -> None:
        for key in options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"there is no option {key!r}")
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
        if not words:
            raise ValueError("the command is empty")
        timeout = options.get("timeout")
        valued = {
            "workdir": options.get("cwd"),
            "user": options.get("user"),
            "timeout": None if timeout is None else duration(timeout),
        }
        flags = [f"--{name}={value}" for name, value in valued.items() if value is not None]
        flags += variables(options.get("env") or {})

        self._report = os.fdopen(os.memfd_create("result"), "rb")
        number = self._report.fileno()
        flags += ["--quiet", "--die-with-parent", f"--result=/dev/fd/{number}"]
        try:
            self._process = binary.spawn(["sandbox", "exec", *flags, "--", sandbox, *words], [number])
        except BaseException:
            self._report.close()
            raise
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._stdin, self._writing, self._reading = self._process.stdin, threading.RLock(), threading.Lock()
        self._text: bytes | None = None
        limit = options.get("max_output", MAX_OUTPUT)
        self._stdout = _Output(self._process.stdout, limit, options.get("on_stdout"), self.kill)
        self._stderr = _Output(self._process.stderr, limit, options.get("on_stderr"), self.kill)
        if given := options.get("stdin"):
            feeding = threading.Event()
            threading.Thread(target=self._feed, args=(given, keep_stdin, feeding), daemon=True).start()
            feeding.wait()
        elif not keep_stdin:
            self.close_stdin()

    def _feed(self, given: str | bytes, keep_stdin: bool, feeding: threading.Event) -> None:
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
            self._stdin.write(data.encode() if isinstance(data, str) else data)
            self._stdin.flush()

    def close_stdin(self) -> None:
        with self._writing, contextlib.suppress(BrokenPipeError):
            self._stdin.close()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    @property
    def stdout(self) -> str:
        """What it has written so far."""
        return self._stdout.kept.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._stderr.kept.decode(errors="replace")

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill(self) -> None:
        """Ends all that it started, as its timeout would."""
        self._process.send_signal(signal.SIGALRM)

    def wait(self, timeout: float | None = None) -> Result:
        """If it still runs after `timeout` seconds, this raises `TimeoutError` and leaves it running."""
        try:
            status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the command still runs after {timeout} seconds") from None
        self.close_stdin()
        with self._reading:
            if self._text is None:
                with self._report:
                    self._text = self._report.read()
        for output in (self._stdout, self._stderr):
            output.join()
            if output.error:
                raise output.error
        if self._text:
            report = json.loads(self._text)
        elif status == -signal.SIGALRM:
            report, status = {"ended": "timeout", "reason": "it was cancelled"}, 124
        elif status < 0:
            report, status = {"ended": "signaled", "signal": -status}, 128 - status
        else:
            raise failure(self.stderr.strip().removeprefix("stockade: "))
        if report["ended"] == "refused":
            raise Refused(report["reason"])
        if report["ended"] == "failed":
            raise failure(report["reason"])
        return Result(
            ended=report["ended"],
            exit_status=report.get("exit_status"),
            signal=report.get("signal"),
            status=status,
            reason=report.get("reason"),
            stdout_bytes=bytes(self._stdout.kept),
            stderr_bytes=bytes(self._stderr.kept),
            truncated=self._stdout.truncated or self._stderr.truncated,
            denied=[Denied(each["destination"], each["count"]) for each in report.get("denied", [])],
            wall_seconds=report.get("wall_seconds"),
            cpu_seconds=report.get("cpu_seconds"),
            peak_memory=report.get("peak_memory"),
        )
