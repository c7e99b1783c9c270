"""Lets asyncio wait for the calls that block."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ._command import Listener, RunOptions

T = TypeVar("T")

# These threads only wait. The loop's own pool has so few that long commands would hold up the rest.
threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="stockade")


def aside(work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(threads, work)


def on_loop(listener: Listener | None) -> Listener | None:
    """Calls it in the loop's thread, and holds the stream up meanwhile."""
    loop = asyncio.get_running_loop()

    async def tell(text: str) -> None:
        if listener and asyncio.iscoroutine(outcome := listener(text)):
            await outcome

    return (lambda text: asyncio.run_coroutine_threadsafe(tell(text), loop).result()) if listener else None


def with_listeners_on_loop(options: RunOptions) -> RunOptions:
    options["on_stdout"], options["on_stderr"] = map(on_loop, (options.get("on_stdout"), options.get("on_stderr")))
    return options


async def made(make: Callable[[], T], unmake: Callable[[T], object]) -> T:
    """If the task is cancelled, nobody would ever know of what is being made, so that is undone."""
    making = threads.submit(make)
    try:
        return await asyncio.wrap_future(making)
    except asyncio.CancelledError:
        threads.submit(lambda: unmake(making.result()))
        raise
