"""One Job from its creation to its deletion, and the wait for its pods.

The Job's deadline is always two minutes away, and the harness keeps moving it. So no wait or case
is too long for it, and the Job of a harness that is gone ends by itself.
"""

import json
import math
import random
import subprocess
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from harness.backends.base import Evicted
from harness.backends.kubernetes import states
from harness.backends.kubernetes.kubectl import Kubectl, Object
from harness.backends.kubernetes.manifest import JOB_LABEL, LEASE, OURS, renewed_now
from harness.backends.kubernetes.states import name_of
from harness.backends.kubernetes.template import CONTAINER
from harness.core.errors import MachineError
from harness.core.text import duration, progress
from harness.core.waiting import Wait

OF_THE_HARNESS = ",".join(map("=".join, OURS.items()))

_BETWEEN_RENEWALS = 10.0
_SLOWEST_POLL = 5.0
_BEFORE_EVENTS = 1.5  # seconds; most pods of an idle cluster start sooner
_PULL_PATIENCE = 90.0  # in which the kubelet tries three times more
_START_PATIENCE = 1800.0  # once a pod has its machine, and so its GPUs
_PART_PATIENCE = 300.0  # up to twice that, so that two Jobs do not give way together
_QUOTA_LAG = 2.0
_API_PAUSES = (1.0, 5.0, 15.0)
_DELETE_PATIENCE = 30.0
# It gets the end of its input when the harness ends in any way.
_AT_THE_END = "trap '' INT TERM HUP; read _; exec \"$@\""


class PartlyPlaced(MachineError):
    """Some of a Job's pods hold GPUs while the others wait, perhaps for those of a Job like it."""


class Pod(NamedTuple):
    """A pod whose container runs."""

    name: str
    machine: str
    address: str
    image: str  # as the spec has it
    image_id: str  # as the container runtime has it
    container_id: str

    @property
    def host(self) -> str:
        return f"{self.machine}/{self.name}"


