"""However a log was kept, cut up or shuffled, it gives the same answer. The seeds are fixed."""

import io
import re
from collections import Counter
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures import logs
from fixtures.forms import FORMS, LINE_FOR_LINE, docker_json
from harness.analysis.checks.log_only import judge_logs
from harness.analysis.log_files import source
from harness.analysis.log_files.lines import READ_IN_FULL, Splitter
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import built_in_rules
from tests.support import as_bytes, diagnose, recorded

seeded = settings(
    derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)


def lines_of(name):
    return [line.rstrip("\r") for line in recorded(name).decode().split("\n")[:-1]]


LOGS = {
    "access": logs.crashed(),
    "unknown error": logs.crashed("KeyError: 'expert'", rank=2, tp=4),
    "unprefixed": [*logs.started(), "Process VllmWorker-1:", *logs.traceback("a.Refusal: no")],
    "watchdog": [*logs.started(), f"[rank1]:[E301 00:00:09.5 P.cpp:1] {logs.ACCESS}"],
    "healthy": [*logs.started(), *logs.debug_second(300, 2)[-40:], *logs.stopped(400)],
    "unfinished": logs.starting(),
    **{
        name: lines_of(name)
        for name in ("cpu-0.19.1-dp2-ep", "cpu-0.32.0-dp2-ep", "cpu-0.32.0-tp2-kill1")
    },
}
ERRORS = st.sampled_from(
    [
        logs.ACCESS,
        "KeyError: 'expert'",
        "AssertionError",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB",
        "RuntimeError: NCCL error: internal error - please report this issue to the NCCL team",
    ]
)


def answer(verdict):
    cause = verdict.root_cause
    if cause is None:
        return verdict.outcome
    return verdict.outcome, cause.kind, cause.rank, cause.ranks, cause.phase, cause.signature


def with_line(verdict):
    return answer(verdict), verdict.root_cause and verdict.root_cause.line


class Trickle(io.RawIOBase):
    """A pipe that delivers its bytes in the given portions."""

    def __init__(self, data, sizes):
        self.data, self.sizes = io.BytesIO(data), sizes

    def readable(self):
        return True

    def readinto(self, buffer):
        self.sizes = [*self.sizes[1:], self.sizes[0]]
        return self.data.readinto(memoryview(buffer)[: self.sizes[0]])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_every_form_gives_the_clean_logs_answer(form):
    compare = with_line if form in LINE_FOR_LINE else answer
    kept = {name: compare(diagnose(FORMS[form](log))) for name, log in LOGS.items()}
    assert kept == {name: compare(diagnose(log)) for name, log in LOGS.items()}


@pytest.mark.slow
@seeded
@given(
    ERRORS,
    st.integers(0, 3),
    st.sampled_from(["", "colours", "stripped indentation", "ray", "progress bars"]),
    st.lists(
        st.sampled_from(["compose", "srun", "docker logs -t", "kubectl", "journald", "quoted"]),
        max_size=3,
        unique=True,
    ),
    st.sampled_from(["crlf", "utf-16", "gzip", "docker json", "github actions"]),
)
def test_wrappers_within_wrappers_do_not_change_the_root_cause(error, rank, inner, middle, outer):
    clean = lines = logs.crashed(error, rank, tp=4)
    for form in filter(None, [inner, *middle]):
        lines = FORMS[form](lines).decode().split("\n")[:-1]
    assert with_line(diagnose(FORMS[outer](lines))) == with_line(diagnose(clean))


@pytest.mark.slow
@seeded
@given(
    st.sampled_from(list(LOGS)),
    st.sampled_from(["crlf", "utf-16", "gzip", "docker json", "colours"]),
    st.lists(st.integers(1, 3000), min_size=1, max_size=5).map(lambda sizes: [*sizes, 500]),
    st.booleans(),
)
def test_chunk_boundaries_and_skimming_do_not_change_the_root_cause(name, form, sizes, skims):
    data = FORMS[form](LOGS[name])
    limits = {"_SAMPLE_BYTES": 2000, "READ_IN_FULL": 0 if skims else 1 << 30}
    with mock.patch.multiple("harness.analysis.log_files.lines", **limits):
        verdict, _ = judge_logs([Source("log", Trickle(data, sizes))], built_in_rules())
    assert with_line(verdict) == with_line(diagnose(data))


@pytest.mark.slow
@seeded
@given(ERRORS, st.permutations(range(4)), st.integers(1, 4), st.randoms(use_true_random=True))
def test_another_interleaving_does_not_change_the_root_cause(error, order, failing, random):
    lost = "RuntimeError: [gloo] Connection closed by peer"
    log = logs.started(4)
    for place, rank in enumerate(order):
        log += logs.worker_failure(rank, 10 + bool(place), error if place < failing else lost)
    log += [*logs.aftermath(10, "KeyError: 'cmpl-1234567'"), *logs.stopped(12)]

    streams = {}
    for line in log:
        streams.setdefault(re.search(r"pid=\d+", line)[0], []).append(line)
    turns = [pid for pid, stream in streams.items() for _ in stream]
    random.shuffle(turns)
    shuffled = [streams[pid].pop(0) for pid in turns]
    assert answer(diagnose(shuffled)) == answer(diagnose(log))
    assert diagnose(shuffled).root_cause.rank == order[0]


