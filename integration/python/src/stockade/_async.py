"""A sandbox for asyncio."""

import asyncio
import builtins
from collections.abc import Callable, Generator, Sequence
from signal import SIGKILL
from typing import Any, Self, Unpack

from ._async_handles import AsyncCommand, AsyncJob, AsyncShell
from ._command import Result, RunOptions, SpawnOptions
from ._errors import Error
from ._options import HostPath, Options
from ._sandbox import MAX_FILE, Entry, Sandbox, Status
from ._threads import aside, made, with_listeners_on_loop


class AsyncSandbox:
    """A `Sandbox` whose methods are coroutines. `async with` or `await` makes it."""

    def __init__(self, name: str | None = None, *, pool: str | None = None, **options: Unpack[Options]) -> None:
        self._make: Callable[[], Sandbox] = lambda: Sandbox(name, pool=pool, **options)
        self._made: Sandbox | None = None

    @classmethod
    async def connect(cls, name: str, *, runtime: Sequence[str] | None = None) -> Self:
        sandbox = cls()
        sandbox._make = lambda: Sandbox.connect(name, runtime=runtime)
        return await sandbox

    @staticmethod
    async def prune(older_than: float | None = None, *, runtime: Sequence[str] | None = None) -> builtins.list[str]:
        return await aside(lambda: Sandbox.prune(older_than, runtime=runtime))

    @classmethod
    def _of(cls, sync: Sandbox) -> Self:
        sandbox = cls()
        sandbox._made = sync
        return sandbox

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._made is None:
            self._made = await made(self._make, Sandbox.__exit__)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.shield(aside(self.sync.__exit__))

    @property
    def sync(self) -> Sandbox:
        if self._made is None:
            raise Error("the sandbox is not made yet. Use `async with` or `await` on it")
        return self._made

    @property
    def name(self) -> str:
        return self.sync.name

    async def port(self, port: int) -> int:
        return await aside(lambda: self.sync.port(port))

    async def publish(self, port: int | str) -> int:
        return await aside(lambda: self.sync.publish(port))

    async def status(self) -> Status:
        return await aside(self.sync.status)

    async def stop(self) -> None:
        await aside(self.sync.stop)

    async def resume(self) -> None:
        await aside(self.sync.resume)

    async def snapshot(self, name: str) -> str:
        return await aside(lambda: self.sync.snapshot(name))

    async def fork(self, count: int = 1) -> builtins.list[Self]:
        def delete(forks: Sequence[Sandbox]) -> None:
            for each in forks:
                each.delete()

        return [self._of(each) for each in await made(lambda: self.sync.fork(count), delete)]

    async def run(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Result:
        """Cancelling it ends all that the command started."""
        return await (await self.start(command, **options))._finish()

    async def start(
        self,
        command: str | Sequence[str],
        *,
        keep_stdin: bool = False,
        tty: bool | tuple[int, int] = False,
        **options: Unpack[RunOptions],
    ) -> AsyncCommand:
        """`on_stdout` and `on_stderr` are called in the loop, and may be coroutine functions."""
        return AsyncCommand(self.sync.start(command, keep_stdin=keep_stdin, tty=tty, **with_listeners_on_loop(options)))

    async def spawn(self, command: str | Sequence[str], **options: Unpack[SpawnOptions]) -> AsyncJob:
        return AsyncJob(await made(lambda: self.sync.spawn(command, **options), lambda job: job.kill(SIGKILL)))

    async def jobs(self) -> builtins.list[AsyncJob]:
        return [AsyncJob(each) for each in await aside(self.sync.jobs)]

    async def job(self, id: str) -> AsyncJob:
        return AsyncJob(await aside(lambda: self.sync.job(id)))

    def shell(self, name: str | None = None, *, user: str | None = None) -> AsyncShell:
        return AsyncShell(self.sync.shell(name, user=user))

    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        await aside(lambda: self.sync.write(path, data, user=user))

    async def read(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> str:
        return await aside(lambda: self.sync.read(path, user=user, max_size=max_size))

    async def read_bytes(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> bytes:
        return await aside(lambda: self.sync.read_bytes(path, user=user, max_size=max_size))

    async def list(self, path: str = ".", *, user: str | None = None) -> Sequence[Entry]:
        return await aside(lambda: self.sync.list(path, user=user))

    async def put(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        await aside(lambda: self.sync.put(source, path, user=user))

    async def get(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        await aside(lambda: self.sync.get(path, target, user=user))

    async def delete(self) -> None:
        await asyncio.shield(aside(self.sync.delete))
