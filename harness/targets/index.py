"""The releases that the package index lists."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date

from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, NoSuchProjectError, PyPISimple

from harness.core.errors import MachineError
from harness.core.recording.secrets import Masker, secrets_in

_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")


@dataclass(frozen=True)
class Release:
    """One version of a project on the package index."""

    version: Version
    day: date | None  # many mirrors do not say
    is_yanked: bool


def index_url() -> str:
    named = next(filter(None, map(os.environ.get, _VARIABLES)), "https://pypi.org/simple")
    return re.sub(r"^[\w.-]+=", "", named)  # uv also takes NAME=URL


def releases(project: str) -> list[Release]:
    """Returns a project's releases, oldest first in the order of PEP 440."""
    files = _files(index_url(), project)
    return [_release(version, files[version]) for version in sorted(files)]


def wheel_urls(index: str, project: str, version: Version) -> list[str]:
    return [file.url for file in _files(index, project).get(version, ())]


def _files(url: str, project: str) -> dict[Version, list[DistributionPackage]]:
    try:
        with PyPISimple(url) as client:
            page = client.get_project_page(project, timeout=30)
    except Exception as error:  # those of HTTP, of two page formats and of their validation
        cause = "it has no such project" if isinstance(error, NoSuchProjectError) else error
        message = f"cannot list {project} on the package index {url}: {cause}"
        raise MachineError(Masker(secrets_in({"index": url})).text(message)) from error
    files: dict[Version, list[DistributionPackage]] = {}
    for file in page.packages:
        with suppress(InvalidVersion):
            files.setdefault(Version(file.version or ""), []).append(file)
    return files


def _release(version: Version, files: list[DistributionPackage]) -> Release:
    times = [file.upload_time for file in files if file.upload_time]
    day = min(times).astimezone(UTC).date() if times else None
    return Release(version, day, all(file.is_yanked for file in files))