ANY_LINE = st.one_of(
    st.sampled_from([line.encode() for log in LOGS.values() for line in log[::7]]),
    st.binary(max_size=60).map(lambda raw: b"x" * 4 + raw.replace(b"\n", b"\r")),
    st.sampled_from([b"", b"```", b"[rank1]: a", b'{"log":"a","stream":"stdout"}', b"y" * 700]),
)


@seeded
@given(st.lists(st.lists(ANY_LINE, max_size=60), min_size=1, max_size=3))
def test_splitting_loses_no_line(tmp_path_factory, files):
    contents = [b"".join(line + b"\n" for line in lines) for lines in files]
    splitter = Splitter(tmp_path_factory.mktemp("split"))
    sources = [Source(str(n), io.BytesIO(content)) for n, content in enumerate(contents)]
    verdict, roster = judge_logs(sources, built_in_rules(), splitter)
    written = b"".join(file.read_bytes() for file in splitter.write(roster))
    assert Counter(written.split(b"\n")[:-1]) == Counter(line for lines in files for line in lines)
    assert verdict.outcome == diagnose(*contents).outcome


@pytest.fixture(scope="module")
def busy():
    """Past the part of a file that is read in full."""
    lines = [line for second in range(10, 35) for line in logs.debug_second(second)]
    assert len(as_bytes(lines)) > READ_IN_FULL + source.READ_SIZE
    return [*logs.started(8), *lines]


@pytest.mark.parametrize(
    "ending",
    [
        logs.debug_second(300),
        logs.worker_failure(5, 600, "a.Refusal: no"),
        logs.logged(logs.ENGINE, 99, "No available shared memory broadcast block found in 60 s"),
        logs.logged(logs.ENGINE, 99, "It broke", level="ERROR"),
        ["terminate called without an active exception"],
    ],
)
@pytest.mark.slow
def test_skimming_gives_the_whole_verdict_of_reading_every_line(busy, ending):
    log = [*busy, *ending, *logs.logged(logs.worker(0), 601, "idle", level="DEBUG") * 300]
    skimmed = diagnose(log)
    with mock.patch("harness.analysis.log_files.lines.READ_IN_FULL", 1 << 30):
        assert skimmed == diagnose(log)


@pytest.mark.slow
def test_the_rest_of_a_long_prompt_is_still_a_prompt(busy):
    prompt = logs.logged(logs.API, 40, f"Received request 1: '{'a' * 3_000_000}{logs.ACCESS}'")
    assert diagnose([*busy, *prompt]).outcome == "passed"
    prompt = logs.logged(logs.API, 40, f"Received request 1: '{'a' * 40_000}{logs.ACCESS}'")
    assert diagnose(docker_json([*busy, *prompt, *busy[-50:]])).outcome == "passed"


@pytest.mark.parametrize("offset", [-20, 0, 1_000_000])
def test_an_error_is_found_anywhere_in_an_overlong_line(offset):
    filler = "x" * (
        source.LONGEST_PIECE + source.READ_SIZE + offset - len(as_bytes(logs.started()))
    )
    log = [*logs.started(), f"{logs.worker(1)}{filler} {logs.ACCESS} {filler}", "end"]
    cause = diagnose(log).root_cause
    assert (cause.kind, cause.rank, cause.line) == ("illegal-memory-access", 1, len(log) - 1)


def test_a_flood_of_different_errors_hides_no_illegal_access():
    words = ("".join(chr(103 + int(digit)) for digit in str(n)) for n in range(2500))
    flood = [f"{logs.worker(0)}ValueError: {word}" for word in words]
    verdict = diagnose([*logs.started(), *flood, *logs.worker_failure(1, 9, logs.ACCESS), *flood])
    assert verdict.checks["illegal_memory_access"] == "failed"
    assert len(verdict.consequences) + len(verdict.other_failures) <= 100


def test_an_empty_file_can_be_skimmed(monkeypatch):
    monkeypatch.setattr("harness.analysis.log_files.lines.READ_IN_FULL", 0)
    assert diagnose(b"").reason == "the log is empty"


def test_lines_of_one_length_are_not_taken_for_a_terminals():
    probe = 'INFO:     10.100.200.30:41000 - "GET /health/of/the/server HTTP/1.1" 200 OK'
    log = [*[probe, "ok"] * 40, probe, *logs.traceback("KeyError: 1", ["vllm/a.py:f"], site="")]
    assert diagnose(log).root_cause.line == len(log)
