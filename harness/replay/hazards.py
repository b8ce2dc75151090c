"""What in someone else's case could run their code, or read this machine's files."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

from harness.run.spec import RunSpec
from harness.scenario.cases import Case
from harness.scenario.outputs import EAGER, ONE_RANK
from harness.scenario.variables import texts_in
from harness.settings import Settings
from harness.target_spec import Form, parse_spec

# Many flags name a class or a file, and each release has more. So only a plain word is let by.
_PLAIN = re.compile(r"[\w-]*")
_LOADS_CODE = re.compile(r"trust|remote|plugin|middleware|cls\b|class|processors|template|path|dir")
_VLLMS_OWN = (Form.RELEASE, Form.LATEST, Form.NIGHTLY, Form.COMMIT)


def of_build(settings: Settings) -> Iterator[str]:
    if settings.vllm and parse_spec(settings.vllm).form not in _VLLMS_OWN:
        yield f"runs {settings.vllm}, which is no release or commit of vLLM's own"
    yield from (f"installs {addition}" for addition in settings.additions)
    if settings.patch:
        yield f"changes vLLM's code with {settings.patch}"


def of_options(spec: RunSpec) -> Iterator[str]:
    """Any value but a date may name an image or a file, as that of --base-image does."""
    for name, value in spec.without("dependencies_as_of").manifest_fields().items():
        if value is not True and (flags := RunSpec({name: value}).flags()):
            yield f"runs with {shlex.join(flags)}"


def of_case(case: Case) -> Iterator[str]:
    scenario, folder = case.scenario, case.file.parent
    for command in filter(None, (scenario.script, *(load.command for load in scenario.load))):
        yield f"runs {shlex.join(command)} in {folder}"
    yield from (f"sets {name}={shlex.quote(value)}" for name, value in scenario.env.items())
    for flag, value in scenario.flags.items():
        if value is not False and (_LOADS_CODE.search(_names(flag, value)) or not _is_plain(value)):
            yield f"passes --{flag} {json.dumps(value)}"
    for key, value in scenario.container.model_dump(exclude_defaults=True).items():
        yield f"sets container.{key} to {json.dumps(value)}"
    yield from (f"mounts {mount}" for mount in scenario.mounts)
    if (reference := scenario.outputs and scenario.outputs.reference) not in (
        None,
        EAGER,
        ONE_RANK,
    ):
        yield f"also runs {reference}"
    for load in scenario.load:
        images = (kind.image for kind in load.mix if isinstance(kind.image, str))
        yield from (f"reads {folder / name}" for name in (load.file, *images) if name)


def _names(flag: str, value: Any) -> str:
    """vLLM takes abbreviations, and JSON with further settings."""
    return f"{flag} {json.dumps(value)}" + " trust" * "trust-remote-code".startswith(flag)


def _is_plain(value: Any) -> bool:
    return all(map(_PLAIN.fullmatch, texts_in(value)))
