"""Judging logs or a recording."""

import os
from pathlib import Path

from harness.api.options import StrPath
from harness.api.result import Result, result_of
from harness.diagnosis.inputs import diagnosis_of, find_recording


def diagnose(
    log: StrPath, *more: StrPath, rules: StrPath | None = None, strict: bool = False
) -> Result:
    """Name the root cause in the logs of one run, or in a recording."""
    names = [os.fspath(name) for name in (log, *more)]
    verdict, report = diagnosis_of(names, Path(rules) if rules else None, is_strict=strict)
    return result_of(verdict, report, None, find_recording(names))
