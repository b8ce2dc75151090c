"""The case and the vLLM that a recording or a bundle stands for."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import UsageError
from harness.history.builds import Build
from harness.history.manifests import check_manifest
from harness.history.recordings import DAMAGE, read_verdict
from harness.history.runs import in_brief
from harness.judge.verdict import Failure, Outcome, Verdict
from harness.record.format import (
    EVENTS,
    INDEX,
    MANIFEST,
    VERDICT,
    EventKind,
    Manifest,
    read_manifest,
)
from harness.record.reader import Recording
from harness.replay import archive
from harness.scenario.cases import Case, load_cases
from harness.scenario.changes import as_it_runs, with_key
from harness.scenario.schema import Scenario
from harness.scenario.writing import without_masks


@dataclass(frozen=True)
class Replay:
    folder: Path
    manifest: Manifest
    verdict: Verdict
    case: Case

    @property
    def root_cause(self) -> Failure | None:
        return self.verdict.root_cause if self.verdict.outcome is Outcome.FAILED else None

    @property
    def build(self) -> Build:
        return Build.of(self.manifest["target"])

    @property
    def is_bundle(self) -> bool:
        return (self.folder / archive.INDEX).exists()

    @property
    def diff(self) -> str | None:
        """Of `--patch`. A pull request's comes with its target."""
        patches = self.manifest["target"].get("patches") or ()
        return next((p["diff"] for p in patches if not p["source"].startswith("pr:")), None)


def is_replayable(name: str) -> bool:
    marks = (os.path.join(name, mark) for mark in (MANIFEST, INDEX))
    return name.lower().endswith(".zip") or any(map(os.path.isfile, marks))


def read_replay(name: str, unpack_to: Path) -> Replay:
    path = Path(name).absolute()
    if not (os.path.exists(path) and is_replayable(name)):
        cause = "is neither a recording nor a bundle" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{name} {cause}")
    folder = archive.unpack(path, unpack_to) if path.is_file() else path
    try:
        return _read(folder if (folder / MANIFEST).exists() else _only_one_in(folder))
    except DAMAGE as error:
        raise UsageError(f"{name} is damaged or incomplete: {in_brief(error)}") from None


def _only_one_in(run: Path) -> Path:
    found = sorted(file.parent for file in run.glob(f"*/{VERDICT}"))
    failed = [one for one in found if _verdict(one).outcome is Outcome.FAILED]
    if len(chosen := failed or found) == 1:
        return chosen[0]
    listing = "".join(f"\n  {one}" for one in chosen)
    raise UsageError(f"{run} holds {len(chosen)} recordings; name one{':' * bool(found)}{listing}")


def _verdict(folder: Path) -> Verdict:
    return read_verdict(json.loads((folder / VERDICT).read_bytes()))


def _read(folder: Path) -> Replay:
    if is_bundle := (folder / archive.INDEX).exists():
        archive.check_format(folder)
    manifest = read_manifest(folder)
    check_manifest(manifest)
    if "target" not in manifest:
        raise UsageError(f"{folder} never got as far as a launch; run its scenario instead")
    case = _bundled_case(folder) if is_bundle else _recorded_case(folder, manifest)
    return Replay(folder, manifest, _verdict(folder), replace(case, id=str(manifest["case"])))


def _bundled_case(folder: Path) -> Case:
    first, *others = load_cases(folder / archive.SCENARIO)
    if others:
        raise UsageError(f"a bundle has one case, and {archive.SCENARIO} has {1 + len(others)}")
    return first


def _recorded_case(folder: Path, manifest: Manifest) -> Case:
    scenario, model = Scenario.model_validate(manifest["scenario"]), manifest["model"]
    keys = as_it_runs(scenario, bool(model.get("stands_in_for")), manifest["device"])
    if model.get("revision"):
        keys = with_key(keys, ("model", "revision"), model["revision"])
    if manifest.get("load_seconds") and (folder / EVENTS).exists():  # only what was sent
        recording = Recording(folder)
        is_whole = recording.first(EventKind.LOAD_DONE)
        keys["load"] = keys["load"][: len(recording.all(EventKind.PATTERN_DONE)) + (not is_whole)]
    return Case("", Path(manifest["file"]), Scenario.model_validate(without_masks(keys)))
