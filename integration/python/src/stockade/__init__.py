"""Sandboxes for code that nobody reviewed. This package is a client of `stockade api`."""

from ._async import AsyncSandbox
from ._async_handles import AsyncCommand, AsyncImages, AsyncJob, AsyncShell
from ._command import Command, Denied, Result, RunOptions, SpawnOptions
from ._errors import Error, NotFound, Refused
from ._images import Images
from ._job import Job, JobResult
from ._options import Options, Secret
from ._pool import Pool
from ._sandbox import Entry, Sandbox
from ._shell import Shell

__all__ = [
    "AsyncCommand",
    "AsyncImages",
    "AsyncJob",
    "AsyncSandbox",
    "AsyncShell",
    "Command",
    "Denied",
    "Entry",
    "Error",
    "Images",
    "Job",
    "JobResult",
    "NotFound",
    "Options",
    "Pool",
    "Refused",
    "Result",
    "RunOptions",
    "Sandbox",
    "Secret",
    "Shell",
    "SpawnOptions",
]
