"""What a search runs on each candidate, and how a case's verdict becomes a trial."""

import os
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Protocol

from harness.analysis.reports.attempt import Attempt, layout_of
from harness.analysis.reports.failures import deciding_lines, summary
from harness.analysis.reports.terminal import headline
from harness.core.compat.versions import Feature, has
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind
from harness.core.recording.reader import Recording
from harness.core.recording.secrets import Masker
from harness.core.verdict import STAGES, Check, Failure, Outcome, Status, Verdict
from harness.run.commands import with_model
from harness.run.environment import masker_for
from harness.run.results import ResultsFolder
from harness.scenario.cases import Case
from harness.scenario.identity import keys_for_journal
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings
from harness.search.runner import TrialRunner
from harness.search.server_commands import commands_of_servers
from harness.search.trial import (
    BEFORE_THE_BUG,
    IF_STRICT,
    Bug,
    CandidateBuild,
    OtherFailure,
    Trial,
    TrialResult,
)

_OF_ONE_RUN = ("--host", "--port", "--served-model-name")


@dataclass(frozen=True)
class BugFilter:
    """Says which failures count as the bug."""

    text: str | None = None
    any_failure: bool = False
    bug: Bug | None = None
    may_learn: bool = False  # with no bug known, a failure here becomes it


class Subject(Protocol):
    """What a bisection runs on each candidate."""

    title: str
    masker: Masker
    is_timed: bool  # other work on the machine could change its result

    def identity(self) -> object:
        """Returns what identifies the subject in the digest that names a journal."""

    def prepare(self, name: str, settings: Settings, loads: int) -> Callable[[BugFilter], Trial]:
        """Fetches the candidate, and returns the function that runs the trial.

        Where a server can be kept, it gets up to `loads`. Raises CannotRunHere, UnavailableError
        or MachineError.
        """


class CaseSubject:
    """A subject that runs a scenario's case, and takes the result from its verdict."""

    def __init__(self, case: Case) -> None:
        self.case, self.title, self.masker = case, case.id, masker_for(case.scenario)
        self.is_timed = has_limits(case.scenario)
        self._results: dict[int, ResultsFolder] = {}

    def identity(self) -> object:
        scenario, folder = self.case.scenario, self.case.file.parent
        words = [*(scenario.script or ()), *(w for x in scenario.load for w in x.command or ())]
        words += scenario.router if isinstance(scenario.router, list) else []
        files = [*scripts_among(words, folder), *(folder / x.file for x in scenario.load if x.file)]
        files += scenario.accuracy.files(folder) if scenario.accuracy else []
        keys = keys_for_journal(scenario)
        return [self.title, keys, [file.read_bytes().hex() for file in files]]

    def prepare(self, name: str, settings: Settings, loads: int) -> Callable[[BugFilter], Trial]:
        case = replace(self.case, further_loads=(self.case.scenario.load,) * (loads - 1))
        return prepare_trial(self._runner(settings), name, case)

    def _runner(self, settings: Settings) -> TrialRunner:
        # Each process has its own folder, or trials side by side would overwrite one index.
        runner = TrialRunner(settings, self._results.get(os.getpid()))
        self._results[os.getpid()] = runner.results
        return runner


def prepare_trial(runner: TrialRunner, name: str, case: Case) -> Callable[[BugFilter], Trial]:
    """Fetches what the case needs, and returns the function that runs it as a trial."""
    can_keep = can_take_further_loads(case.scenario, runner.prepare(case).target.version)

    def run(bug_filter: BugFilter) -> Trial:
        attempt = runner.run(case if can_keep else replace(case, further_loads=()))
        trial = replace(as_trial(name, attempt, bug_filter), attempt=attempt)
        if can_keep and trial.is_run and attempt.folder:
            return _with_loads(trial, Recording(attempt.folder))
        return trial

    return run


def can_take_further_loads(scenario: Scenario, version: str) -> bool:
    """Whether a further load on a healthy server is the same test as the first."""
    is_left_alone = not scenario.fault and scenario.shutdown.when == "idle"
    # The harness cannot salt what the user's own client sends.
    can_salt = has(version, Feature.CACHE_SALT) and not any(x.command for x in scenario.load)
    # A reference is compared only after the stop, which cannot tell one load from another.
    # lm-eval's prompts cannot be salted either.
    is_plain = not (scenario.reference or scenario.accuracy or has_limits(scenario))
    return scenario.entrypoint == "serve" and is_left_alone and can_salt and is_plain


def has_limits(scenario: Scenario) -> bool:
    sections = [scenario.limits, *(load.limits for load in scenario.load)]
    return any(any(limits.model_dump().values()) for limits in sections)


def _with_loads(trial: Trial, recording: Recording) -> Trial:
    """Adds how many loads the server got, and how long one takes. A failure cuts a load short."""
    ready, further = recording.first(EventKind.READY), recording.all(EventKind.NEXT_LOAD)
    ends = [event.time for event in further]
    ends += [event.time for event in recording.all(EventKind.LOAD_DONE)]
    whole = [round(end - start, 6) for start, end in pairwise([ready.time, *ends])] if ready else []
    seconds = round(fmean(whole), 6) if whole else 0.0
    return replace(trial, loads=1 + len(further), load_seconds=seconds, whole_loads=whole)


