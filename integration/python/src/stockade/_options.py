"""What a sandbox or a pool is made with."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from ._binary import EnvFile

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
    """Each is "SOURCE:TARGET" or "SOURCE:TARGET:ro". With ":nolock" at its end, several guests may write it."""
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
    """The values travel in a file. Every user can read a command line, and the binary acts on its own environment."""
    for name, value in env.items():
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} is not a string")
        if not re.fullmatch(r"[^=#\s\0\ufeff][^=\s\0]*", name) or "\0" in value:
            raise ValueError(f"{name!r} can't be the name of a variable, or its value has a NUL")
    return [EnvFile("".join(f"{name}={value}\0" for name, value in env.items()))] if env else []


def split_variables(arguments: Iterable[str]) -> tuple[list[str], dict[str, str]]:
    """Takes each `-e NAME=VALUE`, however it is spelled, out of a command line."""
    rest, env, words = [], {}, iter(arguments)
    for word in words:
        group = [word, *itertools.islice(words, 1)] if word in ("-e", "--env") else [word]
        if found := re.fullmatch(r"(?:--env=|-e=?)([^=]+)=(.*)", "=".join(group), re.DOTALL):
            env[found[1]] = found[2]
        else:
            rest += group
    return rest, env


def secret(entry: object) -> tuple[str, dict[str, str]]:
    """Its flag, and its variable if that is set."""
    if isinstance(entry, str):
        name = entry.partition("@")[0]
        return f"--secret={entry}", {name: os.environ[name]} if name in os.environ else {}
    if not isinstance(entry, Secret) or not isinstance(entry.value, str):
        raise TypeError('secrets is a list of "NAME@HOST", or of Secret(name, value, hosts)')
    if not re.fullmatch(r"\w+", entry.name) or "\0" in entry.value:
        raise ValueError("a secret's name is not that of a variable, or its value has a NUL")
    hosts = entry.hosts if isinstance(entry.hosts, str) else ",".join(entry.hosts)
    return f"--secret={entry.name}@{hosts}", {entry.name: entry.value}


def flags(options: Options) -> list[str]:
    """Each value is joined to its flag, so that none can be taken for another flag."""
    words: list[str] = []
    env: dict[str, str] = {}
    # These win over `env`, whatever the order of the options.
    named: dict[str, str] = {}
    secrets: dict[str, str] = {}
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
                rest, named = split_variables(map(str, more))
                words += rest
            case "env", Mapping() as given:
                env = dict(given)
            case "env" | "arguments", _:
                raise TypeError("env is a dictionary, and arguments is a list of words")
            case "secrets", entries:
                for word, variable in map(secret, entries if isinstance(entries, list | tuple) else [entries]):
                    words.append(word)
                    secrets |= variable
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
    return variables(env | named | secrets) + words
