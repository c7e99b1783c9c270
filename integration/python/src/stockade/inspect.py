"""A sandbox provider for Inspect: `Task(sandbox="stockade")`."""

import contextlib
import errno
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncSandbox, Error, NotFound


class Config(BaseModel, frozen=True, extra="forbid"):
    """The options of `Sandbox`, and the user that commands run as unless they name one."""

    tier: str | None = None
    backend: str | None = None
    profile: str | None = None
    image: str | None = None
    pool: str | None = None
    workspace: str | None = None
    volumes: tuple[str, ...] | None = None
    allow: tuple[str, ...] | None = None
    workdir: str | None = None
    memory: str | None = None
    pids: int | None = None
    cpus: float | None = None
    disk: str | None = None
    idle_timeout: float = 24 * 3600
    arguments: tuple[str, ...] | None = None
    runtime: tuple[str, ...] | None = None
    user: str | None = None


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise SandboxUnavailableError(str(error)) from error
    except Error as error:
        raise (SandboxUserUnsupportedError if "--user" in str(error) else SandboxUnavailableError)(
            str(error)
        ) from error


@sandboxenv(name="stockade")
class StockadeEnvironment(SandboxEnvironment):
    """One sandbox for each sample. It ends with Inspect's process at the latest."""

    def __init__(self, sandbox: AsyncSandbox, user: str | None = None) -> None:
        super().__init__()
        self.sandbox, self.user = sandbox, user

    @classmethod
    def config_files(cls) -> list[str]:
        return ["stockade.toml"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if isinstance(config, str):
            config = Config(**tomllib.loads(Path(config).read_text()))
        options = Config.model_validate(config or {}).model_dump()
        user = options.pop("user")
        return {"default": cls(await AsyncSandbox(die_with_parent=True, **options), user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.delete()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        with _translated():
            result = await self.sandbox.run(
                cmd, stdin=input, cwd=cwd, env=env, user=user or self.user, timeout=timeout, max_output=limit
            )
        if result.ended == "timeout":
            raise TimeoutError(result.reason)
        if result.exit_status == 126 and result.stderr.startswith("stockade: ") and "denied" in result.stderr:
            raise PermissionError(result.stderr)
        reason = f"stockade: {result.reason}\n" if result.reason else ""
        return ExecResult(result.ok, result.status, result.stdout, result.stderr + reason)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _translated():
            await self.sandbox.write(file, contents, user=user or self.user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _translated():
                content = await self.sandbox.read_bytes(file, user=user or self.user, max_size=limit)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = [*self.sandbox.sync._words("exec", user or self.user), "/bin/sh"]
        return SandboxConnection(type="stockade", command=shlex.join(self.sandbox.sync._binary.words + words))
