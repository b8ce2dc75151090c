"""From a failure's recording to a report's text and a zip file, with everything redacted."""

import json
import os
import re
import shlex
import stat
import zipfile
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

from harness.analysis.reports.attempt import layout_of
from harness.analysis.reports.failures import evidence, row, summary
from harness.analysis.reports.markdown import block, code, folded
from harness.analysis.reports.terminal import facts
from harness.core.errors import UsageError
from harness.core.recording.format import (
    COMBINED_LOG,
    DUMPS,
    FOLLOW_UPS,
    MANIFEST,
    RANK_LOGS,
    REFERENCE,
    RESTART,
    STACKS,
    VERDICT,
    Manifest,
)
from harness.core.recording.reader import Recording
from harness.core.recording.redaction import PLACEHOLDER, Redactor
from harness.core.recording.secrets import is_secrets_name
from harness.core.text import ANSI_ESCAPE, shorten
from harness.core.verdict import Verdict
from harness.nightly.observation import read_verdict
from harness.repro.bundle.servers import StandaloneServers, has_several_api_servers
from harness.repro.bundle.standalone import SCRIPT, Standalone, error_patterns, script_for
from harness.repro.replay import source
from harness.repro.replay.differences import facts_of, is_minor
from harness.repro.replay.source import Replay
from harness.run.environment import masker_for
from harness.run.manifest import made_by
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.writing import as_yaml, keys_of, with_files

_ALL_LOGS, _ONE_LOG, _LONGEST_LINE = 40 << 20, 8 << 20, 20_000
_PATTERNS = ("*.log", f"{RANK_LOGS}/*.log", f"{STACKS}/*", f"{DUMPS}/*.txt")


GITHUB_LIMIT, _TITLE_LIMIT = 65_536, 256  # characters


ISSUE = "issue.md"
GITHUB_ATTACHMENT_LIMIT = 25 * 10**6
_LINES_AROUND = 60


@dataclass(frozen=True)
class Bundle:
    """The redacted files that go into a bug report's zip file."""

    files: dict[str, bytes]
    title: str
    own_files: list[str]  # those that the scenario names, such as its script
    redacted: dict[str, int]
    script_gaps: list[str]

    def write(self, file: Path) -> None:
        with zipfile.ZipFile(file, "x") as packed:
            for name, content in self.files.items():
                member = zipfile.ZipInfo(name)
                mode = 0o755 if content.startswith(b"#!") else 0o644
                member.external_attr = (stat.S_IFREG | mode) << 16
                packed.writestr(member, content, zipfile.ZIP_DEFLATED)


def bundle_of(replay: Replay, to_redact: list[str], zip_name: str) -> Bundle:
    """Packs a failure's recording. The texts in `to_redact` go, as do secrets and host names."""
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
        is_private_name = any(text.lower() in path.name.lower() for text in to_redact)
        name = f"file{path.suffix}" if is_private_name else path.name
        return names.setdefault(word, f"./{source.OWN_FILES}/{len(names) + 1}/{name}")

    keys = with_files(keys_of(case.scenario), placed)
    needed = {*(case.scenario.script or ())[:1], *(x.file for x in case.scenario.load)}
    if isinstance(router := case.scenario.router, list):
        needed |= {word for word in router[:2] if word.endswith(".py")}
    for word in needed - {""}:
        if word not in names:
            raise UsageError(f"the scenario's {case.file.parent / word} is not here any more")
    deciding = dict(cause.excerpt).get(cause.line or 0, "").strip()[:100]
    kind = StandaloneServers if has_several_api_servers(case.scenario) else Standalone
    standalone = kind(replay, Recording(replay.folder), names)
    own = {name[2:]: (case.file.parent / word).read_bytes() for word, name in names.items()}
    own |= _beside_the_task(case, names)
    texts = logs_of(replay.folder, deciding) | _texts_among(own)
    texts |= {source.PATCH: replay.diff} if replay.diff else {}
    redactor = _redactor(replay, to_redact, [*texts.values()])
    texts = {name: redactor.text(text) for name, text in texts.items()}

    unshared = ("made_by", "base")  # the latter names parts of a deployment that never ran here
    manifest = redactor.value({k: v for k, v in replay.manifest.items() if k not in unshared})
    verdict = redactor.value(json.loads((replay.folder / VERDICT).read_bytes()))
    around = _around(texts[COMBINED_LOG], redactor.text(deciding))
    script_case, redacted = redactor.value(standalone.case()), read_verdict(deepcopy(verdict))
    script_case["error"] = error_patterns(redacted.root_cause) if redacted.root_cause else []
    scenario, gaps = as_yaml(redactor.value(keys)), [*standalone.gaps()]
    if PLACEHOLDER.search(json.dumps([script_case["model"], script_case["nodes"]])):
        gaps.append("run until the placeholders at its top are filled in")
    report = IssueText(manifest, redacted, scenario, script_case, gaps, around, zip_name)
    texts = {
        source.BUNDLE_INDEX: source.index_for(scenario),
        ISSUE: report.text(),
        source.SCENARIO: scenario,
        SCRIPT: script_for(script_case),
        "environment.txt": "".join(f"{line}\n" for line in report.environment(is_whole=True)),
        MANIFEST: _json(manifest),
        VERDICT: _json(verdict),
        **standalone.programs(),
        **{name: json.dumps(redactor.value(data)) for name, data in standalone.data().items()},
    } | texts
    files = own | {name: text.encode(errors="replace") for name, text in texts.items()}
    return Bundle(files, report.title, [*own], redactor.counts, gaps)


