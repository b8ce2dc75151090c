"""The forked processes in which cases run side by side."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar, cast

from harness.core.errors import MachineError, UsageError
from harness.core.lifetime import end_with_parent
from harness.core.text import label_progress, signal_name
from harness.run.interrupts import signals_interrupt

_Result = TypeVar("_Result")


def start_child(label: str, work: Callable[[], object]) -> BaseProcess:
    """Starts a process that ends with this one, and puts `label` before its progress."""
    parent = os.getpid()

    def main() -> None:
        os.setpgid(0, 0)  # a signal reaches it once, from its parent
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        end_with_parent(signal.SIGTERM)
        label_progress(label)
        try:
            if os.getppid() == parent:
                work()
        except KeyboardInterrupt as interrupt:
            raise SystemExit(128 + getattr(interrupt, "number", signal.SIGINT)) from None

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    return process


def stop_children(children: Collection[BaseProcess], reason: BaseException) -> None:
    """Passes on the signal that stopped this process, and waits for their clean-up."""
    for process in children:
        if process.pid and process.is_alive():
            os.kill(process.pid, getattr(reason, "number", signal.SIGTERM))
    for process in children:
        while process.is_alive():
            with suppress(KeyboardInterrupt):  # their clean-up runs to its end
                process.join()


def cause_of_death(child: BaseProcess) -> str:
    code = child.exitcode or 0
    how = f"was ended by {signal_name(-code)}" if code < 0 else f"exited with {code}"
    return f"the harness's process for this case {how}"


def side_by_side(
    tasks: Sequence[tuple[str, Callable[[], _Result]]],
    on_result: Callable[[int, _Result | MachineError], None],
) -> None:
    """Runs each labelled task in a child, and reports its index and its result as it ends.

    A child that dies gives a MachineError. A task's UsageError stops them all, and is raised.
    """
    running: dict[Connection, tuple[int, BaseProcess]] = {}
    try:
        with signals_interrupt():
            for index, (label, task) in enumerate(tasks):
                reader, writer = multiprocessing.Pipe(duplex=False)
                with writer:
                    running[reader] = index, start_child(label, partial(_answer, task, writer))
            while running:
                for reader in cast("list[Connection]", wait(running)):
                    index, child = running[reader]
                    result = _result_of(child, reader)
                    del running[reader]
                    if isinstance(result, UsageError):
                        raise result
                    on_result(index, cast("_Result | MachineError", result))
    except BaseException as stop:
        stop_children([child for _, child in running.values()], stop)
        raise


def _answer(task: Callable[[], object], writer: Connection) -> None:
    try:
        writer.send(task())
    except UsageError as error:
        writer.send(UsageError(str(error)))


def _result_of(child: BaseProcess, reader: Connection) -> object:
    with reader:
        try:
            result = reader.recv()
        except (EOFError, OSError):
            result = None
    child.join()
    return result or MachineError(cause_of_death(child))
