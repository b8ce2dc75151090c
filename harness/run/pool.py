"""Several cases at once, each in a process of its own."""

from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from harness.analysis.reports.attempt import Attempt
from harness.run.children import cause_of_death, start_child, stop_children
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
                        session.record_dead_case(cases[job.number], cause_of_death(process))
                show_new()
    except BaseException as stop:
        stop_children(running, stop)
        session.results.refresh()
        raise


def _start(session: Session, case: Case) -> BaseProcess:
    return start_child(case.id, lambda: list(session.for_another_process().repeat(case)))
