"""Who gets which devices, and when."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from harness.backends.host import leases
from harness.backends.host.leases import Claim, Lease, Memory
from harness.core.errors import MachineError
from harness.run.order import Queue, QueuedCase, expected_seconds, shard_of
from harness.scenario.cases import load_cases
from tests.support import REPOSITORY, wait_until

GIB = 1 << 30


class Host:
    def __init__(self, folder):
        self.folder, self.used = folder, dict.fromkeys("abcd", 0)

    def ask(self, count, choices="abcd", who="case", **keys):
        """The lease, which a thread waits for."""
        claim = Claim(who=who, choices=list(choices), count=count, **keys)
        lease = Lease(self.folder, claim, lambda: self.usage(choices), host_memory=10)
        threading.Thread(target=lease.__enter__, daemon=True).start()
        return self.settled(lease)

    def usage(self, choices):
        return {name: Memory(self.used[name], 80 * GIB, name) for name in choices}

    def settled(self, lease):
        """Once it is granted, or has looked twice more in vain."""
        for _ in range(2):
            seen = lease.claim.seen
            wait_until(lambda seen=seen: lease.claim.held or lease.claim.seen > seen)
        return lease

    def held(self, lease):
        return "".join(self.settled(lease).claim.held)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "_USAGE_AGE", 0)
    return Host(tmp_path / "leases")


def test_a_waiting_case_says_what_it_waits_for_and_who_holds_it(host, monkeypatch):
    said = []
    monkeypatch.setattr(leases, "progress", said.append)
    holder, _ = host.ask(1, "a", who="tp1"), host.ask(1, "d", who="elsewhere")
    first = host.ask(2, "ab", who="tp2")
    wait_until(lambda: said)
    second = host.ask(1, "ab", who="small")
    wait_until(lambda: len(said) == 2)
    assert said == [
        "tp2 is waiting for 2 GPUs, held by tp1",
        "small is waiting for 1 GPU, held by tp1, behind tp2 in the queue",
    ]
    for lease in (holder, first, second):
        wait_until(lambda lease=lease: lease.claim.held)
        lease.__exit__()


def test_gpus_and_ports_are_exclusive_and_only_the_visible_ones_are_taken(host):
    first, second, third = host.ask(2), host.ask(1, "bd"), host.ask(2)
    assert list(map(host.held, (first, second, third))) == ["ab", "d", ""]
    assert first.claim.port != second.claim.port
    assert first.had_neighbours
    second.__exit__()
    assert host.held(third) == "cd"
    assert host.folder.stat().st_mode & 0o777 == 0o777
    assert {file.stat().st_mode & 0o777 for file in host.folder.iterdir()} == {0o666}


def test_small_cases_do_not_overtake_a_large_one(host):
    running, large, small = host.ask(1), host.ask(4), host.ask(1)
    assert (host.held(large), host.held(small)) == ("", "")
    running.__exit__()
    assert (host.held(large), host.held(small)) == ("abcd", "")
    large.__exit__()
    assert host.held(small) == "a"


def test_a_gpu_is_handed_on_only_once_its_memory_is_back(host):
    first = host.ask(1, "a")
    host.used["a"] = GIB
    first.__exit__()
    second = host.ask(1, "a")
    assert host.held(second) == ""
    host.used["a"] = 0
    assert host.held(second) == "a"


def test_a_case_that_waits_for_a_strangers_gpu_holds_nobody_up(host, monkeypatch):
    host.used["a"] = 20 * GIB
    large, small = host.ask(4), host.ask(1)
    assert (host.held(large), host.held(small)) == ("", "b")
    small.__exit__()
    host.used["a"] = 0
    assert host.held(large) == "abcd"
    large.__exit__()

    host.used["a"] = 20 * GIB
    monkeypatch.setattr(leases, "_PATIENCE", 0.05)
    lease = Lease(host.folder, Claim(who="x", choices=["a"], count=1), lambda: host.usage("a"), 0)
    with pytest.raises(MachineError, match="other processes hold 20480 MiB of a"):
        lease.__enter__()


@pytest.mark.parametrize("keys", [{"memory": 6}, {"memory": 99}, {"is_alone": True}])
def test_memory_and_solitude_keep_cases_apart(host, keys):
    first, second = host.ask(1, **keys), host.ask(1, **keys)
    assert (host.held(first), host.held(second)) == ("a", "")
    first.__exit__()
    assert host.held(second) == "a"
    assert not second.had_neighbours


def test_a_lease_dies_with_its_holder(host, monkeypatch):
    monkeypatch.setattr(leases, "_GRACE", 0.1)
    script = f"""
from harness.backends.host.leases import *
claim = Claim(who="other", choices=["a"], count=1)
with Lease(Path({str(host.folder)!r}), claim, lambda: {{"a": Memory(0, 1, "a")}}, 0):
    print(flush=True), input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        waiter = host.ask(1, "a")
        assert host.held(waiter) == ""
        holder.kill()
    wait_until(lambda: waiter.claim.held)
    assert len(list(host.folder.iterdir())) == 1


def test_stray_files_among_the_leases_do_no_harm(host, tmp_path):
    host.folder.mkdir()
    (tmp_path / "precious").write_text("kept")
    (host.folder / "link.json").symlink_to(tmp_path / "precious")
    (host.folder / "torn.json").write_text('{"who')
    assert host.held(host.ask(4)) == "abcd"
    assert (tmp_path / "precious").read_text() == "kept"


def started(queue):
    return [job.number for job in iter(queue.take, None)]


def test_the_largest_and_longest_go_first_and_one_more_stands_in_line():
    jobs = [
        QueuedCase(n, *job)
        for n, job in enumerate([(1, 5), (2, 5), (6, 5), (8, 5), (4, 5), (2, 6)])
    ]
    queue = Queue([*jobs, QueuedCase(6, 8, 9), QueuedCase(7, 0, 1)], capacity=8)
    assert started(queue) == [7, 6, 3]
    queue.finish(QueuedCase(6, 8, 9))
    queue.finish(jobs[3])
    assert started(queue) == [2, 5, 4]


def test_a_small_case_that_outlasts_all_the_rest_is_not_left_to_the_end():
    queue = Queue([QueuedCase(0, 1, 100), *(QueuedCase(n, 4, 5) for n in range(1, 9))], capacity=8)
    assert started(queue)[0] == 0


def test_durations_come_from_recorded_runs(bench):
    cases = [load_cases(bench.scenario(name=name))[0] for name in "abc"]
    attempts = [("a", "passed", 10), ("b", "failed", 30), ("a", "error", 1)]
    rows = [dict(zip(("case", "outcome", "seconds"), row, strict=True)) for row in attempts]
    for run, content in (("1", json.dumps({"attempts": rows})), ("2", "{")):
        Path(f"results/{run}").mkdir(parents=True)
        Path(f"results/{run}/index.json").write_text(content)
    assert expected_seconds(cases, Path("results")) == pytest.approx([10, 30, 20])


def test_shards_have_every_case_once_and_like_costs():
    cases = load_cases(REPOSITORY / "scenarios/topologies.yaml")
    shards = [shard_of(cases, (index, 3)) for index in (1, 2, 3)]
    assert sorted(c.id for shard in shards for c in shard) == sorted(c.id for c in cases)
    assert shard_of(cases[::-1], (2, 3)) == shards[1][::-1]
    ranks = [sum(c.scenario.parallel.topology.world_size for c in shard) for shard in shards]
    assert max(ranks) <= 1.5 * min(ranks)
