"""The images that Stockade has stored."""

import os
from collections.abc import Sequence

from ._binary import Binary
from ._options import HostPath


class Images:
    def __init__(self, *, runtime: Sequence[str] | None = None) -> None:
        self._binary = Binary(runtime)

    def pull(self, image: str) -> None:
        self._binary.call("image.pull", image=image)

    def save(self, image: str, target: HostPath) -> None:
        """Writes an OCI archive, which `docker load` takes."""
        self._binary.call("image.save", image=image, target=os.fspath(target))

    def remove(self, image: str) -> None:
        """What was made from it stays."""
        self._binary.call("image.remove", image=image)