def filtered_again(trial: Trial, bug_filter: BugFilter) -> Trial:
    """Returns what a case's trial says of a bug that was not yet known when it began."""
    if trial.attempt is None:
        return trial
    new = as_trial(trial.candidate, trial.attempt, bug_filter)
    decided = ("result", "reason", "bug", "others", "may_differ", "is_unproven")
    return replace(trial, **{name: getattr(new, name) for name in decided})


def scripts_among(words: list[str], folder: Path) -> list[Path]:
    """Returns the scripts among a command's words. Other files may be its output."""
    files = [folder / word for word in words if os.path.isfile(folder / word)]
    return [file for file in files if file.suffix in (".py", ".sh") or _has_shebang(file)]


def _has_shebang(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(2) == b"#!"
    return False


def as_trial(name: str, attempt: Attempt, bug_filter: BugFilter) -> Trial:
    """Turns an attempt's verdict into a trial: the bug, a clean run, or no evidence."""
    verdict, target = attempt.verdict, attempt.manifest.get("target")
    trial = Trial(
        name,
        TrialResult.CLEAN,
        headline(attempt) if verdict.outcome is not Outcome.PASSED else "",
        seconds=attempt.seconds,
        recording=str(attempt.folder) if attempt.folder else None,
        build=CandidateBuild(target["version"], target["packages"], target["dependencies_as_of"])
        if target
        else None,
    )
    if verdict.outcome is Outcome.PASSED:
        return replace(trial, others=_if_strict(verdict))
    if verdict.outcome is Outcome.SKIPPED:
        return replace(trial, result=TrialResult.UNTESTABLE, has_run=False)
    cannot_tell = verdict.is_unproven or verdict.is_unchecked
    if verdict.outcome is not Outcome.FAILED and not cannot_tell:
        return replace(trial, result=TrialResult.ERROR)
    failure = _the_bug(verdict, bug_filter)
    others = (cause for cause in _failures(verdict) if cause is not failure)
    trial = replace(trial, others=[OtherFailure(summary(x), x.signature or None) for x in others])
    if failure:
        bug = _describe(failure, attempt)
        return replace(trial, result=TrialResult.REPRODUCED, reason=bug.summary, bug=bug)
    if cannot_tell:  # it may not have run the way that shows the bug
        return replace(
            trial,
            result=TrialResult.UNTESTABLE,
            reason=f"proves nothing: {verdict.causes[0].message}",
            is_unproven=True,
            may_differ=True,
        )
    if bug_filter.bug and _got_past(verdict, bug_filter.bug):
        reason = f"later fails in another way: {trial.reason}"
        return replace(trial, reason=reason, others=[*trial.others, *_if_strict(verdict)])
    if bug_filter.text:
        reason = f"fails without the text of --error: {trial.reason}"
    elif bug_filter.bug:
        reason = f"fails in another way: {trial.reason}"
    else:
        reason = BEFORE_THE_BUG + trial.reason
    return replace(trial, result=TrialResult.UNTESTABLE, reason=reason, may_differ=True)


def _failures(verdict: Verdict) -> list[Failure]:
    unchecked = Kind.MACHINE if verdict.is_unchecked else None
    return [cause for cause in verdict.causes if cause.kind not in (Kind.UNPROVEN, unchecked)]


def _if_strict(verdict: Verdict) -> list[OtherFailure]:
    """Returns the known findings and ERROR lines, which fail a run only under --strict."""
    findings = (f"{IF_STRICT}the known finding {x.name}" for x in verdict.known_findings)
    errors = (note for note in verdict.notes if note.kind is Kind.LOGGED_ERROR)
    return [
        *map(OtherFailure, dict.fromkeys(findings)),
        *(OtherFailure(IF_STRICT + summary(x), x.signature or None) for x in errors),
    ]


def _the_bug(verdict: Verdict, bug_filter: BugFilter) -> Failure | None:
    causes = _failures(verdict)
    if text := bug_filter.text:
        texts = ((f, [summary(f), f.message, *(x for _, x in deciding_lines(f))]) for f in causes)
        return next((failure for failure, lines in texts if text in "\n".join(lines)), None)
    if bug_filter.any_failure or (bug_filter.may_learn and not bug_filter.bug):
        return next(iter(causes), None)
    return next(
        (f for f in causes if bug_filter.bug and f.signature == bug_filter.bug.signature), None
    )


def _got_past(verdict: Verdict, bug: Bug) -> bool:
    """Returns whether the run passed the check that the bug fails, and all before it."""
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
    """Describes a bug with the topology, device and server command of the attempt."""
    verdict, manifest = attempt.verdict, attempt.manifest
    gpus = ", ".join(dict.fromkeys(gpu["name"] for gpu in manifest["gpus"]))
    device = f"{gpus}, driver {manifest['driver']}" if gpus else manifest["device"]
    return Bug(
        summary=text,
        signature=signature,
        setting=[f"{layout_of(manifest)}, {manifest['mode']}, {device}", *verdict.stand_ins],
        command=_server_command(attempt),
    )


def _server_command(attempt: Attempt) -> str | None:
    """Returns the server's command for an issue, without the flags that differ in each run."""
    manifest = attempt.manifest
    if manifest.get("servers") or "load_balancing" in manifest["scenario"].get("parallel", ()):
        return commands_of_servers(manifest)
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
