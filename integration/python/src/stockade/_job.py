"""A command that outlives the process that started it."""

from collections.abc import Mapping
from dataclasses import dataclass
from signal import SIGTERM
from typing import Any, Literal, Self

from ._command import MAX_OUTPUT, Listener, Output
from ._connection import STDOUT, Request
from ._errors import NotFound
from ._target import Target


@dataclass(frozen=True)
class JobResult:
    """As in a `Result`. `ended` is "failed" if the job's sandbox was stopped, or the job was lost."""

    ended: Literal["exited", "signaled", "timeout", "out_of_memory", "reclaimed", "failed"]
    exit_status: int | None
    signal: int | None
    status: int
    reason: str | None

    @property
    def ok(self) -> bool:
        return self.status == 0

    @classmethod
    def _of(cls, row: Mapping[str, Any]) -> Self:
        return cls(row["ended"], row["exit_status"], row["signal"], row["status"], row["reason"])


class Job:
    """Only the sandbox's name and `id` are needed to get it again, in any process."""

    def __init__(self, sandbox: Target, id: str) -> None:
        self._sandbox, self.id = sandbox, id

    def __repr__(self) -> str:
        return f"Job({self._sandbox.name!r}, {self.id!r})"

    def _row(self) -> dict[str, Any]:
        for row in self._sandbox.call("sandbox.jobs"):
            if row["id"] == self.id:
                return dict(row)
        raise NotFound(f"{self._sandbox.name} has no job {self.id!r}")

    def command(self) -> list[str]:
        """Its words, or those of the command that has left it running."""
        return list(self._row()["command"])

    def poll(self) -> JobResult | None:
        """None while it runs."""
        row = self._row()
        return None if row["running"] else JobResult._of(row)

    def logs(self, *, follow: bool = False, on_output: Listener | None = None) -> str:
        """The last 10 MiB of its output and errors. With `follow` it returns once the job has ended."""
        return self.logs_bytes(follow=follow, on_output=on_output).decode(errors="replace")

    def logs_bytes(self, *, follow: bool = False, on_output: Listener | None = None) -> bytes:
        return self._finish_logs(*self._begin_logs(follow, on_output))

    def _begin_logs(self, follow: bool, listener: Listener | None) -> tuple[Request, Output]:
        output = Output(STDOUT, MAX_OUTPUT, listener)
        request = self._sandbox.begin(
            "sandbox.logs", lambda request, _, piece: output.take(request, piece), job=self.id, follow=follow
        )
        output.start_telling(request)
        return request, output

    @staticmethod
    def _finish_logs(request: Request, output: Output) -> bytes:
        try:
            request.wait()
            output.finish()
            request.value()
            return bytes(output.kept)
        finally:
            request.say("cancel")

    def wait(self, timeout: float | None = None) -> JobResult:
        """If it still runs after `timeout` seconds, this raises `TimeoutError` and leaves it running."""
        return self._finish_wait(self._begin_wait(), timeout)

    def _begin_wait(self) -> Request:
        return self._sandbox.begin("sandbox.wait", job=self.id)

    def _finish_wait(self, request: Request, timeout: float | None) -> JobResult:
        try:
            if request.wait(timeout):
                return JobResult._of(request.value())
        finally:
            request.say("cancel")
        # The time may have been too short for the server to answer.
        if result := self.poll():
            return result
        raise TimeoutError(f"the job still runs after {timeout} seconds")

    def kill(self, signal: int = SIGTERM) -> None:
        """SIGKILL ends all that it started. It is no error if the job has ended already."""
        self._sandbox.call("sandbox.kill", job=self.id, signal=int(signal))
