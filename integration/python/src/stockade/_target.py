"""Requests about one sandbox."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ._binary import Binary
from ._connection import Request, Sink
from ._errors import NotFound


@dataclass(frozen=True)
class Target:
    binary: Binary
    name: str
    secrets: Mapping[str, str] | None = field(repr=False)
    """Stockade stores no secret's value, and a request may start the sandbox. None stands for `os.environ`."""

    def _fields(self) -> dict[str, Any]:
        return {"name": self.name, "environment": os.environ if self.secrets is None else self.secrets}

    def begin(self, method: str, sink: Sink | None = None, **fields: object) -> Request:
        return self.binary.begin(method, sink, **self._fields(), **fields)

    def call(self, method: str, sink: Sink | None = None, **fields: Any) -> Any:
        return self.binary.call(method, sink, **self._fields(), **fields)

    def row(self) -> dict[str, Any]:
        for row in self.binary.call("sandbox.list"):
            if row["name"] == self.name:
                return dict(row)
        raise NotFound(f"there is no sandbox {self.name!r}")
