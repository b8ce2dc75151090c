"""The back end that runs each case as a Job on a Kubernetes cluster."""

import json
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ruamel.yaml import YAML

from harness.backends.agent.supervisor import scratch
from harness.backends.backend import (
    Backend,
    CaseNeeds,
    ContainerUse,
    Reservation,
)
from harness.backends.kubernetes import kubectl, states
from harness.backends.kubernetes.job import OF_THE_HARNESS, Pod, deletion
from harness.backends.kubernetes.kubectl import Object
from harness.backends.kubernetes.manifest import FILES, OWNER, RENEWED, JobShape
from harness.backends.kubernetes.runtime import Namespace, Pods
from harness.backends.kubernetes.template import shares_hub_cache, variables_of
from harness.backends.survey import (
    Report,
    allocation_from,
    placeholders,
    question,
    require_drivers,
    require_fitting_gpus,
)
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.plan import Allocation, NodeNeeds
from harness.core.text import counted
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.settings import Settings

ROLE = Path(__file__).with_name("role.yaml")
_ABANDONED = 900  # seconds without a renewal; two machines' clocks differ by less


class KubernetesBackend(Backend):
    """One namespace. The cluster does the scheduling, and the harness limits how many Jobs wait."""

    containers = ContainerUse.ONLY_IMAGES
    sends_files = True

    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings, device)
        if settings.share_compile_cache:
            fix = "set VLLM_CACHE_ROOT in the scenario's `env` to a volume of the pod template"
            raise UsageError(f"pods keep no compile cache, so there is none to share; {fix}")
        self._namespace = Namespace(settings)

    @classmethod
    def image_source(cls, settings: Settings) -> str:
        return "harness.targets.pod_images:PodImages"

    def capacity(self) -> int:
        """Counts GPUs, or pods on the CPU. A Role does not show how many the cluster has."""
        return self.settings.kubernetes_at_once

    def share(self, case: Case) -> int:
        shape = self.shape(case.scenario)
        return min(shape.pods * (shape.gpus_per_pod or 1), self.capacity())

    def shape(self, scenario: Scenario) -> JobShape:
        most = self.settings.kubernetes_gpus_per_node
        pods, ranks, gpus = self.spread(scenario, most)
        if gpus > most:
            cause = f"kubernetes-gpus-per-node is {most}"
            raise CannotRunHere(f"needs {gpus} GPUs in one pod, and {cause}")
        return JobShape(pods, ranks, gpus)

    @contextmanager
    def reserve(self, needs: CaseNeeds) -> Iterator[Reservation]:
        shape, own = self.shape(needs.case.scenario), needs.launches[0]
        if shape.gpus_per_pod:
            self._fill_hub_cache(needs)
        # The cluster chooses the GPUs, so one that has failed takes its machine out of the run.
        failed = {gpu.host.partition("/")[0] for gpu in self.quarantine.gpus.values() if gpu.host}
        with self._namespace.pods(own, shape, failed) as pods:
            pods.prepare(replace(own, fetched={}))
            reports = _survey(pods, needs, shape.gpus_per_pod)
            allocation = allocation_from(reports, shape.gpus_per_pod, pods.job.name)
            if allocation.gpus:
                require_drivers(reports, needs)
                fix = "select others in the pod template"
                require_fitting_gpus(needs, allocation, self.settings, fix)
            pods.fetch(own)
            allocation = replace(allocation, node_per_rank=self.settings.share_gpu)
            allocation = replace(allocation, pod_variables=variables_of(self._namespace.template))
            yield Reservation(replace(allocation, shares_container=True), pods)

    def preview(self, case: Case) -> tuple[Allocation, str | None]:
        """Only a running Job has pods, so placeholders stand for them."""
        allocation, shape = super().preview(case)[0], self.shape(case.scenario)
        allocation = placeholders(
            allocation, shape.pods, shape.gpus_per_pod, shape.ranks_per_pod + 1
        )
        words = [*self._namespace.kubectl.as_configured, "create", "--filename=-"]
        asked = f"a Job of {counted(shape.pods, 'pod')}"
        if shape.gpus_per_pod:
            asked += f", each with {self.settings.kubernetes_gpu_resource}: {shape.gpus_per_pod}"
        return replace(allocation, shares_container=True), f"{shlex.join(words)}  # {asked}"

    def examine(self) -> tuple[Literal["ok", "warning", "error"], str]:
        client, warnings = self._namespace.kubectl, list[str]()
        version = json.loads(client("version", "-ojson"))["serverVersion"]["gitVersion"]
        if lacking := list(self._lacking_permissions()):
            return "error", f"you may not {', '.join(lacking)}; {ROLE} grants that"
        shape = JobShape(2, 1, 1 if self.device == "cuda" else 0)
        manifest = self._namespace.manifest(NodeNeeds("doctor", "python3", "vllm"), shape)
        words = [*client.words, "create", "--filename=-", "--dry-run=server", "-ojson"]
        job = json.loads(
            kubectl.run(words, json.dumps(manifest).encode(), on_warning=warnings.append)
        )
        detail = f"{version}; the namespace {job['metadata']['namespace']} would take a Job"
        return ("warning", f"{detail}, but {'; '.join(warnings)}") if warnings else ("ok", detail)

    def clean(self) -> list[str]:
        client = self._namespace.kubectl
        jobs = client.items("jobs", f"--selector={OF_THE_HARNESS}")
        names = [states.name_of(job) for job in jobs if _is_abandoned(job)]
        for name in names:
            client(*deletion(name))
        return [f"Job {name}" for name in names]

    def _fill_hub_cache(self, needs: CaseNeeds) -> None:
        """Where pods share their cache, one without GPUs can do the download."""
        fetched = {place: one for launch in needs.launches for place, one in launch.fetched.items()}
        if fetched and shares_hub_cache(self._namespace.template):
            own = replace(needs.target.node_needs(needs.case.id), user=needs.launches[0].user)
            with self._namespace.pods(own) as pods:
                pods.fetch(replace(own, fetched=fetched))

    def _lacking_permissions(self) -> Iterator[str]:
        role = next(iter(YAML(typ="safe").load_all(ROLE.read_text())))
        for rule in role["rules"]:
            resource, _, below = rule["resources"][0].partition("/")
            for verb in rule["verbs"]:
                try:
                    self._namespace.kubectl(
                        "auth", "can-i", verb, resource, f"--subresource={below}"
                    )
                except MachineError:
                    yield f"{verb} {rule['resources'][0]}"


