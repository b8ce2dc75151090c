"""xdist's scheduler for a run with scenarios: a case goes to a worker when its GPUs are due."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.run.order import Queue, QueuedCase
from harness.run.session import Session
from harness.scenario.cases import Case, load_cases

_Node = Any  # xdist's WorkerController


class CaseScheduler:
    """Sends ordinary tests first, each file or xdist_group to one worker, and then the cases.

    Every case is sent twice, and the worker skips the second. An xdist worker starts an item only
    once it has the next one or is told to shut down, and no hook or option changes that. Sending
    the next case early would tie it to a busy worker while its GPUs are free, and a worker that
    was shut down takes no further case.
    """

    def __init__(self, session: Session, usual: Any, collected: Path) -> None:
        self._session, self._usual, self._collected = session, usual, collected
        self._pending: dict[_Node, list[int]] = {}
        self._running: dict[_Node, QueuedCase] = {}
        self._ids: Sequence[str] = ()
        self._cases: dict[int, Case] = {}
        self._ordinary: list[int] = []
        self._queue: Queue | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    @property
    def nodes(self) -> list[_Node]:
        return list(self._pending) if self._queue else list(self._usual.nodes)

    @property
    def collection_is_completed(self) -> bool:
        return bool(self._queue or self._usual.collection_is_completed)

    @property
    def tests_finished(self) -> bool:
        if not self._queue:
            return bool(self._usual.tests_finished)
        return not (self._queue.waiting or self._ordinary)

    @property
    def has_pending(self) -> bool:
        if not self._queue:
            return bool(self._usual.has_pending)
        return not self.tests_finished or any(self._pending.values())

    def add_node(self, node: _Node) -> None:
        if not self._queue:
            self._usual.add_node(node)

    def add_node_collection(self, node: _Node, ids: Sequence[str], *rest: Any) -> None:
        if not self._queue:
            self._usual.add_node_collection(node, ids, *rest)
        self._ids = self._ids or ids
        if list(ids) == list(self._ids):
            self._pending[node] = []
        else:
            node.shutdown()
            raise RuntimeError("xdist's workers collected different tests; was a file changed?")

    def schedule(self) -> None:
        if not (self._queue or self._begin()):
            self._usual.schedule()
            return
        assert self._queue
        nodes = [node for node in self._pending if not node.shutting_down]
        groups: dict[str, list[int]] = {}
        while self._ordinary and nodes:
            index = self._ordinary.pop(0)
            file, _, name = self._ids[index].partition("::")
            groups.setdefault(name.rpartition("]")[2].partition("@")[2] or file, []).append(index)
        for group in groups.values():
            self._send(min(nodes, key=lambda node: len(self._pending[node])), group)
        for node in nodes:
            is_free = node not in self._running and len(self._pending[node]) < 2
            if is_free and (job := self._queue.take()):
                index = self._index_of(job)
                if job.share:
                    self._session.resolve_targets(self._cases[index])
                self._running[node] = job
                self._send(node, [index, index])

    def mark_test_complete(self, node: _Node, index: int, duration: float = 0) -> None:
        if not self._queue:
            self._usual.mark_test_complete(node, index, duration)
            return
        self._pending[node].remove(index)
        if node in self._running and index == self._index_of(self._running[node]):
            self._queue.finish(self._running.pop(node))
        self.schedule()

    def mark_test_pending(self, item: str) -> None:
        """Queues a crashed test again for a plugin that reruns it. A case is never rerun."""
        if not self._queue:
            self._usual.mark_test_pending(item)
        elif (index := self._ids.index(item)) not in self._cases:
            self._ordinary.append(index)

    def remove_node(self, node: _Node) -> str | None:
        """Forgets a worker, and returns the id of the test in which it died, if it did."""
        pending = self._pending.pop(node, [])
        if not self._queue:
            return self._usual.remove_node(node)  # type: ignore[no-any-return]
        ordinary = [index for index in pending if index not in self._cases]
        crashed = ordinary[0] if ordinary else None
        self._ordinary += ordinary[1:]
        if job := self._running.pop(node, None):
            self._queue.finish(job)
            if ordinary:
                self._queue.waiting.append(job)
            else:
                crashed = self._index_of(job)
                self._session.record_dead_case(
                    self._cases[crashed], "the xdist worker for this case died"
                )
        self.schedule()
        return None if crashed is None else self._ids[crashed]

    def _begin(self) -> bool:
        """Queues the selected cases. If there are none, the usual scheduler does all the work."""
        if not self._collected.exists():
            return False
        origins, in_all_shards = json.loads(self._collected.read_text())
        files = {file for file, _ in filter(None, origins)}
        known = {(file, case.id): case for file in files for case in load_cases(Path(file))}
        self._cases = {i: known[*origin] for i, origin in enumerate(origins) if origin}
        if self._cases:
            self._ordinary = [index for index, origin in enumerate(origins) if not origin]
            self._session.begin(cases := list(self._cases.values()), in_all_shards)
            self._queue = self._session.queue(cases)
        return bool(self._cases)

    def _index_of(self, job: QueuedCase) -> int:
        return list(self._cases)[job.number]

    def _send(self, node: _Node, indices: list[int]) -> None:
        self._pending[node] += indices
        node.send_runtest_some(indices)
