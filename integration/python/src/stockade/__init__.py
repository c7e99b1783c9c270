"""Sandboxes for code that nobody reviewed. This package is a client of `stockade api`."""

from ._async import AsyncCommand, AsyncSandbox
from ._command import Command, Denied, Result, RunOptions
from ._errors import Error, NotFound, Refused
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
