"""The harness's copy on an SSH host. It does there what the local and docker runtimes do here.

It takes calls over one connection, and holds what they reserve until that ends.
"""

import base64
import io
import logging
import os
import shutil
import signal
import tarfile
import threading
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.backends import local, sending
from harness.backends.agent.supervisor import scratch, survey
from harness.backends.base import Runtime
from harness.backends.host import backend as this_host
from harness.backends.host import gpus, leftovers
from harness.backends.host.leases import Claim, Lease
from harness.backends.ssh import link
from harness.backends.ssh.connection import NEEDS, TARGET
from harness.backends.ssh.node import runtime_for
from harness.core import cache, downloads, errors
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.plan import Snapshot
from harness.core.target import Target
from harness.core.target_spec import parse_spec
from harness.core.text import logger, progress
from harness.run.environment import is_forwarded
from harness.run.interrupts import signals_interrupt
from harness.scenario.sections import Model
from harness.scenario.settings import Settings
from harness.targets.eviction import evictable, keep_under
from harness.targets.models import copy_or_link, folders_behind
from harness.targets.nvidia_driver import driver_for
from harness.targets.probe import missing_tools
from harness.targets.resolve import Resolver
from harness.targets.ssh_hosts import Recipe, with_code

_EXPECTED_ERRORS = (MachineError, UsageError, CannotRunHere, OSError)


def main() -> None:
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever a library prints is no answer
    os.write(answers, link.HELLO)
    interrupt = partial(signal.pthread_kill, threading.get_ident(), signal.SIGTERM)
    with suppress(KeyboardInterrupt), signals_interrupt():
        _serve(link.Link(0, answers, float(os.environ["VLLM_HARNESS_SILENCE"]), interrupt))
    # A lease that is still held ends as after a kill, so its GPUs wait for their memory.
    os._exit(0)


def _serve(harness: link.Link) -> None:
    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            harness.send({"progress": record.getMessage()})

    logger.addHandler(Forwarder())
    calls = _Calls()
    while request := harness.receive():
        try:
            harness.send({"result": getattr(calls, request.pop("call"))(**request)})
        except downloads.NotInstalled as missing:
            expected = TARGET.dump_python(_here(missing.expected), mode="json")
            harness.send({"missing": str(missing), "expected": expected})
        except _EXPECTED_ERRORS as error:
            kinds = (kind.__name__ for kind in type(error).__mro__)
            kind = next((name for name in kinds if hasattr(errors, name)), "")
            harness.send({"error": str(error), "kind": kind})


