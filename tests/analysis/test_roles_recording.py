"""Real servers that were killed and restarted, and what the runs would be with other faults."""

import pytest

from fixtures.edited import Edited
from harness.analysis.logs.servers import roster_for
from harness.analysis.logs.splitter import RankLogs
from harness.core.compat.transfer import KV_ROLES
from harness.core.recording.format import Event
from harness.core.topology import Server, Topology
from tests.support import REPOSITORY

RECORDING = REPOSITORY / "fixtures/recordings/unhealthy/cpu-0.32.0-prefill-restarted"
BEHIND_A_ROUTER = RECORDING.with_name("cpu-0.32.0-decode-restarted-behind-router")
FAILED = "ERROR 03-01 00:00:09 [base_worker.py:1] NIXL transfer failure: transfer_setup_failed"
ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"


@pytest.fixture
def run():
    """It was recorded before the harness looked at a restarted server's blocks."""
    run = Edited(RECORDING)
    restart = run.first("restart")
    fields = {"server": restart.fields["server"], "kv_usage": 0, "requests": 0, "seconds": 0}
    run.events.insert(run.events.index(restart) + 1, Event(restart.time, "held-blocks", fields))
    return run


@pytest.fixture
def routed():
    return Edited(BEHIND_A_ROUTER)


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


def test_a_decoder_comes_back_behind_vllm_router(routed):
    verdict = routed.verdict()
    assert (verdict.outcome, verdict.ending.recovery_seconds) == ("passed", 125.353)


@pytest.mark.parametrize(
    ("kind", "fields", "after", "words"),
    [
        ("held-blocks", {"server": "decode0"}, "ready", "the blocks of decode0 are not checked"),
        ("held-blocks", {"server": "prefill0"}, "fault", "the blocks of prefill0"),
        ("held-blocks", {"server": "decode0-restarted"}, "fault", "blocks of decode0-restarted"),
        ("transfers", {"over": "restart"}, "fault", "a transfer with decode0-restarted"),
        ("request", {"stage": "transfer"}, "fault", "a transfer with decode0-restarted"),
        ("transfers", {"over": "router"}, "fault", "a transfer through the router"),
    ],
)
def test_what_is_not_on_record_does_not_pass(routed, kind, fields, after, words):
    since = routed.first(after).time
    lost = [e for e in routed.all(kind) if e.time > since and fields.items() <= e.fields.items()]
    routed.events = [event for event in routed.events if event not in lost]
    verdict = routed.verdict()
    assert (verdict.outcome, words in verdict.root_cause.message) == ("error", True)


@pytest.mark.parametrize("code", [0, -15])
def test_a_router_has_to_outlive_the_fault(routed, code):
    router = routed.process("router")
    cause = routed.exits(router, code, at=routed.first("restart").time).verdict().root_cause
    assert (cause.kind, cause.process) == ("process-died", "router")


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
