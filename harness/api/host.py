"""The process that runs cases for a program, and the program's end of the line to it.

Apart from the program, a case keeps its own signals and its own time: it is watched also while
the program stands in a debugger, and it ends when the program does.
"""

import os
import signal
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
from harness.scenario.cases import Case
from harness.scenario.settings import Settings


@dataclass(frozen=True)
class RunRequest:
    cases: list[Case]
    settings: Settings
    is_for_a_guest: bool = False
    shares_taken: int = 0  # by the program's other servers


class RunnerProcess:
    def __init__(self, order: RunRequest) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.main({theirs.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the program's to pass on
            )
        self._line.send(order)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """When this returns, nothing is left running."""
        if kind:
            self._process.terminate()
        self._process.wait()
        self._line.close()

    def hear(self) -> Any:
        try:
            message = self._line.recv()
        except (EOFError, OSError):
            raise MachineError(
                f"the harness's process ended with code {self._process.wait()}, and no verdict"
            ) from None
        if isinstance(message, Exception):
            raise message
        return message

    def let_go(self) -> None:
        with suppress(OSError):  # after a crash, the verdict is already waiting
            self._line.send(None)


def main(descriptor: int) -> None:
    line, has_left = Connection(descriptor), threading.Event()
    os.set_inheritable(descriptor, False)
    order = line.recv()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                line.recv()
                has_left.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    with suppress(KeyboardInterrupt, BrokenPipeError):
        try:
            line.send([_result(attempt) for attempt in _carry_out(order, line, has_left)])
        except UsageError as error:
            line.send(UsageError(str(error)))
        except (MachineError, OSError) as error:
            line.send(MachineError(str(error)))


def _carry_out(order: RunRequest, line: Connection, has_left: threading.Event) -> list[Attempt]:
    from harness.run.pool import run_all
    from harness.run.session import Session
    from harness.run.stages import ExternalClient

    session = Session(order.settings)
    if order.is_for_a_guest:
        queue = session.queue(order.cases)
        share = queue.waiting[0].share
        if order.shares_taken and order.shares_taken + share > queue.capacity:
            raise UsageError(
                f"{order.cases[0].id} would wait for ever for the devices of this program's "
                "other servers; end those first"
            )
        session.begin(order.cases)
        session.run(
            order.cases[0], ExternalClient(lambda at: line.send((at, share)), has_left.is_set)
        )
    else:
        session.begin(order.cases)
        run_all(session, order.cases, None, lambda _: None)
    session.results.end()
    return session.results.in_order


def _result(attempt: Attempt) -> Result:
    return result_of(attempt.verdict, describe(attempt), attempt.case, attempt.folder)
