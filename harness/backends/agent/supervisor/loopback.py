"""The one address on which servers listen."""

import socket

LOOPBACK = "127.0.0.1"


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
