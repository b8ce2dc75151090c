"""No fault passes, no noise fails, and no known failure hides another. The seeds are fixed."""

import math
import re

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from fixtures import logs
from fixtures.edited import Edited
from fixtures.faults import FAULTS, HARMLESS
from fixtures.forms import FORMS
from fixtures.nights import BOOM, Try, record
from tests.support import REPOSITORY, diagnose, recorded

pytestmark = pytest.mark.slow
seeded = settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)

HEALTHY_LOGS = (
    *("cpu-0.19.1-dp2-moe", "cpu-0.32.0-tp2", "cpu-0.32.0-tp2-ctrl-c", "cpu-0.19.1-tp2-offline"),
    *("gpu-0.26.0-dp2-ep-graph.node0", "sim-0.36.0-dp2-ep-graph"),
)
FAILED_LOGS = ("cpu-0.32.0-tp2-kill1", "cpu-0.32.0-tp2-no-weights", "gpu-0.26.0-tp1-graph-ima-core")
KNOWN = "LookupError: the flaw that the scenario knows"
SHARES = st.floats(0, 1)  # of a log's lines, or of a run's time
FAULT = st.sampled_from([lines for lines, _ in FAULTS])
NOISE = st.lists(st.tuples(st.sampled_from(HARMLESS), SHARES, st.integers(0, 9)), max_size=4)
# What stands before each line of a fault.
HEADS = st.sampled_from(
    [
        "",
        "{prefix}",
        "{prefix}ERROR {stamp} [core.py:1] ",
        "{prefix}ERROR {stamp} [logger.py:1] ",
        "{prefix}CRITICAL {stamp} core.py:1] ",
        "\x1b[1;36m{prefix}\x1b[0;0m\x1b[31mERROR\x1b[0m {stamp} [core.py:1] ",
        "{prefix}[rank1]: ",
        "[rank1]:[E301 00:00:09.5 ProcessGroupNCCL.cpp:1] ",
        "(TaskRunner pid=7) {prefix}",
    ]
)
# What another write has left on the line.
UNFINISHED = st.sampled_from(
    ["", "", "Loading:  40%|####  | 2/5 [00:01<00:02]\r", "Loading: 4%|#| "]
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Made-up runs, and those of real vLLM. The first ones are healthy."""
    folder = tmp_path_factory.mktemp("runs")
    tries = {"tp2": Try(), "dp2": Try(keys={"parallel": {"dp": 2}}), "failed": Try(error=BOOM)}
    for name, attempt in tries.items():
        record(folder / name, "0.36.0", attempt)
    real = sorted((REPOSITORY / "fixtures/recordings").glob("*/manifest.json"))
    healthy = [folder / "tp2", folder / "dp2", *(file.parent for file in real)]
    assert {Edited(run).verdict().outcome for run in healthy} == {"passed"}
    return healthy, folder / "failed"


def lines_of(name):
    return [line.rstrip("\r") for line in recorded(name).decode().split("\n")[:-1]]


def written(lines, head, unfinished, prefix, stamp="03-01 00:00:09"):
    first, *rest = (head.format(prefix=prefix, stamp=stamp) + line for line in lines)
    return [unfinished + first, *rest]


def as_noise(level, lines, prefix, stamp="03-01 00:00:09"):
    return [prefix + (f"{level} {stamp} [noise.py:1] " if level else "") + line for line in lines]


def writer(run, number):
    """One of vLLM's processes, and its prefix."""
    names = {int(pid): name for name, pid in re.findall(r"^\((\S+) pid=(\d+)\)", run.text, re.M)}
    vital = [process for process in run.processes if process.is_vital]
    process = vital[number % len(vital)]
    return process, f"({names[process.pid]} pid={process.pid}) " if process.pid in names else ""


def moment(run, share, since="spawned", until="leftovers"):
    start, end = (run.first(kind).time for kind in (since, until))
    return start + (end - start) * share


def add_noise(run, noise):
    for (level, lines), share, number in noise:
        process, prefix = writer(run, number)
        run.says(process, *as_noise(level, lines, prefix), at=moment(run, share))


def place_in(log, share, number):
    """A line's index, with one of the prefixes and the last stamp that the log has up to there."""
    at = math.ceil(1 + (len(log) - 1) * share)
    text = "\n".join(log)
    prefixes = sorted(set(re.findall(r"^\(\S+ pid=\d+\) ", text, re.M))) or [""]
    stamps = re.findall(r"[A-Z] (\d\d-\d\d \d\d:\d\d:\d\d) ", "\n".join(log[:at]) + " ")
    first = re.search(r"[A-Z] (\d\d-\d\d \d\d:\d\d:\d\d) ", text)[1]
    return at, prefixes[number % len(prefixes)], stamps[-1] if stamps else first


def with_noise(log, noise):
    """Between records, as a logger writes them."""
    places = [(place_in(log, share, number), entry) for entry, share, number in noise]
    for (at, prefix, stamp), (level, lines) in sorted(places, key=lambda p: -p[0][0]):
        while at < len(log) and not re.search(r"\bINFO \d", log[at]):
            at += 1
        log = [*log[:at], *as_noise(level, lines, prefix, stamp), *log[at:]]
    return log


def answer(verdict):
    causes = [(cause.kind, cause.rank, cause.phase, cause.signature) for cause in verdict.causes]
    return verdict.outcome, verdict.checks, causes


@seeded
@given(st.data(), FAULT, HEADS, UNFINISHED, SHARES, st.integers(0, 9), NOISE)
def test_no_run_with_a_fault_passes(runs, data, fault, head, unfinished, share, number, noise):
    run = Edited(data.draw(st.sampled_from(runs[0])))
    add_noise(run, noise)
    process, prefix = writer(run, number)
    run.says(process, *written(fault, head, unfinished, prefix), at=moment(run, share))
    assert run.verdict().is_unexpected_failure


@seeded
@given(
    st.sampled_from(HEALTHY_LOGS),
    *(FAULT, HEADS, UNFINISHED, SHARES, st.integers(0, 9), NOISE),
    st.sampled_from(sorted(FORMS)),
)
def test_no_log_with_a_fault_passes(name, fault, head, unfinished, share, number, noise, form):
    log = with_noise(lines_of(name), noise)
    begun = next(n for n, line in enumerate(log) if re.search(r"\bINFO \d", line))
    at, prefix, stamp = place_in(log[begun:], share, number)
    log[begun + at : begun + at] = written(fault, head, unfinished, prefix, stamp)
    assert diagnose(FORMS[form](log)).outcome == "failed"


@seeded
@given(st.data(), NOISE)
def test_noise_changes_no_runs_verdict(runs, data, noise):
    run = Edited(data.draw(st.sampled_from([*runs[0], runs[1]])))
    before = answer(run.verdict())
    add_noise(run, noise)
    assert answer(run.verdict()) == before


@seeded
@given(st.sampled_from([*HEALTHY_LOGS, *FAILED_LOGS]), NOISE)
def test_noise_changes_no_logs_verdict(name, noise):
    log = lines_of(name)
    assert answer(diagnose(with_noise(log, noise))) == answer(diagnose(log))


@seeded
@given(
    st.data(),
    st.one_of(FAULT, st.sampled_from([0, 1, None, -6, -9, -11, -15])),
    *(SHARES, SHARES, st.integers(0, 9), st.integers(0, 9), NOISE),
)
def test_a_known_error_that_vllm_survives_hides_nothing(
    runs, data, other, known_share, share, known_number, number, noise
):
    run = Edited(data.draw(st.sampled_from(runs[0]))).expects(
        kind="python-exception", message=KNOWN
    )
    add_noise(run, noise)
    process, prefix = writer(run, known_number)
    known = logs.logged(prefix, 9, *logs.traceback(KNOWN), level="ERROR")
    assert run.says(process, *known, at=moment(run, known_share)).verdict().expected

    process, prefix = writer(run, number)
    if isinstance(other, list):
        lines = written(other, "{prefix}ERROR {stamp} [core.py:1] ", "", prefix)
        run.says(process, *lines, at=moment(run, share))
    else:
        run.exits(process, other, at=moment(run, share * 0.99, "ready", "signal"))
    assert run.verdict().is_unexpected_failure


@seeded
@given(st.data(), st.sampled_from(FAULTS), SHARES, SHARES, st.integers(0, 9))
def test_a_known_crash_hides_no_earlier_fault_and_none_of_another_rank(
    runs, data, fault, known_share, share, number
):
    run = Edited(data.draw(st.sampled_from(runs[0]))).expects(
        kind="python-exception", message=KNOWN
    )
    assume(sum(process.holds_rank for process in run.processes) > 1)
    crashed, crash = run.process("rank1"), moment(run, known_share * 0.99, "ready", "signal")
    known = logs.failure("", 9, KNOWN, announcement="WorkerProc hit an exception.")
    assert run.says(crashed, *known, at=crash).exits(crashed, 1, at=crash).verdict().expected

    (lines, kind), (process, prefix), time = fault, writer(run, number), moment(run, share)
    if time >= crash:
        # A crash does bring about these, and an illegal access to the dead rank's memory.
        assume(kind in ("python-exception", "cuda-error", "gpu-oom", "cuda-graph-capture"))
        process, prefix = run.process("rank0"), ""
        # Ray ends its actors with the code 1, and a rank's last words come before its death.
        deaths = (e for e in run.all("exit") if e.fields["pid"] == process.pid and e.fields["code"])
        time = min([time, *(death.time - 0.001 for death in deaths)])
    run.says(process, *written(lines, "{prefix}ERROR {stamp} [core.py:1] ", "", prefix), at=time)
    assert run.verdict().is_unexpected_failure
