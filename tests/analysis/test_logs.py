"""Reading vLLM's output: prefixes of every generation, rules, tracebacks and real recordings."""

import pytest

from harness.analysis.checks.known import explain_all
from harness.analysis.checks.problem import Problem
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import built_in_rules
from harness.core.recording.format import Event, Line
from harness.core.topology import Topology
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY

INFO = "INFO 01-02 03:04:05 [a.py:1] "
STACK = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    g()"]


def read(lines, topology=None, parents=None, seconds_apart=1):
    """Each line is its text, or (the writer's pid, its text)."""
    detector = Detector(Roster(topology or Topology()), built_in_rules())
    for pid, ppid in (parents or {}).items():
        detector.feed_event(Event(0, "process", {"node": 0, "pid": pid, "ppid": ppid, "title": ""}))
    owners = []
    for number, line in enumerate(lines, 1):
        pid, text = line if isinstance(line, tuple) else (0, line)
        owners.append(detector.feed_line(Line(number, number * seconds_apart, 0, pid, text)))
    return detector, [detector.roster.label(owner) for owner in owners]


def recording(topology, *names):
    detector = Detector(Roster(topology), built_in_rules())
    for node, name in enumerate(names):
        text = (REPOSITORY / f"fixtures/recordings/{name}.log").read_bytes().decode()
        for number, line in enumerate(text.split("\n"), 1):
            detector.feed_line(Line(number, number, node, 0, line))
    return detector


@pytest.mark.parametrize(
    ("names", "topology", "labels"),
    [
        pytest.param(
            {2: "", 3: "VllmWorkerProcess", 4: "VllmWorkerProcess"},
            Topology(tp=3),
            ["rank0", "rank1", "rank2"],
            id="0.6",
        ),
        pytest.param(
            {2: "EngineCore_1", 3: "VllmWorker rank=1", 4: "VllmWorker rank=0"},
            Topology(dp=2, tp=2),
            ["engine1", "rank3", "rank2"],
            id="0.9",
        ),
        pytest.param(
            {1: "ApiServer_1", 2: "EngineCore_1", 3: "VllmWorker PP1_TP0"},
            Topology(dp=2, tp=2, pp=2),
            ["api-server1", "engine1", "rank6"],
            id="0.10.1",
        ),
        pytest.param(
            {1: "APIServer", 2: "EngineCore_DP1", 3: "Worker_DP1_PP0_PCP0_TP1_DCP0_EP3"},
            Topology(dp=2, tp=2, ep=True),
            ["api-server0", "engine1", "rank3"],
            id="0.10.2",
        ),
        pytest.param(
            {2: "EngineCore_DP1", 3: "Worker"}, Topology(dp=2), ["engine1", "rank1"], id="dense-dp"
        ),
        pytest.param(
            {1: "VLLM_DP_Coordinator", 2: "EngineCore", 3: "VllmWorker-1"},
            Topology(tp=2),
            ["coordinator", "engine0", "rank1"],
            id="0.31",
        ),
    ],
)
@pytest.mark.parametrize("colour", ["{}", "\x1b[1;36m{}\x1b[0;0m"])
def test_every_generation_of_prefixes(names, topology, labels, colour):
    lines = [
        (pid, colour.format(f"({name} pid={pid})") + f" {INFO}hello")
        if name
        else (pid, "INFO 01-02 03:04:05 model_runner.py:997] Starting to load model m...")
        for pid, name in names.items()
    ]
    assert read(lines, topology, {1: 0, 2: 1, 3: 2, 4: 2})[1] == labels


def test_an_engine_without_workers_is_its_rank():
    line = f"(EngineCore_DP1 pid=2) {INFO}world_size=1 rank=0 local_rank=0 backend=nccl"
    assert read([line], Topology(dp=2))[1] == ["rank1"]


def test_a_forked_worker_is_not_taken_for_the_parent_whose_prefix_it_has():
    announcement = f"(EngineCore_DP0 pid=2) {INFO}world_size=2 rank=1 local_rank=1"
    lines = [(2, "(EngineCore_DP0 pid=2) x"), (3, announcement)]
    assert read(lines, Topology(tp=2), {2: 1, 3: 2})[1] == ["engine0", "rank1"]


def test_the_last_of_nested_prefixes_names_the_writer():
    line = "(EngineCore_DP0 pid=2) (RayWorkerWrapper pid=9, ip=10.0.0.1) [rank1]: hello"
    assert read([(2, line)], Topology(tp=2))[1] == ["rank1"]


def test_no_rank_is_guessed():
    assert read(["(Worker pid=5) hello"], Topology(tp=2))[1] == ["node0-pid5"]


