"""Environments that hold one of vLLM's own wheels, and which release `latest` is."""

import os
import platform
import re
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from pathlib import Path

from packaging.version import Version

from harness.backends.local import LocalRuntime
from harness.core import cache, downloads
from harness.core.compat.builds import cuda_in, major, variant_for
from harness.core.compat.versions import supports_python
from harness.core.errors import MachineError, UnavailableError
from harness.core.plan import NodeNeeds
from harness.core.recording.format import write_atomically
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm
from harness.core.text import progress
from harness.targets.dating import install_as_of, release_day
from harness.targets.probe import EnvironmentInfo, probe
from harness.targets.uv import run_uv


def environment(
    name: str, version: str, recipe: object, install: Callable[[Path], None], python: str = ""
) -> Path:
    """Returns the Python of a cached environment. `install` gets that of an empty one."""
    if not python:  # then `version` is vLLM's
        is_usable = supports_python(version, sys.version_info[:2])
        python = os.path.realpath(sys.executable) if is_usable else "3.12"
    key = cache.digest([recipe, python, platform.machine()])
    entry = cache.entry_path("environments", f"{name}-{version}-{key}")

    def build(folder: Path) -> None:
        progress(f"Installing {name} {version} into {entry}")
        run_uv("create an environment", "venv", "--relocatable", "--python", python, folder)
        install(folder / "bin/python")

    if not entry.exists():
        what = f"{name} {version} and its dependencies, into {entry}"
        downloads.before_installing(what, Target.expected(version, entry))
    cache.hold(entry)
    return cache.build_once(entry, build) / "bin/python"


def pip_install(python: Path, what: str, *arguments: str | Path) -> None:
    # Without bytecode, every one of vLLM's processes takes twice as long to start.
    run_uv(
        f"install {what}", "pip", "install", "--python", python, "--compile-bytecode", *arguments
    )


def newest_version(index: str | None = None, **variables: str) -> str:
    """Returns the newest vLLM on the package index, or on one of vLLM's own indexes."""
    with tempfile.TemporaryDirectory() as folder:
        requirements, pinned = Path(folder, "requirements.txt"), Path(folder, "pinned.txt")
        requirements.write_text("vllm\n")
        run_uv(
            f"find vLLM on {index.rpartition('@')[2] if index else 'the package index'}",
            *("pip", "compile", requirements, "--output-file", pinned, "--quiet", "--no-deps"),
            *("--no-header", "--no-annotate", "--refresh-package", "vllm", "--only-binary", "vllm"),
            *("--python", sys.executable, *(("--prerelease", "allow") if index else ())),
            only_index=index,
            **variables,
        )
        return pinned.read_text().strip().removeprefix("vllm==")


def official_environment(
    spec: Spec, device: str, wheel_index: str, day: date | None, variant: str | None = None
) -> Path:
    """Installs the wheel of a release, a commit or nightly once, and returns its Python.

    `day` is the date of its dependencies, in place of a release's own.
    """
    index, version = None, spec.value
    arguments = ["--only-binary", "vllm"]
    if spec.form is not SpecForm.RELEASE or device != "cuda" or variant:
        index = index_of(spec, device, wheel_index, variant)
        version = version_on(index, spec)
        arguments = ["--index", index, "--index-strategy", "first-index"]

    def install(python: Path) -> None:
        def add(*more: str) -> None:
            # The exact version, so that another index can never slip in another vLLM.
            pip_install(python, f"vLLM {spec}", f"vllm=={version}", *arguments, *more)

        def add_all(*torch: str) -> None:
            own = day or (release_day(spec.value) if spec.form is SpecForm.RELEASE else None)
            install_as_of(own, python, lambda dates: add(*torch, *dates))

        if device == "cpu":
            add_all("--torch-backend", "cpu")
        elif index:
            add("--no-deps")  # only the wheel itself says which CUDA it is for
            _add_with_matching_torch(python, add_all)
        else:
            add_all()
        if device == "cuda":
            _require_matching_torch(python)

    recipe = [index, str(day)]
    if index and device == "cuda":  # not one whose torch was chosen by the driver
        recipe.append("torch for the wheel's CUDA")
    return environment("vllm", version, recipe, install)


