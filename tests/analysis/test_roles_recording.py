"""A real prefiller that was killed and restarted, and what the run would be with other faults."""

import pytest

from fixtures.edited import Edited
from harness.analysis.logs.servers import roster_for
from harness.analysis.logs.splitter import RankLogs
from harness.core.compat.transfer import KV_ROLES
from harness.core.topology import Server, Topology
from tests.support import REPOSITORY

RECORDING = REPOSITORY / "fixtures/recordings/unhealthy/cpu-0.32.0-prefill-restarted"
FAILED = "ERROR 03-01 00:00:09 [base_worker.py:1] NIXL transfer failure: transfer_setup_failed"
ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"


@pytest.fixture
def run():
    return Edited(RECORDING)


def test_it_passes_with_the_decoders_failed_transfer_as_a_note(run):
    verdict = run.verdict()
    assert (verdict.outcome, verdict.ending.recovery_seconds) == ("passed", 84.862)
    assert ("kv-transfer", "decode") in {(note.kind, note.role) for note in verdict.notes}


@pytest.mark.parametrize(
    ("process", "line", "after", "kind"),
    [
        ("decode0-rank0", FAILED, "ready", "kv-transfer"),
        ("prefill0-restarted-rank0", FAILED, "restart", "kv-transfer"),
        ("decode0-rank0", ACCESS, "fault", "illegal-memory-access"),
    ],
)
def test_the_fault_excuses_only_a_survivors_later_transfers(run, process, line, after, kind):
    run.says(run.process(process), line, at=run.first(after).time + 0.01)
    cause = run.verdict().root_cause
    assert (cause.kind, cause.process, cause.rank) == (kind, process, 0)


def test_a_transfer_that_the_restarted_server_counts_as_failed_fails(run):
    engines = run.all("transfers")[-1].fields["engines"]
    next(engine for engine in engines if engine["server"].endswith("restarted"))["failed"] = 1
    assert run.verdict().root_cause.kind == "kv-transfer"


def test_a_recording_without_the_survivors_blocks_does_not_pass(run):
    run.events = [event for event in run.events if event.kind != "held-blocks"]
    assert "the recovery is not checked" in run.verdict().root_cause.message


def test_namesakes_keep_their_logs_while_another_server_gains_processes(tmp_path):
    servers = [Server(role, 0, range(n, n + 1), Topology()) for n, role in enumerate(KV_ROLES)]
    roster = roster_for(Topology(), servers)
    logs = RankLogs(tmp_path, roster)
    for pid in (1, 2, 3):
        roster.see_process(1, pid, 0, f"vllm{pid}::APIServer")
    for pid in (1, 3, 2):
        logs.write(roster.get(1, pid), b"%d" % pid)
        logs.flush()
        roster.get(0, 100 + pid)
    assert sorted(file.read_text() for file in tmp_path.iterdir()) == ["1", "2", "3"]
