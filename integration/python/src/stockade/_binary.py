"""Keeps one `stockade api` process for each runtime, and makes requests of it."""

import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ._connection import Connection, Request, Sink
from ._errors import Error

_connections: dict[tuple[object, ...], Connection] = {}
_lock = threading.RLock()


def _start_afresh() -> None:
    for connection in _connections.values():
        connection.disown()
    _connections.clear()
    _lock.release()


os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_start_afresh)


class Binary:
    """The binary with its global options: `words`, or else `$STOCKADE`, or else `stockade`."""

    def __init__(self, words: Sequence[str] | None) -> None:
        words = [words] if isinstance(words, str) else words
        self.words = list(words or shlex.split(os.environ.get("STOCKADE") or "stockade"))

    def begin(self, method: str, sink: Sink | None = None, **fields: object) -> Request:
        if sys.is_finalizing():
            raise Error("Python is exiting, and its threads have stopped")
        # A process that has given up its rights must not keep them through its server.
        key = (os.geteuid(), os.getegid(), *self.words)
        with _lock:
            if key not in _connections or not _connections[key].is_alive:
                _connections[key] = Connection(self.words)
            connection = _connections[key]
        if isinstance(environment := fields.get("environment"), Mapping):
            # The server falls back on its own, so an environment that has not changed need not be sent.
            is_known = environment is os.environ and dict(environment) == connection.first_environment
            fields["environment"] = None if is_known else [f"{name}={value}" for name, value in environment.items()]
        return connection.begin(method, fields, sink)

    def call(self, method: str, sink: Sink | None = None, input: bytes | None = None, **fields: Any) -> Any:
        """Returns its result. If this is interrupted, the request is cancelled."""
        request = self.begin(method, sink, **fields)
        try:
            if input is not None:
                # If the request has failed, its answer says why.
                with contextlib.suppress(BrokenPipeError):
                    request.write(input)
                    request.end_input()
            return request.value(fields.get("path"))
        finally:
            request.say("cancel")
