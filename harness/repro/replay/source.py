"""The case and the vLLM that a recording or a bundle stands for, which anybody may have made."""

import hashlib
import json
import os
import re
import shlex
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from harness.core.errors import MachineError, UsageError
from harness.core.recording.format import (
    EVENTS,
    INDEX,
    MANIFEST,
    VERDICT,
    EventKind,
    Manifest,
    read_manifest,
    require_readable,
)
from harness.core.recording.reader import Recording
from harness.core.target_spec import SpecForm, parse_spec
from harness.core.text import with_paths
from harness.core.verdict import Failure, Outcome, Verdict
from harness.nightly.observation import READ_ERRORS, RecordedBuild, verdict_in
from harness.nightly.runs import check_manifest, in_brief
from harness.run.spec import RunSpec
from harness.scenario.cases import Case, load_cases
from harness.scenario.schema import Scenario
from harness.scenario.sections import OF_THE_SAME_VLLM
from harness.scenario.settings import Settings
from harness.scenario.values import texts_in, with_texts
from harness.scenario.writing import as_it_runs, with_key, without_masks

BUNDLE_FORMAT = 1
BUNDLE_INDEX, SCENARIO, PATCH, OWN_FILES = "bundle.json", "scenario.yaml", "vllm.patch", "files"
_MOST_FILES, _MOST_BYTES = 10_000, 1 << 30
# Python inflates the other methods without a bound.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)
_CLASH = (FileExistsError, NotADirectoryError, IsADirectoryError)


# Many flags name a class or a file, and each release has more. So only a plain word is let by.
_PLAIN = re.compile(r"[\w-]*")
_LOADS_CODE = re.compile(r"trust|remote|plugin|middleware|cls\b|class|processors|template|path|dir")
_VLLMS_OWN = (SpecForm.RELEASE, SpecForm.LATEST, SpecForm.NIGHTLY, SpecForm.COMMIT)


@dataclass(frozen=True)
class Replay:
    """A recording or a bundle that has been read, and whose case can be run again."""

    folder: Path
    manifest: Manifest
    verdict: Verdict
    case: Case

    @property
    def root_cause(self) -> Failure | None:
        return self.verdict.root_cause if self.verdict.outcome is Outcome.FAILED else None

    @property
    def build(self) -> RecordedBuild:
        return RecordedBuild.of(self.manifest["target"])

    @property
    def is_bundle(self) -> bool:
        return (self.folder / BUNDLE_INDEX).exists()

    @property
    def diff(self) -> str | None:
        """The diff of `--patch`. That of a pull request is fetched again with its target."""
        patches = self.manifest["target"].get("patches") or ()
        return next((p["diff"] for p in patches if not p["source"].startswith("pr:")), None)


def is_replayable(name: str) -> bool:
    marks = (os.path.join(name, mark) for mark in (MANIFEST, INDEX))
    return name.lower().endswith(".zip") or any(map(os.path.isfile, marks))


def read_replay(name: str, unpack_to: Path) -> Replay:
    """Reads a recording, a bundle, or a run's folder that has one recording or one failure."""
    path = Path(name).absolute()
    if not (os.path.exists(path) and is_replayable(name)):
        cause = "is neither a recording nor a bundle" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{name} {cause}")
    folder = unpack(path, unpack_to) if path.is_file() else path
    try:
        return _read(folder if (folder / MANIFEST).exists() else _only_one_in(folder))
    except READ_ERRORS as error:
        raise UsageError(f"{name} is damaged or incomplete: {in_brief(error)}") from None


def _only_one_in(run: Path) -> Path:
    found = sorted(file.parent for file in run.glob(f"*/{VERDICT}"))
    failed = [one for one in found if verdict_in(one).outcome is Outcome.FAILED]
    if len(chosen := failed or found) == 1:
        return chosen[0]
    listing = "".join(f"\n  {one}" for one in chosen)
    choices = f":{listing}" if found else ""
    raise UsageError(f"{run} holds {len(chosen)} recordings; name one{choices}")


