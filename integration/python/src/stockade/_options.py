"""What a sandbox or a pool is made with."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from ._binary import EnvFile, WithVariable

HostPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Secret:
    """A variable that works in request headers to `hosts`, over HTTPS. The sandbox sees only a placeholder."""

    name: str
    value: str = field(repr=False)
    hosts: Sequence[str]


class Options(TypedDict, total=False):
    """The options of `stockade sandbox create`. Sizes are bytes or text such as "512m", and times are seconds."""

    tier: str | None
    backend: str | None
    profile: str | None
    image: HostPath | None
    rootfs: HostPath | None
    workspace: HostPath | None
    """A folder of the host's, at /work. End it with ":ro" to keep it unchanged."""
    volumes: Sequence[str] | None
    """Each is "SOURCE:TARGET" or "SOURCE:TARGET:ro"."""
    env: Mapping[str, str] | None
    allow: Sequence[str] | None
    """The hosts that it may reach. An empty list seals it, even if its profile has a list."""
    secrets: Sequence[str | Secret] | None
    """Variables that it can use and never read. "NAME@HOST[,HOST]" takes the value from this process's environment."""
    workdir: str | None
    memory: int | str | None
    pids: int | None
    cpus: float | None
    disk: int | str | None
    idle_timeout: float | None
    publish: Sequence[int | str] | None
    """Each is a port of its own, or "HOST_PORT:PORT"."""
    die_with_parent: bool
    """Whether it ends with this Python process."""
    arguments: Sequence[str] | None
    """More words for the command line."""
    runtime: Sequence[str] | None
    """The binary with its global options, such as ["stockade", "--policy", "policy.toml"]."""


def duration(seconds: float) -> str:
    if not isinstance(seconds, int | float) or not 0 < seconds < 1e9:
        raise ValueError(f"a time has to be a positive number of seconds, not {seconds!r}")
    return f"{max(1, round(seconds * 1000))}ms"


def variables(env: Mapping[str, str]) -> list[str]:
    """Only a value that a file's line can't hold goes where other users can see it."""
    for name, value in env.items():
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} is not a string")
        if not re.fullmatch(r"[^=#\s\0\ufeff][^=\s\0]*", name) or "\0" in value:
            raise ValueError(f"{name!r} can't be the name of a variable, or its value has a NUL")
    long = {name: value for name, value in env.items() if "\n" in value or value.endswith("\r")}
    lines = "".join(f"{name}={value}\n" for name, value in env.items() if name not in long)
    return [f"--env={name}={value}" for name, value in long.items()] + ([EnvFile(lines)] if lines else [])


def secret(entry: object) -> str:
    """The value travels in the binary's environment, and so is in no command line."""
    if isinstance(entry, str):
        return f"--secret={entry}"
    if not isinstance(entry, Secret) or not isinstance(entry.value, str):
        raise TypeError('secrets is a list of "NAME@HOST", or of Secret(name, value, hosts)')
    if not re.fullmatch(r"\w+", entry.name) or "\0" in entry.value:
        raise ValueError("a secret's name is not that of a variable, or its value has a NUL")
    hosts = entry.hosts if isinstance(entry.hosts, str) else ",".join(entry.hosts)
    word = WithVariable(f"--secret={entry.name}@{hosts}")
    word.variable = {entry.name: entry.value}
    return word


def flags(options: Options) -> list[str]:
    """Each value is joined to its flag, so that none can be taken for another flag."""
    words = []
    for key, value in options.items():
        flag = "--" + key.removesuffix("s" if key == "volumes" else "").replace("_", "-")
        match key, value:
            case _ if key not in Options.__annotations__:
                raise TypeError(f"there is no option {key!r}")
            case ("runtime", _) | (_, None | False):
                pass
            case _, True:
                words.append(flag)
            case "arguments", [*more]:
                words += map(str, more)
            case "env", Mapping() as env:
                words += variables(env)
            case "secrets", entries:
                words += map(secret, entries if isinstance(entries, list | tuple) else [entries])
            case "allow", []:
                words.append("--allow=none")
            case "idle_timeout", int(seconds) | float(seconds):
                words.append(f"{flag}={duration(seconds)}")
            case "image", os.PathLike() as path:
                words.append(f"{flag}={os.path.abspath(path)}")
            case _, [*values]:
                words += [f"{flag}={each}" for each in values]
            case _:
                words.append(f"{flag}={value}")
    return words
