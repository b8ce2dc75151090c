"""A known finding excuses what its cause can do, and a printed `known_failure` what was seen."""

import re
from dataclasses import replace

import pytest

from fixtures import logs
from fixtures.edited import Edited
from harness.analysis.checks import known
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.failures import pattern_for
from harness.analysis.reports.terminal import acknowledgement, describe
from harness.core.verdict import ShutdownFailure, Verdict
from harness.scenario.cases import load_cases
from tests.support import ALL_PASSED, execute, recorded

FOLLOWER, GRAPHS = "follower-killed-after-head", "worker-killed-after-graphs-with-ep"
ENGINE_DEAD, RAY = "engine-dead-error-on-stop", "ray-actor-exits-with-1"
KILLS_WORKERS = "[shutdown] Executor: workers still running after SIGTERM; sending SIGKILL count=1"
KILLS_ENGINES = "[shutdown] Process manager: force killing remaining processes count=1"
GRACE = "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS"
EARLIEST_KILL = known._EARLIEST_KILL
TP2 = {"parallel": {"tp": 2}}
pytestmark = pytest.mark.usefixtures("_short_waits")


class Stop(Edited):
    """A run of the double."""

    def __init__(self, attempt, version=None):
        super().__init__(attempt.folder, version)

    def excuses(self, is_strict=False):
        """The findings, or None if the stop has failed."""
        verdict = self.verdict(is_strict=is_strict)
        names = [finding.name for finding in verdict.known_findings]
        return names if verdict.checks["shutdown"] == "passed" else None


def check_versions(make, expected):
    assert {version: make(version).excuses() for version in expected} == expected


@pytest.mark.slow
def test_a_worker_without_an_engine(bench):
    attempt = bench.run("stubborn:1", nodes=2, **TP2)
    assert attempt.verdict.checks == ALL_PASSED
    assert f"finding:  {FOLLOWER}: " in describe(attempt)
    later = {version: [FOLLOWER] for version in ("0.18.0", "0.36.0", "99.0.0.dev1+g1234567")}
    check_versions(lambda version: Stop(attempt, version), later | {"0.17.1": None})

    strict, to_group = Stop(attempt), Stop(attempt)
    to_group.first("signal").fields["to"] = "group"
    assert (strict.excuses(is_strict=True), to_group.excuses()) == (None, None)

    run = Stop(attempt)
    follower, on_head = run.process("rank1"), run.process("rank0")
    assert Stop(attempt).exits(on_head, -9).excuses() is None
    assert Stop(attempt).exits(run.top(1), -9).excuses() is None
    assert Stop(attempt).exits(follower, -11).excuses() is None
    # Only the log shows these kills, since the exit codes were missed.
    assert Stop(attempt).says(run.top(0), KILLS_WORKERS).excuses() is None
    assert run.exits(follower, None).says(run.top(1), KILLS_WORKERS).excuses() == [FOLLOWER]
    assert run.says(run.top(1), KILLS_ENGINES).excuses() is None


@pytest.mark.slow
def test_a_kill_before_vllm_would_send_one_is_not_excused(bench, monkeypatch):
    attempt = bench.run("stubborn:1", nodes=2, **TP2)
    monkeypatch.setattr(known, "_EARLIEST_KILL", EARLIEST_KILL)

    def killed_after(seconds):
        run = Stop(attempt)
        signal, end = run.first("signal").time, run.first("leftovers").time
        run.events = [replace(e, time=e.time + 10) if e.time >= end else e for e in run.events]
        return run.exits(run.process("rank1"), -9, at=signal + seconds).excuses()

    assert (killed_after(0.5), killed_after(4.5)) == (None, [FOLLOWER])


@pytest.mark.slow
def test_a_headless_node_with_an_engine_is_no_follower(bench):
    attempt = bench.run(parallel={"dp": 2, "pp": 2}, options={"share_gpu": True})
    workers = [Stop(attempt).process(f"rank{rank}") for rank in range(4)]
    excused = [Stop(attempt).exits(worker, -9).excuses() for worker in workers]
    assert excused == [None, [FOLLOWER], None, [FOLLOWER]]


