import json
import pickle

import pytest

from harness.analysis.checks import stacks
from harness.analysis.reports.terminal import describe
from harness.backends.agent.supervisor import flight, tools
from harness.core.verdict import StackGroup
from harness.run.evidence import hangs
from tests.support import REPOSITORY, cause, events, judge_again

pytestmark = pytest.mark.usefixtures("_short_waits")
QUICK = {"stall": 0.5, "shutdown": 0.5}


def texts(attempt):
    return {file.stem: file.read_text() for file in (attempt.folder / "stacks").iterdir()}


@pytest.mark.slow
def test_the_rank_that_is_stuck_is_named_before_any_signal(bench):
    attempt = bench.run("hang:2:load", parallel={"tp": 4}, timeouts=QUICK)
    assert cause(attempt) == ("hang", 2, "serving")
    odd, idle, *others = attempt.verdict.hang.groups
    assert (odd.ranks, idle.ranks, idle.doing) == ([2], [0, 1, 3], "waiting for work")
    assert [group.ranks for group in others] == [[], []]
    assert odd.place.startswith("sleep_forever (")
    assert any(".so" in frame for frame in odd.frames)
    assert texts(attempt).keys() == {"api-server0", "engine0", *(f"rank{n}" for n in range(4))}
    assert events(attempt.folder, "stacks")[0]["time"] < events(attempt.folder, "signal")[0]["time"]
    assert "odd one:  rank 2: stuck in sleep_forever" in describe(attempt)
    assert judge_again(attempt.folder) == attempt.verdict


@pytest.mark.slow
def test_a_frozen_rank_has_its_python_stack_and_stays_frozen(bench):
    attempt = bench.run("freeze:1:load", timeouts=QUICK)
    assert cause(attempt) == ("hang", 1, "serving")
    assert attempt.verdict.hang.odd_ranks == [1]
    assert "No native stack: it is stopped" in texts(attempt)["rank1"]
    assert "_misbehave (" in texts(attempt)["rank1"]
    thaws = [e["time"] for e in events(attempt.folder, "frozen") if not e["is_frozen"]]
    assert all(time > events(attempt.folder, "signal")[0]["time"] for time in thaws)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "timeouts"), [("startup", {"startup": 2.5}), ("shutdown", {"shutdown": 1})]
)
def test_in_startup_and_shutdown_too(bench, phase, timeouts):
    attempt = bench.run(f"hang:1:{phase}", timeouts=timeouts)
    assert cause(attempt) == ("hang", 1, phase)
    assert "sleep_forever (" in texts(attempt)["rank1"]


@pytest.mark.slow
def test_a_rank_that_is_killed_in_the_stop_leaves_its_last_stack(bench, monkeypatch):
    monkeypatch.setattr(hangs, "_FIRST_GLANCE", 0.1)
    attempt = bench.run("killed-in-stop:1:shutdown")
    assert cause(attempt) == ("forced-kill", 1, "shutdown")
    (group,) = attempt.verdict.hang.groups
    assert (group.ranks, group.place.partition(" ")[0]) == ([1], "_misbehave")
    assert not any("py-spy" in event["title"] for event in events(attempt.folder, "process"))


@pytest.mark.slow
def test_without_py_spy_the_verdict_stands_and_says_how_to_get_it(bench, monkeypatch):
    monkeypatch.setattr(hangs, "py_spy", lambda: "/nowhere/py-spy")
    attempt = bench.run("hang:1:load", timeouts=QUICK)
    assert cause(attempt) == ("hang", None, "serving")
    (note,) = attempt.verdict.evidence_notes
    assert "pip install py-spy" in note


def test_in_a_container(bench, docker_client):
    attempt = bench.run("hang:1:load", {"runtime": "docker", "share_gpu": True}, timeouts=QUICK)
    assert cause(attempt) == ("hang", 1, "serving")
    assert "sleep_forever (" in texts(attempt)["rank1"]
    assert "dequeue (" in texts(attempt)["rank0"]


PEERS, GPU, IDLE, STUCK = stacks.FOR_PEERS, stacks.FOR_THE_GPU, stacks.IDLE, stacks.ELSEWHERE


@pytest.mark.parametrize(
    ("groups", "odd"),
    [
        ([(PEERS, [0]), (STUCK, [1])], [1]),
        ([(PEERS, [0]), (IDLE, [1])], [1]),
        ([(IDLE, [0]), (STUCK, [1])], [1]),
        ([(GPU, [0]), (IDLE, [1])], [1]),
        ([(PEERS, [0]), (GPU, [1])], [1]),
        ([(STUCK, [0, 1, 2]), (IDLE, [3])], [3]),
        ([(PEERS, [0]), (STUCK, [1, 2, 3])], [1, 2, 3]),
        ([(IDLE, [0, 1]), (PEERS, [2]), (STUCK, [3])], [3]),
        ([(STUCK, [0]), (stacks.FROZEN, [1, 2])], [1, 2]),
        ([(STUCK, [0]), (STUCK, [1])], None),
        ([(PEERS, [0, 1, 2]), (PEERS, [3])], [3]),
        ([(PEERS, [0]), (PEERS, [1])], None),
        ([(IDLE, [0, 1])], None),
        ([(IDLE, [0]), (stacks.UNKNOWN, [1])], None),
    ],
)
def test_who_is_the_odd_one(groups, odd):
    found = stacks.odd_group(
        [StackGroup([], ranks, doing, "", None, []) for doing, ranks in groups]
    )
    assert (found and found.ranks) == odd


def test_torchs_flight_recorder_shows_who_never_joined(tmp_path):
    for rank in (0, 1):
        real = json.loads((REPOSITORY / f"fixtures/recordings/torch-flight{rank}.json").read_text())
        (tmp_path / f"dump-{rank}").write_bytes(pickle.dumps(real))
    (tmp_path / "dump-2").write_bytes(b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran"))
    assert list(stacks._collectives_apart(flight.collect(str(tmp_path)))) == [
        "group 0: rank 0 in number 2, gloo:all_reduce of [[8]]; "
        "rank 1 after number 1, gloo:all_reduce of [[4]]"
    ]
    assert not (tmp_path / "ran").exists()


def test_a_tool_that_hangs_is_ended_and_keeps_its_output():
    (ran,) = tools.run_all([["sh", "-c", "echo so far; exec sleep 60"]], 0.3, None)
    assert ran == ("so far\n", "it gave no answer in 0.3 s")