class Job:
    """A Job that has been created. `cause` is set once it is of no more use."""

    def __init__(self, kubectl: Kubectl, manifest: Object) -> None:
        self.kubectl, self.name = kubectl, name_of(manifest)
        self.pods: list[Pod] = []  # by index
        self.cause: str | None = None
        self._size: int = manifest["spec"]["parallelism"]
        self._purpose: str = manifest["metadata"]["annotations"]["vllm-harness/for"]
        self._is_waiting = True
        self._started: tuple[str | None, float] = (None, time.time())

    def wait_for(self, container: str, old: Collection[str] = ()) -> None:
        """Waits until the container runs in every pod, under an id that is not among `old`."""
        began, shown, patience = time.monotonic(), "", _Patience(self)
        self._is_waiting = True
        with Wait(is_announced=True) as wait:
            while True:
                self.require_in_use()
                job, pods = self._look()
                pods.sort(key=name_of)
                late = [pod for pod in pods if not _has_started(pod, container, old)]
                cause = states.disturbance(job, pods, [pod.name for pod in self.pods])
                if not (cause or late) and len(pods) == self._size:
                    break
                waited = time.monotonic() - began
                events = self._events(late) if cause or waited > _BEFORE_EVENTS else []
                if cause or not job:
                    pulls = (states.failed_pull(pod, events) for pod in late)
                    raise next(filter(None, pulls), self._evicted(cause))
                reason = states.why_waiting(job, late[0] if late else None, events)
                patience.check(job, pods, late, events, reason)
                if reason and reason != shown:
                    progress(f"{self._purpose} waits as Job {self.name} ({(shown := reason)})")
                wait.update(f"waiting as Job {self.name}", reason)
                time.sleep(min(_SLOWEST_POLL, 0.2 + waited / 10))
        self.pods, self._is_waiting = [_described(pod, container) for pod in pods], False

    def change_image(self, image: str) -> None:
        """Has the kubelet start each pod's container anew. The pod keeps its GPUs and volumes."""
        self._is_waiting = True
        change = json.dumps({"spec": {"containers": [{"name": CONTAINER, "image": image}]}})
        try:
            for pod in self.pods:
                self.kubectl("patch", "pod", pod.name, f"--patch={change}")
        except MachineError:
            self.require_undisturbed()
            raise
        self.wait_for(CONTAINER, [pod.container_id for pod in self.pods])

    def require_in_use(self) -> None:
        """Raises what is known without asking the cluster."""
        if self.cause:
            raise Evicted(self.cause)

    def require_undisturbed(self, seconds: float = 0) -> None:
        """Asks the cluster, for so long, since a kubelet reports a container's end with a delay."""
        deadline = time.monotonic() + seconds
        while True:
            self.require_in_use()
            if cause := states.disturbance(*self._look(), [pod.name for pod in self.pods]):
                raise self._evicted(cause)
            if time.monotonic() >= deadline:
                return
            time.sleep(0.5)

    def keep_alive(self, released: threading.Event) -> None:
        """Moves the deadline, and notices a loss that breaks no connection, such as a node's."""
        renewed = time.monotonic()
        while not (released.wait(_BETWEEN_RENEWALS) or self.cause):
            try:
                self._renew()
                renewed = time.monotonic()
                if not self._is_waiting:
                    before, state = self.pods, self._state()
                    cause = states.disturbance(*state, [pod.name for pod in before])
                    if cause and not self._is_waiting and self.pods is before:
                        self._evicted(cause)
            except MachineError as error:
                if "NotFound" in str(error):
                    self._evicted("it was deleted")
                elif "Forbidden" in str(error) or time.monotonic() - renewed > LEASE:
                    self.cause = f"the deadline of Job {self.name} could not be moved: {error}"

    def has_neighbours(self) -> bool:
        """Whether other Jobs of a harness have pods here, whose end will free some quota."""
        selector = f"--selector={OF_THE_HARNESS},{JOB_LABEL}!={self.name}"
        return not all(map(states.has_ended, self.kubectl.items("pods", selector)))

    def _renew(self) -> None:
        seconds = math.ceil(time.time() - self._started[1]) + LEASE
        change = {
            "metadata": {"annotations": renewed_now()},
            "spec": {"activeDeadlineSeconds": seconds},
        }
        self.kubectl("patch", "job", self.name, "--type=merge", f"--patch={json.dumps(change)}")

    def _evicted(self, cause: str | None) -> Evicted:
        if cause and cause.endswith(("was evicted", "was deleted")):
            with suppress(MachineError):
                events = (e for pod in self.pods for e in self._events_of(pod.name))
                cause += f" ({said})" if (said := states.ending_in(list(events))) else ""
        self.cause = self.cause or f"Kubernetes ended Job {self.name}: {cause}"
        return Evicted(self.cause)

    def _look(self) -> tuple[Object | None, list[Object]]:
        for pause in _API_PAUSES:  # a busy API server turns requests away
            try:
                return self._state()
            except MachineError as error:
                if "Forbidden" in str(error):
                    raise
            time.sleep(pause)
        try:
            return self._state()
        except MachineError as error:
            self.cause = f"the connection to the cluster broke: {error}"
            raise Evicted(self.cause) from error

    def _state(self) -> tuple[Object | None, list[Object]]:
        found = self.kubectl.items("jobs,pods", f"--selector={JOB_LABEL}={self.name}")
        job = next((one for one in found if one["kind"] == "Job"), None)
        # The deadline counts from the start, which a queue puts off.
        if job and (start := job.get("status", {}).get("startTime")) != self._started[0]:
            self._started = start, time.time()
        return job, [one for one in found if one["kind"] == "Pod"]

    def _events(self, late: list[Object]) -> list[Object]:
        with suppress(MachineError):  # they only explain
            names = [self.name, *map(name_of, late)]
            return [event for name in names for event in self._events_of(name)]
        return []

    def _events_of(self, name: str) -> list[Object]:
        return self.kubectl.items("events", f"--field-selector=involvedObject.name={name}")


