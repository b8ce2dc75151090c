"""The child process that runs cases for the Python API, and the caller's connection to it.

In a process of its own, a case has its own signal handlers. It is watched even while the caller
is stopped in a debugger, and it ends when the caller does.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.terminal import describe
from harness.api.result import Result, result_of
from harness.core.errors import MachineError, UsageError
from harness.core.text import logger, shorten
from harness.scenario.cases import Case
from harness.scenario.settings import Settings

_LONGEST_MESSAGE = 10_000  # characters, which fit a packet however JSON escapes them
_PACKET_BYTES = 1 << 17


@dataclass(frozen=True)
class RunRequest:
    """The cases that the child process is to run, and their settings."""

    cases: list[Case]
    settings: Settings
    is_for_external_client: bool = False
    shares_taken: int = 0  # by the program's other servers


class RunnerProcess:
    """The caller's handle on the child process."""

    def __init__(self, request: RunRequest) -> None:
        self._connection, child_end = Pipe()
        # In packets, so that the records of cases that run at once cannot mix.
        log, child_log = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with child_end, child_log:
            descriptors = (child_end.fileno(), child_log.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.main{descriptors}"],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is the caller's to pass on
            )
        log.setblocking(True)  # whatever default timeout the caller has set
        self._log_reader = threading.Thread(target=_receive_log, args=[log], daemon=True)
        self._log_reader.start()
        self._connection.send((request, logger.getEffectiveLevel(), bool(logger.handlers)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Waits for the child, so that nothing is left running."""
        if kind:
            self._process.terminate()
        self._process.wait()
        self._connection.close()
        self._log_reader.join(timeout=5)

    def receive(self) -> Any:
        """Returns the child's next message, or raises the error that it sent."""
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise MachineError(
                f"the harness's process ended with code {self._process.wait()}, and no verdict"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    def release_server(self) -> None:
        """Tells the child that the caller has finished with the server."""
        with suppress(OSError):  # after a crash, the verdict is already waiting
            self._connection.send(None)


class _LogSender(logging.Handler):
    """Sends the child's log records to the caller, whose logger has handlers for them."""

    def __init__(self, log: socket.socket) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        message = shorten(record.getMessage(), _LONGEST_MESSAGE)
        with suppress(OSError):  # the caller has gone, and the clean-up must go on
            self._log.send(json.dumps([record.levelno, message]).encode())


def _receive_log(log: socket.socket) -> None:
    with log:
        while packet := log.recv(_PACKET_BYTES):
            logger.log(*json.loads(packet))


def main(descriptor: int, log_descriptor: int) -> None:
    """Runs one request in the child, and sends back its results or its error."""
    connection, is_released = Connection(descriptor), threading.Event()
    os.set_inheritable(descriptor, False)
    os.set_inheritable(log_descriptor, False)
    request, log_level, has_handlers = connection.recv()
    logger.setLevel(log_level)
    if has_handlers:
        logger.addHandler(_LogSender(socket.socket(fileno=log_descriptor)))

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                connection.recv()
                is_released.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            connection.send(
                [_result(attempt) for attempt in _run(request, connection, is_released)]
            )
        except UsageError as error:
            connection.send(UsageError(str(error)))
        except (MachineError, OSError) as error:
            connection.send(MachineError(str(error)))


def _run(
    request: RunRequest, connection: Connection, is_released: threading.Event
) -> list[Attempt]:
    from harness.run.pool import run_all
    from harness.run.session import Session
    from harness.run.stages import ExternalClient

    session = Session(request.settings)
    if request.is_for_external_client:
        queue = session.queue(request.cases)
        share = queue.waiting[0].share
        if request.shares_taken and request.shares_taken + share > queue.capacity:
            raise UsageError(
                f"{request.cases[0].id} would wait for ever for the devices of this program's "
                "other servers; end those first"
            )
        session.begin(request.cases)
        session.run(
            request.cases[0],
            ExternalClient(lambda at: connection.send((at, share)), is_released.is_set),
        )
    else:
        session.begin(request.cases)
        run_all(session, request.cases, None, lambda _: None)
    session.results.end()
    return session.results.in_order


def _result(attempt: Attempt) -> Result:
    return result_of(attempt.verdict, describe(attempt), attempt.case, attempt.folder)
