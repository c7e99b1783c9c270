"""Sandboxes for code that nobody reviewed. This package drives the `stockade` binary."""

from ._async import AsyncCommand, AsyncSandbox
from ._binary import Error, NotFound, Refused
from ._command import Command, Denied, Result, RunOptions
from ._options import Options, Secret
from ._pool import Pool
from ._sandbox import Entry, Sandbox

__all__ = [
    "AsyncCommand",
    "AsyncSandbox",
    "Command",
    "Denied",
    "Entry",
    "Error",
    "NotFound",
    "Options",
    "Pool",
    "Refused",
    "Result",
    "RunOptions",
    "Sandbox",
    "Secret",
]
