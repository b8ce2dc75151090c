"""What `clean` takes for a dead run's, and the range of ports."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.backends import local
from harness.backends.agent.supervisor import scratch
from harness.backends.host.ports import free_block
from harness.core.errors import UsageError


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "parents", lambda: [str(tmp_path)])
    return Path(scratch.create())


def test_only_a_dead_owners_folder_is_abandoned(folder, tmp_path):
    assert local.abandoned_folders() == []
    space, pid, _ = scratch.own_identity().split()
    for owner in ("", "not ours", f"another-boot {pid} 1"):
        (folder / scratch.OWNER).write_text(owner)
        assert local.abandoned_folders() == []
    (folder / scratch.OWNER).write_text(f"{space} {pid} 1")  # its pid has been used again
    (tmp_path / "vllm-harness-1-link").symlink_to(folder)
    (tmp_path / "vllm-harness-2-unmarked").mkdir()
    assert local.abandoned_folders() == [folder]
    if os.geteuid() == 0:
        os.chown(folder, 12345, 12345)
        assert local.abandoned_folders() == []


@pytest.mark.parametrize("is_the_same_process", [True, False])
def test_a_listed_pid_is_ended_only_if_it_is_the_same_process(folder, sleeper, is_the_same_process):
    if is_the_same_process:
        scratch.note_descendant(str(folder), sleeper.pid)
    else:
        (folder / scratch.FAMILY).write_text(f"{sleeper.pid} 1\nhalf a li")
    assert local.remove(folder) == [sleeper.pid] * is_the_same_process
    assert (sleeper.poll() is not None, folder.exists()) == (is_the_same_process, False)


def test_ports_come_from_the_range_that_is_named(monkeypatch):
    monkeypatch.setenv("VLLM_HARNESS_PORTS", "9001-9040")
    assert {free_block() for _ in range(40)} <= {9008, 9024}


@pytest.mark.parametrize("text", ["9000", "80-999", "9000-9005", "9000-70000", "9100-9000"])
def test_a_wrong_range_of_ports_is_named(monkeypatch, text):
    monkeypatch.setenv("VLLM_HARNESS_PORTS", text)
    with pytest.raises(UsageError, match=f"VLLM_HARNESS_PORTS is '{text}'"):
        free_block()
