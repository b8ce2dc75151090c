"""What the API server's account of a Job, its pods and their events means for a case."""

import re
from collections.abc import Sequence

from harness.backends.kubernetes.kubectl import Object
from harness.backends.kubernetes.template import CONTAINER
from harness.core.errors import MachineError, UnavailableError

_FAILED_PULL = ("ErrImagePull", "ImagePullBackOff")
_WILL_NOT_START = (
    *("InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError"),
    *("CreateContainerError", "RunContainerError"),
)
_NO_SUCH_IMAGE = re.compile(r"manifest unknown|no match for platform|no image found|: not found")
_DENIED = re.compile(r"(?i)unauthorized|denied|no basic auth|authentication required|forbidden")
_ENDINGS = ("Preempted", "Evicted", "TaintManagerEviction", "NodeNotReady")
_REFUSED = re.compile(r"is forbidden|denied the request|denied request|is invalid")
_TOO_LATE = "it reached its deadline, since the harness was stopped or cut off from the cluster"


def name_of(one: Object) -> str:
    return str(one["metadata"]["name"])


def status_of(pod: Object, container: str) -> Object:
    return next((one for one in _containers(pod) if one["name"] == container), {})


def is_running(pod: Object, container: str) -> bool:
    return "running" in status_of(pod, container).get("state", {}) and "podIP" in pod["status"]


def is_leaving(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Failed", "Succeeded")


def disturbance(
    job: Object | None, pods: Sequence[Object], expected: Sequence[str] = ()
) -> str | None:
    """Returns why a Job has ended or has lost one of the `expected` pods, or None if neither."""
    if job is None or is_leaving(job):
        return "it was deleted"
    failure = _condition(job, "Failed", "True") or _condition(job, "FailureTarget", "True")
    if failure.get("reason") == "DeadlineExceeded":
        return _TOO_LATE
    if expected and job["spec"].get("suspend"):
        return "it was suspended, as when its queue pre-empts it"
    for pod in pods:
        if cause := _own_trouble(pod):
            return f"pod {name_of(pod)} {cause}"
    if failure.get("reason") == "PodFailurePolicy":
        evicted = re.search(r"/(\S+) has condition", failure["message"])
        return f"pod {evicted[1]} was evicted" if evicted else str(failure["message"])
    # Once one pod has failed, the Job deletes the others.
    lost = set(expected) - {name_of(pod) for pod in pods if not is_leaving(pod)}
    if len(lost) == 1:
        return f"pod {lost.pop()} was deleted"
    return "one of its pods was deleted" if lost or failure else None


def _own_trouble(pod: Object) -> str | None:
    status = pod["status"]
    if evicted := _condition(pod, "DisruptionTarget", "True"):
        return f"was evicted: {evicted.get('message') or evicted.get('reason')}"
    if status.get("phase") == "Failed" and status.get("reason"):
        return f"has failed ({status['reason']}): {status.get('message', '')}"
    for container in _containers(pod):
        end = container["state"].get("terminated", {})
        if end.get("reason") == "OOMKilled":
            return "ran out of memory; raise its limit in the pod template"
        is_vital = container["name"] == CONTAINER or has_ended(pod)
        if end.get("exitCode") and is_vital and not is_leaving(pod):
            cause = end.get("message") or f"exit code {end['exitCode']}"
            return f"has lost its container {container['name']}: {cause}"
    # For a silent node, the control plane withdraws Ready and leaves the rest as it was.
    is_silent = _condition(pod, "Ready", "False") and _condition(pod, "ContainersReady", "True")
    if is_silent and not (is_leaving(pod) or pod["spec"].get("readinessGates")):
        return f"is on the node {pod['spec']['nodeName']}, which no longer answers"
    return None


def ending_in(events: Sequence[Object]) -> str | None:
    """Returns what the events say about the end of a pod that may be gone by now."""
    found = _latest([event for event in events if event.get("reason") in _ENDINGS])
    return f"{found['reason']}: {found.get('message', '')}" if found else None


def failed_pull(pod: Object, events: Sequence[Object]) -> MachineError | None:
    """Returns the error of a pull that has failed, in the words of the container runtime."""
    image = pod["spec"]["containers"][0]["image"]
    reported = _latest([e for e in events if e.get("message", "").startswith("Failed to pull")])
    waiting = next((one for one in _waiting(pod) if one.get("reason") in _FAILED_PULL), {})
    # A container that was to be restarted with another image just stays as it ended.
    if not (waiting or (reported and image in reported["message"] and has_ended(pod))):
        return None
    cause = reported.get("message") or waiting.get("message", "")
    if _NO_SUCH_IMAGE.search(cause) and not _DENIED.search(cause) and image in cause:
        return UnavailableError(f"there is no image {image}")
    if _DENIED.search(cause):
        cause += "; check its name, and imagePullSecrets in the pod template"
    return MachineError(f"node {pod['spec']['nodeName']} could not pull an image: {cause}")


def is_final(pull: MachineError) -> bool:
    """Whether the kubelet's further tries cannot help."""
    return isinstance(pull, UnavailableError) or bool(_DENIED.search(str(pull)))


def will_not_start(pod: Object) -> str | None:
    stuck = next((one for one in _waiting(pod) if one.get("reason") in _WILL_NOT_START), None)
    return f"{stuck['reason']}: {stuck.get('message', '')}" if stuck else None


def refusal(events: Sequence[Object]) -> Object:
    """Returns the last event in which the API server would not create a pod of the Job."""
    failed = (event for event in events if event.get("reason") == "FailedCreate")
    return _latest([event for event in failed if _REFUSED.search(event.get("message", ""))])


def why_waiting(job: Object, pod: Object | None, events: Sequence[Object]) -> str:
    """Returns the reason of the queue, the scheduler or the kubelet, if any has given one."""
    if job["spec"].get("suspend"):
        return "its queue has not admitted it"
    if unplaced := _condition(pod or {}, "PodScheduled", "False"):
        return str(unplaced.get("message") or unplaced.get("reason")).partition(" preemption: ")[0]
    telling = [e for e in events if e.get("type") == "Warning" or e.get("reason") == "Pulling"]
    message = _latest(telling).get("message", "")
    return re.sub(r'.*Error creating: pods "[^"]*" is forbidden: ', "", message)


def _containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def _waiting(pod: Object) -> list[Object]:
    return [one["state"]["waiting"] for one in _containers(pod) if "waiting" in one["state"]]


def _condition(one: Object, kind: str, status: str) -> Object:
    conditions = one.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def _latest(events: Sequence[Object]) -> Object:
    def when(event: Object) -> str:
        return str(event.get("lastTimestamp") or event.get("eventTime") or "")

    return max(reversed(events), key=when, default={})
