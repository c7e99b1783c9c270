"""Commands, jobs, shells and images for asyncio."""

import asyncio
from collections.abc import Sequence
from signal import SIGTERM
from typing import Self, Unpack

from ._command import Command, Listener, Result, RunOptions
from ._images import Images
from ._job import Job, JobResult
from ._options import HostPath
from ._shell import Shell
from ._threads import aside, on_loop, with_listeners_on_loop


class AsyncCommand:
    """A `Command` whose waiting methods are coroutines. `sync` has the rest."""

    def __init__(self, command: Command) -> None:
        self.sync = command

    def kill(self) -> None:
        self.sync.kill()

    def resize(self, rows: int, columns: int) -> None:
        self.sync.resize(rows, columns)

    async def write(self, data: str | bytes) -> None:
        await aside(lambda: self.sync.write(data))

    async def close_stdin(self) -> None:
        await aside(self.sync.close_stdin)

    async def wait(self) -> Result:
        return await aside(self.sync.wait)

    async def _finish(self) -> Result:
        try:
            return await self.wait()
        finally:
            self.kill()


class AsyncJob:
    """A `Job` whose methods are coroutines. Cancelling one leaves the job running."""

    def __init__(self, job: Job) -> None:
        self.sync, self.id = job, job.id

    async def command(self) -> list[str]:
        return await aside(self.sync.command)

    async def poll(self) -> JobResult | None:
        return await aside(self.sync.poll)

    async def logs(self, *, follow: bool = False, on_output: Listener | None = None) -> str:
        return (await self.logs_bytes(follow=follow, on_output=on_output)).decode(errors="replace")

    async def logs_bytes(self, *, follow: bool = False, on_output: Listener | None = None) -> bytes:
        request, output = self.sync._begin_logs(follow, on_loop(on_output))
        try:
            return await aside(lambda: self.sync._finish_logs(request, output))
        finally:
            request.say("cancel")

    async def wait(self) -> JobResult:
        request = self.sync._begin_wait()
        try:
            return await aside(lambda: self.sync._finish_wait(request, None))
        finally:
            request.say("cancel")

    async def kill(self, signal: int = SIGTERM) -> None:
        await aside(lambda: self.sync.kill(signal))


class AsyncShell:
    """A `Shell` whose methods are coroutines. Leaving `async with` ends it."""

    def __init__(self, shell: Shell) -> None:
        self.sync, self.name = shell, shell.name

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run(self, text: str, **options: Unpack[RunOptions]) -> Result:
        """Cancelling it ends all that the call started, and keeps the session."""
        return await (await self.start(text, **options))._finish()

    async def start(self, text: str, *, keep_stdin: bool = False, **options: Unpack[RunOptions]) -> AsyncCommand:
        return AsyncCommand(self.sync.start(text, keep_stdin=keep_stdin, **with_listeners_on_loop(options)))

    async def close(self) -> None:
        await asyncio.shield(aside(self.sync.close))


class AsyncImages:
    """`Images` whose methods are coroutines."""

    def __init__(self, *, runtime: Sequence[str] | None = None) -> None:
        self.sync = Images(runtime=runtime)

    async def pull(self, image: str) -> None:
        await aside(lambda: self.sync.pull(image))

    async def save(self, image: str, target: HostPath) -> None:
        await aside(lambda: self.sync.save(image, target))

    async def remove(self, image: str) -> None:
        await aside(lambda: self.sync.remove(image))
