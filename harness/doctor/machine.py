"""What `doctor` sees without pulling, installing or submitting anything."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.analysis.checks.gpus import NO_DEBUGGER
from harness.backends.agent.supervisor import procfs, tools
from harness.backends.backend import (
    ContainerUse,
    find_backend,
)
from harness.backends.docker import engine
from harness.backends.docker.host_access import find_job, prove
from harness.backends.docker.job_container import own_container_id
from harness.backends.host import gpus
from harness.backends.host.lease_folder import lease_folder, lease_folder_on_host
from harness.backends.host.leases import Registry
from harness.backends.local import LocalRuntime
from harness.core.cache import cache_folder
from harness.core.compat.builds import (
    NEWEST_CUDA,
    compiler_notes,
    default_cuda,
    kernel_notes,
    mismatch,
    missing_precompiled,
)
from harness.core.errors import MachineError, UsageError
from harness.core.plan import NodeNeeds
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import counted
from harness.run.evidence.instruments import py_spy
from harness.run.placement import choose_device
from harness.scenario.catalogue import select_cases
from harness.scenario.project import Project
from harness.scenario.settings import Settings
from harness.targets.nvidia_driver import Driver, driver_for, variants_for
from harness.targets.probe import missing_tools, probe
from harness.targets.resolve import Resolver

Status = Literal["ok", "warning", "error"]
Answer = tuple[Status, str]

_GIB = 1 << 30
_FIXES = {
    "C compiler": "gcc",
    "Python.h": "Python's headers (python3-dev)",
    "nvcc": "the CUDA toolkit",
    "precompiled": "FlashInfer's kernels (`vllm download-kernels` from 0.32)",
}


@dataclass(frozen=True)
class DoctorLine:
    """One thing that `doctor` checked, and what it found."""

    name: str
    status: Status
    detail: str


def examine(project: Project, settings: Settings) -> Iterator[DoctorLine]:
    """Yields a line for each thing that a run with these settings relies on."""
    backend, device = find_backend(settings.runtime), choose_device(settings)
    spec = Resolver(settings, device).spec
    needs_engine = (
        spec.form is SpecForm.IMAGE or backend.container_use(settings) is ContainerUse.ALWAYS
    )
    questions: dict[str, Callable[[], Answer]] = {
        "device": lambda: _device(device),
        "docker": lambda: _docker(device, needs_engine),
        "leases": lambda: _leases(device),
        "target": lambda: _target(spec, driver_for(settings, device), settings),
        "kernels": lambda: _kernels(spec, settings),
        "tools": lambda: _tools(device),
        "scenarios": lambda: ("ok", counted(len(select_cases(project, [])), "valid case")),
        "results": lambda: _space(settings.results, 1, "for recordings"),
        "cache": lambda: _space(cache_folder(), 20, "for vLLM's environments"),
        "shm": lambda: _space(Path("/dev/shm"), 1, "for the local runtime's ranks"),
    }
    if device != "cuda" or backend.sends_files:
        del questions["kernels"]
    if not backend.is_this_host:
        of_the_host = ("device", "docker", "leases", "tools", "shm")
        questions = {name: ask for name, ask in questions.items() if name not in of_the_host}
    elif backend.containers_share_host:
        del questions["docker"], questions["shm"]
    if "docker" not in questions:
        questions = {str(settings.runtime): lambda: backend(settings, device).examine()} | questions
    for name, ask in questions.items():
        try:
            yield DoctorLine(name, *ask())
        except (MachineError, UsageError, OSError) as error:
            yield DoctorLine(name, "error", str(error))


def _device(device: str) -> Answer:
    if device == "cpu":
        cores = counted(len(os.sched_getaffinity(0)), "core")
        return "warning", f"the CPU ({cores}) stands in for a GPU; graph mode will be skipped"
    visible = gpus.visible_gpus()
    used = gpus.memory_used(visible)
    listed = ", ".join(f"{g.index}: {g.name} ({used[g.uuid] >> 20} MiB in use)" for g in visible)
    return "ok", f"driver {visible[0].driver}; {listed}"


def _docker(device: str, is_needed: bool) -> Answer:
    try:
        client = engine.connect()
        with engine.engine_errors("describe itself"):
            info = client.info()
    except MachineError as error:
        return "error" if is_needed else "warning", str(error)
    detail = f"engine {info['ServerVersion']}"
    has_toolkit = "nvidia" in info.get("Runtimes", {}) or shutil.which("nvidia-ctk")
    if device == "cuda" and not has_toolkit:
        return "warning", f"{detail}, but no sign of the NVIDIA Container Toolkit"
    return "ok", detail


def _leases(device: str) -> Answer:
    on_host, here = lease_folder_on_host(), lease_folder()
    with Registry(here).locked(), tempfile.TemporaryFile(dir=here):
        pass
    if not (found := find_job()):
        if own_container_id() and not on_host.is_mount():
            return "warning", f"{on_host} is this container's own; mount the host's, or its engine"
        return "ok", f"kept in {on_host}"
    folders = [next(p for p in (f, *f.parents) if p.exists()) for f in (cache_folder(), Path.cwd())]
    uuids = [gpu.uuid for gpu in gpus.visible_gpus()] if device == "cuda" else []
    proofs = prove(found[0], on_host, here, [f for f in folders if f != f.parent], uuids)
    if failed := [name for name, holds in proofs.items() if not holds]:
        return "error", f"a container beside this job's does not share its {', '.join(failed)}"
    shared = "paths, loopback, GPUs" if uuids else "paths, loopback"
    return "ok", f"a container beside this job's shares its {shared} and the host's {on_host}"


def _target(spec: Spec, driver: Driver, settings: Settings) -> Answer:
    if find_backend(settings.runtime).sends_files:
        return "ok", f"{spec}, which the first run looks for on the nodes"
    if spec.form is SpecForm.PYTHON:
        found = probe(LocalRuntime(), NodeNeeds(str(spec), spec.value))
        status, remark = _fit(found.cuda, str(spec), driver, bool(settings.base_image))
        return status, f"{spec} has vLLM {found.version}{remark}"
    fetched = f"{spec}, which the first run fetches unless it is cached"
    if spec.form in (SpecForm.IMAGE, SpecForm.COMMIT, SpecForm.PULL_REQUEST):
        if driver.runs(NEWEST_CUDA):
            return "ok", fetched
        return "warning", f"{fetched}; the run checks that CUDA {driver.cuda} is enough for it"
    in_image = bool(settings.base_image) or _takes_image(spec, settings)
    if variant := variants_for(spec, driver, in_image)[0]:
        return (
            "ok",
            f"{fetched}, as its {variant} build, since the driver is for CUDA {driver.cuda}",
        )
    built = default_cuda(spec.value) if spec.form is SpecForm.RELEASE else NEWEST_CUDA
    status, remark = _fit(built, f"vLLM {spec}", driver, in_image)
    return status, fetched + remark


def _fit(built: str | None, name: str, driver: Driver, in_image: bool) -> Answer:
    """Returns whether the driver runs a build for CUDA `built`, with a remark if only maybe."""
    if not (built and driver.cuda) or driver.runs(built):
        return "ok", ""
    driver.require(built, name, in_image)
    cause, fix = mismatch(driver.cuda, built, name)
    return "warning", f"; {cause}, so it runs only with CUDA's forward compatibility. {fix}"


def _takes_image(spec: Spec, settings: Settings) -> bool:
    containers = find_backend(settings.runtime).container_use(settings)
    if spec.form is SpecForm.PYTHON or containers is ContainerUse.NEVER:
        return False
    is_certain = spec.form is SpecForm.IMAGE or containers is ContainerUse.ONLY_IMAGES
    is_certain |= find_backend(settings.runtime).containers_share_host
    return is_certain or _docker("cpu", is_needed=False)[0] == "ok"


def _kernels(spec: Spec, settings: Settings) -> Answer:
    """Looks for compilers and kernels. It only warns, since a case may need none of them."""
    # Few commits have an image, so most come as wheels.
    if spec.form not in (SpecForm.COMMIT, SpecForm.PULL_REQUEST) and _takes_image(spec, settings):
        return "ok", "the image brings its kernels and compilers"
    # A wheel's environment is made from this Python, and gets FlashInfer's kernels with it.
    needs = NodeNeeds(str(spec), spec.value if spec.form is SpecForm.PYTHON else sys.executable)
    is_here = find_backend(settings.runtime).is_this_host and not settings.base_image
    missing = missing_tools(LocalRuntime(), needs, {}) if is_here else ()
    notes = compiler_notes(missing)
    if spec.form is SpecForm.PYTHON:
        found = probe(LocalRuntime(), needs)
        if not found.cuda:
            return "ok", "none are built, since the target has no torch for CUDA"
        notes = [*kernel_notes(found.version, found.packages, missing), *notes]
        missing += ("precompiled",) if missing_precompiled(found.version, found.packages) else ()
    if not notes:
        return "ok", "a C compiler, Python.h and nvcc" if is_here else "each case checks its node"
    fixes = [_FIXES[name] for name in missing]
    detail = "; ".join(note.partition(": ")[2] for note in notes)
    return "warning", f"{detail}. Install {', '.join(fixes)}" if fixes else detail


def _tools(device: str) -> Answer:
    if not shutil.which(py_spy()):
        return "warning", "a hang will have no stacks; `pip install py-spy` beside the harness"
    scope = procfs.read("/proc/sys/kernel/yama/ptrace_scope").strip()
    if scope == "3" or (scope in ("1", "2") and os.geteuid() != 0):
        return "warning", f"with kernel.yama.ptrace_scope={scope}, a local hang has no stacks"
    if device == "cuda" and not tools.find_debugger():
        return "warning", f"unless the target's image has it, {NO_DEBUGGER}"
    return "ok", "py-spy and cuda-gdb" if device == "cuda" else "py-spy"


def _space(folder: Path, advised_gib: int, purpose: str) -> Answer:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"x")
    except OSError as error:
        return "error", f"cannot write to {folder}: {error.strerror}"
    free = shutil.disk_usage(existing).free / _GIB
    if free < advised_gib:
        return "warning", f"{folder} has {free:.1f} GiB free; {advised_gib} GiB is wise {purpose}"
    return "ok", f"{folder} has {free:.0f} GiB free"