@pytest.mark.slow
def test_a_stop_after_a_crash_has_no_finding(bench):
    verdict = bench.run("stubborn:1 exception:0:load", nodes=2, **TP2).verdict
    assert (verdict.known_findings, verdict.shutdown_failures) == ([], [])


@pytest.mark.slow
def test_the_output_task_of_an_api_server(bench):
    attempt = bench.run()
    real = recorded("cpu-0.32.0-tp2-kill1").decode().splitlines()
    error = [line for line in real if "[async_llm.py:906]" in line]

    def raced(version="0.32.0", lines=error):
        run = Stop(attempt, version)
        pid = f"pid={run.top().pid}"
        return run.says(run.top(), *(re.sub(r"pid=\d+", pid, line) for line in lines))

    hit = {"0.18.0": [ENGINE_DEAD], "0.34.0": [ENGINE_DEAD]}
    check_versions(raced, hit | {"0.17.1": None, "0.35.0": None, "99.0.0": None})
    frames = ("vllm/v1/engine/async_llm.py:generate", *logs.API_FRAMES)
    assert raced(lines=logs.failure(logs.API, 1, logs.ENGINE_DEAD, frames)).excuses() is None
    assert raced(lines=logs.failure(logs.API, 1, "KeyError: 1", logs.API_FRAMES)).excuses() is None
    run = raced()
    assert run.exits(run.process("engine1"), 1).excuses() is None


class TestGraphs:
    @pytest.fixture
    def run(self, bench, simulate_gpus):
        simulate_gpus(2)
        return lambda **keys: bench.run("stubborn", {"device": "cuda"}, **keys)

    @pytest.mark.slow
    def test_its_versions_and_the_time_that_workers_had(self, run):
        attempt = run(parallel={"dp": 2, "ep": True})
        assert attempt.verdict.checks == ALL_PASSED
        hit = {"0.19.0": [GRAPHS], "0.34.0": [GRAPHS], "0.18.1": None, "0.35.0": None}
        check_versions(lambda version: Stop(attempt, version), hit)

        def with_time(version):
            edited = Stop(attempt, version)
            edited.manifest["nodes"][0]["env"][GRACE] = "20"
            return edited

        check_versions(with_time, {"0.23.0": [GRAPHS], "0.24.0": None})

        dense, eager, on_cpu = (Stop(attempt) for _ in range(3))
        dense.manifest["model"]["has_experts"] = False
        eager.manifest["mode"], on_cpu.manifest["device"] = "eager", "cpu"
        assert [edited.excuses() for edited in (dense, eager, on_cpu)] == [None] * 3

    @pytest.mark.slow
    def test_an_engine_is_excused_only_together_with_its_worker(self, run):
        attempt = run()
        engine, worker = map(Stop(attempt).process, ("engine1", "rank1"))
        assert Stop(attempt).exits(engine, -9).excuses() == [GRAPHS]
        assert Stop(attempt).exits(engine, -9).exits(worker, 0).excuses() is None
        assert Stop(attempt).exits(engine, 3).excuses() is None

        late = Stop(attempt)
        end = late.first("leftovers").time
        late.events = [replace(e, time=e.time + 10) if e.time >= end else e for e in late.events]
        assert late.exits(engine, -9, delay=6).excuses() is None

    def test_the_lines_of_a_real_stop(self, run):
        attempt = run(parallel={"dp": 2, "ep": True})
        real = recorded("gpu-0.26.0-dp2-ep-graph.node0").decode().splitlines()
        workers, engines = (
            line.partition(") ")[2]
            for line in real
            if re.search("kill", line, re.I) and "[shutdown]" in line
        )

        def without_exit_codes():
            edited = Stop(attempt, "0.26.0")
            return edited.exits(edited.process("rank0"), None).exits(edited.process("rank1"), None)

        top, engine = Stop(attempt).top(), Stop(attempt).process("engine0")
        assert without_exit_codes().says(engine, workers).says(top, engines).excuses() == [GRAPHS]
        assert without_exit_codes().says(top, engines).excuses() is None

    @pytest.mark.parametrize(("parallel", "outcome"), [("tp", "passed"), ("pp", "failed")])
    def test_only_collectives_are_captured(self, run, parallel, outcome):
        assert run(parallel={parallel: 2}, model="tiny-dense").verdict.outcome == outcome


