"""The command that bisects a difference."""

from harness.project import Project
from harness.run.spec import RunSpec
from harness.scenario.cases import Case
from harness.scenario.inheritance import bundled_folder
from harness.settings import Settings
from harness.targets.names import COMMUNITY, is_commit, release_of
from harness.upgrade.row import Row


def bisect_command(
    case: Case, row: Row, ends: tuple[str, str], settings: Settings, project: Project
) -> str | None:
    old, new = ends
    if row.when is None or old == new or settings.patch or new.startswith("pr:"):
        return None
    words = ["bisect", *_case(case, project), *_ends(old, new)]
    words += ["--when", row.when] if row.when else []
    command = RunSpec.from_settings(settings).without("vllm").command(*words)
    if "--versions" in words:
        return f"{command}  # list the builds between the two as well"
    return f"{command}  # --repo is your clone of vLLM" if "--repo" in words else command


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
