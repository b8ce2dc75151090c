"""The name of a vLLM is a release, a commit hash, any other target, or a plain label."""

import re

from packaging.version import InvalidVersion, Version

COMMUNITY = "community-cpu:"
REPOSITORY = "https://github.com/vllm-project/vllm"


def is_commit(name: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", name) is not None


def release_of(name: str) -> Version | None:
    """Returns the release that a name stands for, if any."""
    try:
        version = Version(name.removeprefix(COMMUNITY))
    except InvalidVersion:
        return None
    return version if len(version.release) > 1 else None  # a short hash can be all digits


def revision_of(name: str) -> str | None:
    """Returns the tag or the commit that a name stands for in vLLM's repository."""
    if version := release_of(name):
        # A third party's post-release is one more build of the same source.
        return f"v{version.base_version if name.startswith(COMMUNITY) else version}"
    return name if is_commit(name) else None


def commit_in(version: str) -> str | None:
    """Returns the abbreviated commit hash in a nightly's version."""
    found = re.search(r"[+.]g([0-9a-f]{7,40})", version)
    return found[1] if found else None


def short(name: str) -> str:
    return name[:10] if is_commit(name) else name
