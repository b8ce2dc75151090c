"""The environment of lm-eval, which is its own so that every vLLM is scored by the same code."""

import os
import sys
from datetime import date
from pathlib import Path

from harness.targets.dating import install_as_of
from harness.targets.wheels import environment, pip_install

VERSION = "0.4.13"
# transformers is for the tokenizer of log-likelihood tasks, and needs no torch for that.
_PACKAGES = (f"lm-eval[api]=={VERSION}", "transformers")
_DAY = date(2026, 12, 29)  # of the dependencies with which it was tested
_SCRIPT = Path(__file__).with_name("lm_eval_script.py")


def lm_eval_command() -> list[str]:
    """Installs lm-eval once, and returns the command that runs a job with it."""

    def install(python: Path) -> None:
        what = f"lm-eval {VERSION}"
        install_as_of(_DAY, python, lambda dates: pip_install(python, what, *_PACKAGES, *dates))

    recipe, own = [_PACKAGES, str(_DAY)], os.path.realpath(sys.executable)
    python = environment("lm-eval", VERSION, recipe, install, own)
    # Isolated, or this file would be imported in its place; and no bytecode beside a user's task.
    return [str(python), "-I", "-B", "-u", str(_SCRIPT)]
