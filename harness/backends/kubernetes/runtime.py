"""Nodes as the pods of a Job, reached through `kubectl exec`.

Commands, variables, files and secrets all go through its standard input, so none of them stands in
a pod's spec or in the API server's audit log.
"""

import asyncio
import json
import math
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypeVar

from harness.backends import sending
from harness.backends.base import SUPERVISOR_FOLDER, Channel, Evicted, supervisor_command
from harness.backends.kubernetes import kubectl
from harness.backends.kubernetes.job import Job, PartlyPlaced, Pod, created
from harness.backends.kubernetes.kubectl import Kubectl
from harness.backends.kubernetes.manifest import FILES, RECEIVED, RECEIVER, JobShape, job_manifest
from harness.backends.kubernetes.template import CONTAINER, read_template
from harness.backends.pipes import PipeChannel
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.scenario.settings import Settings

_Result = TypeVar("_Result")

_SCRIPT = SUPERVISOR_FOLDER.with_name("pod_script.py")
_FROM_INPUT = "import sys; exec(sys.stdin.buffer.read(int(sys.argv.pop())))"
_SCRIPT_PATIENCE = 900.0  # an archive may go through a slow line
_STATUS_LAG = 8.0
_SILENCE = 300.0  # longer than the harness is ever busy with anything else
_ITS_OWN_EXIT = "command terminated with exit code"
_FINISHED = b'{"kind": "finished"'
_ADVICE = f"what is over {sending.LIMIT} is not sent, so the pod template has to mount it"
_DEVICE_ADVICE = "a pod gets a device as a resource in the pod template, such as rdma/ib"


class Namespace:
    """Where pods can be had. As a runtime, it gives each script a pod without devices."""

    name = "kubernetes"

    def __init__(self, settings: Settings) -> None:
        self.kubectl, gpu_resource = Kubectl(settings), settings.kubernetes_gpu_resource
        self.template = read_template(settings.kubernetes_pod_template, gpu_resource)
        self.manifest = partial(job_manifest, self.template, gpu_resource=gpu_resource)

    @contextmanager
    def pods(
        self,
        needs: NodeNeeds,
        shape: JobShape | None = None,
        avoided: Collection[str] = (),
        pulls_anew: bool = False,
    ) -> Iterator["Pods"]:
        """Waits for a Job's pods, and holds them until the block ends."""
        while True:
            manifest = self.manifest(
                needs, shape or JobShape(), avoided=avoided, pulls_anew=pulls_anew
            )
            receivers = manifest["spec"]["template"]["spec"].get("initContainers", ())
            with ExitStack() as stack:
                pods = Pods(stack.enter_context(created(self.kubectl, manifest)), needs.image)
                try:
                    pods.wait(needs, any(one["name"] == RECEIVER for one in receivers))
                except PartlyPlaced as reason:
                    progress(f"{needs.name} gives its GPUs back and queues again, since {reason}")
                    continue
                yield pods
                return

    async def start(self, needs: NodeNeeds) -> Channel:
        raise MachineError(f"{needs.name} has no pod reserved")

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        needs = replace(needs, devices=())
        with self.pods(needs) as pods:
            return pods.run_python(needs, script)