def test_an_actor_of_rays(bench):
    attempt = bench.run(**TP2)
    worker = Stop(attempt).process("rank1")
    prefix = f"(RayWorkerProc pid={worker.pid}) "

    def as_actor(code, *lines):
        return Stop(attempt).says(worker, prefix, *lines).exits(worker, code).excuses()

    assert (as_actor(1), as_actor(11), as_actor(-9)) == ([RAY], None, None)
    assert as_actor(1, *logs.failure(prefix, 1, "KeyError: 1")) is None
    assert Stop(attempt).exits(worker, 1).excuses() is None

    run = Stop(attempt).says(worker, prefix).exits(worker, 1)
    verdict = run.exits(run.top(), 3).verdict()
    assert (verdict.root_cause.message[-6:], verdict.cause_is_missing) == ("code 3", False)


def printed_entries(report):
    return report[report.index("\nknown_failure:\n") + 1 :]


def with_entries(bench, entries, faults="", **keys):
    """The `known_failure` of a scenario file that ends with this text."""
    file = bench.scenario(faults, **keys)
    file.write_text(file.read_text() + entries)
    (case,) = load_cases(file)
    return case.scenario.model_dump(mode="json")["known_failure"]


def is_expected(run, known):
    run.manifest["scenario"]["known_failure"] = known
    return run.verdict().expected


