"""An MCP server on standard input and output, whose tools work in one sandbox.

usage: python -m stockade.mcp [the options of `stockade sandbox create`]

Whoever starts it chooses the tier, the mounts and the egress. No tool can change them, or names a path of the host.
"""

import base64
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from . import AsyncSandbox, Denied, Entry, Error
from ._options import split_variables

# What one answer may take of a model's context.
MAX_OUTPUT = 64 << 10
MAX_FILE = 1 << 20

# Carries the variables of `-e` across `exec`.
_VARIABLES = "STOCKADE_MCP_VARIABLES"

Encoding = Literal["text", "base64"]


@dataclass
class Outcome:
    ended: str
    exit_status: int | None
    reason: str | None
    stdout: str
    stderr: str
    truncated: bool
    denied: list[Denied]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (Error, OSError, ValueError) as error:
        raise ToolError(str(error)) from error


class _StrictServer(MCPServer):
    """Refuses an argument that a tool does not have. Its base would drop that, and run the rest."""

    async def call_tool(self, name: str, arguments: dict[str, Any], context: Any = None) -> Any:
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := arguments.keys() - known):
                raise ToolError(f"{name} has no argument {min(unknown)!r}. It takes {', '.join(known)}")
        return await super().call_tool(name, arguments, context)


def server(sandbox: AsyncSandbox) -> MCPServer:
    tools = _StrictServer("stockade", instructions="A Linux sandbox. Its files and background jobs last between calls.")

    @tools.tool()
    async def run(command: str, timeout: float = 120, cwd: str | None = None, stdin: str | None = None) -> Outcome:
        """Run a shell command. End it with & to leave it running. `timeout` is in seconds.

        Long output keeps its end. `denied` lists hosts that the sandbox may not reach.
        """
        with _explained():
            it = await sandbox.run(command, timeout=timeout, cwd=cwd, stdin=stdin, max_output=MAX_OUTPUT)
        return Outcome(it.ended, it.exit_status, it.reason, it.stdout, it.stderr, it.truncated, it.denied)

    @tools.tool()
    async def write_file(path: str, content: str, encoding: Encoding = "text") -> str:
        """Write a file in the sandbox, and make the folders on the way."""
        with _explained():
            data = base64.b64decode(content, validate=True) if encoding == "base64" else content.encode()
            await sandbox.write(path, data)
        return f"wrote {len(data)} bytes"

    @tools.tool()
    async def read_file(path: str, encoding: Encoding = "text") -> str:
        """Read a file of at most 1 MiB from the sandbox."""
        with _explained():
            data = await sandbox.read_bytes(path, max_size=MAX_FILE)
            return (base64.b64encode(data) if encoding == "base64" else data).decode()

    @tools.tool()
    async def list_files(path: str = ".") -> list[Entry]:
        """List a folder in the sandbox."""
        with _explained():
            return list(await sandbox.list(path))

    return tools


async def serve(arguments: list[str], env: dict[str, str] | None = None) -> None:
    # It goes with this process, so a client that is quiet for long need not lose it.
    patience = None if any(word.startswith("--idle-timeout") for word in arguments) else 365 * 24 * 3600
    async with AsyncSandbox(arguments=arguments, env=env, idle_timeout=patience, die_with_parent=True) as sandbox:
        await server(sandbox).run_stdio_async()


def _take_variables() -> dict[str, str]:
    """Starts this process anew if its command line has a variable's value, since every user can read that."""
    rest, env = split_variables(sys.argv[1:])
    if env:
        python = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, python + rest, os.environ | {_VARIABLES: json.dumps(env)})
    return dict(json.loads(os.environ.pop(_VARIABLES, "{}")))


if __name__ == "__main__":
    import asyncio

    if {"-h", "--help"} & set(sys.argv):
        print(__doc__)
        sys.exit()
    try:
        asyncio.run(serve(sys.argv[1:], _take_variables()))
    except Error as error:
        sys.exit(f"stockade: {error}")
