"""The Job that holds a case's nodes: the user's pod template, with what the case needs added."""

import posixpath
import secrets
import time
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass

from harness.backends.agent.supervisor import scratch
from harness.backends.kubernetes.kubectl import Object
from harness.backends.kubernetes.template import mount_with
from harness.backends.sending import LIMIT
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds

FILES = "/.vllm-harness"  # an emptyDir, for all that is sent
RECEIVER = "vllm-harness-files"  # the init container, and the volume
RECEIVED = f"{FILES}/received"
OURS = {"app.kubernetes.io/managed-by": "vllm-harness"}
JOB_LABEL, OWNER, RENEWED = (f"vllm-harness/{key}" for key in ("job", "owner", "renewed"))
LEASE = 120  # seconds from each renewal to the Job's deadline

_TIME_TO_LIVE = 60  # in which a harness that lives reads why the Job has ended
# A container's first process: it reaps orphans, and has to ask for SIGTERM to get it.
_UNTIL = (
    "import fcntl, os, signal, sys, time\n"
    "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
    "signal.signal(signal.SIGTERM, lambda *_: os._exit(143))\n"
    "while not os.path.exists(sys.argv[1]): time.sleep(0.2)\n"
    "fcntl.flock(open(sys.argv[1]), fcntl.LOCK_SH)"
)
_NOT_TO_BE_MOVED = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}
_ORDINARY_RESOURCES = ("cpu", "memory", "ephemeral-storage")
_FOR_A_SCRIPT = {"cpu": "100m", "memory": "256Mi"}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


@dataclass(frozen=True)
class JobShape:
    """What a Job asks for. Without ranks its pod only runs scripts, and takes no device."""

    pods: int = 1
    ranks_per_pod: int = 0
    gpus_per_pod: int = 0


def job_manifest(
    template: Object,
    needs: NodeNeeds,
    shape: JobShape,
    gpu_resource: str,
    avoided: Collection[str] = (),
    pulls_anew: bool = False,
) -> Object:
    """Returns a Job whose pods only wait. vLLM's command and variables reach them through exec."""
    name, pod = f"vllm-harness-{secrets.token_hex(5)}", deepcopy(template)
    metadata, spec = pod["metadata"], pod["spec"]
    container = spec["containers"][0]
    metadata["labels"] |= OURS | {JOB_LABEL: name}
    metadata["annotations"] = _NOT_TO_BE_MOVED | metadata["annotations"]
    spec["restartPolicy"] = "Never"
    spec.setdefault("terminationGracePeriodSeconds", 10)
    spec.setdefault("automountServiceAccountToken", False)
    spec.setdefault("enableServiceLinks", False)  # a Service named vllm would set VLLM_PORT
    container |= {"image": needs.image, "command": ["python3", "-ISc", _UNTIL, ""]}
    if pulls_anew and container.get("imagePullPolicy") != "Never":
        container["imagePullPolicy"] = "Always"
    _add_resources(spec, shape, gpu_resource)
    _add_security(container, needs)
    _add_volumes(spec, template, needs)
    _add_placement(spec, name, shape, avoided)
    annotations = {"vllm-harness/for": needs.name, OWNER: scratch.own_identity()}
    on_eviction = {"type": "DisruptionTarget", "status": "True"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": name,
            "labels": metadata["labels"],  # a queue reads the Job's
            "annotations": template["metadata"]["annotations"] | annotations | renewed_now(),
        },
        "spec": {
            "completionMode": "Indexed",
            "completions": shape.pods,
            "parallelism": shape.pods,
            "backoffLimit": 0,
            # The Job then remembers an eviction, of whose pod nothing is left.
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onPodConditions": [on_eviction]}]
            },
            "activeDeadlineSeconds": LEASE,
            "ttlSecondsAfterFinished": _TIME_TO_LIVE,
            "template": pod,
        },
    }


def renewed_now() -> dict[str, str]:
    return {RENEWED: str(int(time.time()))}


