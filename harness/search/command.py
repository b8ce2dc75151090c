"""The user's own command as the subject of a bisection."""

import os
import re
import shlex
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.backends.local import LocalRuntime
from harness.core.plan import NodeNeeds
from harness.core.recording.secrets import secrets_in
from harness.core.recording.writer import Recorder
from harness.core.target import Target
from harness.core.text import shorten
from harness.run.environment import forwarded_variables, masker_for
from harness.run.placement import choose_device
from harness.run.results import ResultsFolder
from harness.run.shell import ShellRun
from harness.scenario.settings import Settings
from harness.search.runner import resolve_target
from harness.search.subjects import BugFilter, scripts_among
from harness.search.trial import Bug, CandidateBuild, Trial, TrialResult

_UNTESTABLE, _FIRST_SIGNAL = 125, 128
_HINTS = {126: " (the shell could not execute it)", 127: " (the shell did not find it)"}
_SHM_BYTES = 16 << 30
_FILLED_IN = re.compile(r"\$(?:\w*|[({].*)|`.*|[;&|<>()]+")  # by the shell, or its own signs


class CommandSubject:
    """A subject that runs the user's own command, with the exit codes of `git bisect run`."""

    is_timed = False

    def __init__(self, command: str, installs: bool) -> None:
        self._command, self._installs = command, installs
        self.masker = masker_for(also=_secrets_of(command))
        self.title = self.masker.text(command)
        self._results: ResultsFolder | None = None

    def identity(self) -> object:
        scripts = scripts_among(re.split(r"""[\s'";&|()]+""", self._command), Path.cwd())
        return [self._command, os.getcwd(), [file.read_bytes().hex() for file in scripts]]

    def prepare(self, name: str, settings: Settings) -> Callable[[BugFilter], Trial]:
        self._results = self._results or ResultsFolder(settings.results)
        env = {"VLLM_HARNESS_TARGET": settings.vllm or name}
        on_host = LocalRuntime(shares_shm=True)  # nothing is judged by what it leaves there
        if not self._installs:
            needs = NodeNeeds(name, sys.executable)
            return partial(self._run, on_host, needs, {**os.environ, **env}, None)
        target, runtime = resolve_target(settings)
        build = CandidateBuild.of(target)
        env = forwarded_variables(os.environ) | env
        if not target.image_id:
            env["VIRTUAL_ENV"] = str(Path(target.python).parents[1])
            runtime = on_host
        return partial(
            self._run, runtime, _needs(name, target, choose_device(settings)), env, build
        )

    def _run(
        self,
        runtime: Runtime,
        needs: NodeNeeds,
        env: dict[str, str],
        build: CandidateBuild | None,
        bug_filter: BugFilter,
    ) -> Trial:
        assert self._results
        recorder = Recorder(self._results.new_folder(needs.name), self.masker)
        last_lines: deque[str] = deque(maxlen=15)
        has_text = bug_filter.text is None

        def on_line(line: str) -> None:
            nonlocal has_text
            has_text = has_text or (bug_filter.text or "") in line
            if line.strip():
                last_lines.append(shorten(line, 200))

        code = ShellRun(recorder, on_line).run(self._command, runtime, needs, env)
        reason = f"exit code {code}{_HINTS.get(code, '')}"
        trial = Trial(needs.name, TrialResult.CLEAN, seconds=recorder.now(), build=build)
        trial = replace(trial, recording=str(recorder.folder), reason=reason if code else "")
        if code == 0:
            return trial
        if not 0 < code < _FIRST_SIGNAL:
            reason += ", as after a signal; make the command exit 1 if that is the bug"
            return replace(trial, result=TrialResult.ERROR, reason=reason)
        if code == _UNTESTABLE:
            return replace(trial, result=TrialResult.UNTESTABLE)
        if not has_text:
            reason = f"fails without the text of --error: {reason}"
            return replace(trial, result=TrialResult.UNTESTABLE, reason=reason, may_differ=True)
        return replace(trial, result=TrialResult.REPRODUCED, bug=Bug(reason, list(last_lines)))


def _secrets_of(command: str) -> set[str]:
    """Returns the secrets in a shell command.

    Its text shows assignments and headers, and its words show a flag with several keys.
    """
    lexer, words = shlex.shlex(command, posix=True, punctuation_chars=True), []
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError):  # the shell will say what is wrong with its quotes
        words = list(lexer)
    found = secrets_in({"text": command, "words": words})
    return {secret for secret in found if not _FILLED_IN.fullmatch(secret)}


def _needs(name: str, target: Target, device: str) -> NodeNeeds:
    has_gpus = device == "cuda" and target.image_id
    return NodeNeeds(
        name,
        target.python,
        target.image_id,
        gpu_uuids=tuple(gpu.uuid for gpu in gpus.visible_gpus()) if has_gpus else (),
        shm_bytes=_SHM_BYTES,
        read_only=tuple(sorted({*target.mounts, os.getcwd()})),
    )
