"""The harness's own log, which `--verbose` shows."""

import logging
import os
import shlex
from collections.abc import Iterable
from datetime import datetime

from harness.core.recording.secrets import Masker, secrets_in, without_tokens
from harness.core.text import logger, progress


def is_verbose() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


def debug(message: str) -> None:
    """Logs a line without the environment's secrets. The caller masks those of a scenario."""
    if is_verbose():
        masked = without_tokens(Masker(secrets_in(os.environ)).text(message))
        now = datetime.now().time().isoformat("milliseconds")
        progress(f"DEBUG {now} pid={os.getpid()} {masked}", logging.DEBUG)


def debug_command(words: Iterable[object]) -> None:
    debug(f"running {shlex.join(map(str, words))}")