class Pods:
    """The runtime of one Job. Its pods keep their GPUs from one launch to the next."""

    name = "kubernetes"

    def __init__(self, job: Job, image: str | None) -> None:
        self.job = job
        self._image = self._image_name = image
        self._recipe: str | None = None
        self._is_spoilt = False  # by a recipe that broke off, or by what a lost supervisor left
        self._has: set[object] = set()
        self._oom_kills: dict[str, int] = {}

    def wait(self, needs: NodeNeeds, has_receiver: bool) -> None:
        if has_receiver:
            self.job.wait_for(RECEIVER)
            self._send(replace(needs, read_only=(), devices=(), ulimits={}), RECEIVER)
        self.job.wait_for(CONTAINER)

    def prepare(self, needs: NodeNeeds) -> None:
        """Gives every pod the image, the patches, the files and the models of a node."""
        is_other = self._recipe not in (None, needs.recipe)
        if self._is_spoilt or is_other or needs.image != self._image:
            self._restart(needs.image or "")
        self._require_image(needs)
        recipe = json.loads(needs.recipe) if needs.recipe else {"sent": {}, "scripts": []}
        self._send(replace(needs, sent={**needs.sent, **recipe["sent"]}), CONTAINER)
        if needs.recipe != self._recipe:
            self._is_spoilt = True
            for script in recipe["scripts"]:
                # kubectl can exit with 0 when its connection breaks, so only an answer tells.
                run = partial(self.run, script=f"{script}\nprint('\\n0')", python=needs.python)
                for printed in self.in_each(run):
                    _last_number(printed)
            self._recipe, self._is_spoilt = needs.recipe, False
        self.fetch(needs)

    def fetch(self, needs: NodeNeeds) -> None:
        for place, snapshot in needs.fetched.items():
            if (key := (place, snapshot.files)) not in self._has:
                asked = (place, asdict(snapshot), f"{FILES}/hub", os.environ.get("HF_ENDPOINT"))
                script = _calling("fetch", *asked)
                with Wait(f"fetching {snapshot.name} in the cluster"):
                    self.in_each(
                        partial(self.run, script=script, python=needs.python, patience=math.inf)
                    )
                self._has.add(key)

    async def start(self, needs: NodeNeeds) -> Channel:
        try:
            await asyncio.to_thread(self.prepare, needs)
        except asyncio.CancelledError:
            self.job.cause = self.job.cause or "the launch was interrupted"  # which ends the thread
            raise
        pod, command = self._pod_of(needs), supervisor_command(needs.python, FILES)
        if needs.ulimits:
            limited = _calling("become", command, dict(needs.ulimits))
            command = [needs.python, "-ISc", limited]
        channel = _PodChannel(self.job, partial(self._explain, pod))
        await channel.open(self._exec(pod, command))
        return channel

    def run_python(self, needs: NodeNeeds, script: str) -> str:
        self.prepare(needs)
        return self.run(self._pod_of(needs), script, needs.python)

    def run(
        self,
        pod: Pod,
        script: str,
        python: str = "python3",
        given: bytes = b"",
        container: str = CONTAINER,
        patience: float = _SCRIPT_PATIENCE,
    ) -> str:
        """Runs a script in a pod, with `given` as its input, and returns what it prints."""
        text = script.encode()
        words = self._exec(pod, [python, "-c", _FROM_INPUT, str(len(text))], container)
        try:
            return kubectl.run(words, text + given, patience, self.job.require_in_use)
        except MachineError as error:
            cause, is_own, code = str(error).removeprefix("kubectl: ").partition(_ITS_OWN_EXIT)
            self.job.require_undisturbed(0 if code.strip() == "1" else _STATUS_LAG)
            cause = cause.rstrip("; ") or f"{python} exited with{code}" if is_own else cause
            raise MachineError(f"pod {pod.name}: {cause}") from error

    def in_each(self, work: Callable[[Pod], _Result]) -> list[_Result]:
        with ThreadPoolExecutor(len(self.job.pods)) as threads:
            futures = [threads.submit(work, pod) for pod in self.job.pods]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException as error:
                if not all(future.done() for future in futures):
                    self.job.cause = self.job.cause or str(error) or "interrupted"  # ends them
                raise
        return [future.result() for future in futures]

    def _require_image(self, needs: NodeNeeds) -> None:
        """An image that goes by its name can be another on each machine, and at any time."""
        if not needs.image_digest or "@" in (needs.image or ""):
            return
        for pod in self.job.pods:
            if (found := pod.image_id.rpartition("@")[2]) != needs.image_digest:
                raise MachineError(
                    f"node {pod.machine} has {needs.image} as {found}, but the run began with "
                    f"{needs.image_digest}; load the same image into every node, or use a registry"
                )

    def _send(self, needs: NodeNeeds, container: str) -> None:
        paths = {f"{FILES}/supervisor": str(SUPERVISOR_FOLDER), **needs.sent}
        paths = {place: path for place, path in paths.items() if place not in self._has}
        present = dict.fromkeys(needs.read_only, _ADVICE)
        present |= {device.rpartition(":")[2]: _DEVICE_ADVICE for device in needs.devices}
        checks = json.dumps([container, present, dict(needs.ulimits)])
        if not paths and checks in self._has:
            return
        asked = {"has_archive": bool(paths), "present": present, "ulimits": dict(needs.ulimits)}
        script = _calling("prepare", asked | {"signal": container == RECEIVER and RECEIVED})
        given = sending.archive(paths) if paths else b""
        with Wait("sending files to the pods"):
            printed = self.in_each(
                partial(self.run, script=script, given=given, container=container)
            )
        self._oom_kills = dict(zip(_names(self.job.pods), map(_last_number, printed), strict=True))
        self._has |= {*paths, checks}

    def _restart(self, image: str) -> None:
        self._is_spoilt = True
        # The kubelet restarts a container only for another name, which may mean the same image.
        head = self.job.pods[0]
        same = (head.image_id, head.image_id.replace("@", ":restarted@"))
        names = (image, *same) if image == self._image else (image,)
        name = next((name for name in names if name not in (head.image, self._image_name)), image)
        self.job.change_image(name)
        self._image, self._image_name, self._recipe, self._is_spoilt = image, name, None, False
        # What was sent stays, but the old container may have had the hub's cache.
        self._has = {one for one in self._has if isinstance(one, str) and one.startswith(FILES)}

    def _pod_of(self, needs: NodeNeeds) -> Pod:
        return next(pod for pod in self.job.pods if needs.host in (None, pod.host))

    def _exec(self, pod: Pod, command: Sequence[str], container: str = CONTAINER) -> list[str]:
        words = ("exec", "--stdin", "--quiet", f"--container={container}", pod.name, "--")
        return [*self.job.kubectl.words, *words, *command]

    def _explain(self, pod: Pod, has_finished: bool, errors: str) -> str:
        """Raises Evicted unless the pod and the connection lasted as long as the supervisor."""
        self._is_spoilt |= not has_finished
        self.job.require_undisturbed(0 if has_finished else _STATUS_LAG)
        if not (has_finished or _ITS_OWN_EXIT in errors):
            raise Evicted(f"the connection to pod {pod.name} broke: {kubectl.last_words(errors)}")
        before = self._oom_kills[pod.name]
        with suppress(MachineError):  # one more exec must not cost a whole launch its verdict
            self._oom_kills[pod.name] = _last_number(self.run(pod, _calling("report_oom_kills")))
        self.job.require_in_use()
        if self._oom_kills[pod.name] > before:
            cause = "ran out of memory, and lost a process; raise its limit in the pod template"
            raise Evicted(f"pod {pod.name} {cause}")
        return kubectl.last_words(errors)


