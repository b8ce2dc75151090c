"""What a run says that it is waiting for."""

import io
import re

import pytest

from fixtures import logs
from fixtures.terminal import Terminal
from harness.analysis.log_files.lines import LogSet
from harness.analysis.log_files.source import Source
from harness.analysis.logs.detector import Detector
from harness.analysis.logs.rank_steps import RankSteps
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import built_in_rules
from harness.core import waiting
from harness.core.topology import Topology
from harness.run import waits
from tests.support import as_bytes, recorded


def replay(topology, *nodes):
    """Each different thing that is said while the nodes' logs are written."""
    detector, said = Detector(Roster(topology), built_in_rules()), []
    steps = RankSteps(detector.roster)
    detector.on_step = steps.feed
    sources = [Source("log", io.BytesIO(as_bytes(log))) for log in nodes]
    for entry in LogSet(sources, detector.rules).entries(skim=False):
        detector.feed_line(entry.line)
        step, detail = waits.of_startup(steps)
        if (words := f"{step} ({detail})" if detail else step) not in said[-1:]:
            said.append(words)
    return said


def test_a_real_start_on_two_gpus():
    nodes = [recorded(f"gpu-0.26.0-dp2-ep-graph.node{node}") for node in (0, 1)]
    assert replay(Topology(dp=2), *nodes) == [
        "vLLM is starting",
        "vLLM is starting the engine",
        "rank 1 is starting its process (behind rank 0)",
        "ranks 0, 1 are setting up NCCL",
        "ranks 0, 1 are connecting the ranks",
        "ranks 0, 1 are loading the model",
        "rank 1 is loading the model (behind rank 0)",
        "ranks 0, 1 are profiling memory",
        "ranks 0, 1 are compiling",
        "rank 1 is compiling (behind rank 0)",
        "ranks 0, 1 are profiling memory",
        "rank 0 is profiling memory (behind rank 1)",
        "ranks 0, 1 are setting up the KV cache",
        "ranks 0, 1 are capturing CUDA graphs (100%)",
        "rank 1 is capturing CUDA graphs (100%, behind rank 0)",
        "rank 1 is warming up (behind rank 0)",
        "vLLM is finishing its startup",
        "vLLM is opening the HTTP port",
        "vLLM is answering its first requests",
    ]


def test_the_newest_release_captures_before_it_sizes_its_cache():
    said = replay(Topology(dp=2), recorded("sim-0.36.0-dp2-ep-graph"))
    assert [words[15:] for words in said if words.startswith("ranks 0, 1")][-6:] == [
        *("compiling", "profiling memory", "warming up", "capturing CUDA graphs (100%)"),
        *("warming up", "setting up the KV cache"),
    ]


LOADING, LOADED = "Starting to load model m...", "Model loading took 1 GiB"
BAR = "Loading safetensors checkpoint shards:  50% Completed | 1/2"
V1, V2 = "gpu_model_runner.py:1", "model_runner.py:1"
LATE = "rank 1 in world size 4 is assigned as DP rank 0"


@pytest.mark.parametrize(
    ("site", "lines", "expected"),
    [
        (V1, [(0, LOADED)], "ranks 0 to 3 are profiling memory"),
        (V1, [(1, LATE), (0, LOADED)], "ranks 0 to 3 are profiling memory"),
        (V1, [(0, BAR)], "ranks 0 to 3 are loading the weights (50%)"),
        (
            V1,
            [(1, LOADING), (0, BAR), (2, LOADING), (3, LOADING), (0, LOADED), (3, LOADED)],
            "ranks 1, 2 are loading the weights (50%, behind ranks 0, 3)",
        ),
        (V2, [(0, LOADED), (2, LOADED)], "ranks 1, 3 are loading the model (behind ranks 0, 2)"),
        (
            V2,
            [(0, LOADED), (1, LOADING), (1, LOADED), (2, LOADED)],
            "rank 3 is loading the model (behind ranks 0 to 2)",
        ),
    ],
)
def test_a_silent_rank_is_behind_only_if_it_would_have_spoken(site, lines, expected):
    log = logs.starting(tp=4)
    log[-1:-1] = logs.logged(logs.worker(0), 2, LATE.replace("rank 1", "rank 0"))
    for rank, text in lines:
        log += logs.logged(logs.worker(rank), 4, text, site=site)
    assert replay(Topology(tp=4), log)[-1] == expected


def test_the_engines_of_a_dense_model_start_each_by_itself():
    texts = ("world_size=1 rank=0 local_rank=0", LOADING)
    log = logs.logged("(EngineCore_DP1 pid=21) ", 1, texts[0])
    log += logs.logged("(EngineCore_DP0 pid=20) ", 1, *texts)
    assert replay(Topology(dp=2), log)[-1] == "rank 1 is connecting the ranks (behind rank 0)"


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_a_log_gets_lines_about_a_stalled_load_and_a_slow_stop(bench, monkeypatch, capsys):
    for name in ("_BRIEF_STEP", "_BETWEEN_LINES"):
        monkeypatch.setattr(waiting, name, 0)
    monkeypatch.setattr(waiting, "_HEARTBEAT", 0.3)
    monkeypatch.setattr(waits, "_NOTABLE_STALL", 0.5)
    faults = "stalled-stream hang:1:shutdown"
    bench.run(faults, parallel={"tp": 2}, timeouts={"stall": 2, "shutdown": 1.5})
    said = capsys.readouterr().err
    assert re.search(r"running the load, \d+ s \(\d requests? done, \d open, no token for", said)
    assert re.search(r"waiting for rank 1 to exit, \d+ s", said)


@pytest.mark.slow
@pytest.mark.parametrize("is_pytest", [False, True])
def test_a_terminal_shows_a_step_before_its_bar_has_a_line_end(bench, is_pytest):
    gate = bench.folder / "gate"
    bench.scenario("gated-bar:0", parallel={"tp": 2}, env={"DOUBLE_GATE": str(gate)})
    command = bench.pytest_command("scenarios") if is_pytest else bench.command("run", "case")
    with Terminal(command) as terminal:
        terminal.wait_for(r"\n  ranks 0, 1 are loading the weights, \d+ s \(40%\)$")
        gate.touch()
        assert terminal.finish() == 0
    assert "are loading" not in terminal.screen
    assert re.search(r"Starting case.*\n  ready after \d+ s\n", terminal.screen)


@pytest.mark.slow
def test_verbose_lines_of_a_night_stay_whole_above_the_view(bench, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/no-engine")
    gate = bench.folder / "gate"
    bench.scenario("gated-bar:0", parallel={"tp": 2}, env={"DOUBLE_GATE": str(gate)})
    with Terminal(bench.command("nightly", "-v")) as terminal:
        terminal.wait_for(r"(?s)DEBUG .*\n  ranks 0, 1 are loading the weights, \d+ s \(40%\)$")
        gate.touch()
        assert terminal.finish() == 0
    assert "are loading" not in terminal.screen
    assert "gives up its lease" in terminal.screen
    assert not re.search(r".DEBUG \d\d:", terminal.screen)
