"""What a run has said and left, against what it should have. Each flaw starts with its sort."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from junitparser import JUnitXml

from campaign.runner import Runner
from campaign.trial import Expected
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.rejudge import judge_again
from harness.core.errors import UsageError

SORTS = ("false pass", "false failure", "wrong diagnosis", "left behind", "unreadable", "no trial")
_AFTER_SIGKILL = 20.0  # seconds in which a killed harness's processes have to go by themselves


def flaws(runner: Runner, expected: Expected) -> list[str]:
    found = list(_leftovers(runner))
    if not (run := max(runner.results.glob("*"), default=None)):
        return [*found, "unreadable: there are no results"]
    verdicts = []
    for folder in sorted(path for path in run.glob("[!.]*") if path.is_dir()):
        try:
            verdicts += _verdicts(folder)
        except (UsageError, OSError, ValueError) as error:
            found.append(f"unreadable: {error}")
    found += _of_the_run(runner, run, expected, verdicts)
    return found


def _verdicts(folder: Path) -> list[dict[str, Any]]:
    """The one that the run stored, and the one that `diagnose` gives today."""
    stored = json.loads((folder / "verdict.json").read_text())
    return [stored, judge_again(folder, built_in_rules(), None)[0].as_json()]


def _of_the_run(
    runner: Runner, run: Path, expected: Expected, verdicts: list[dict[str, Any]]
) -> Iterator[str]:
    try:
        json.loads((run / "index.json").read_text())
        tests = [test for suite in JUnitXml.fromfile(str(run / "junit.xml")) for test in suite]
    except (OSError, ValueError, SyntaxError) as error:
        yield f"unreadable: {error}"
        return
    code, outcomes = runner.harness.returncode, {verdict["outcome"] for verdict in verdicts}
    if "passed" not in expected.outcomes:
        if code == 0:
            yield "false pass: the exit code is 0"
        if all(test.is_passed or test.is_skipped for test in tests):
            yield "false pass: junit.xml shows nothing red"
    elif code == 0 and outcomes != {"passed"}:
        yield f"false pass: the exit code is 0, but the recording says {outcomes}"
    elif code and expected.outcomes == ("passed",):
        yield f"false failure: the exit code is {code}"
    if expected.outcomes == ("failed",) and (code != 1 or not verdicts):
        yield f"wrong diagnosis: the exit code is {code}"
    if "Traceback (most recent call last):\n  File" in (runner.folder / "output").read_text():
        yield "wrong diagnosis: the harness printed a traceback of its own"
    # An accident strikes one case. Another, before or after it, passes.
    if sum(v["outcome"] != "passed" for v in verdicts[::2]) > 1 and not runner.was_signalled:
        yield "false failure: two cases did not pass"
    is_hit = outcomes != {"passed"} or len(verdicts) < 2 * runner.cases
    for verdict in verdicts:
        if not (runner.trial.accident and is_hit and verdict["outcome"] == "passed"):
            yield from _differences(verdict, expected)


def _differences(verdict: dict[str, Any], expected: Expected) -> Iterator[str]:
    outcome, cause = verdict["outcome"], verdict["root_cause"] or {}
    shown = ("kind", "role", "replica", "rank", "phase", "message")
    said = f"{outcome}, {', '.join(str(cause.get(key)) for key in shown)}"
    if outcome not in expected.outcomes:
        is_false_failure = outcome == "failed" or expected.outcomes == ("passed",)
        sort = "false failure" if is_false_failure else "wrong diagnosis"
        yield f"{'false pass' if outcome == 'passed' else sort}: {said}"
    elif cause:
        wanted = {"kind": expected.kinds, "rank": expected.ranks, "phase": [expected.phase]}
        is_other = not (cause.get("process") or "").endswith(expected.process)
        if is_other or any(
            any(x is not None for x in v) and cause[k] not in v for k, v in wanted.items()
        ):
            yield f"wrong diagnosis: {said}"
        if expected.servers and (cause["role"], cause["replica"]) not in expected.servers:
            yield f"wrong diagnosis: {said}"


def _leftovers(runner: Runner) -> Iterator[str]:
    deadline = time.monotonic() + _AFTER_SIGKILL
    while (running := _running(runner)) and time.monotonic() < deadline:
        if not (runner.was_killed or _only_connections_are_left(runner)):
            break
        time.sleep(0.1)
    yield from (f"left behind: {what}" for what in running)
    if runner.was_killed:  # what does not run may wait for `clean`
        runner.clean()
    drafts = Path(runner.env["VLLM_HARNESS_CACHE"]).glob("environments/*.building-*")
    files = [*runner.temp.glob("vllm-harness-*"), *Path("/dev/shm").glob(f"*{runner.id}"), *drafts]
    files += runner.hosts.in_shm(f"*{runner.id}") if runner.hosts else []
    yield from (f"left behind: {file}" for file in files)
    yield from (f"left behind: a container, {c['State']}" for c in runner.containers())


def _only_connections_are_left(runner: Runner) -> bool:
    """The harness's copy on an SSH host ends just after its connection. No node may."""
    commands = [" ".join(one.info["cmdline"] or ()) for one in runner.processes()]
    ours = ("StrictHostKeyChecking", "harness.run.ssh_host")
    return bool(runner.hosts) and all(any(w in command for w in ours) for command in commands)


def _running(runner: Runner) -> list[str]:
    running = [c["Names"][0] for c in runner.containers() if c["State"] == "running"]
    return running + [" ".join(p.info["cmdline"] or ())[:100] for p in runner.processes()]