class _PodChannel:
    """A supervisor's streams. Each end gives the other up when the connection falls silent."""

    def __init__(self, job: Job, explain: Callable[[bool, str], str]) -> None:
        self._job, self._explain = job, explain
        self._tail = b""

    async def open(self, command: list[str]) -> None:
        # kubectl can exit with 0 when its connection breaks, so only the last message tells.
        self._pipes = await PipeChannel.open(
            command, lambda _, errors: self._explain(self._has_finished, errors)
        )
        self._watching = asyncio.create_task(self._watch())

    @property
    def _has_finished(self) -> bool:
        return self._tail.rstrip(b"\n").rpartition(b"\n")[2].startswith(_FINISHED)

    async def _watch(self) -> None:
        ping = json.dumps({"kind": "ping", "patience": _SILENCE}).encode() + b"\n"
        while not self._job.cause:
            self.send(ping)
            await asyncio.sleep(2)
        self._pipes.cut()

    def send(self, data: bytes) -> None:
        self._pipes.send(data)

    def end_input(self) -> None:
        self._pipes.end_input()

    async def output(self) -> AsyncIterator[bytes]:
        async for data in self._pipes.output():
            self._tail = (self._tail + data[-4096:])[-4096:]
            yield data

    def saw_process(self, pid: int) -> None:
        """The end of the container ends all of its processes."""

    async def destroy(self) -> str:
        self._watching.cancel()
        return await self._pipes.destroy()


def _calling(function: str, *arguments: Any) -> str:
    return f"{_SCRIPT.read_text()}\n{function}(*{arguments!r})\n"


def _names(pods: list[Pod]) -> list[str]:
    return [pod.name for pod in pods]


def _last_number(printed: str) -> int:
    last = printed.strip().rpartition("\n")[2]
    if not last.isdecimal():
        raise Evicted("the connection to a pod broke before its answer")
    return int(last)