@dataclass(frozen=True)
class IssueText:
    """An issue in the shape of vLLM's bug template. All its fields are redacted already."""

    manifest: Manifest
    verdict: Verdict
    scenario: str
    script_case: dict[str, Any]
    script_gaps: list[str]
    log: list[str]  # around the error
    zip_name: str

    @property
    def title(self) -> str:
        cause, manifest = self.verdict.root_cause, self.manifest
        what = " ".join(cause.message.split()) if cause else ""
        what = shorten(what, 120) + (f" in {cause.function}" if cause and cause.function else "")
        where = f"{layout_of(manifest)}, {manifest['mode']}, {manifest['device']}"
        return shorten(f"[Bug]: {what} ({where}, v{manifest['target']['version']})", _TITLE_LIMIT)

    def environment(self, is_whole: bool) -> list[str]:
        known = facts_of(self.manifest).items()
        return [f"{name}: {value}" for name, value in known if is_whole or not is_minor(name)]

    def text(self) -> str:
        """Returns the body, with its longest parts shortened to fit GitHub's limit."""
        room = GITHUB_LIMIT // 2
        while len(text := "\n\n".join(self._parts(room)) + "\n") > GITHUB_LIMIT:
            room = room * 3 // 4
        return text

    def _parts(self, room: int) -> Iterator[str]:
        def fitted(lines: list[str], language: str = "text") -> str:
            return block([shorten("\n".join(lines), room)], language)

        cause, target = self.verdict.root_cause, self.manifest["target"]
        assert cause
        yield "### Your current environment"
        yield folded("As recorded with the failure", fitted(self.environment(is_whole=False)))
        yield "### 🐛 Describe the bug"
        yield code(summary(cause))
        setting = f"{layout_of(self.manifest)}, {self.manifest['mode']}"
        rows = [("vLLM", f"{target['version']} ({target['spec']})"), ("Set-up", setting)]
        rows += [("Stand-in", note) for note in self.verdict.stand_ins[:10]]
        yield "\n".join(f"- **{label}**: {code(shorten(text, 300))}" for label, text in rows)
        yield fitted([*evidence(self.verdict), *starmap(row, facts(self.verdict))])
        yield "#### To reproduce"
        name = shlex.quote(self.zip_name)
        needs = ", ".join(["vLLM", *self.script_case.get("needs", ())])
        yield f"The attached zip has a script that needs only {needs}, and each rank's log."
        yield block([f"unzip {name} -d bug && python bug/{SCRIPT}"], "sh")
        if self.script_gaps:
            gaps = "; ".join(self.script_gaps)
            yield f"The script does not: {gaps}. For that, use {code(f'vllm-harness run {name}')}."
        yield folded("What it starts", fitted([*self._commands()], "sh"))
        yield folded("The scenario", fitted(self.scenario.splitlines(), "yaml"))
        if self.log:
            yield folded("The log around the error", fitted(self.log))

    def _commands(self) -> Iterator[str]:
        model = self.script_case["model"]
        values = {"{vllm}": "vllm", "{python}": "python", "{port}": "8000", "{model}": model}
        for node in self.script_case["nodes"]:
            yield from [f"# {node['name']}"] if node.get("name") else ()
            yield from (f"{name}={shlex.quote(value)} \\" for name, value in node["env"].items())
            for command in filter(None, (node.get("ray", {}).get("command"), node["command"])):
                yield shlex.join(values.get(word, word) for word in command)