def index_of(spec: Spec, device: str, wheel_index: str, variant: str | None = None) -> str:
    """Returns the URL of vLLM's own wheel index for a build."""
    folder = "cpu" if device == "cpu" else variant
    return f"{wheel_index.rstrip('/')}/{spec}{f'/{folder}' if folder else ''}"


def _add_with_matching_torch(python: Path, add_all: Callable[..., None]) -> None:
    """Installs the torch for the wheel's CUDA. uv's `auto` would go by the driver's instead."""
    if built := _cuda_of_wheel(_describe(python)):
        try:
            add_all("--torch-backend", variant_for(built))
            return
        except UnavailableError as error:
            progress(f"  Trying the package index's torch, for want of one for {built} ({error})")
    add_all()


def _require_matching_torch(python: Path) -> None:
    """Refuses a torch for another major CUDA version, since the wheel loads torch's runtime."""
    found = _describe(python)
    if (built := _cuda_of_wheel(found)) and found.cuda and major(built) != major(found.cuda):
        raise UnavailableError(
            f"vLLM {found.version} is built for CUDA {built}, but the torch that was found for "
            f"it is for {found.cuda}; check UV_TORCH_BACKEND and the package index"
        )


def _describe(python: Path) -> EnvironmentInfo:
    return probe(LocalRuntime(), NodeNeeds("the new environment", str(python)))


def _cuda_of_wheel(found: EnvironmentInfo) -> str | None:
    return cuda_in(found.version) or found.main_cuda


def version_on(index: str, spec: Spec) -> str:
    """Returns the version of vLLM on an index. It is cached, except for nightly."""

    def look_up() -> str:
        require_reachable(f"{index}/vllm/")
        return newest_version(index)

    def remember(folder: Path) -> None:
        (folder / "version").write_text(look_up())

    if spec.form is SpecForm.NIGHTLY:
        return look_up()
    entry = cache.build_once(cache.entry_path("versions", cache.digest(index)), remember)
    return (entry / "version").read_text()


def nightly_commit(device: str, wheel_index: str) -> str:
    """Returns the commit that `nightly` is now. Its index links to that commit's own folder."""
    from harness.targets.index import wheel_urls  # slow to import

    nightly = Spec(SpecForm.NIGHTLY)
    index = index_of(nightly, device, wheel_index)
    version = Version(version_on(index, nightly))
    try:
        urls = wheel_urls(index, "vllm", version)
    except MachineError as error:  # uv may have a login or a certificate that this client lacks
        raise UnavailableError(str(error)) from error
    for url in urls:
        if found := re.search(r"/([0-9a-f]{40})/", url):
            return found[1]
    raise UnavailableError(f"the wheel index does not say which commit vLLM {version} is")


def require_reachable(url: str) -> None:
    """Fails at once where uv would retry for a long time."""
    if os.environ.get("UV_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise MachineError("UV_OFFLINE is set")
    if "@" in url:  # uv knows how to log in, and urllib does not
        return
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except urllib.error.HTTPError as error:
        if error.code in (403, 404):  # object stores answer 403 for what they do not have
            raise UnavailableError(f"there is no wheel at {url}") from error
    except (OSError, ValueError) as error:
        raise MachineError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from error


def latest_release(may_be_stale: bool) -> str:
    """Returns the newest release, or with `may_be_stale` the last answer if the index is down."""
    record = cache.entry_path("versions", "latest")
    can_do_without = may_be_stale and record.is_file()
    try:
        version = newest_version(UV_HTTP_RETRIES="1") if can_do_without else newest_version()
    except MachineError as error:
        if not can_do_without:
            raise
        version = record.read_text()
        progress(f"Using vLLM {version}, the latest when the index last answered ({error})")
        return version
    with suppress(OSError):  # a cache may be read-only
        record.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(record, version)
    return version
