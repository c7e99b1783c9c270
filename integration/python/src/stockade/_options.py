"""What a sandbox or a pool is made with."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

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
    pull: Literal["never", "missing", "always"] | None
    """When `image` is fetched from its registry. The default is "missing"."""
    user: Literal["root"] | None
    """Gives it a contained root."""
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
    fast_root: bool
    """Whether gVisor keeps the changes to its root. That is faster, and they are lost if the guest dies."""
    idle_timeout: float | Literal["never"] | None
    """After this much idle time it is deleted. Without it, an idle sandbox is stopped and keeps its files."""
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
    for name, value in env.items():
        if not isinstance(value, str):
            raise TypeError(f"the value of {name} is not a string")
        if not re.fullmatch(r"[^=#\s\0\ufeff][^=\s\0]*", name) or "\0" in value:
            raise ValueError(f"{name!r} can't be the name of a variable, or its value has a NUL")
    return [f"{name}={value}" for name, value in env.items()]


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
    """Its rule, and its variable if that is set."""
    if isinstance(entry, str):
        name = entry.partition("@")[0]
        return entry, {name: os.environ[name]} if name in os.environ else {}
    if not isinstance(entry, Secret) or not isinstance(entry.value, str):
        raise TypeError('secrets is a list of "NAME@HOST", or of Secret(name, value, hosts)')
    if not re.fullmatch(r"\w+", entry.name) or "\0" in entry.value:
        raise ValueError("a secret's name is not that of a variable, or its value has a NUL")
    hosts = entry.hosts if isinstance(entry.hosts, str) else ",".join(entry.hosts)
    return f"{entry.name}@{hosts}", {entry.name: entry.value}


def fields(options: Options, **more: object) -> dict[str, Any]:
    """The fields of a request that makes a sandbox or a pool."""
    sent = more
    env: dict[str, str] = {}
    # These win over `env`, whatever the order of the options.
    named: dict[str, str] = {}
    secrets: dict[str, str] = {}
    for key, value in options.items():
        match key, value:
            case _ if key not in Options.__annotations__:
                raise TypeError(f"there is no option {key!r}")
            case ("runtime", _) | (_, None | False):
                pass
            case "arguments", [*words]:
                sent[key], named = split_variables(map(str, words))
            case "env", Mapping() as given:
                env = dict(given)
            case "env" | "arguments", _:
                raise TypeError("env is a dictionary, and arguments is a list of words")
            case "secrets", entries:
                found = [secret(each) for each in (entries if isinstance(entries, list | tuple) else [entries])]
                sent["secret"] = [rule for rule, _ in found]
                secrets = {name: text for _, variable in found for name, text in variable.items()}
            case "volumes", _:
                sent["volume"] = value
            case "idle_timeout", int(seconds) | float(seconds):
                sent[key] = duration(seconds)
            case "image", os.PathLike() as path:
                sent[key] = os.path.abspath(path)
            case _:
                sent[key] = value
    sent["env"] = variables(env | named)
    # A secret and `-e NAME` look their values up here. The server's own environment is that of its start.
    callers = os.environ | env | named | secrets if sent.keys() & {"secret", "arguments"} else {}
    return {"options": sent, "environment": callers}


def secrets_of(request: Mapping[str, Any]) -> dict[str, str]:
    """The variables that hold the secrets of the sandbox that this request makes."""
    words = [*request["options"].get("secret", ()), *request["options"].get("arguments", ())]
    names = {word.removeprefix("--secret=").partition("@")[0] for word in words if "@" in word}
    return {name: value for name, value in request["environment"].items() if name in names}