def _add_resources(spec: Object, shape: JobShape, gpu_resource: str) -> None:
    container = spec["containers"][0]
    resources = container.setdefault("resources", {})
    if not shape.ranks_per_pod:
        spec.pop("resourceClaims", None)
        resources = container["resources"] = _for_a_script(resources)
    elif not any("cpu" in resources.get(key, {}) for key in ("requests", "limits")):
        # Without a request it would get next to no time on a busy machine.
        resources.setdefault("requests", {})["cpu"] = shape.ranks_per_pod + 1
    if shape.gpus_per_pod:
        resources.setdefault("limits", {})[gpu_resource] = shape.gpus_per_pod
    else:  # vLLM's images ask for all of a machine's GPUs
        container.setdefault("env", []).append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    # For a script too, since the template may select nothing but machines with GPUs.
    if shape.gpus_per_pod or not shape.ranks_per_pod:
        toleration = {"key": gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
        spec.setdefault("tolerations", []).append(toleration)


def _for_a_script(resources: Object) -> Object:
    """Keeps the template's limits, which a quota may insist on, but none of its devices."""
    limits, requests = (
        {
            name: value
            for name, value in resources.get(key, {}).items()
            if name in _ORDINARY_RESOURCES
        }
        for key in ("limits", "requests")
    )
    return {"limits": limits, "requests": requests | _FOR_A_SCRIPT}


def _add_security(container: Object, needs: NodeNeeds) -> None:
    security = container.setdefault("securityContext", {})
    if needs.capabilities:
        added = security.setdefault("capabilities", {}).setdefault("add", [])
        added += [name for name in needs.capabilities if name not in added]
    names = needs.user.split(":") if needs.user else ()
    for key, name in zip(("runAsUser", "runAsGroup"), names, strict=False):
        if not (name.isdecimal() or name == "root"):
            raise MachineError(f"Kubernetes takes a user only as a number, and not {needs.user}")
        security[key] = 0 if name == "root" else int(name)


def _add_volumes(spec: Object, template: Object, needs: NodeNeeds) -> None:
    container, volumes = spec["containers"][0], spec.setdefault("volumes", [])
    mounts, files = container.setdefault("volumeMounts", []), {"name": RECEIVER, "mountPath": FILES}
    volumes.append({"name": RECEIVER, "emptyDir": {}})
    mounts.append(files)
    if not mount_with(template, "/dev/shm"):
        size = {} if needs.has_host_ipc else {"sizeLimit": str(needs.shm_bytes)}
        volumes.append({"name": "vllm-harness-shm", "emptyDir": {"medium": "Memory", **size}})
        mounts.append({"name": "vllm-harness-shm", "mountPath": "/dev/shm"})
    for place, source in needs.placed.items():
        holder = files if source in needs.sent else mount_with(template, source)
        if holder and source != place:
            below = posixpath.relpath(source, holder["mountPath"])
            part = posixpath.normpath(posixpath.join(holder.get("subPath", ""), below))
            mounts[:] = [mount for mount in mounts if mount["mountPath"] != place]
            mounts.append({"name": holder["name"], "mountPath": place, "readOnly": True})
            mounts[-1] |= {} if part == "." else {"subPath": part}
        elif not mount_with(template, place):
            raise MachineError(
                f"the scenario mounts {source}, which is missing or over {LIMIT}, and so cannot be "
                f"sent; let the pod template mount a volume that has it, or one at {place}"
            )
    if any(source in needs.sent for source in needs.placed.values()):
        # A file has to be there before the container that mounts it starts.
        kept = ("image", "imagePullPolicy", "securityContext")
        receiver = {key: container[key] for key in kept if key in container} | {
            "name": RECEIVER,
            "command": ["python3", "-ISc", _UNTIL, RECEIVED],
            "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            "resources": _for_a_script(container["resources"]),
            "volumeMounts": [files],
        }
        spec.setdefault("initContainers", []).append(receiver)


def _add_placement(spec: Object, name: str, shape: JobShape, avoided: Collection[str]) -> None:
    if shape.pods > 1:  # between machines is what a case with several nodes is there to test
        term = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}}
        apart = spec.setdefault("affinity", {}).setdefault("podAntiAffinity", {})
        apart.setdefault("preferredDuringSchedulingIgnoredDuringExecution", []).append(
            {"weight": 100, "podAffinityTerm": term | {"topologyKey": "kubernetes.io/hostname"}}
        )
    if avoided:
        affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        for term in affinity.setdefault(_REQUIRED, {}).setdefault("nodeSelectorTerms", [{}]):
            term.setdefault("matchFields", []).extend(
                {"key": "metadata.name", "operator": "NotIn", "values": [machine]}
                for machine in sorted(avoided)
            )
