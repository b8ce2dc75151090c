"""Ports that an earlier case has just left."""

import socket

import pytest

from harness.backends.host import ports
from harness.core.compat.versions import reuses_address
from harness.core.errors import MachineError


@pytest.fixture
def first(bench, monkeypatch):
    """Of the only block that is allowed."""
    first = ports.free_block()
    monkeypatch.setenv("VLLM_HARNESS_PORTS", f"{first}-{first + 15}")
    return first


def leave_in_time_wait(port):
    address = ("127.0.0.1", port)
    with socket.create_server(address) as server, socket.create_connection(address) as client:
        server.accept()[0].close()
        assert client.recv(1) == b""


def test_a_port_in_time_wait_is_free_as_a_last_resort(first):
    leave_in_time_wait(first)
    assert ports.free_block() == first
    with pytest.raises(MachineError, match="no 16 free ports"):
        ports.free_block({first})
    with socket.create_server(("127.0.0.1", first)), pytest.raises(MachineError, match="no 16"):
        ports.free_block()


def test_a_port_that_is_bound_and_not_yet_listening_is_taken(first):
    with socket.socket() as starting:
        starting.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        starting.bind(("127.0.0.1", first + 1))
        with pytest.raises(MachineError, match="no 16 free ports"):
            ports.free_block()


@pytest.mark.parametrize(("version", "waits"), [("0.6.3.post1", True), ("0.36.0", False)])
def test_only_a_vllm_that_could_not_bind_it_waits(first, monkeypatch, version, waits):
    leave_in_time_wait(first)
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        monkeypatch.setattr(ports.procfs, "ports_with_only_closed_connections", set)

    monkeypatch.setattr(ports.time, "sleep", pause)
    ports.outwait_closed_connections(first, reuses_address(version))
    assert bool(pauses) == waits
