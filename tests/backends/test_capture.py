"""A flood of output: nothing is lost, and the analysis of it holds nothing up."""

import asyncio
import json

import pytest

from harness.analysis.logs.detector import Detector
from harness.analysis.logs.roster import Roster
from harness.analysis.logs.rules import built_in_rules
from harness.backends import node
from harness.core.recording.format import EventKind
from harness.core.recording.secrets import Masker
from harness.core.recording.writer import Recorder
from harness.core.topology import Topology
from harness.run.live_analysis import Analysis
from tests.support import cause

ACCESS = b"RuntimeError: CUDA error: an illegal memory access was encountered\n"


def said(rank, words, level="DEBUG"):
    head = f"(Worker_TP{rank} pid={20 + rank}) {level} 01-02 03:04:05 [runner.py:7] "
    return head.encode() + words


def analysed(folder, write):
    recorder, faults = Recorder(folder, Masker([])), []
    detector = Detector(Roster(Topology(tp=2)), built_in_rules())

    async def main():
        analysis = Analysis(recorder, detector, lambda: None, faults.append)
        write(recorder, analysis)
        await analysis.finish()

    asyncio.run(main())
    return detector, faults


@pytest.mark.parametrize("place", [0, 3001, 8000])
def test_a_skimmed_flood_keeps_its_fault_and_each_ranks_lines(tmp_path, place):
    """One process prints for both ranks, as under Ray."""
    lines = [(n % 2, said(n % 2, b"step %d\n" % n)) for n in range(8000)]
    lines.insert(place, (1, said(1, ACCESS, "ERROR")))
    flood = b"".join(raw for _, raw in lines)
    detector, faults = analysed(tmp_path, lambda recorder, _: recorder.writes(0, [(9, flood)]))
    (finding,) = detector.findings
    assert (finding.kind, finding.line, faults) == ("illegal-memory-access", place + 1, [])
    assert detector.timeline.order < len(lines) / 2
    assert (tmp_path / "combined.log").read_bytes() == flood
    for rank in (0, 1):
        own = b"".join(raw for whose, raw in lines if whose == rank)
        assert (tmp_path / f"ranks/rank{rank}.log").read_bytes() == own


def test_an_exit_waits_for_the_lines_that_name_its_process(tmp_path):
    def write(recorder, analysis):
        recorder.writes(0, [(21, b"chatter\n" * 5000), (21, said(1, b"here\n"))])
        analysis.add(recorder.event(EventKind.EXIT, node=0, pid=21, code=1))

    detector, _ = analysed(tmp_path, write)
    assert [detector.roster.label(exit.process) for exit in detector.exits] == ["rank1"]


def test_a_fault_of_the_analysis_is_reported_and_blocks_nobody(tmp_path):
    def write(recorder, analysis):
        recorder.writes(0, [(9, b"a line\n")])
        analysis.when_caught_up(lambda: 1 / 0)

    _, faults = analysed(tmp_path, write)
    assert [type(fault) for fault in faults] == [ZeroDivisionError]


def test_a_secret_at_either_end_of_a_line_is_masked_within_a_block(tmp_path):
    Recorder(tmp_path, Masker(["pw1"])).writes(0, [(9, b"a\npw1\nkey=p"), (9, b"w1\nb\n")])
    assert (tmp_path / "combined.log").read_text() == "a\n[masked]\nkey=[masked]\nb\n"


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_output_may_hold_any_bytes_and_come_in_any_pieces(size):
    writes = [(1, b'\0\xff\n{"kind": "empty"}\n'), (2, b"no end")]
    head = {"kind": "output", "pids": [1, 2], "sizes": [len(data) for _, data in writes]}
    sent = b"%b\n%b%b\n" % (json.dumps(head).encode(), writes[0][1], writes[1][1])
    sent += b'{"kind": "exit"}\n'

    async def pieces():
        for start in range(0, len(sent), size):
            yield sent[start : start + size]

    async def read():
        return [message async for message in node._messages(pieces())]

    output, last = asyncio.run(read())
    assert (list(node.writes_in(output)), last) == (writes, {"kind": "exit"})


@pytest.mark.slow
def test_a_chatty_rank_is_no_hang(bench):
    attempt = bench.run("long-flood:1:load", parallel={"tp": 2}, timeouts={"stall": 4})
    assert attempt.verdict.outcome == "passed"
    log = (attempt.folder / "ranks/rank1.log").read_bytes()
    assert log.count(b"DEBUG chatter") == 500 * 300


@pytest.mark.slow
@pytest.mark.usefixtures("_short_waits")
def test_a_crash_at_the_end_of_a_flood_is_found(bench):
    attempt = bench.run("flood:1:load illegal-access:1:load", parallel={"tp": 2})
    assert cause(attempt) == ("illegal-memory-access", 1, "serving")