class _Calls:
    """What backends/ssh/connection.py can call. Arguments and results are JSON."""

    def __init__(self) -> None:
        self._resolved: dict[str, tuple[Target, Runtime]] = {}
        self._lease: Lease | None = None

    def ping(self) -> None:
        pass

    def describe(self, device: str) -> dict[str, Any]:
        from harness.backends.docker import engine  # the SDK is slow to import

        visible, docker = gpus.visible_gpus() if device == "cuda" else [], None
        with suppress(MachineError), engine.engine_errors("describe itself"):
            docker = engine.connect().version()["Version"]
        return {
            "identity": " ".join(survey.identity().values()),
            "address": os.environ["SSH_CONNECTION"].split()[2],
            "cores": len(os.sched_getaffinity(0)),
            "gpus": list(map(asdict, visible)),
            "idle": this_host.idle_count(visible),
            "docker": docker,
        }

    def fixed_name(self, recipe: str) -> str:
        return _resolver(Recipe.model_validate_json(recipe))[0].fixed_name()

    def resolve(self, recipe: str, is_dry_run: bool) -> Any:
        asked, before = Recipe.model_validate_json(recipe), evictable()
        resolver, settings = _resolver(asked)
        driver = replace(driver_for(settings, asked.device), is_replaced=asked.may_replace_libcuda)
        with downloads.only_noted() if is_dry_run else nullcontext():
            spec = parse_spec(asked.vllm)
            target, runtime = resolver.install(spec, asked.patches, driver)
        target = with_code(spec, target, runtime)
        self._resolved[recipe] = target, runtime
        asked.require_same(_here(target))
        if evictable() - before:
            keep_under(settings.cache_limit)
        return TARGET.dump_python(_here(target), mode="json")

    def lacking(self, places: list[str]) -> list[str]:
        return [place for place in places if not _held_entry(place).exists()]

    def unpack(self, place: str, archive: str) -> None:
        def write(folder: Path) -> None:
            with tarfile.open(fileobj=io.BytesIO(base64.b64decode(archive))) as packed:
                # It has only plain files, and comes from whoever can log in here anyway.
                packed.extraction_filter = lambda entry, _: entry
                packed.extractall(folder)
            (folder / "sent").rename(folder / Path(place).name)

        cache.build_once(_held_entry(place), write)

    def compare(self, path: str, marks: dict[str, str]) -> None:
        """Refuses this host's own copy of what was too large to send, if it is another."""
        for name, mark in marks.items():
            if (file := Path(path, name)).is_file() and sending.mark_of(file) != mark:
                cause = f"{path} is over {sending.LIMIT}, and so is not sent"
                raise MachineError(f"{file} differs from your machine's; {cause}")

    def complete(self, needs: dict[str, Any]) -> Any:
        """Fetches a node's models, and returns its needs with all that a container has to mount."""
        asked = NEEDS.validate_python(needs)
        for path in (*asked.read_only, *asked.placed.values()):
            if not os.path.exists(path):
                raise MachineError(f"there is no {path}, nor anything small enough to send there")
        paths = {*asked.sent}
        for path in asked.read_only:
            is_own = asked.recipe and path in self._resolved[asked.recipe][0].mounts
            paths |= {path} if is_own else set(map(str, folders_behind(Path(path))))
        for place, snapshot in asked.fetched.items():
            paths |= {place, _fetch(place, snapshot)}
        done = replace(asked, read_only=tuple(sorted(paths)), sent={}, fetched={}, recipe=None)
        return NEEDS.dump_python(done, mode="json")

    def run_python(self, needs: dict[str, Any], script: str) -> str:
        asked = NEEDS.validate_python(needs)
        return runtime_for(asked).run_python(asked, script)

    def lease(self, claim: dict[str, Any], device: str) -> dict[str, Any]:
        asked, cores = Claim.model_validate(claim), sorted(os.sched_getaffinity(0))
        visible = gpus.visible_gpus() if device == "cuda" else []
        fitting = [gpu for gpu in visible if gpu.uuid in asked.choices]
        if device == "cpu":
            asked.choices = list(this_host.by_name(cores))
        self._lease = this_host.lease_on(asked, fitting).__enter__()
        if device == "cpu":
            cores = [this_host.by_name(cores)[name] for name in asked.held]
        assert asked.port
        return {"held": asked.held, "cores": cores, "ports": [asked.port + n for n in range(3)]}

    def release(self) -> bool:
        """Returns whether other cases have run on this host meanwhile."""
        assert self._lease
        had_neighbours = self._lease.had_neighbours
        self._lease.__exit__()
        return had_neighbours

    def survey(self, asked: dict[str, Any], recipe: str) -> dict[str, Any]:
        (target, runtime), found = self._resolved[recipe], survey.describe(asked)
        if target.is_cuda_environment:
            needs = target.node_needs(target.spec)
            found["missing_tools"] = missing_tools(runtime, needs, asked["search_paths"])
        return found

    def node(self, needs: dict[str, Any], given: list[str]) -> dict[str, Any]:
        """Returns the job of the connection that is to carry a node under this one's lease."""
        shares_shm = not (needs["image"] or local.has_private_shm())
        # They would change the case without being on record. The hub's only say where it is.
        unset = sorted(n for n in os.environ if is_forwarded(n) and not n.startswith("HF_"))
        if lost := ", ".join(name for name in unset if name not in given):
            progress(f"Warning: vLLM does not get {lost} from the login; use ssh-env for that")
        holder = scratch.own_identity()
        return {"needs": needs, "holder": holder, "shares_shm": shares_shm, "unset": unset}

    def clean(self) -> list[str]:
        removed = leftovers.remove_abandoned()
        return [*removed.containers, *(f"process {n}" for n in removed.processes), *removed.folders]


def _resolver(recipe: Recipe) -> tuple[Resolver, Settings]:
    settings = Settings.model_validate(recipe.settings)
    return Resolver(settings, recipe.device), settings


def _here(target: Target) -> Target:
    return replace(target, files=str(cache.cache_folder() / "sent"))


def _held_entry(place: str) -> Path:
    entry = cache.entry_path("sent", Path(place).parent.name)
    if entry != Path(place).parent:
        fix = "give all hosts one VLLM_HARNESS_CACHE in ssh-env"
        raise MachineError(f"its cache is {cache.cache_folder()}, unlike the first host's; {fix}")
    entry.parent.mkdir(parents=True, exist_ok=True)
    entry.parent.chmod(0o700)  # any user may read the files within, since an image chooses its own
    cache.hold(entry)
    return entry


def _fetch(place: str, snapshot: Snapshot) -> str:
    """Links `place` to a model in this host's hub cache, and returns that cache."""
    from harness.targets import hub  # slow to import

    has_weights = any(name.endswith(hub.WEIGHTS) for name in snapshot.files)
    model = Model.model_construct(
        name=snapshot.name, revision=snapshot.commit, weights="real" if has_weights else "dummy"
    )
    config = next((name for name in snapshot.files if name.endswith("config.json")), "config.json")
    folder = hub.download(model, snapshot.token, None, config=config)
    if missing := [name for name in snapshot.files if not (folder / name).exists()]:
        raise MachineError(f"the hub is out of reach, and {folder} lacks {missing[0]}")
    if not all(Path(place, name).exists() for name in snapshot.files):  # the hub's cache has moved
        shutil.rmtree(_held_entry(place), ignore_errors=True)
    link_to = partial(shutil.copytree, folder, copy_function=copy_or_link)
    cache.build_once(_held_entry(place), lambda entry: link_to(entry / Path(place).name))
    return str(hub.hub_cache())
