"""The keys `container` and `mounts`. docs/deployments.md is their manual."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from harness.scenario.values import Section, Text, matching, words
from harness.scenario.variables import without_variables

_NEEDED_INSIDE = ("/", "/tmp", "/proc", "/sys", "/dev", "/dev/shm", "/.vllm-harness")


def _user(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _mount(value: Any) -> str:
    form = "write it like /srv/adapters:/adapters, or as one path"
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"this is no mount; {form}")
    source, *rest = without_variables(value).removesuffix(":ro").split(":")
    if rest[-1:] == ["rw"]:
        raise ValueError("a case cannot write to the host, so mounts are read-only; remove `:rw`")
    if not source or len(rest) > 1 or (rest and not rest[0].startswith("/")):
        raise ValueError(f"{value!r} is no mount; {form}")
    places = [os.path.normpath(place) for place in rest]
    if (place := places[0] if places else os.path.normpath(source)) in _NEEDED_INSIDE:
        raise ValueError(f"a container needs its own {place}; mount a folder below it")
    return ":".join([source, *places])


Mount = Annotated[str, BeforeValidator(_mount)]
_Image = Annotated[
    str,
    AfterValidator(without_variables),
    matching(r"(?!\w+://)\w[\w.:/@-]*", "an image; write it like registry.example.com/vllm:1.2"),
]
_User = Annotated[
    Text, BeforeValidator(_user), matching(r"\w[\w.-]*(:\w[\w.-]*)?", "a user such as 1000:1000")
]


class Container(Section):
    image: _Image | None = None
    entrypoint: Annotated[list[Text], BeforeValidator(words), Field(min_length=1)] | None = None
    user: _User | None = None
    ipc: Literal["private", "host"] = "private"


def sources_by_place(mounts: Iterable[str], folder: Path) -> dict[str, str]:
    """Each mount's path on the host, by its path for vLLM."""
    sources = {}
    for source, _, place in (mount.partition(":") for mount in mounts):
        on_host = os.path.abspath(folder / os.path.expanduser(source))
        sources[place or on_host] = on_host
    return sources


def mounted_from(path: str, sources: dict[str, str]) -> Path | None:
    """Where the host has what vLLM knows by this path, if a mount holds it."""
    places = [place for place in sources if PurePath(path).is_relative_to(place)]
    place = max(places, key=len, default=None)
    return Path(sources[place], PurePath(path).relative_to(place)) if place else None
