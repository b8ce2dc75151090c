import ast
import json
import os
import subprocess
import sys

import pytest

from harness.backends import local
from harness.backends.agent.supervisor import procfs
from harness.backends.agent.supervisor.shm import SharedMemory
from harness.backends.base import SUPERVISOR_FOLDER, supervisor_command
from tests.support import cause, judge_again, wait_until


def test_it_needs_only_the_standard_library_of_python_38():
    imported = set()
    for file in SUPERVISOR_FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    assert "socket" in imported
    assert imported <= sys.stdlib_module_names


def test_shared_memory_is_blamed_on_whoever_held_it(tmp_path):
    (tmp_path / "older").touch()
    shm = SharedMemory(str(tmp_path))
    (tmp_path / "unowned").touch()
    with (tmp_path / "neighbours").open("w") as file:
        neighbour = subprocess.Popen(["sleep", "60"], stdout=file)
    with (tmp_path / "ours").open("w"):
        shm.attribute([os.getpid()])
    neighbour.kill()
    neighbour.wait()

    assert [(f["name"], f["ours"]) for f in shm.leftovers([])] == [
        ("ours", True),
        ("unowned", False),
    ]
    shm.remove_ours()
    assert sorted(os.listdir(tmp_path)) == ["neighbours", "older", "unowned"]


HOLD_FILES = """
import mmap, os, sys
from harness.backends.agent.supervisor.shm import SharedMemory
shm = SharedMemory()
files = [open(f"/dev/shm/held-{number}", "w+b") for number in range(200)]
if sys.argv[1] == "mapped":
    import ctypes
    for file in files:
        ctypes.CDLL(None).mmap(None, 1, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        file.close()
shm.attribute([os.getpid()])
print(sum(file["ours"] for file in shm.leftovers([])), flush=True)
sys.stdin.read()
"""
LEAK_A_FILE = """
from harness.backends.agent.supervisor.shm import SharedMemory
shm = SharedMemory()
open("/dev/shm/leaked", "w").close()
shm.attribute([])
print(*(file["name"] for file in shm.leftovers([])))
"""


@pytest.mark.parametrize("how", ["open", "mapped"])
def test_a_file_of_the_same_inode_number_in_another_shm_hides_no_leak(how):
    if not local.has_private_shm():
        pytest.skip("this system allows no mount namespace")
    python = [*local._IN_PRIVATE_SHM, sys.executable, "-c"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*python, HOLD_FILES, how], **pipes) as neighbour:
        assert neighbour.stdout.readline() == b"200\n"
        assert subprocess.check_output([*python, LEAK_A_FILE], text=True) == "leaked\n"


def test_a_zombies_exit_code_is_read_without_a_recent_kernel():
    with subprocess.Popen(["sleep", "60"]) as child:
        assert procfs.stat(child.pid).wait_status is None
        child.kill()
        wait_until(lambda: procfs.stat(child.pid).is_dead)
        assert procfs.exit_code(procfs.stat(child.pid).wait_status) == -9


def test_its_scratch_folder_goes_with_it(bench):
    attempt = bench.run("print-env write-caches sigkill:0:load")
    log = (attempt.folder / "combined.log").read_text()
    scratch = log.partition("env VLLM_CACHE_ROOT=")[2].partition("\n")[0]
    assert cause(attempt) == ("process-died", 0, "serving")
    assert "vllm-harness-" in scratch
    assert not os.path.exists(os.path.dirname(scratch))


def judge_with_exit_seen_last(attempt, rank):
    log = (attempt.folder / f"ranks/rank{rank}.log").read_text()
    file = attempt.folder / "events.jsonl"
    rows = [*map(json.loads, file.read_text().splitlines())]
    # A rank that was still starting can miss its engine's signal, and last until the clean-up.
    end = next(row["time"] for row in rows if row["kind"] in ("signal", "clean-up"))
    exits = [row for row in rows if row["kind"] == "exit" and row["time"] < end]
    victim = next(row for row in exits if f"pid={row['pid']})" in log)
    victim["time"] = exits[-1]["time"] + 1e-6
    rows.sort(key=lambda row: row["time"])
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return judge_again(attempt.folder)


@pytest.mark.parametrize("fault", ["sigkill", "exit-0"])
def test_a_rank_whose_death_is_seen_last_is_still_the_cause(bench, fault):
    """On a busy machine, its engine has stopped the others before the supervisor looks."""
    attempt = bench.run(f"{fault}:2:startup", parallel={"tp": 3})
    root = judge_with_exit_seen_last(attempt, 2).root_cause
    assert (root.kind, root.rank) == ("process-died", 2)


def test_what_a_death_does_to_a_peer_does_not_explain_that_death(bench):
    attempt = bench.run("sigkill:0:load quiet-illegal-access:1:shutdown", parallel={"tp": 2})
    file = attempt.folder / "combined.log"
    log = file.read_text()
    (access,) = (line for line in log.splitlines() if "illegal memory access" in line)
    for kind, line in {
        "illegal-memory-access": access,
        "nccl-error": "RuntimeError: NCCL error: unhandled system error",
        "collective-timeout": "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL",
    }.items():
        file.write_text(log.replace(access, line))
        verdict = judge_with_exit_seen_last(attempt, 0)
        assert (verdict.root_cause.kind, verdict.root_cause.rank) == ("process-died", 0), kind
        assert kind in [failure.kind for failure in verdict.consequences]


def test_it_ends_its_family_when_pings_stop_though_nobody_reads(bench):
    spawn = {"kind": "spawn", "command": ["yes"], "env": {"DOUBLE_ID": bench.id}, "folder": None}
    requests = [
        spawn | {"private_folders": {}, "private_files": {}},
        {"kind": "ping", "patience": 1},
    ]
    command = supervisor_command(sys.executable, str(SUPERVISOR_FOLDER.parent))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as supervisor:
        supervisor.stdin.write("".join(json.dumps(one) + "\n" for one in requests).encode())
        supervisor.stdin.flush()
        assert (supervisor.wait(60), bench.processes()) == (0, [])
        assert b'"output"' in supervisor.stdout.read()


@pytest.mark.slow
def test_a_log_without_end_is_an_error_before_it_fills_the_disk(bench):
    (bench.folder / "pyproject.toml").write_text('[tool.vllm-harness]\nlog-limit = "100kB"\n')
    verdict = bench.run("endless-flood:0:startup hang:1:startup").verdict
    assert verdict.outcome == "error"
    assert "log-limit (100,000 bytes)" in verdict.root_cause.message
