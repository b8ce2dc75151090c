"""A case as a search's subject: from its verdict to a trial's result."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.judge.verdict import STAGES, Check, Failure, Outcome, Status, Verdict
from harness.kinds import Kind
from harness.report.attempt import Attempt
from harness.report.failures import deciding_lines, summary
from harness.report.results import Results
from harness.report.terminal import headline
from harness.run.commands import with_model
from harness.run.environment import masker_for
from harness.run.session import Session
from harness.scenario.cases import Case
from harness.scenario.identity import keys_for_journal
from harness.search.subject import Wanted
from harness.search.trial import IF_STRICT, Bug, Build, OtherFailure, Result, Trial
from harness.settings import Settings

UNPROVEN = "proves nothing: "  # how the reason of such a trial starts
_OF_ONE_RUN = ("--host", "--port", "--served-model-name")


class CaseSubject:
    def __init__(self, case: Case) -> None:
        self.case, self.title, self.masker = case, case.id, masker_for(case.scenario)
        self.is_timed = any(any(load.limits.model_dump().values()) for load in case.scenario.load)
        self._results: Results | None = None

    def identity(self) -> object:
        scenario, folder = self.case.scenario, self.case.file.parent
        words = [*(scenario.script or ()), *(w for x in scenario.load for w in x.command or ())]
        files = [*scripts_among(words, folder), *(folder / x.file for x in scenario.load if x.file)]
        keys = keys_for_journal(scenario)
        return [self.title, keys, [file.read_bytes().hex() for file in files]]

    def prepare(self, name: str, settings: Settings) -> Callable[[Wanted], Trial]:
        session = self._session(settings)
        session.prepare(self.case)
        return lambda wanted: as_trial(name, session.run(self.case), wanted)

    def _session(self, settings: Settings) -> Session:
        self._results = self._results or Results(settings.results)
        return Session(settings, self._results)


def scripts_among(words: list[str], folder: Path) -> list[Path]:
    """Not every file that is named: a command may write to those."""
    files = [folder / word for word in words if os.path.isfile(folder / word)]
    return [file for file in files if file.suffix in (".py", ".sh") or _has_shebang(file)]


def _has_shebang(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(2) == b"#!"
    return False


def as_trial(name: str, attempt: Attempt, wanted: Wanted) -> Trial:
    verdict, target = attempt.verdict, attempt.manifest.get("target")
    trial = Trial(
        name,
        Result.CLEAN,
        headline(attempt) if verdict.outcome is not Outcome.PASSED else "",
        seconds=attempt.seconds,
        recording=str(attempt.folder) if attempt.folder else None,
        build=Build(target["version"], target["packages"], target["dependencies_as_of"])
        if target
        else None,
    )
    if verdict.outcome is Outcome.PASSED:
        return replace(trial, others=_if_strict(verdict))
    if verdict.outcome is Outcome.SKIPPED:
        return replace(trial, result=Result.UNTESTABLE, has_run=False)
    if verdict.outcome is not Outcome.FAILED and not verdict.is_unproven:
        return replace(trial, result=Result.ERROR)
    failure = _the_bug(verdict, wanted)
    others = (cause for cause in _failures(verdict) if cause is not failure)
    trial = replace(trial, others=[OtherFailure(summary(x), x.signature or None) for x in others])
    if failure:
        bug = _describe(failure, attempt)
        return replace(trial, result=Result.REPRODUCED, reason=bug.summary, bug=bug)
    if verdict.is_unproven:  # it may not have run the way that shows the bug
        return replace(
            trial,
            result=Result.UNTESTABLE,
            reason=f"{UNPROVEN}{verdict.causes[0].message}",
            may_differ=True,
        )
    if wanted.bug and _came_past(verdict, wanted.bug):
        reason = f"later fails in another way: {trial.reason}"
        return replace(trial, reason=reason, others=[*trial.others, *_if_strict(verdict)])
    how = " without the text of --error" if wanted.text else " in another way" * bool(wanted.bug)
    reason = f"fails{how}: {trial.reason}"
    return replace(trial, result=Result.UNTESTABLE, reason=reason, may_differ=True)


def _failures(verdict: Verdict) -> list[Failure]:
    return [cause for cause in verdict.causes if cause.kind is not Kind.UNPROVEN]


def _if_strict(verdict: Verdict) -> list[OtherFailure]:
    findings = (f"{IF_STRICT}the known finding {x.name}" for x in verdict.known_findings)
    errors = (note for note in verdict.notes if note.kind is Kind.LOGGED_ERROR)
    return [
        *map(OtherFailure, dict.fromkeys(findings)),
        *(OtherFailure(IF_STRICT + summary(x), x.signature or None) for x in errors),
    ]


def _the_bug(verdict: Verdict, wanted: Wanted) -> Failure | None:
    causes = _failures(verdict)
    if text := wanted.text:
        texts = ((f, [summary(f), f.message, *(x for _, x in deciding_lines(f))]) for f in causes)
        return next((failure for failure, lines in texts if text in "\n".join(lines)), None)
    if wanted.any_failure or (wanted.may_learn and not wanted.bug):
        return next(iter(causes), None)
    return next((f for f in causes if wanted.bug and f.signature == wanted.bug.signature), None)


def _came_past(verdict: Verdict, bug: Bug) -> bool:
    """It passed the check that the bug fails, and all before it."""
    if bug.check is None or verdict.part:
        return False
    checks = STAGES[: STAGES.index(Check(bug.check)) + 1]
    return all(verdict.checks[check] is Status.PASSED for check in checks)


def _describe(failure: Failure, attempt: Attempt) -> Bug:
    return replace(
        bug_in(attempt, summary(failure), failure.signature),
        lines=[text for _, text in deciding_lines(failure)],
        check=attempt.verdict.stage_failed_by(failure),
    )


def bug_in(attempt: Attempt, text: str, signature: str) -> Bug:
    verdict, manifest = attempt.verdict, attempt.manifest
    gpus = ", ".join(dict.fromkeys(gpu["name"] for gpu in manifest["gpus"]))
    device = f"{gpus}, driver {manifest['driver']}" if gpus else manifest["device"]
    return Bug(
        summary=text,
        signature=signature,
        setting=[f"{attempt.topology}, {manifest['mode']}, {device}", *verdict.stand_ins],
        command=_server_command(attempt),
    )


def _server_command(attempt: Attempt) -> str | None:
    manifest = attempt.manifest
    if manifest["scenario"]["entrypoint"] != "serve" or len(manifest["nodes"]) > 1:
        return None
    command, model = manifest["nodes"][0]["command"], manifest["model"]
    entrypoint = manifest["scenario"]["container"]["entrypoint"]
    as_run = with_model(entrypoint, model["folder"]) if entrypoint else None
    if not as_run or command[: len(as_run)] != as_run:  # only an image runs the scenario's own
        entrypoint = ["vllm", "serve"]
    start = with_model(entrypoint, model["name"])
    flags = command[len(start) :]
    kept = [
        word
        for before, word in zip(["", *flags], flags, strict=False)
        if before not in _OF_ONE_RUN and word.partition("=")[0] not in _OF_ONE_RUN
    ]
    env = [f"{name}={shlex.quote(value)}" for name, value in manifest["scenario"]["env"].items()]
    return " ".join([*env, shlex.join([*start, *kept])])
