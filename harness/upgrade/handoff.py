"""The command that bisects a difference."""

import shlex

from harness.project import Project
from harness.scenario.cases import Case
from harness.scenario.inheritance import bundled_folder
from harness.settings import Settings
from harness.targets.names import COMMUNITY, is_commit, release_of
from harness.upgrade.row import Row

_SWITCHES = ("tiny", "share_gpu", "share_compile_cache", "strict")
_VALUES = ("device", "runtime", "base_image", "dependencies_as_of", "rules")


def bisect_command(
    case: Case, row: Row, ends: tuple[str, str], settings: Settings, project: Project
) -> str | None:
    old, new = ends
    if row.when is None or old == new or settings.patch or new.startswith("pr:"):
        return None
    words = ["vllm-harness", "bisect", *_case(case, project), *_ends(old, new)]
    words += ["--when", row.when] if row.when else []
    words += [_flag(name) for name in _SWITCHES if getattr(settings, name)]
    for name in _VALUES:
        words += [_flag(name), str(value)] if (value := getattr(settings, name)) else []
    words += [word for addition in settings.additions for word in ("--with", addition)]
    command = shlex.join(words)
    if "--versions" in words:
        return f"{command}  # list the builds between the two as well"
    return command + "  # --repo is your clone of vLLM" * ("--repo" in words)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _case(case: Case, project: Project) -> list[str]:
    is_bundled = case.file.resolve().is_relative_to(bundled_folder().resolve())
    return [case.id] if is_bundled or project.owns(case.file) else [str(case.file), "-k", case.id]


def _ends(old: str, new: str) -> list[str]:
    first, last = release_of(old), release_of(new)
    if first and last and old.startswith(COMMUNITY) == new.startswith(COMMUNITY):
        return ["--good", old, "--bad", new, *["--find-fix"] * (last < first)]
    if all(release_of(end) or is_commit(end) or end == "nightly" for end in (old, new)) and not any(
        end.startswith(COMMUNITY) for end in (old, new)
    ):
        return ["--good", old, "--bad", new, "--repo", "vllm"]
    return ["--versions", f"{old},{new}"]
