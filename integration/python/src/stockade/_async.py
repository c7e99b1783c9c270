"""The same for asyncio."""

import asyncio
import contextlib
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar, Unpack

from ._command import Command, Listener, Result, RunOptions
from ._errors import Error
from ._options import HostPath, Options
from ._sandbox import MAX_FILE, Entry, Sandbox

T = TypeVar("T")

# These threads only wait. The loop's own pool has so few that long commands would hold up the rest.
_threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="stockade")


def _aside(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_threads, work)


def _on_loop(listener: Listener | None) -> Listener | None:
    """Calls it in the loop's thread, and holds the stream up meanwhile."""
    loop = asyncio.get_running_loop()

    async def tell(text: str) -> None:
        if listener and asyncio.iscoroutine(outcome := listener(text)):
            await outcome

    return (lambda text: asyncio.run_coroutine_threadsafe(tell(text), loop).result()) if listener else None


class AsyncCommand:
    """A `Command` whose waiting methods are coroutines. `sync` has the rest."""

    def __init__(self, command: Command) -> None:
        self.sync = command

    def kill(self) -> None:
        self.sync.kill()

    async def write(self, data: str | bytes) -> None:
        await _aside(lambda: self.sync.write(data))

    async def close_stdin(self) -> None:
        await _aside(self.sync.close_stdin)

    async def wait(self) -> Result:
        return await _aside(self.sync.wait)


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

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._made is None:
            making = _threads.submit(self._make)
            try:
                self._made = await asyncio.wrap_future(making)
            except asyncio.CancelledError:
                # Nobody else would ever know of it.
                _threads.submit(lambda: making.result().__exit__())
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.shield(_aside(self.sync.__exit__))

    @property
    def sync(self) -> Sandbox:
        if self._made is None:
            raise Error("the sandbox is not made yet. Use `async with` or `await` on it")
        return self._made

    @property
    def name(self) -> str:
        return self.sync.name

    async def port(self, port: int) -> int:
        return await _aside(lambda: self.sync.port(port))

    async def run(self, command: str | Sequence[str], **options: Unpack[RunOptions]) -> Result:
        """Cancelling it ends all that the command started."""
        with contextlib.ExitStack() as stack:
            started = await self.start(command, **options)
            stack.callback(started.kill)
            return await started.wait()

    async def start(
        self, command: str | Sequence[str], *, keep_stdin: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncCommand:
        """`on_stdout` and `on_stderr` are called in the loop, and may be coroutine functions."""
        options["on_stdout"], options["on_stderr"] = map(_on_loop, (options.get("on_stdout"), options.get("on_stderr")))
        return AsyncCommand(self.sync.start(command, keep_stdin=keep_stdin, **options))

    async def write(self, path: str, data: str | bytes, *, user: str | None = None) -> None:
        await _aside(lambda: self.sync.write(path, data, user=user))

    async def read(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> str:
        return await _aside(lambda: self.sync.read(path, user=user, max_size=max_size))

    async def read_bytes(self, path: str, *, user: str | None = None, max_size: int = MAX_FILE) -> bytes:
        return await _aside(lambda: self.sync.read_bytes(path, user=user, max_size=max_size))

    async def list(self, path: str = ".", *, user: str | None = None) -> Sequence[Entry]:
        return await _aside(lambda: self.sync.list(path, user=user))

    async def put(self, source: HostPath, path: str, *, user: str | None = None) -> None:
        await _aside(lambda: self.sync.put(source, path, user=user))

    async def get(self, path: str, target: HostPath, *, user: str | None = None) -> None:
        await _aside(lambda: self.sync.get(path, target, user=user))

    async def delete(self) -> None:
        await asyncio.shield(_aside(self.sync.delete))