def _survey(pods: Pods, needs: CaseNeeds, gpus: int) -> list[Report]:
    """Asks each pod for its GPUs, free ports and compilers."""
    asked = question(needs, {pod.host: pod.address for pod in pods.job.pods}, bool(gpus))

    def ask(pod: Pod) -> Report:
        script = (
            f"import json, sys; sys.path.insert(0, {FILES!r}); from supervisor import survey; "
            f"print('\\n' + json.dumps(survey.describe({asked | {'name': pod.host}!r})))"
        )
        printed = pods.run(pod, script, needs.target.python)
        try:
            report: Report = json.loads(printed.strip().rpartition("\n")[2])
        except ValueError:
            raise MachineError(f"pod {pod.name} did not describe itself") from None
        # A privileged pod sees all of its machine's, and nothing says which are its own.
        if "gpus" in report and (shown := len(report["gpus"])) != gpus:
            cause = f"asked for {counted(gpus, 'whole GPU')}, and nvidia-smi shows it {shown}"
            raise MachineError(f"pod {pod.name} {cause}")
        return report | {"granted": None}

    return pods.in_each(ask)


def _is_abandoned(job: Object) -> bool:
    """A Job that a queue has suspended has no running deadline, and would wait for its turn."""
    notes = job["metadata"].get("annotations", {})
    if (has_ended := scratch.has_ended(notes.get(OWNER, ""))) is not None:
        return has_ended
    renewed = notes.get(RENEWED, "")
    is_stale = renewed.isdecimal() and time.time() - int(renewed) > _ABANDONED
    return is_stale and bool(job["spec"].get("suspend"))
