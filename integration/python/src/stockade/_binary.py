"""Calls the binary, and turns its failures into exceptions."""

import contextlib
import errno
import json
import os
import shlex
import subprocess
import warnings
from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """Stockade failed. A command's own failure is no error, but a `Result`."""


class Refused(Error):
    """The policy does not allow it, or this machine can't enforce the tier. The message ends with the fix."""


class NotFound(Error):
    """There is no such sandbox or pool. It may have been reclaimed."""


class EnvFile(str):
    """Among a command's words it stands for `--env0`, and is that file's text."""


def failure(message: str) -> Error:
    if message.startswith("refused"):
        return Refused(message)
    if message.startswith(("there is no sandbox", "there is no pool")):
        return NotFound(message)
    return Error(message)


class Binary:
    """The binary with its global options: `words`, or else `$STOCKADE`, or else `stockade`."""

    def __init__(self, words: Sequence[str] | None) -> None:
        words = [words] if isinstance(words, str) else words
        self.words = list(words or shlex.split(os.environ.get("STOCKADE") or "stockade"))

    def spawn(self, args: Sequence[str], pass_fds: Sequence[int] = (), input: bytes = b"") -> subprocess.Popen[bytes]:
        with contextlib.ExitStack() as files:
            words, kept = [*self.words, *args], [*pass_fds]
            for index, word in enumerate(words):
                if isinstance(word, EnvFile):
                    kept.append(os.memfd_create("env"))
                    files.enter_context(open(kept[-1], "wb", buffering=0)).write(os.fsencode(word))
                    words[index] = f"--env0=/dev/fd/{kept[-1]}"
            stdin = subprocess.PIPE
            if input:
                # If this process died while it fed a pipe, the part that it had written would pass for the whole.
                whole = files.enter_context(open(os.memfd_create("input"), "w+b"))
                whole.write(input)
                whole.seek(0)
                stdin = whole.fileno()
            # In its own session, the terminal's ^C reaches only Python, which decides what to end.
            try:
                pipe = subprocess.PIPE
                return subprocess.Popen(
                    words, stdin=stdin, stdout=pipe, stderr=pipe, pass_fds=kept, start_new_session=True
                )
            except FileNotFoundError:
                raise Error(f"{words[0]} was not found. Install Stockade, or set $STOCKADE to its path") from None

    def call(self, *args: str, input: bytes = b"", path: str | None = None, limit: int | None = None) -> bytes:
        """Returns its output, of at most `limit` bytes. A failure with the file at `path` is an `OSError`."""
        with self.spawn(args, input=input) as process:
            try:
                if limit is None:
                    output, errors = process.communicate()
                else:
                    assert process.stdout and process.stderr
                    output = process.stdout.read(limit + 1)
                    if len(output) > limit:
                        raise OSError(errno.EFBIG, f"it has more than {limit} bytes", path)
                    errors = process.stderr.read()
            except BaseException:
                process.kill()
                raise
        problems = []
        for line in errors.decode(errors="replace").splitlines():
            line = line.removeprefix("stockade: ")
            if line.startswith("level=warning "):
                warnings.warn(line.removeprefix("level=warning "), RuntimeWarning, stacklevel=3)
            else:
                problems.append(line)
        if process.returncode == 0:
            return output
        message = "\n".join(problems) or f"stockade ended with status {process.returncode}"
        if path is not None:
            for number in errno.errorcode:
                if message.lower().endswith(f": {os.strerror(number).lower()}"):
                    raise OSError(number, message, path)
        raise failure(message)

    def rows(self, group: str) -> list[dict[str, Any]]:
        return list(json.loads(self.call(group, "list", "--format=json")))