ACCESS = "CUDA error: an illegal memory access was encountered"


@pytest.mark.parametrize(
    "lines",
    [
        [f"Capturing: 10%|#   |\r{ACCESS}\rCapturing: 20%"],
        ["x" * 100_000 + ACCESS],
        [f"WARNING 01-02 03:04:05 a.py:1] Failed to pickle inputs: {ACCESS}"],
        [f"WARNING 01-02 03:04:05 [a.py:1] {line}" for line in [*STACK, f"RuntimeError: {ACCESS}"]],
        [*STACK, "RuntimeError: NCCL error", "Last error:", f"Cuda failure '{ACCESS}'"],
        [*STACK[:2], f"  what():  {ACCESS}"],
        ["terminate called after throwing an instance of 'c10::Error'", f"  what():  {ACCESS}"],
        [*STACK, f"OSError: {ACCESS}", "During handling of the above exception", *STACK, "E: x"],
        [*STACK, "ValueError: 1"] * 100 + [ACCESS] + [*STACK, "ValueError: 1"] * 100,
    ],
)
def test_an_illegal_access_is_found_wherever_it_hides(lines):
    detector, _ = read(lines)
    found = [f for f in detector.findings if f.kind == "illegal-memory-access"]
    assert [(f.is_handled, f.is_consequence) for f in found] == [(False, False)]
    assert "illegal memory access" in found[0].message
    assert detector.has_crashed


def test_interleaved_tracebacks_are_kept_apart():
    first, second = [*STACK, "KeyError: 'a'"], [*STACK, "MemoryError"]
    lines = [line for pair in zip(first, second, strict=True) for line in enumerate(pair, 1)]
    findings = read(lines)[0].findings
    assert [(f.process.pid, f.line, f.message) for f in findings] == [
        (1, 7, "KeyError: 'a'"),
        (2, 8, "MemoryError"),
    ]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("KeyError: 1", "ValueError: no such layer", "ValueError: no such layer"),
        ("KeyError: 1", "EngineDeadError: see above", "KeyError: 1"),
        ("RuntimeError: NCCL error", "RuntimeError: wrapped", "RuntimeError: NCCL error"),
    ],
)
def test_a_chain_is_one_error(first, second, cause):
    link = "The above exception was the direct cause of the following exception:"
    findings = read([*STACK, first, "", link, "", *STACK, second])[0].findings
    assert [f.message for f in findings if not f.is_consequence] == [cause]


def test_an_exception_group_is_read():
    lines = ["  + Exception Group " + STACK[0], *(f"  | {s}" for s in [*STACK[1:], "Group: x"])]
    assert [finding.message for finding in read(lines)[0].findings] == ["Group: x"]


def test_a_flood_of_one_error_is_not_all_kept():
    findings = read([*STACK, "ValueError: 1"] * 500)[0].findings
    assert len(findings) <= 3
    assert sum(finding.count for finding in findings) == 500


@pytest.mark.parametrize(
    ("names", "topology"),
    [
        (["cpu-0.19.1-dp2-moe"], Topology(dp=2)),
        (["cpu-0.32.0-tp2"], Topology(tp=2)),
        ([f"gpu-0.26.0-dp2-ep-eager.node{n}" for n in (0, 1)], Topology(dp=2, ep=True)),
    ],
)
def test_healthy_recordings_have_two_ranks_and_no_finding(names, topology):
    detector = recording(topology, *names)
    assert [f for f in detector.findings if f.role != "note"] == []
    holders = [process for process in detector.roster.processes if process.holds_rank]
    assert sorted(map(detector.roster.rank, holders)) == [0, 1]
    assert not has_graphs(detector)


def test_a_gpu_recording_proves_graphs_and_ep_and_shows_the_forced_kill():
    names = [f"gpu-0.26.0-dp2-ep-graph.node{n}" for n in (0, 1)]
    detector = recording(Topology(dp=2, ep=True), *names)
    evidence = detector.evidence
    assert (has_graphs(detector), evidence.ep_sizes) == (True, {2})
    assert {(c["enforce_eager"], c["device_config"]) for c in evidence.configs} == {
        ("False", "cuda")
    }
    assert {f.kind for f in detector.findings if f.role == "cause"} == {"forced-kill"}


