"""The forms of `--vllm`."""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from packaging.version import InvalidVersion, Version

from harness.core.errors import UsageError
from harness.core.text import did_you_mean


class SpecForm(StrEnum):
    """The ways in which `--vllm` can name a vLLM."""

    RELEASE = "release"
    LATEST = "latest"
    NIGHTLY = "nightly"
    COMMIT = "commit"
    IMAGE = "image"
    PYTHON = "python"
    COMMUNITY_CPU = "community-cpu"
    PULL_REQUEST = "pr"


@dataclass(frozen=True)
class Spec:
    """A parsed value of `--vllm`."""

    form: SpecForm
    value: str = ""

    def __str__(self) -> str:
        if self.form in _PREFIXED:
            return f"{self.form}:{self.value}"
        return self.value or self.form


_PREFIXED = (SpecForm.IMAGE, SpecForm.PYTHON, SpecForm.COMMUNITY_CPU, SpecForm.PULL_REQUEST)


def parse_spec(text: str, is_here: bool = True) -> Spec:
    """Without `is_here`, a `python:` path is another machine's, and stays as it is written."""
    text = text.strip()
    prefix, colon, value = text.partition(":")
    prefix, value = prefix.lower().replace("_", "-"), value.strip()
    if colon:
        if prefix not in _PREFIXED:
            fix = f"write image:{text}" if "/" in prefix else did_you_mean(prefix, _PREFIXED)
            raise UsageError(f"--vllm {text}: '{prefix}:' is not a kind of target; {fix}")
        if not value:
            raise UsageError(f"--vllm {text}: something must follow the colon")
        readers = {
            SpecForm.PYTHON: _interpreter if is_here else str,
            SpecForm.COMMUNITY_CPU: _release,
            SpecForm.PULL_REQUEST: _number,
            SpecForm.IMAGE: _image,
        }
        return Spec(SpecForm(prefix), readers.get(SpecForm(prefix), str)(value))
    if text.lower() in (SpecForm.LATEST, SpecForm.NIGHTLY):
        return Spec(SpecForm(text.lower()))
    if re.fullmatch(r"[0-9a-fA-F]{40}", text):
        return Spec(SpecForm.COMMIT, text.lower())
    if re.fullmatch(r"[0-9a-fA-F]{7,39}", text):
        raise UsageError(
            f"--vllm {text}: vLLM publishes builds under the full commit hash; "
            f"`git rev-parse {text}` prints it"
        )
    return Spec(SpecForm.RELEASE, _release(text))


def is_image_file(name: str) -> bool:
    """Tells an image for Apptainer or Pyxis from one of a registry."""
    has_suffix = name.endswith((".sif", ".sqsh", ".squashfs"))
    return name.startswith(("/", ".", "~")) or (has_suffix and ":" not in name)


def _image(text: str) -> str:
    return os.path.abspath(os.path.expanduser(text)) if is_image_file(text) else text


def _release(text: str) -> str:
    try:
        version = Version(re.sub(r"(?i)^(vllm)? *==", "", text))  # as pip has it
    except InvalidVersion:
        raise UsageError(
            f"--vllm: '{text}' is not a release such as 0.11.0. The other forms are latest, "
            "nightly, a commit hash, image:REF, python:PATH, pr:NUMBER and community-cpu:RELEASE"
        ) from None
    is_short = len(version.release) == 2 and str(version) == version.base_version
    return f"{version}.0" if is_short else str(version)


def _number(text: str) -> str:
    if not (found := re.fullmatch(r"#?0*([1-9][0-9]{0,8})", text)):
        raise UsageError(f"--vllm pr:{text}: a pull request goes by its number, as in pr:12345")
    return found[1]


def _interpreter(text: str) -> str:
    # Not resolved: a virtual environment's python is a link, and its own path is what counts.
    path = Path(os.path.abspath(os.path.expanduser(text)))
    for candidate in (path, path / "bin/python", path / ".venv/bin/python"):
        if candidate.is_file() and os.access(candidate, os.X_OK):
            return str(candidate)
    raise UsageError(f"--vllm python:{text}: this is neither a Python nor an environment with one")
