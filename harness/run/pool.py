"""Several cases at once, each in a process of its own."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from harness.analysis.reports.attempt import Attempt
from harness.core.lifetime import end_with_parent
from harness.core.text import label_progress, signal_name
from harness.run.interrupts import signals_interrupt
from harness.run.order import QueuedCase
from harness.run.session import Session
from harness.scenario.cases import Case


def run_all(
    session: Session, cases: Sequence[Case], most: int | None, show: Callable[[Attempt], None]
) -> None:
    """Runs the cases, at most `most` at once, and shows each attempt as it ends."""
    queue, shown = session.queue(cases), 0
    running: dict[BaseProcess, QueuedCase] = {}
    is_serial = most == 1 or sum(job.share > 0 for job in queue.waiting) < 2

    def show_new() -> None:
        nonlocal shown
        for attempt in session.results.refresh()[shown:]:
            shown += 1
            show(attempt)

    try:
        with signals_interrupt():
            while queue.waiting or running:
                while len(running) != most and (job := queue.take()):
                    case = cases[job.number]
                    if is_serial or not job.share or session.is_past_deadline:
                        for _ in session.repeat(case):
                            show_new()
                        queue.finish(job)
                    else:
                        session.resolve_targets(case)
                        running[_start(session, case)] = job
                if running:
                    wait([process.sentinel for process in running], timeout=1)
                for process in [process for process in running if not process.is_alive()]:
                    queue.finish(job := running.pop(process))
                    if process.exitcode:
                        session.record_dead_case(cases[job.number], _cause(process.exitcode))
                show_new()
    except BaseException as stop:
        _stop(running, getattr(stop, "number", signal.SIGTERM))
        session.results.refresh()
        raise


def _start(session: Session, case: Case) -> BaseProcess:
    parent = os.getpid()

    def work() -> None:
        os.setpgid(0, 0)  # a signal reaches it once, from its parent
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        end_with_parent(signal.SIGTERM)
        label_progress(case.id)
        try:
            if os.getppid() == parent:
                list(session.for_another_process().repeat(case))
        except KeyboardInterrupt as interrupt:
            raise SystemExit(128 + getattr(interrupt, "number", signal.SIGINT)) from None

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def _stop(running: dict[BaseProcess, QueuedCase], number: int) -> None:
    for process in running:
        if process.pid and process.is_alive():
            os.kill(process.pid, number)
    for process in running:
        while process.is_alive():
            with suppress(KeyboardInterrupt):  # their clean-up runs to its end
                process.join()


def _cause(code: int) -> str:
    how = f"was ended by {signal_name(-code)}" if code < 0 else f"exited with {code}"
    return f"the harness's process for this case {how}"