@pytest.mark.parametrize("version", ["0.26.0", "0.36.0"])
def test_the_cuda_builds_own_log_shows_its_graphs_and_its_back_end(version):
    detector = recording(Topology(dp=2, ep=True), f"sim-{version}-dp2-ep-graph")
    evidence = detector.evidence
    assert (has_graphs(detector), evidence.ep_sizes) == (True, {2})
    assert evidence.stated("cudagraph_mode") == {"FULL_AND_PIECEWISE"}
    assert {k for one in evidence.captures.values() for k in one.kinds} == {"PIECEWISE", "FULL"}
    assert evidence.all2all_managers == {"AgRsAll2AllManager"}


def has_graphs(detector):
    return any(c.is_finished and c.is_after_profiling for c in detector.evidence.captures.values())


CAPTURED, PROFILED = "Graph capturing finished in 1 s", "Available KV cache memory: 9 GiB"


@pytest.mark.parametrize(
    ("lines", "counts"),
    [
        (["# GPU blocks: 9, # CPU", CAPTURED], True),
        ([PROFILED, "GPU KV cache size: 1 tokens", CAPTURED], True),
        ([PROFILED, CAPTURED, "GPU KV cache size: 1 tokens"], True),
        (
            ["Initial free memory 9 GiB, reserved 1 GiB and skipped memory profiling", CAPTURED],
            True,
        ),
        ([CAPTURED, PROFILED, CAPTURED], True),
        ([CAPTURED, PROFILED, "GPU KV cache size: 1 tokens"], False),
    ],
)
def test_graphs_count_unless_memory_profiling_captured_them(lines, counts):
    detector, _ = read([INFO + line for line in lines])
    assert has_graphs(detector) == counts


@pytest.mark.parametrize(
    ("names", "topology", "kind", "ranks"),
    [
        (["cpu-0.32.0-dp2-ep"], Topology(dp=2, ep=True), "python-exception", {0, 1}),
        (
            [f"gpu-0.26.0-tp2-eager-ima1.node{n}" for n in (0, 1)],
            Topology(tp=2),
            "illegal-memory-access",
            {1},
        ),
        # The driver's lines have no prefix, and a bare log does not say who wrote them.
        (["gpu-0.26.0-tp1-graph-ima-core"], Topology(), "illegal-memory-access", {None}),
    ],
)
def test_recorded_crashes(names, topology, kind, ranks):
    detector = recording(topology, *names)
    causes = [f for f in detector.findings if f.is_fatal and not f.is_consequence]
    assert {(f.kind, detector.roster.rank(f.process)) for f in causes} == {(kind, r) for r in ranks}


def test_dp2_ep_knows_the_segfault_of_cpus_with_avx512():
    detector = recording(Topology(dp=2, ep=True), "cpu-0.19.1-dp2-ep")
    causes = [
        Problem(finding.kind, 0, finding.message, excerpt=finding.excerpt)
        for finding in detector.findings
        if finding.role == "cause"
    ]
    known = load_cases(REPOSITORY / "scenarios/dp2_ep.yaml")[0].scenario.known_failure
    assert "MoE kernel ignores the expert map" in explain_all(causes, causes, known, None)


SEGFAULT = ["!!!!!!! Segfault encountered !!!!!!!", '  File "moe.cpp", line 1, in moe_kernel']
OTHER_RANK = [(2, f"step {step}") for step in range(200)]


def told(lines, **options):
    findings = read(lines, **options)[0].findings
    return [(f.kind, f.message, f.frames, [text for _, text in f.excerpt]) for f in findings]


@pytest.mark.parametrize(
    "error",
    [
        SEGFAULT,
        ["terminate called after throwing an instance of 'c10::Error'", "  what():  bad index"],
        [*STACK, "queue.Empty"],
        [*STACK, "RuntimeError: the step failed:", "no such expert"],
        [*STACK[1:], '  File "b.py", line 2, in g', "ValueError: no start"],
    ],
)
def test_an_error_reads_the_same_wherever_another_rank_cuts_in(error):
    own = [(1, text) for text in error]
    alone = told(own)
    assert len(alone) == 1
    for cut in range(1, len(own)):
        assert told([*own[:cut], *OTHER_RANK, *own[cut:]], seconds_apart=0.001) == alone


def test_a_much_later_line_is_no_part_of_an_error():
    error = [(1, text) for text in [*STACK, "KeyError: 'a'"]]
    found = told([*error, *OTHER_RANK, (1, "ValueError: another")], seconds_apart=1)
    assert [message for _, message, *_ in found] == ["KeyError: 'a'", "ValueError: another"]


@pytest.mark.parametrize("order", [(0, 0, 1, 1), (0, 1, 0)])
def test_threads_that_crash_together_are_one_crash_with_a_stack(order):
    (crash,) = read([(1, SEGFAULT[index]) for index in order])[0].findings
    assert (crash.function, crash.count) == ("moe_kernel", 2)
