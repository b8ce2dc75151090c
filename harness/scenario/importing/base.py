"""A deployment file as the base of a scenario, which reads it anew each time."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.recording.format import BaseFields
from harness.core.recording.secrets import Masker
from harness.core.text import counted, read_text
from harness.scenario.document import Base, Document, KeyPath
from harness.scenario.importing.account import account_of, deployments_in, nth_of
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.draft import Draft
from harness.scenario.importing.formats import read_file, why_not_understood
from harness.scenario.importing.inputs import MOST_MIB, Inputs
from harness.scenario.importing.launch import MODEL, Gap
from harness.scenario.importing.unknowns import without_marks
from harness.scenario.roles import ROLE_KEYS
from harness.scenario.writing import Keys


def read_base(
    file: Path, seen_from: Path, nth: int | None, values: Mapping[str, str], ignored: list[str]
) -> Document:
    """Reads a deployment file for a scenario in the folder `seen_from`, or raises UsageError."""
    text = without_marks(read_text(file, "deployment file", MOST_MIB))
    inputs = Inputs(Path(os.path.abspath(file.parent)), values, seen_from)
    commands = Commands(inputs)
    read_file(text, file.name, commands)
    if not (deployments := deployments_in(commands, [])):
        cause = why_not_understood(text, file.name, commands) or "`import` may still read it"
        raise UsageError(f"{file.name} is no scenario, and no file that deploys vLLM; {cause}")
    if nth is None and len(deployments) > 1:
        listing = "; ".join(f"{n}: {one.source}" for n, one in enumerate(deployments[:8], 1))
        cause = f"{file.name} has {counted(len(deployments), 'deployment')} ({listing})"
        raise UsageError(f"{cause}; choose one with `nth`")
    chosen = nth_of(deployments, 1 if nth is None else nth, file.name)
    draft = Draft(account_of(chosen, deployments, commands, is_asked_for=True), None)
    keys, gaps = _server_keys(draft), _gaps(draft)
    left_out = [*draft.left_out, *(str(gap) for gap in gaps if gap.name in ignored)]
    texts = {file: text} | inputs.read
    fields = BaseFields(
        source=draft.safe(chosen.source),
        files={os.path.relpath(name, seen_from): _digest(one) for name, one in texts.items()},
        keys=Masker(inputs.secrets).value(keys),
        assumed=[note for note in draft.assumed if not note.startswith(("the load", "the bench"))],
        left_out=left_out,
    )
    open_ = [(_advice(file, gap), _closing(gap.key)) for gap in gaps if gap.name not in ignored]
    lines: dict[KeyPath, tuple[Path, int]] = {(key,): (file, 1) for key in keys}
    return Document(file, keys, lines, Base(file, fields, open_))


def _server_keys(draft: Draft) -> Keys:
    """Drops the load, which is the scenario's to choose, and what is only a guess or a default."""
    keys = {key: value for key, value in draft.keys.items() if value not in ({}, [])}
    if api := keys.pop("load").get("api"):
        keys["load"] = {"api": api}
    if keys.get("mode") == "graph":  # so that the case runs on the CPU too
        del keys["mode"]
    if MODEL in draft.missing:
        del keys["model"]
    return keys


def _gaps(draft: Draft) -> list[Gap]:
    gaps = list(draft.gaps)
    if MODEL in draft.missing and not any(gap.key == ("model",) for gap in gaps):
        gaps.append(Gap("the model", "the text does not give it", ("model",)))
    if draft.missing.keys() - {MODEL} and not draft.gaps:
        gaps.append(Gap("the sizes", "the text does not give them", ("parallel",)))
    return gaps


def _closing(key: KeyPath) -> list[KeyPath]:
    """Lists the keys of which a scenario has to set one to close a gap."""
    if key in ((), ("args",), ("container",)):
        return []
    return [key, key[2:]] if key[0] == "roles" and key[2] in ROLE_KEYS else [key]


def _advice(file: Path, gap: Gap) -> str:
    fixes = [f"set `{'.'.join(map(str, gap.key))}` here"] if _closing(gap.key) else []
    fixes += (
        ["give the value under `extends.set`"] if "$" in gap.cause or "value" in gap.cause else []
    )
    fixes += [f"list '{gap.name}' under `extends.ignore` to run without it"]
    return f"{file.name} leaves this open: {gap}. To go on, {', or '.join(fixes)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
