"""FlashInfer's precompiled kernels, which vLLM's image has and `vllm download-kernels` installs.

That command exists only from 0.32, so the same two wheels are installed with uv. They go into a
copy of the environment, so that a download that failed is tried again by the next run.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.dialect import kernels
from harness.dialect.cuda_builds import variant_for
from harness.errors import MachineError, UnavailableError
from harness.targets import additions
from harness.targets.probe import Description
from harness.targets.wheels import pip_install, require_reachable
from harness.text import progress

_INDEX = "https://flashinfer.ai/whl"
_ONLY_WHEELS = ("--only-binary", ":all:")


def with_kernels(original: Description, added: Sequence[str]) -> Path | None:
    """The Python of the copy, or None if it needs none or they cannot be had.

    It is both or neither: with the cubins alone, vLLM turns FlashInfer on even without nvcc.
    """
    missing = kernels.missing_precompiled(original.version, original.packages)
    chosen = {canonicalize_name(Requirement(text).name) for text in added}  # --with outranks us
    missing = [name for name in missing if name not in chosen]
    if not (missing and (cuda := original.cuda)):
        return None
    version = kernels.flashinfer_version(original.packages)

    def build(folder: Path) -> None:
        variant = _variant_for(cuda)
        progress(f"Adding {' and '.join(missing)} {version} to vLLM {original.version}")
        python = additions.copy_into(folder, original)
        if kernels.JIT_CACHE in missing:
            wanted = f"{kernels.JIT_CACHE}=={version}+{variant}"
            pip_install(python, wanted, wanted, "--index", f"{_INDEX}/{variant}", *_ONLY_WHEELS)
        if kernels.CUBIN in missing:
            wanted = f"{kernels.CUBIN}=={version}"
            # The older ones are on the package index.
            either = ("--index", _INDEX, "--index-strategy", "unsafe-first-match", "--no-deps")
            pip_install(python, wanted, wanted, *either, *_ONLY_WHEELS)

    try:
        return additions.cached_copy(original, {"kernels": missing}, build)
    except MachineError as error:
        progress(f"Going on without FlashInfer's precompiled kernels ({error})")
        return None


def _variant_for(cuda: str) -> str:
    """FlashInfer builds for some minor versions, and takes the nearest below torch's."""
    major, minor = cuda.split(".")[:2]
    for lower in range(int(minor), -1, -1):
        variant = variant_for(f"{major}.{lower}")
        with suppress(UnavailableError):
            require_reachable(f"{_INDEX}/{variant}/{kernels.JIT_CACHE}/")
            return variant
    raise UnavailableError(f"{_INDEX} has none for CUDA {cuda}")
