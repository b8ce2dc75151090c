"""Sampling processes and gauges, with the test double and with this process."""

import mmap
import os
import threading
from contextlib import ExitStack

import pytest

from harness.analysis.checks import leaks
from harness.backends.agent.supervisor.usage import UsageMeter
from harness.core.errors import UsageError
from harness.run import idle
from harness.run.evidence import usage
from harness.run.parts import parts_of
from harness.scenario import load
from harness.scenario.cases import load_cases
from tests.support import cause, events, failed_checks

SIZE = 32 << 20


def touch(memory):
    for offset in range(0, len(memory), mmap.PAGESIZE):
        memory[offset] = 1


def test_the_meter_tells_new_memory_from_files_and_from_pages_that_were_mapped(tmp_path):
    meter = UsageMeter()

    def gain(action):
        (before,) = meter.read([os.getpid()])
        action()
        (after,) = meter.read([os.getpid()])
        return [round((after[what] - before[what]) / SIZE) for what in ("memory", "mapped")]

    with ExitStack() as held:

        def new(flags):
            return held.enter_context(mmap.mmap(-1, SIZE, flags))

        cache, ring = new(mmap.MAP_PRIVATE), new(mmap.MAP_SHARED)
        ring[0] = 1
        assert gain(lambda: touch(cache)) == gain(lambda: touch(ring)) == [1, 0]
        assert gain(lambda: touch(new(mmap.MAP_PRIVATE))) == [1, 1]
        assert gain(lambda: touch(new(mmap.MAP_SHARED))) == [1, 1]
        (tmp_path / "weights").write_bytes(bytes(SIZE))
        file = held.enter_context((tmp_path / "weights").open("rb"))
        weights = held.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        assert min(gain(lambda: weights.find(b"x"))) == 0


def test_the_meter_counts_files_and_threads_and_passes_over_what_has_gone():
    meter, done = UsageMeter(), threading.Event()
    (before,) = meter.read([os.getpid(), 2**22 + 1])
    thread = threading.Thread(target=done.wait, args=(60,))
    thread.start()
    with open(os.devnull):
        (after,) = meter.read([os.getpid()])
    done.set()
    thread.join()
    assert [after[what] - before[what] for what in ("files", "threads")] == [1, 1]


def test_a_day_has_few_samples():
    age, samples = 0.0, 0
    while age < 24 * 3600:
        age, samples = age + usage.interval_at(age), samples + 1
    assert 1000 < samples < 2100


SOAK = {"pattern": "soak", "duration": "1m"}
GROWTH = {"memory_growth": "200MB"}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"limits": {"memory_growth": 200}}, "write it like 200MB"),
        *(
            ({"limits": {"memory_growth": size}}, "size of the whole growth")
            for size in ("5MB/s", "200MB per hour", "1 GB 500 MB", "1,5GB", "10%")
        ),
        ({"limits": {"ttft": 1}}, "ttft"),
        ({"limits": GROWTH, "load": SOAK | {"duration": 29}}, "needs 30s of load"),
        ({"load": SOAK | {"duration": 29, "limits": GROWTH}}, "needs 30s of load"),
        ({"limits": GROWTH, "entrypoint": "offline"}, "no meaning with the entrypoint offline"),
        ({"load": {"limits": GROWTH}, "entrypoint": "offline"}, "only throughput"),
        ({"load": {"limits": {"e2e": 1}}, "entrypoint": "offline"}, "only throughput"),
        ({"limits": GROWTH, "shutdown": {"when": "startup"}}, "gets no load"),
        ({"load": {"command": ["true"], "limits": {"e2e_p50": 1}}}, "own requests show e2e"),
        ({"load": {"stream": False, "limits": {"ttft_p50": 1}}}, "own streams"),
        ({"load": {"output_tokens": 1, "limits": {"itl_p50": 1}}}, "have no itl"),
    ],
)
def test_a_limit_that_cannot_be_checked_is_refused(bench, keys, words):
    with pytest.raises(UsageError, match=words):
        load_cases(bench.scenario(**keys))


def test_a_reference_has_no_limit_since_it_gets_no_load(bench):
    keys = {"model": "team/moe", "outputs": {"reference": "one-rank"}, "limits": GROWTH}
    (case,) = load_cases(bench.scenario(**keys))
    assert parts_of(case)["reference"].case.scenario.limits.memory_growth is None


