"""Sandboxes that are booted ahead of need."""

from typing import Self, Unpack

from ._binary import Binary
from ._errors import NotFound
from ._options import Options, fields
from ._sandbox import Sandbox


class Pool:
    """Makes the pool or replaces its options, and returns once it is full. Leaving `with` drains it."""

    def __init__(self, name: str, size: int, **options: Unpack[Options]) -> None:
        self.name, self._binary = name, Binary(options.get("runtime"))
        self._binary.call("pool.fill", name=name, **fields(options, size=size))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.drain()

    def claim(self, name: str | None = None, **options: Unpack[Options]) -> Sandbox:
        """Takes a member, which is replaced in the background. `options` may add to the pool's, or narrow them."""
        options.setdefault("runtime", self._binary.words)
        return Sandbox(name, pool=self.name, **options)

    def ready(self) -> int:
        """How many members wait in it."""
        for row in self._binary.call("pool.list"):
            if row["name"] == self.name:
                return int(row["ready"])
        raise NotFound(f"there is no pool {self.name!r}")

    def drain(self) -> None:
        """Removes it. Sandboxes that were claimed stay."""
        self._binary.call("pool.drain", name=self.name)
