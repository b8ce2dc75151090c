"""Telling a scenario from another tool's YAML, where nothing but the file says which it is."""

import os
import re
from pathlib import Path

from harness.scenario.project import SCENARIO_SUFFIXES, searchable_yaml

_HEAD = 1 << 14
_KEY = re.compile(rb"""\n["']?([\w.-]+)["']?[ \t]*:""")
_OURS_ALONE = re.compile(rb"""\n(?:stand.in *:|[\w"']+ *: *["']?tiny-(?:dense|moe)\b(?![-.]))""")
# A hub id, a folder or the long form; and a section with what a scenario has in it.
_MODEL = re.compile(rb"""\n["']?model["']? *:[ \t]*(?:\S*/|[{\r\n])""")
_SECTION = re.compile(
    rb"""\n["']?(?:known.failure|(?:parallel|mode|load|matrix|args|timeouts)["']? *:"""
    rb"(?:.|\n[ \t#-])*?"
    rb"\b(?:[dtpe]p|eager|graph|(?:prompt|output).tokens|max.model.len|max.num.seqs|stall)\b)"
)
_BASE = re.compile(rb"""\n["']?extends["']? *:\s*(?:\{? *file *: *)?["']?([\w./-]+)""")


def is_surely_scenario(file: Path | str) -> bool:
    """Whether a file is clearly a scenario, even a faulty one. `model:` alone is not enough."""
    try:
        text = searchable_yaml(file, _HEAD)
    except OSError:
        return False
    if _is_spelled_out(text):
        return True
    base = _BASE.search(text)
    return bool(base and _is_scenario_base(os.fsdecode(base[1]), Path(file).parent, text))


def _is_spelled_out(text: bytes) -> bool:
    if _OURS_ALONE.search(text):
        return True
    return bool(_MODEL.search(text) and _SECTION.search(text)) and _has_only_our_keys(text)


def _has_only_our_keys(text: bytes) -> bool:
    # Slow to import, and hardly any other tool's file gets this far.
    from difflib import get_close_matches

    from harness.scenario.expansion import EXPANDING_KEYS
    from harness.scenario.schema import Scenario

    ours = [*Scenario.model_fields, *EXPANDING_KEYS]
    keys = (key.decode() for key in _KEY.findall(text) if not key.startswith(b"x-"))
    return all(get_close_matches(key, ours, cutoff=0.75) for key in keys)


def _is_scenario_base(name: str, folder: Path, child: bytes) -> bool:
    for file in (folder / f"{name}{suffix}" for suffix in ("", *SCENARIO_SUFFIXES)):
        if os.access(file, os.R_OK) and file.is_file():
            text = searchable_yaml(file, _HEAD)
            may_deploy_vllm = b"vllm" in text.lower() or _SECTION.search(child)
            return _is_spelled_out(text) or bool(may_deploy_vllm and _has_only_our_keys(child))
    from harness.scenario.inheritance import bundled_folder  # slow to import

    return any(file.stem == name for file in bundled_folder().rglob("*.yaml"))
