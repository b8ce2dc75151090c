"""Running lm-eval: once without a server, to check a task and fetch its data, and then on one."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from harness.backends.agent.supervisor.loopback import LOOPBACK
from harness.core import downloads
from harness.core.compat.flags import TOKENIZER, companions_in
from harness.core.errors import MachineError
from harness.core.lifetime import end_with_parent
from harness.core.recording.format import EvaluationFields
from harness.core.text import counted, progress, shorten
from harness.core.waiting import Wait
from harness.run.environment import hub_token_for
from harness.scenario.accuracy import Accuracy
from harness.scenario.cases import Case
from harness.targets import lm_eval

_VARIABLES = {
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # or even a local file makes `datasets` call home
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_MININTERVAL": "10",
}


class Evaluation:
    """A case's task as a job for lm-eval."""

    def __init__(
        self, case: Case, accuracy: Accuracy, model_folder: str, companions: Mapping[str, str]
    ) -> None:
        self.accuracy, self._scenario = accuracy, case.scenario
        flags = case.by_role[-1].scenario.flags
        task = Path(os.path.abspath(case.file.parent / accuracy.task))
        own = [companions.get(one.key) for one in companions_in(flags) if one.role == TOKENIZER]
        # The paths in a task file start beside it, so that it can be moved with its data.
        self.folder = task.parent if accuracy.is_own_file else case.file.parent
        self.job = accuracy.without_bounds().model_dump(mode="json") | {
            "task": str(task) if accuracy.is_own_file else accuracy.task,
            "is_own_file": accuracy.is_own_file,
            "tokenizer": next(filter(None, own), model_folder),
            "trust_remote_code": bool(flags.get("trust-remote-code")),
        }

    @contextmanager
    def running(self, **server: Any) -> Iterator[tuple[dict[str, str], Path]]:
        """Yields lm-eval's variables, and the file for its result."""
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.json")
            job = json.dumps(self.job | server | {"result": str(result)})
            env = _VARIABLES | {"HARNESS_JOB": job}
            if server:
                env["no_proxy"] = ",".join([LOOPBACK, *_hosts_without_proxy()])
            if token := hub_token_for(self._scenario):
                env["HF_TOKEN"] = token
            yield env, result


def _hosts_without_proxy() -> Iterator[str]:
    return filter(None, map(os.environ.get, ("no_proxy", "NO_PROXY")))


def result_in(file: Path) -> EvaluationFields:
    """Reads what lm_eval_script.py wrote. It is empty if that never came to its end."""
    try:
        result = cast(EvaluationFields, json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return {}
    return result


class TaskChecker:
    """Installs lm-eval, and checks each task once, before any device is taken."""

    def __init__(self) -> None:
        self._samples: dict[str, int] = {}

    def require_usable(self, evaluation: Evaluation) -> None:
        accuracy, key = evaluation.accuracy, json.dumps(evaluation.job)
        if downloads.is_dry_run():
            _note_downloads(accuracy)
            return
        if key not in self._samples:
            self._samples[key] = _check(evaluation)
        samples = self._samples[key]
        if samples < (accuracy.limit or 0):
            cause = f"it has only {counted(samples, 'sample')}; lower `limit`, or remove it"
            raise _unusable(accuracy, cause)
        if too_few := accuracy.too_few(samples):
            raise _unusable(accuracy, too_few)


def _note_downloads(accuracy: Accuracy) -> None:
    try:
        lm_eval.lm_eval_command()
    except downloads.NotInstalled as missing:
        downloads.note(str(missing))
    if not accuracy.is_own_file:
        downloads.note(f"the data of the task {accuracy.task}, unless Hugging Face's cache has it")


def _check(evaluation: Evaluation) -> int:
    """Returns how many samples the task will score."""
    accuracy, command = evaluation.accuracy, lm_eval.lm_eval_command()
    with (
        evaluation.running() as (env, file),
        Wait(f"waiting for lm-eval to load {accuracy.task} and its data"),
    ):
        try:
            ended = subprocess.run(
                command,
                env=os.environ | env,
                cwd=evaluation.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=accuracy.timeout,
                preexec_fn=end_with_parent,
            )
        except subprocess.TimeoutExpired:
            cause = f"it had not loaded after {accuracy.timeout:g} s (accuracy.timeout)"
            raise _unusable(accuracy, cause) from None
        result = result_in(file)
    if ended.returncode or "due" not in result:
        last = ended.stderr.strip().rpartition("\n")[2]
        raise _unusable(accuracy, result.get("error") or f"exit code {ended.returncode}: {last}")
    progress(f"The task {accuracy.task} has {counted(result['due'], 'sample')} to score")
    return result["due"]


def _unusable(accuracy: Accuracy, cause: str) -> MachineError:
    return MachineError(f"accuracy: cannot use the task {accuracy.task}: {shorten(cause, 600)}")