class _Patience:
    """Decides when a wait is in vain. That for a queue or for free GPUs never is."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._since: dict[str, float] = {}
        self._for_a_part = _PART_PATIENCE * random.uniform(1, 2)
        self._old_refusal: Object = {}

    def check(
        self, job: Object, pods: list[Object], late: list[Object], events: list[Object], reason: str
    ) -> None:
        name, size = self._job.name, job["spec"]["parallelism"]
        for pod in late:
            if cause := states.will_not_start(pod):
                raise MachineError(f"pod {name_of(pod)} does not start: {cause}")
        pull = next(filter(None, (states.failed_pull(pod, events) for pod in late)), None)
        if pull and (states.is_final(pull) or self._lasted("pull", True) > _PULL_PATIENCE):
            raise pull
        if not job["spec"].get("suspend") and len(pods) < size:
            self._check_refusal(states.refusal(events))
        placed = [pod for pod in pods if pod["spec"].get("nodeName")]
        if self._lasted("part", 0 < len(placed) < size) > self._for_a_part:
            raise PartlyPlaced(f"only {len(placed)} of the {size} pods of Job {name} have a place")
        if self._lasted("start", len(placed) == size) > _START_PATIENCE:
            cause = (
                f"have not started in {duration(_START_PATIENCE)}: {reason or 'no reason given'}"
            )
            raise MachineError(f"the pods of Job {name} {cause}")

    def _check_refusal(self, refusal: Object) -> None:
        """A quota that other cases have used up is waited for. Then only a new refusal counts."""
        if not refusal:
            return
        cause = refusal["message"].rpartition("Error creating: ")[2]
        if "exceeded quota" in cause:
            if self._lasted("alone", not self._job.has_neighbours()) < _QUOTA_LAG:
                self._old_refusal = refusal
            if refusal == self._old_refusal:
                return
        elif "status unknown for quota" in cause:  # until its controller has counted
            return
        raise MachineError(f"Kubernetes refuses the pods of Job {self._job.name}: {cause}")

    def _lasted(self, state: str, holds: bool) -> float:
        if not holds:
            self._since.pop(state, None)
            return 0.0
        return time.monotonic() - self._since.setdefault(state, time.monotonic())


def _has_started(pod: Object, container: str, old: Collection[str]) -> bool:
    is_new = states.status_of(pod, container).get("containerID") not in old
    return states.is_running(pod, container) and is_new and not states.is_leaving(pod)


def _described(pod: Object, container: str) -> Pod:
    status, spec = states.status_of(pod, container), pod["spec"]
    image, image_id = spec["containers"][0]["image"], status["imageID"].rpartition("://")[2]
    address = pod["status"]["podIP"]
    return Pod(name_of(pod), spec["nodeName"], address, image, image_id, status["containerID"])


def deletion(name: str) -> list[str]:
    """Returns kubectl's words that delete a Job, and wait until its pods are gone."""
    return ["delete", "job", name, "--cascade=foreground", "--ignore-not-found", "--timeout=50s"]


@contextmanager
def created(kubectl: Kubectl, manifest: Object) -> Iterator[Job]:
    """Creates a Job, which is deleted when the block ends or the harness dies."""
    job, released = Job(kubectl, manifest), threading.Event()
    renewing = threading.Thread(target=job.keep_alive, args=(released,), daemon=True)
    keeper = subprocess.Popen(
        ["/bin/sh", "-c", _AT_THE_END, "sh", *kubectl.words, *deletion(job.name)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert keeper.stdin
    try:
        kubectl("create", "--filename=-", given=manifest)
        renewing.start()
        yield job
    finally:
        released.set()
        keeper.stdin.close()
        with Wait("deleting the pods"), suppress(subprocess.TimeoutExpired):
            keeper.wait(_DELETE_PATIENCE)  # it goes on without us
