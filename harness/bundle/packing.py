"""From a failure's recording to one zip file, with nothing in it that was not redacted."""

import json
import os
import re
import stat
import zipfile
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness.bundle.issue import Report
from harness.bundle.logs import logs_of
from harness.bundle.standalone import SCRIPT, Standalone, error_patterns, script_for
from harness.errors import UsageError
from harness.history.recordings import read_verdict
from harness.record.format import COMBINED_LOG, MANIFEST, VERDICT
from harness.record.reader import Recording
from harness.record.redaction import PLACEHOLDER, Redactor
from harness.record.secret_forms import is_secrets_name
from harness.replay import archive
from harness.replay.source import Replay
from harness.run.environment import masker_for
from harness.run.manifest import made_by
from harness.scenario.schema import Scenario
from harness.scenario.writing import as_yaml, keys_of, with_files
from harness.text import ANSI_ESCAPE, shorten

ISSUE = "issue.md"
GITHUB_ATTACHMENT_LIMIT = 25 * 10**6
_LINES_AROUND = 60


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]
    title: str
    own_files: list[str]  # of the scenario's
    redacted: dict[str, int]
    script_gaps: list[str]

    def write(self, file: Path) -> None:
        with zipfile.ZipFile(file, "x") as packed:
            for name, content in self.files.items():
                member = zipfile.ZipInfo(name)
                mode = 0o755 if content.startswith(b"#!") else 0o644
                member.external_attr = (stat.S_IFREG | mode) << 16
                packed.writestr(member, content, zipfile.ZIP_DEFLATED)


def bundle_of(replay: Replay, unwanted: list[str], zip_name: str) -> Bundle:
    cause, case = replay.root_cause, replay.case
    if replay.is_bundle:
        raise UsageError("this is a bundle already")
    if cause is None:
        raise UsageError(f"its outcome is `{replay.verdict.outcome}`; only a failure is bundled")
    if not (replay.folder / COMBINED_LOG).exists():
        raise UsageError(f"it has no logs, as after pruning; run it again: run {replay.folder}")
    names: dict[str, str] = {}
    private = _files_of_secrets(case.scenario)

    def placed(word: str) -> str:
        # A command's program, such as /usr/bin/python, belongs to the machine.
        path = case.file.parent / word
        if word in private or not os.path.isfile(path):
            return word
        if os.path.isabs(word) and _is_binary_program(path):
            return word
        is_telling = any(text.lower() in path.name.lower() for text in unwanted)
        name = f"file{path.suffix}" if is_telling else path.name
        return names.setdefault(word, f"./{archive.OWN_FILES}/{len(names) + 1}/{name}")

    keys = with_files(keys_of(case.scenario), placed)
    for word in {*(case.scenario.script or ())[:1], *(x.file for x in case.scenario.load)} - {""}:
        if word not in names:
            raise UsageError(f"the scenario's {case.file.parent / word} is not here any more")
    deciding = dict(cause.excerpt).get(cause.line or 0, "").strip()[:100]
    standalone = Standalone(replay, Recording(replay.folder), names)
    own = {name[2:]: (case.file.parent / word).read_bytes() for word, name in names.items()}
    texts = logs_of(replay.folder, deciding) | _texts_among(own)
    texts |= {archive.PATCH: replay.diff} if replay.diff else {}
    redactor = _redactor(replay, unwanted, [*texts.values()])
    texts = {name: redactor.text(text) for name, text in texts.items()}

    manifest = redactor.value({k: v for k, v in replay.manifest.items() if k != "made_by"})
    verdict = redactor.value(json.loads((replay.folder / VERDICT).read_bytes()))
    around = _around(texts[COMBINED_LOG], redactor.text(deciding))
    script_case, redacted = redactor.value(standalone.case()), read_verdict(deepcopy(verdict))
    script_case["error"] = error_patterns(redacted.root_cause) if redacted.root_cause else []
    scenario, gaps = as_yaml(redactor.value(keys)), [*standalone.gaps()]
    if PLACEHOLDER.search(json.dumps([script_case["model"], script_case["nodes"]])):
        gaps.append("run until the placeholders at its top are filled in")
    report = Report(manifest, redacted, scenario, script_case, gaps, around, zip_name)
    texts = {
        archive.INDEX: archive.index_for(scenario),
        ISSUE: report.text(),
        archive.SCENARIO: scenario,
        SCRIPT: script_for(script_case),
        "environment.txt": "".join(f"{line}\n" for line in report.environment(is_whole=True)),
        MANIFEST: _json(manifest),
        VERDICT: _json(verdict),
        **standalone.programs(),
        **{name: json.dumps(redactor.value(data)) for name, data in standalone.data().items()},
    } | texts
    files = own | {name: text.encode(errors="replace") for name, text in texts.items()}
    return Bundle(files, report.title, [*own], redactor.counts, gaps)


def _redactor(replay: Replay, unwanted: list[str], texts: list[str]) -> Redactor:
    manifest, target = replay.manifest, replay.manifest["target"]
    versions = [version.partition("+")[0] for version in target.get("packages", {}).values()]
    redactor = Redactor(masker_for(replay.case.scenario), unwanted, versions)
    makers = [maker for maker in (manifest.get("made_by"), made_by()) if maker]
    for maker in makers:
        redactor.know("user", maker.get("user", ""))
    hosts = [maker.get("host") for maker in makers] + [
        node.get("host") for node in manifest["nodes"]
    ]
    for host in filter(None, hosts):
        redactor.know("host", host)
        redactor.know("host", host.partition(".")[0])
    base_image = manifest.get("base_image")
    images = (target.get("image_name"), replay.case.scenario.container.image, base_image)
    for text in (json.dumps(manifest), *(f"image:{image}" for image in images), *texts):
        redactor.learn(text)
    return redactor


def _files_of_secrets(scenario: Scenario) -> set[str]:
    """Such as the word after --token-file. A bare secret in a file has no name to be told by."""
    commands = (scenario.script or [], *(load.command for load in scenario.load))
    return {
        word
        for command in commands
        for flag, word in pairwise(command)
        if flag.startswith("-") and is_secrets_name(re.sub(r"[_-](?:file|path)$", "", flag))
    }


def _is_binary_program(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _texts_among(files: dict[str, bytes]) -> dict[str, str]:
    decoded = {name: content.decode(errors="replace") for name, content in files.items()}
    return {name: text for name, text in decoded.items() if text.encode() == files[name]}


def _around(log: str, deciding: str) -> list[str]:
    lines = log.splitlines()
    place = next((n for n, line in enumerate(lines) if deciding and deciding in line), len(lines))
    near = lines[max(0, place - _LINES_AROUND) : place + _LINES_AROUND // 4]
    return [shorten(ANSI_ESCAPE.sub("", line), 300) for line in near]


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"