def _read(folder: Path) -> Replay:
    if is_bundle := (folder / BUNDLE_INDEX).exists():
        check_format(folder)
    manifest = read_manifest(folder)
    check_manifest(manifest)
    if "url" in manifest:
        raise UsageError(
            f"{folder} is of a server that was already running, so it has no launch to repeat or "
            "to bundle; run its scenario, again with --url, or with --vllm to reproduce it"
        )
    if "target" not in manifest:
        raise UsageError(f"{folder} never got as far as a launch; run its scenario instead")
    back = {there: here for here, there in manifest.get("moved", {}).items()}
    manifest["nodes"] = with_texts(manifest["nodes"], lambda text: with_paths(text, back))
    case = _bundled_case(folder) if is_bundle else _recorded_case(folder, manifest)
    return Replay(folder, manifest, verdict_in(folder), replace(case, id=str(manifest["case"])))


def _bundled_case(folder: Path) -> Case:
    first, *others = load_cases(folder / SCENARIO)
    if first.base:  # which could read any file of this machine
        raise UsageError(f"a bundle's {SCENARIO} cannot extend a deployment file")
    if others:
        raise UsageError(f"a bundle has one case, and {SCENARIO} has {1 + len(others)}")
    return first


def _recorded_case(folder: Path, manifest: Manifest) -> Case:
    """Rebuilds the case from its manifest, with the model and the load that really ran."""
    scenario, model = Scenario.model_validate(manifest["scenario"]), manifest["model"]
    keys = as_it_runs(scenario, bool(model.get("stands_in_for")), manifest["device"])
    if model.get("revision"):
        keys = with_key(keys, ("model", "revision"), model["revision"])
    if manifest.get("load_seconds") and (folder / EVENTS).exists():  # only what was sent
        recording = Recording(folder)
        started = len(recording.all(EventKind.PATTERN_DONE))
        if not recording.first(EventKind.LOAD_DONE):
            started += 1
        keys["load"] = keys["load"][:started]
    case = Case("", Path(manifest["file"]), Scenario.model_validate(without_masks(keys)))
    sent = Recording(folder).all(EventKind.NEXT_LOAD) if (folder / EVENTS).exists() else []
    further = (without_masks(keys | {"load": event.fields["load"]}) for event in sent)
    return replace(case, further_loads=tuple(Scenario.model_validate(x).load for x in further))


def unpack(file: Path, parent: Path) -> Path:
    """Unpacks a bundle, which anybody may have made, into a folder named after its content."""
    try:
        with file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            members = _checked(archive, file)
            stream.seek(0)
            folder = parent / hashlib.file_digest(stream, "sha256").hexdigest()[:16]
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=parent) as scratch:
                for member in members:
                    _extract(archive, member, Path(scratch, "bundle", member.filename))
                shutil.rmtree(folder, ignore_errors=True)  # someone may have changed it since
                Path(scratch, "bundle").rename(folder)
    except (*_ZIP_ERRORS, *_CLASH) as error:
        raise UsageError(f"{file} is a damaged bundle: {error}") from None
    except OSError as error:
        raise MachineError(f"cannot unpack {file}: {error}") from None
    return folder


def index_for(scenario: str) -> str:
    """Returns the text of bundle.json for a scenario's text."""
    return json.dumps({"format": BUNDLE_FORMAT, "scenario": _digest(scenario.encode())}) + "\n"


def is_edited(folder: Path) -> bool:
    """Tells whether an unpacked bundle's scenario has changed since it was packed."""
    packed = json.loads((folder / BUNDLE_INDEX).read_bytes()).get("scenario")
    return packed not in (None, _digest((folder / SCENARIO).read_bytes()))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def check_format(folder: Path) -> None:
    index = json.loads((folder / BUNDLE_INDEX).read_bytes())
    require_readable("this bundle", index["format"], BUNDLE_FORMAT)


