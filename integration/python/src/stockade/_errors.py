"""The exceptions, and which of them each of the API's errors becomes."""

from collections.abc import Mapping
from typing import Any


class Error(Exception):
    """Stockade failed. A command's own failure is no error, but a `Result`."""

    _field: str | None = None
    """The field of the request that could not be had, if the API named one."""


class Refused(Error):
    """The policy does not allow it, or this machine can't enforce the tier. The message ends with the fix."""


class NotFound(Error):
    """There is no such sandbox, pool, job or image. A sandbox may have been reclaimed."""


def failure(problem: Mapping[str, Any], path: str | None = None) -> Exception:
    """A failure with the file at `path` is an `OSError`."""
    if path is not None and problem.get("errno"):
        return OSError(problem["errno"], problem["message"], path)
    error = {"refused": Refused, "not_found": NotFound}.get(problem["kind"], Error)(problem["message"])
    error._field = problem.get("field")
    return error