@pytest.fixture
def _quick(monkeypatch):
    monkeypatch.setattr(usage, "_INTERVAL", 0.04)
    monkeypatch.setattr(idle, "_WAITS", (0.1, 0.1, 0.1))
    for module in (load, leaks):
        monkeypatch.setattr(module, "SHORTEST_FOR_GROWTH", 1)


@pytest.mark.slow
@pytest.mark.usefixtures("_quick")
class TestWithTheDouble:
    def test_leaks_are_named_and_a_cache_beside_them_is_not(self, bench):
        steady = {"pattern": "concurrency", "concurrency": 1, "requests": 150, "output_tokens": 1}
        attempt = bench.run(
            "pause:1:load leak-memory:1:load fill-cache:0:load leak-files:1:load",
            parallel={"tp": 2},
            load=steady | {"limits": {"memory_growth": "20MB"}},
        )
        verdict = attempt.verdict
        assert cause(attempt) == ("resource-leak", 1, "serving")
        assert [
            (found.message.partition(" keeps")[0], found.ranks) for found in verdict.causes
        ] == [
            ("a rank's host memory", [1]),
            ("the number of open files", [1]),
        ]
        assert [note.partition(" grew")[0] for note in verdict.evidence_notes] == ["rank0"]

    def test_a_pattern_without_a_limit_gets_a_note_beside_one_that_has_one(self, bench):
        soak = SOAK | {"duration": 1, "prompt_tokens": 2, "limits": GROWTH}
        steady = {"pattern": "concurrency", "concurrency": 1, "requests": 120, "output_tokens": 1}
        verdict = bench.run(
            "pause:1 leak-files:1:load", parallel={"tp": 2}, load=[steady, soak]
        ).verdict
        (note,) = verdict.evidence_notes
        assert (verdict.outcome, "on the concurrency load this can" in note) == ("passed", True)

    def test_a_known_failure_of_a_command_says_that_growth_was_not_checked(self, bench):
        known = {"device": "cpu", "kind": "request-failed", "message": "exited", "reason": "Ours."}
        verdict = bench.run(load={"command": ["false"]}, limits=GROWTH, known_failure=known).verdict
        assert verdict.evidence_notes == [
            "Never checked, after the known failure: the growth of memory"
        ]

    @pytest.mark.parametrize(
        ("fault", "words"),
        [
            ("stuck-requests", "DP engine 1 has 0 requests running and 4 waiting"),
            ("leak-blocks sink-blocks", "DP engine 1 has no request, but holds 0.4% of"),
        ],
    )
    def test_what_stays_after_the_load_fails_any_case(self, bench, fault, words):
        attempt = bench.run(fault)
        assert (cause(attempt)[0], failed_checks(attempt)) == ("resource-leak", {"load"})
        assert words in attempt.verdict.root_cause.message

    @pytest.mark.parametrize(("fault", "probes"), [("sink-blocks", 0), ("stale-gauges", 2)])
    def test_gauges_are_renewed_only_if_they_show_something(self, bench, fault, probes):
        attempt = bench.run(fault)
        assert (attempt.verdict.outcome, attempt.verdict.evidence_notes) == ("passed", [])
        assert sum(r["stage"] == "gauges" for r in events(attempt.folder, "request")) == probes

    def test_each_latency_has_a_limit_for_its_median_and_its_p99(self, bench):
        names = ("ttft_p50", "itl_p50", "e2e_p50", "e2e")
        loads = [{"limits": dict.fromkeys(names, limit)} for limit in ("1m", 1e-9)]
        verdict = bench.run(load=loads).verdict
        assert {found.kind for found in verdict.causes} == {"too-slow"}
        assert [(found.message.split(" is ")[0], found.count) for found in verdict.causes] == [
            ("burst: the p99 end-to-end latency", 1),
            ("burst: the median time to first token", 1),
            ("burst: the median inter-token latency", 1),
            ("burst: the median end-to-end latency", 1),
        ]
        figures = verdict.load[0]
        assert figures.ttft_p50 < figures.e2e_p50 <= figures.e2e_p99 <= figures.seconds