def _checked(archive: zipfile.ZipFile, file: Path) -> list[zipfile.ZipInfo]:
    """Returns the archive's files, or raises UsageError if they are not safe to unpack."""
    members = [member for member in archive.infolist() if not member.is_dir()]
    if len(members) > _MOST_FILES or sum(member.file_size for member in members) > _MOST_BYTES:
        raise UsageError(f"{file} holds over {_MOST_FILES:,} files or 1 GiB, which no bundle does")
    for member in members:
        path, kind = PurePosixPath(member.filename), stat.S_IFMT(member.external_attr >> 16)
        flaws = {
            "leads out of its folder": path.is_absolute() or ".." in path.parts,
            "is a link or a device": kind not in (0, stat.S_IFREG),
            "is packed by an unusual method": member.compress_type not in _METHODS,
        }
        for flaw in filter(flaws.get, flaws):
            raise UsageError(f"{file} is not unpacked: {member.filename!r} {flaw}")
    if BUNDLE_INDEX not in archive.namelist():
        raise UsageError(f"{file} is no bundle: it has no {BUNDLE_INDEX}")
    return members


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with archive.open(member) as source, path.open("xb") as copy:
        shutil.copyfileobj(source, copy)
    if member.external_attr >> 16 & stat.S_IXUSR:
        path.chmod(0o755)


def risks_of_build(settings: Settings) -> Iterator[str]:
    """Yields the ways in which the recorded build could run someone else's code."""
    if settings.vllm and parse_spec(settings.vllm).form not in _VLLMS_OWN:
        yield f"runs {settings.vllm}, which is no release or commit of vLLM's own"
    yield from (f"installs {addition}" for addition in settings.additions)
    if settings.patch:
        yield f"changes vLLM's code with {settings.patch}"


def risks_of_options(spec: RunSpec) -> Iterator[str]:
    """Yields the recorded options that may name an image or a file, as --base-image does."""
    for name, value in spec.without("dependencies_as_of").manifest_fields().items():
        if value is not True and (flags := RunSpec({name: value}).flags()):
            yield f"runs with {shlex.join(flags)}"


def risks_of_case(case: Case) -> Iterator[str]:
    """Yields what in a case could run someone else's code, or read this machine's files."""
    scenario, folder = case.scenario, case.file.parent
    router = scenario.router if isinstance(scenario.router, list) else None
    for command in filter(None, (scenario.script, router, *(x.command for x in scenario.load))):
        yield f"runs {shlex.join(command)} in {folder}"
    yield from dict.fromkeys(x for role in case.by_role for x in _risks_of_server(role.scenario))
    for key, value in scenario.container.model_dump(exclude_defaults=True).items():
        yield f"sets container.{key} to {json.dumps(value)}"
    yield from (f"mounts {mount}" for mount in scenario.mounts)
    if scenario.reference not in (None, *OF_THE_SAME_VLLM):
        yield f"also runs {scenario.reference}"
    if scenario.accuracy and scenario.accuracy.is_own_file:
        yield f"has lm-eval load {folder / scenario.accuracy.task}, which can run code"
    for load in scenario.load:
        images = (kind.image for kind in load.mix if isinstance(kind.image, str))
        adapters = (step.companion.source for step in load.steps if step.companion)
        yield from (f"has vLLM load the adapter {source}" for source in adapters)
        yield from (f"reads {folder / name}" for name in (load.file, *images) if name)


def _risks_of_server(scenario: Scenario) -> Iterator[str]:
    yield from (f"sets {name}={shlex.quote(value)}" for name, value in scenario.env.items())
    for flag, value in scenario.flags.items():
        if value is not False and (
            _LOADS_CODE.search(_searchable_text(flag, value)) or not _is_plain(value)
        ):
            yield f"passes --{flag} {json.dumps(value)}"


def _searchable_text(flag: str, value: Any) -> str:
    """Returns the text to search for risky words. vLLM takes abbreviations, and flags in JSON."""
    text = f"{flag} {json.dumps(value)}"
    return f"{text} trust" if "trust-remote-code".startswith(flag) else text


def _is_plain(value: Any) -> bool:
    return all(map(_PLAIN.fullmatch, texts_in(value)))