@pytest.mark.slow
class TestAcknowledging:
    @pytest.mark.parametrize(
        "faults",
        [
            "stubborn",
            "exit-code",
            "exception:1:shutdown",
            "segfault:1:shutdown leak-shm:0",
            "daemon:0",
            "survivor:1",
        ],
    )
    def test_it_covers_that_run_and_the_next(self, bench, faults):
        keys = TP2 | {"timeouts": {"shutdown": 2}}
        attempt = bench.run(faults, **keys)
        assert attempt.verdict.is_unexpected_failure
        known = with_entries(bench, printed_entries(describe(attempt)), faults, **keys)
        assert is_expected(Stop(attempt), known)
        again = bench.run(faults, known_failure=known, **keys)
        assert again.verdict.expected
        assert "known_failure:" not in describe(again)

    def test_it_covers_no_other_rank_version_or_device(self, bench):
        attempt = bench.run("stubborn:1", **TP2)
        known = with_entries(bench, printed_entries(describe(attempt)))
        assert is_expected(Stop(attempt), known)
        other_rank, on_gpu = Stop(attempt), Stop(attempt)
        other_rank.exits(other_rank.process("rank0"), -9)
        on_gpu.manifest["device"] = "cuda"
        others = (other_rank, on_gpu, Stop(attempt, "0.32.1"))
        assert [is_expected(run, known) for run in others] == [False] * 3

    def test_it_covers_no_error_elsewhere_or_before_the_stop(self, bench):
        known = with_entries(
            bench, printed_entries(describe(bench.run("exception:1:shutdown", **TP2)))
        )
        serving = bench.run("exception:1:load", known_failure=known, **TP2)
        assert serving.verdict.is_unexpected_failure
        assert "known_failure:" not in describe(serving)
        elsewhere = bench.run("exception:0:shutdown", known_failure=known, **TP2)
        assert elsewhere.verdict.is_unexpected_failure
        # The list replaces the scenario's, so it has the earlier entry too.
        assert with_entries(bench, printed_entries(describe(elsewhere)))[: len(known)] == known

    @pytest.mark.parametrize("more", ["exit-1:0:shutdown", "stubborn:0 exit-code"])
    def test_it_covers_no_exit_that_follows_the_acknowledged_error(self, bench, more):
        known = with_entries(
            bench, printed_entries(describe(bench.run("exception:1:shutdown", **TP2)))
        )
        worse = bench.run(f"exception:1:shutdown {more}", known_failure=known, **TP2)
        assert worse.verdict.is_unexpected_failure
        assert is_expected(Stop(worse), with_entries(bench, printed_entries(describe(worse))))

    def test_an_illegal_access_is_not_offered(self, bench):
        verdict = bench.run("illegal-access:1:shutdown").verdict
        assert (verdict.outcome, verdict.shutdown_failures) == ("failed", [])

    def test_any_text_stays_text(self, bench):
        attempt = bench.run()
        error = "ValueError: 'a' \"b\" #c: {d} [e]* \\d ${HOME} é \x07\x1b]0;title\u202e (f|g) .+"
        run = Stop(attempt)
        run.says(run.top(), *logs.traceback(error))
        entries = printed_entries(describe(replace(attempt, verdict=run.verdict())))
        assert re.fullmatch(r"[ -~\n]+", entries)
        assert is_expected(run, with_entries(bench, entries))

    @pytest.mark.parametrize(
        ("version", "versions"),
        [
            ("0.35.0+cu129", "==0.35.0"),
            ("0.9.1.post2", "==0.9.1"),
            ("0.36.1rc1.dev12+g1234567", "==0.36.1.*,!=0.36.1"),
            ("0.1.dev1+g1234567", None),
            ("dev", None),
        ],
    )
    def test_its_versions(self, bench, version, versions):
        manifest = {
            "device": "cpu",
            "scenario": {"known_failure": []},
            "target": {"version": version},
        }
        verdict = Verdict(outcome="failed", shutdown_failures=[ShutdownFailure("hang", "a b")])
        entries = "\n".join(list(acknowledgement(Attempt("c", manifest, verdict)))[1:])
        assert with_entries(bench, entries)[0]["versions"] == versions

    def test_pytest_prints_it_too(self, bench):
        bench.scenario("stubborn:1")
        entries = re.search(
            r"(?m)^known_failure:\n(- .*\n)+", execute(*bench.pytest_command()).stdout
        )
        with_entries(bench, entries[0], "stubborn:1")
        done = execute(*bench.pytest_command())
        assert (done.returncode, "1 xfailed" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("seen", "next_time", "another"),
    [
        ("launcher0 exited with code 3", None, "launcher0 exited with code 4"),
        ("rank1 outlived: 60 s after", "rank1 outlived: 30 s after", "rank11 outlived: 60 s after"),
        (
            "node0-pid12 (sleep 5) outlived",
            "node0-pid345 (sleep 5) outlived",
            "node0-pid12 (a) outlived",
        ),
        ("api-server0: KeyError: 'a'", "api-server1: KeyError: 'a'", "api-server0: KeyError: 'b'"),
        ("port 4001 is still open", "port 50123 is still open", "port 4001 is still open now"),
        (
            "OSError: [Errno 2] at 0x7f00",
            "OSError: [Errno 2] at 0xabc",
            "OSError: [Errno 9] at 0x7f00",
        ),
        ("no fp8 in a.py", None, "no fp4 in a.py"),
        ("no fp8 in a.py", None, "no fp8 in a-py"),
        (
            "/dev/shm/psm_12345678 was left behind (1 byte)",
            "/dev/shm/psm_abcdefab was left behind (80 bytes); it appeared during the run",
            "/dev/shm/nccl-abcdef was left behind (1 byte)",
        ),
        ("/dev/shm/sem.mp-ab_cdefg", "/dev/shm/sem.mp-0z9y8x7w", "/dev/shm/sem.other"),
        ("/dev/shm/vllm_dist_0a1b2c3d", "/dev/shm/vllm_dist_99ffee00", "/dev/shm/vllm_x_0a1b2c3d"),
        (
            "No such file: /tmp/vllm-harness-12-abcdefgh/tmp/tmpabcdefgh/a",
            "No such file: /tmp/vllm-harness-345-z_9y8x7w/tmp/tmp1_345678/a",
            "No such file: /tmp/vllm-harness-12-abcdefgh/tmp/tmpabcdefgh/b",
        ),
        (
            "200 MiB more on GPU-01234567-89ab-cdef-0123-456789abcdef",
            "210 MiB more on GPU-fedcba98-7654-3210-fedc-ba9876543210",
            "200 GiB more on GPU-01234567-89ab-cdef-0123-456789abcdef",
        ),
    ],
)
def test_a_pattern_leaves_open_only_what_varies(seen, next_time, another):
    texts = (seen, next_time or seen, another)
    assert [bool(re.search(pattern_for(seen), text)) for text in texts] == [True, True, False]
