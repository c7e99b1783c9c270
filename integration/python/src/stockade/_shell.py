"""A shell that keeps its folder, variables and functions from one call to the next."""

import contextlib
import uuid
from typing import Self, Unpack

from ._command import Command, Result, RunOptions, command_fields
from ._errors import NotFound, failure
from ._target import Target


class Shell:
    """Its first call starts it, and leaving `with` ends it. Any process can join it by its `name`."""

    def __init__(self, sandbox: Target, name: str | None, user: str | None) -> None:
        self._sandbox, self._user = sandbox, user
        self.name = uuid.uuid4().hex if name is None else name

    def __repr__(self) -> str:
        return f"Shell({self._sandbox.name!r}, {self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, text: str, **options: Unpack[RunOptions]) -> Result:
        """`cwd` and `env` act as `cd` and `export` would, so they last."""
        return self.start(text, **options)._finish()

    def start(self, text: str, *, keep_stdin: bool = False, **options: Unpack[RunOptions]) -> Command:
        """Returns at once. Other calls on this session wait until this one has ended."""
        if not isinstance(text, str):
            raise TypeError("a shell takes text")
        options.setdefault("user", self._user)
        return Command(self._sandbox, [text], options, keep_stdin=keep_stdin, shell=self.name)

    def close(self) -> None:
        """Ends the shell after the calls that are under way. What it has left running goes on."""
        # A sandbox that is stopped or gone has no shell, and must not be started for this.
        with contextlib.suppress(NotFound):
            if self._sandbox.row().get("status") != "stopped":
                fields = command_fields(["exit"], {"user": self._user}, ["user"], self.name)
                # Not `value`, which would warn that the shell has ended.
                if (answer := self._sandbox.begin("sandbox.exec", **fields).wait()) and answer["type"] == "error":
                    raise failure(answer)
