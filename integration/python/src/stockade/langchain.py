"""A backend for LangChain's deepagents: `create_deep_agent(backend=StockadeBackend(sandbox))`."""

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileOperationError,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from . import Error, Sandbox

_ERRORS: dict[type[Exception], FileOperationError] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ValueError: "invalid_path",
}


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} is not absolute")
    return path


class StockadeBackend(BaseSandbox):
    """The caller makes `sandbox` and deletes it. deepagents' file tools need `python3` in it."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 600) -> None:
        self.sandbox, self.timeout = sandbox, timeout

    @property
    def id(self) -> str:
        return self.sandbox.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of 0 is none."""
        seconds = self.timeout if timeout is None else timeout
        result = self.sandbox.run(f"exec 2>&1\n{command}", timeout=seconds or None)
        notes = [result.reason] if result.reason else []
        notes += [f"{each.destination} is not allowed" for each in result.denied]
        output = result.stdout + result.stderr + "".join(f"\nstockade: {note}" for note in notes)
        return ExecuteResponse(output=output, exit_code=result.status, truncated=result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        def upload(path: str, content: bytes) -> FileUploadResponse:
            try:
                self.sandbox.write(_absolute(path), content)
            except (OSError, ValueError, Error) as error:
                return FileUploadResponse(path=path, error=_ERRORS.get(type(error), str(error)))
            return FileUploadResponse(path=path)

        return [upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        def download(path: str) -> FileDownloadResponse:
            try:
                return FileDownloadResponse(path=path, content=self.sandbox.read_bytes(_absolute(path)))
            except (OSError, ValueError, Error) as error:
                return FileDownloadResponse(path=path, error=_ERRORS.get(type(error), str(error)))

        return [download(path) for path in paths]
