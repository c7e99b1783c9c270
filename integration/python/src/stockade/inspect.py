"""A sandbox provider for Inspect: `Task(sandbox="stockade")`."""

import contextlib
import errno
import shlex
import sys
import tomllib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai import Task
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    is_compose_yaml,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ValidationError

from . import AsyncSandbox, Error, NotFound, Refused

# What Inspect's Docker provider finds beside a task.
_DOCKER_FILES = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    ".compose.yaml",
    "Dockerfile",
]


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
    host_programs: bool = False
    """Says that the host's programs are meant, though there is a Dockerfile or a compose file."""


def _docker_refusal(what: object) -> Refused:
    return Refused(
        f"refused: Stockade does not build or run {what}, and other programs would give other scores.\n"
        "Build the image, and name it with image in a stockade.toml or a Config. "
        "To use the host's programs all the same, set host_programs = true there."
    )


def _inspects_argument(name: str) -> Any:
    """Inspect passes neither a task nor its folder to a provider, so both are taken from the calls that led here."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inspects = (it for it in frames if it.f_globals.get("__name__", "").startswith("inspect_ai."))
    return next((it.f_locals[name] for it in inspects if name in it.f_locals), None)


def _settle(given: SandboxEnvironmentConfigType | None, task: object = None, folder: str | None = None) -> Config:
    """Refuses what it does not understand, since the task would be scored in some other place than its author's."""
    if isinstance(given, ComposeConfig):
        raise _docker_refusal("a ComposeConfig")
    if is_dockerfile(given) or is_compose_yaml(given):
        raise _docker_refusal(given)
    try:
        settings = tomllib.loads(Path(given).read_text()) if isinstance(given, str) else given
        config = Config() if settings is None else Config.model_validate(settings)
    except (OSError, UnicodeError, tomllib.TOMLDecodeError, ValidationError) as error:
        what = given if isinstance(given, str) else type(given).__name__
        raise Refused(f"refused: {what} is neither a stockade.toml nor a Config: {error}") from error
    has_root = (
        config.image or config.pool or any(it.startswith(("--image", "--rootfs")) for it in config.arguments or ())
    )
    if has_root or config.host_programs:
        return config
    # An override drops the task's own configuration.
    own = task.sandbox if isinstance(task, Task) else None
    if own and own.type != "stockade" and own.config is not None:
        raise _docker_refusal(own.config if isinstance(own.config, str) else type(own.config).__name__)
    if given is not None:
        # Once there is a configuration, Inspect looks for no other.
        folders = [Path(it) for it in (folder, isinstance(given, str) and Path(given).parent) if it]
        for path in filter(Path.is_file, (it / name for it in folders for name in _DOCKER_FILES)):
            raise _docker_refusal(path)
    return config


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        raise SandboxUnavailableError(str(error)) from error
    except Error as error:
        kind = SandboxUserUnsupportedError if error._field == "user" else SandboxUnavailableError
        raise kind(str(error)) from error


@sandboxenv(name="stockade")
class StockadeEnvironment(SandboxEnvironment):
    """One sandbox for each sample. It ends with Inspect's process at the latest."""

    def __init__(self, sandbox: AsyncSandbox, user: str | None = None) -> None:
        super().__init__()
        self.sandbox, self.user = sandbox, user

    @classmethod
    def config_files(cls) -> list[str]:
        # Inspect drops a task's Docker files unless the provider lists them, and then nothing could refuse them.
        return ["stockade.toml", *_DOCKER_FILES]

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _settle(config)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return Config(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        task, folder = _inspects_argument("task"), _inspects_argument("task_dir") or "."
        options = _settle(config, task, folder).model_dump(exclude={"host_programs"})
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
        acting = [f"--user={user or self.user}"] if user or self.user else []
        words = ["sandbox", "exec", *acting, "--", self.sandbox.name, "/bin/sh"]
        return SandboxConnection(type="stockade", command=shlex.join(self.sandbox.sync._target.binary.words + words))
