"""The user's own command as the subject of a bisection."""

import os
import re
import shlex
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.backends.backend import find_backend
from harness.backends.base import Runtime
from harness.backends.host import gpus
from harness.backends.host.backend import lease_for_command
from harness.backends.host.lease_folder import lease_folder_on_host
from harness.backends.local import LocalRuntime
from harness.core.debug import debug
from harness.core.errors import MachineError, UsageError
from harness.core.gpus import Gpu
from harness.core.kinds import Kind
from harness.core.plan import NodeNeeds
from harness.core.recording.secrets import secrets_in
from harness.core.recording.writer import Recorder
from harness.core.target import Target
from harness.core.text import shorten
from harness.run.environment import forwarded_variables, masker_for
from harness.run.interrupts import signals_interrupt, suppress_deadline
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
_DEFAULT_TIMEOUT = 24 * 3600.0
_FILLED_IN = re.compile(r"\$(?:\w*|[({].*)|`.*|[;&|<>()]+")  # by the shell, or its own signs


class CommandSubject:
    """A subject that runs the user's own command, with the exit codes of `git bisect run`.

    `timeout` limits each run. `max_seconds` limits them all, with their fetches and their waits.
    """

    is_timed = False

    def __init__(
        self,
        command: str,
        installs: bool,
        timeout: float | None = None,
        max_seconds: float | None = None,
    ) -> None:
        self._command, self._installs = command, installs
        self._timeout, self._max_seconds = timeout or _DEFAULT_TIMEOUT, max_seconds
        self._deadline: float | None = None
        self.masker = masker_for(also=_secrets_of(command))
        self.title = self.masker.text(command)
        self._results: ResultsFolder | None = None

    def identity(self) -> object:
        scripts = scripts_among(re.split(r"""[\s'";&|()]+""", self._command), Path.cwd())
        identity = [self._command, os.getcwd(), [file.read_bytes().hex() for file in scripts]]
        return identity if self._timeout == _DEFAULT_TIMEOUT else [*identity, self._timeout]

    def prepare(self, name: str, settings: Settings, loads: int) -> Callable[[BugFilter], Trial]:
        self._results = self._results or ResultsFolder(settings.results)
        # The clock starts after the search's own, which so has no time left after a cut.
        if self._max_seconds and not self._deadline:
            self._deadline = time.time() + self._max_seconds
        env = {"VLLM_HARNESS_TARGET": settings.vllm or name}
        on_host = LocalRuntime(shares_shm=True)  # nothing is judged by what it leaves there
        if not self._installs:
            needs, held = NodeNeeds(name, sys.executable), _gpus_of(settings, is_in_image=False)
            return partial(self._run, on_host, needs, held, os.environ | _on_host() | env, None)
        if find_backend(settings.runtime).sends_files:
            cause = f"runs on this host, and the {settings.runtime} runtime has vLLM elsewhere"
            raise UsageError(f"the command of --run {cause}; give a scenario, or --runtime local")
        with self._until_deadline():
            target, runtime = resolve_target(settings)
        build, held = CandidateBuild.of(target), _gpus_of(settings, bool(target.image_id))
        env = forwarded_variables(os.environ) | env
        if not target.image_id:
            env |= _on_host() | {"VIRTUAL_ENV": str(Path(target.python).parents[1])}
            runtime = on_host
        elif target.shares_host:  # its container sees every GPU
            indices = ",".join(str(gpu.index) for gpu in held)
            env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": indices}
        return partial(self._run, runtime, _needs(name, target, held), held, env, build)

    @contextmanager
    def _until_deadline(self) -> Iterator[None]:
        """Cuts the block off with an error, which is never evidence."""
        with suppress_deadline(), signals_interrupt(self._deadline):
            yield
            return
        raise MachineError("cut off, since the search's time is up")

    def _run(
        self,
        runtime: Runtime,
        needs: NodeNeeds,
        held: list[Gpu],
        env: dict[str, str],
        build: CandidateBuild | None,
        bug_filter: BugFilter,
    ) -> Trial:
        assert self._results
        last_lines: deque[str] = deque(maxlen=15)
        has_text = bug_filter.text is None

        def on_line(line: str) -> None:
            nonlocal has_text
            has_text = has_text or (bug_filter.text or "") in line
            if line.strip():
                last_lines.append(shorten(line, 200))

        # Every user of the host can read a lease, so it does not name the command.
        with self._until_deadline(), lease_for_command("bisect --run", held):
            recorder = Recorder(self._results.new_folder(needs.name), self.masker)
            shell = ShellRun(recorder, on_line)
            debug(f"{needs.name} runs {self.title}")
            code = shell.run(self._command, runtime, needs, env, self._timeout)
            debug(f"{needs.name} {'timed out' if code is None else f'exited with {code}'}")
        trial = Trial(needs.name, TrialResult.CLEAN, seconds=recorder.now(), build=build)
        trial = replace(trial, recording=str(recorder.folder))
        if code == 0:
            return trial
        if code is None:
            reason = f"still running after {self._timeout:g} s (--run-timeout)"
        else:
            reason = f"exit code {code}{_HINTS.get(code, '')}"
        if code is not None and not 0 < code < _FIRST_SIGNAL:
            reason += ", as after a signal; make the command exit 1 if that is the bug"
            return replace(trial, result=TrialResult.ERROR, reason=reason)
        if code == _UNTESTABLE:
            return replace(trial, result=TrialResult.UNTESTABLE, reason=reason)
        if not has_text or (code is None and not _may_be_a_hang(bug_filter)):
            how = "in another way" if has_text else "without the text of --error"
            reason = f"fails {how}: {reason}"
            return replace(trial, result=TrialResult.UNTESTABLE, reason=reason, may_differ=True)
        bug = Bug(reason, list(last_lines), Kind.HANG if code is None else None)
        return replace(trial, result=TrialResult.REPRODUCED, reason=reason, bug=bug)


def _may_be_a_hang(bug_filter: BugFilter) -> bool:
    """Tells whether a timeout counts as the bug, which is the first failure at the bad end."""
    if bug_filter.text or bug_filter.any_failure:
        return True
    return bug_filter.bug.signature == Kind.HANG if bug_filter.bug else bug_filter.may_learn


def _gpus_of(settings: Settings, is_in_image: bool) -> list[Gpu]:
    """Returns the GPUs that the command can use. On the host, it may well need none."""
    with nullcontext() if is_in_image else suppress(MachineError):
        if choose_device(settings) == "cuda":
            return gpus.visible_gpus()
    return []


def _on_host() -> dict[str, str]:
    """Returns the variables with which a command on this host means the same leases and GPUs."""
    env = {"VLLM_HARNESS_LEASES": str(lease_folder_on_host())}
    if os.environ.get("CUDA_VISIBLE_DEVICES") and "CUDA_DEVICE_ORDER" not in os.environ:
        env["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return env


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


def _needs(name: str, target: Target, held: list[Gpu]) -> NodeNeeds:
    return replace(
        target.node_needs(name),
        gpu_uuids=tuple(gpu.uuid for gpu in held) if target.image_id else (),
        shm_bytes=_SHM_BYTES,
        read_only=tuple(sorted({*target.mounts, os.getcwd()})),
    )