def logs_of(folder: Path, deciding: str) -> dict[str, str]:
    """Returns a recording's logs by name, each cut to a size that an issue can take.

    Core dumps are left out, since they hold memory that cannot be redacted.
    """
    parts = ("", *(f"{part}/" for part in (RESTART, REFERENCE, *FOLLOW_UPS)))
    found = [file for part in parts for glob in _PATTERNS for file in folder.glob(part + glob)]
    found = sorted(file for file in found if file.is_file() and not file.is_symlink())
    limit = min(_ONE_LOG, _ALL_LOGS // max(1, len(found)))
    return {str(file.relative_to(folder)): "".join(_cut(file, limit, deciding)) for file in found}


def _cut(file: Path, limit: int, deciding: str) -> Iterator[str]:
    """Cuts a log to `limit`, keeping its start, its end and the lines around `deciding`."""
    buffered: deque[str] = deque()
    quarter, size, dropped = limit // 4, 0, 0
    free = limit if file.stat().st_size <= limit else quarter

    def flush() -> Iterator[str]:
        if dropped:
            yield f"[{dropped:,} lines are left out here]\n"
        while buffered:
            yield buffered.popleft()

    with file.open(errors="replace", encoding="utf-8", newline="\n") as stream:
        for whole in stream:
            # Between words, so that no half of a secret is left that could not be recognised.
            is_long = len(whole) > _LONGEST_LINE
            line = whole[:_LONGEST_LINE].rpartition(" ")[0] + " …\n" if is_long else whole
            if deciding and deciding in line:
                yield from flush()
                deciding, size, dropped, free = "", 0, 0, max(free, 0) + quarter
            if free > 0:
                free -= len(line)
                yield line
                continue
            buffered.append(line)
            size += len(line)
            while size > quarter:
                size, dropped = size - len(buffered.popleft()), dropped + 1
    yield from flush()


def _redactor(replay: Replay, to_redact: list[str], texts: list[str]) -> Redactor:
    """Returns a redactor that knows the recording's secrets, users, hosts and images."""
    manifest, target = replay.manifest, replay.manifest["target"]
    versions = [version.partition("+")[0] for version in target.get("packages", {}).values()]
    redactor = Redactor(masker_for(replay.case.scenario), to_redact, versions)
    makers = [maker for maker in (manifest.get("made_by"), made_by()) if maker]
    for maker in makers:
        redactor.know("user", maker.get("user", ""))
    hosts = [maker.get("host") for maker in makers] + [
        node.get("host") for node in manifest["nodes"]
    ]
    for login in filter(None, hosts):
        user, _, host = login.removeprefix("ssh://").rpartition("@")
        if user:
            redactor.know("user", user)
        redactor.know("host", host)
        redactor.know("host", host.partition(".")[0])
        redactor.know("host", host.partition("/")[0])  # a pod's machine
    base_image = manifest.get("base_image")
    images = (target.get("image_name"), replay.case.scenario.container.image, base_image)
    for text in (json.dumps(manifest), *(f"image:{image}" for image in images), *texts):
        redactor.learn(text)
    return redactor


def _beside_the_task(case: Case, names: dict[str, str]) -> dict[str, bytes]:
    """Returns what the user's own lm-eval task names in its folder, such as its data."""
    accuracy = case.scenario.accuracy
    if not (accuracy and accuracy.is_own_file):
        return {}
    if accuracy.task not in names:
        raise UsageError(f"the scenario's {case.file.parent / accuracy.task} is not here any more")
    (task, *named), place = accuracy.files(case.file.parent), Path(names[accuracy.task]).parent
    inside = (file for file in named if file.is_relative_to(task.parent))
    return {str(place / file.relative_to(task.parent)): file.read_bytes() for file in inside}


def _files_of_secrets(scenario: Scenario) -> set[str]:
    """Finds files such as that of --token-file, whose bare secret no redactor would spot."""
    router = scenario.router if isinstance(scenario.router, list) else []
    commands = (scenario.script or [], router, *(load.command for load in scenario.load))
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
    """Returns those of the files that are valid UTF-8."""
    decoded = {name: content.decode(errors="replace") for name, content in files.items()}
    return {name: text for name, text in decoded.items() if text.encode() == files[name]}


def _around(log: str, deciding: str) -> list[str]:
    """Returns the log's lines around the deciding one, or else its last lines."""
    lines = log.splitlines()
    place = next((n for n, line in enumerate(lines) if deciding and deciding in line), len(lines))
    near = lines[max(0, place - _LINES_AROUND) : place + _LINES_AROUND // 4]
    return [shorten(ANSI_ESCAPE.sub("", line), 300) for line in near]


def _json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"
