"""kubectl, held to one context and one namespace."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from harness.core.debug import debug_command
from harness.core.errors import MachineError
from harness.scenario.settings import Settings

Object = dict[str, Any]

_PATIENCE = 60.0
_LOG_LINE = re.compile(r"[IWE]\d{4} \d\d:")  # each repeats what the last line says


class Kubectl:
    """Runs kubectl with the user's kubeconfig, or in a pod with its service account."""

    def __init__(self, settings: Settings) -> None:
        self._namespace = settings.kubernetes_namespace
        self.as_configured = ["kubectl", *_flags(settings.kubernetes_context, self._namespace)]

    @cached_property
    def words(self) -> list[str]:
        """Names both, so that `kubectl config use-context` in another shell cannot move a run."""
        try:
            config = json.loads(run([*self.as_configured, "config", "view", "--minify", "-ojson"]))
        except MachineError as error:
            if "current-context must exist" not in str(error):
                raise
            if "KUBERNETES_SERVICE_HOST" in os.environ:
                return self.as_configured
            fix = "set KUBECONFIG, or kubernetes-context in [tool.vllm-harness]"
            raise MachineError(f"kubectl has no current context; {fix}") from None
        (context,) = config["contexts"]
        namespace = self._namespace or context["context"].get("namespace")
        return ["kubectl", *_flags(context["name"], namespace)]

    def __call__(self, *words: str, given: Object | None = None) -> str:
        return run([*self.words, *words], json.dumps(given).encode() if given else b"")

    def items(self, kinds: str, *selectors: str) -> list[Object]:
        found: list[Object] = json.loads(self("get", kinds, *selectors, "-ojson"))["items"]
        return found


def _flags(context: str | None, namespace: str | None) -> list[str]:
    named = {"context": context, "namespace": namespace}
    return [f"--{name}={value}" for name, value in named.items() if value]


def run(
    words: list[str],
    given: bytes = b"",
    patience: float = _PATIENCE,
    check: Callable[[], None] = lambda: None,
    on_warning: Callable[[str], None] = lambda _: None,
) -> str:
    """Returns what the command prints. `check` can end the wait, by raising an error."""
    debug_command(words)
    deadline = time.monotonic() + patience
    try:
        # A file, since a pipe's writing cannot be taken up again after a timeout.
        with open(os.memfd_create("input"), "w+b") as file:
            file.write(given)
            file.seek(0)
            process = subprocess.Popen(
                words,
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                errors="replace",
                start_new_session=True,  # out of reach of Ctrl-C, which is the harness's to handle
            )
    except FileNotFoundError:
        raise MachineError("the kubernetes runtime needs kubectl, which is not here") from None
    with process:
        try:
            while time.monotonic() < deadline:
                with suppress(subprocess.TimeoutExpired):
                    printed, errors = process.communicate(timeout=0.5)
                    break
                check()
            else:
                raise MachineError(f"kubectl got no answer from the cluster in {patience:g} s")
        finally:
            process.kill()
    if process.returncode != 0:
        raise MachineError(f"kubectl: {last_words(errors)}")
    for line in errors.splitlines():
        if line.startswith("Warning: "):
            on_warning(line.removeprefix("Warning: "))
    return printed


def last_words(errors: str) -> str:
    """Returns the end of kubectl's error output as one line."""
    lines = [line.strip() for line in errors.splitlines() if line.strip()]
    lines = [line for line in lines if not _LOG_LINE.match(line)] or lines
    return "; ".join(dict.fromkeys(lines))[-1000:] or "no message"
