"""Fuzzes all that `diagnose` does with a log's bytes. See docs/architecture.md."""

import io
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["harness"]):
    from harness.analysis.checks.log_only import judge_logs
    from harness.analysis.log_files import lines
    from harness.analysis.reports.failures import describe_log

from fixtures import forms, logs
from harness.analysis.log_files.lines import Splitter
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import built_in_rules
from harness.core.errors import UsageError


def check(data: bytes) -> None:
    """The first byte chooses how the rest is read."""
    mode, log = data[0] % 4 if data else 0, data[1:]
    lines.READ_IN_FULL = 0 if mode == 1 else 1 << 20
    files = [log[: len(log) // 2], log[len(log) // 2 :]] if mode == 2 else [log]
    sources = [Source(f"{n}.log", io.BytesIO(file)) for n, file in enumerate(files)]
    with tempfile.TemporaryDirectory() as folder:
        splitter = Splitter(Path(folder)) if mode == 3 else None
        try:
            verdict, roster = judge_logs(sources, built_in_rules(), splitter)
        except UsageError:
            return
        if splitter:
            written = b"".join(file.read_bytes() for file in splitter.write(roster))
            if b"".join(Source("", io.BytesIO(log)).blocks()) == log:  # it was plain UTF-8
                assert sorted(written.split(b"\n")[:-1]) == sorted(_lines(log))
    json.dumps(verdict.as_json())
    assert describe_log(verdict).replace("\n", "").encode().count(b"\x1b") == 0
    cause = verdict.root_cause
    assert (cause is None) == (verdict.outcome in ("passed", "unknown"))
    assert cause is None or (cause.line and cause.line >= 1 and (cause.rank or 0) >= 0)


def _lines(log: bytes) -> list[bytes]:
    return log.removesuffix(b"\n").split(b"\n") if log else []


def write_seeds(folder: Path) -> None:
    crash = logs.crashed()[3:]
    seeds = [form(crash[:18]) for form in forms.FORMS.values()]
    for rule in built_in_rules().rules:
        log = [*logs.started(), *rule.examples, *logs.traceback(rule.examples[0]), *logs.stopped(9)]
        seeds.append("\n".join(log).encode())
    for recording in Path(logs.__file__).with_name("recordings").iterdir():
        text = recording.read_bytes()
        seeds += [text[start : start + 3000] for start in range(0, len(text), 9000)]
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(bytes([number % 4]) + seed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        write_seeds(Path(corpus))
        atheris.Setup([sys.argv[0], "-max_len=4000", "-timeout=5", *sys.argv[1:], corpus], check)
        atheris.Fuzz()
