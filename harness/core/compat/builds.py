"""What vLLM's builds need of a machine: a CUDA driver, kernels and compilers."""

import re
from collections.abc import Collection, Mapping

from harness.core.compat.versions import in_range

NEWEST_CUDA = "13"  # of `latest` and `nightly`
CUDA_12_VARIANT, LAST_WITH_CUDA_12 = "cu129", "0.32.0"
# With this set, vLLM loads NVIDIA's forward-compatibility libraries in place of the driver's.
COMPATIBILITY_VARIABLE = "VLLM_ENABLE_CUDA_COMPATIBILITY"
_FIRST_DRIVER = {"11": 450, "12": 525, "13": 580}

CUBIN, JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
_WITH_PRECOMPILED = ">=0.11.1"
_WITH_SEPARATE_DEEP_GEMM = ">=0.10.2,<0.20"  # later wheels contain it


def default_cuda(version: str) -> str:
    """Returns the major CUDA version of the wheel on PyPI and of the image without a suffix."""
    is_unnumbered = version.startswith("1.0.0.dev")  # as commits' wheels were, up to 0.11
    return "12" if is_unnumbered or in_range(version, "<0.20") else NEWEST_CUDA


def has_cuda_12_variant(release: str) -> bool:
    return in_range(release, f">=0.20,<={LAST_WITH_CUDA_12}")


def cuda_in(name: str) -> str | None:
    """Returns 12.9 for `cu129`, also at the end of a version. A default build names none."""
    found = re.search(r"(?:^|[+.])cu(\d\d)(\d)$", name)
    return f"{found[1]}.{found[2]}" if found else None


def variant_for(cuda: str) -> str:
    return f"cu{cuda.replace('.', '')}"


def cuda_of_number(number: int) -> str:
    """CUDA's own APIs give 12.8 as 12080."""
    return f"{number // 1000}.{number % 1000 // 10}"


def cuda_of_driver(version: str) -> str | None:
    """Returns the major CUDA version that a driver runs, or None if it may run newer ones."""
    branch = int(found[0]) if (found := re.match(r"\d+", version)) else 0
    if not branch or branch >= _FIRST_DRIVER[NEWEST_CUDA]:
        return None
    return max((cuda for cuda, first in _FIRST_DRIVER.items() if first <= branch), default="10")


def major(cuda: str) -> int:
    return int(cuda.partition(".")[0])


def runs(offered: str, built: str) -> bool:
    """Whether a driver runs a build. It runs every CUDA up to the end of its major version."""
    return major(offered) >= major(built)


def mismatch(offered: str, built: str, name: str = "the target") -> tuple[str, str]:
    """Returns the cause and the fix for a build that the driver does not run."""
    first = _FIRST_DRIVER.get(str(major(built)))
    upgrade = f"Upgrade the driver to {first} or later" if first else "Upgrade the driver"
    other = f"take a build for CUDA {major(offered)}"
    if major(offered) == 12:
        other += f", of which --vllm {LAST_WITH_CUDA_12} is the last"
    return (
        f"the driver supports CUDA {offered}, and {name} needs {built}",
        f"{upgrade}, or {other}.",
    )


def flashinfer_version(packages: Mapping[str, str]) -> str:
    return packages.get("flashinfer-python", "").partition("+")[0]


def missing_precompiled(version: str, packages: Mapping[str, str]) -> list[str]:
    """Lists the missing packages of FlashInfer's kernels. It ignores those of other versions."""
    required = flashinfer_version(packages)
    names = (CUBIN, JIT_CACHE) if required and in_range(version, _WITH_PRECOMPILED) else ()
    return [name for name in names if packages.get(name, "").partition("+")[0] != required]


def kernel_notes(version: str, packages: Mapping[str, str], tools: Collection[str]) -> list[str]:
    """How an environment's kernels differ from the image's. `tools` are the missing ones."""
    notes, missing = [], missing_precompiled(version, packages)
    if not flashinfer_version(packages):
        notes.append("kernels: no FlashInfer, which vLLM's image has")
    elif missing and CUBIN not in packages and "nvcc" in tools:
        notes.append(f"kernels: vLLM turns FlashInfer off, since it has neither {CUBIN} nor nvcc")
    elif missing:
        names = " and ".join(missing)
        notes.append(f"kernels: FlashInfer's are built on first use, without the image's {names}")
    if in_range(version, _WITH_SEPARATE_DEEP_GEMM) and "deep-gemm" not in packages:
        notes.append("kernels: no DeepGEMM, which vLLM's image has for FP8")
    return notes


def compiler_notes(tools: Collection[str]) -> list[str]:
    """Says which kernels cannot be built without the missing `tools`."""
    notes = []
    if for_triton := [tool for tool in tools if tool != "nvcc"]:
        notes.append(f"compiler: no {' and no '.join(for_triton)}, so Triton can build no kernel")
    if "nvcc" in tools:
        notes.append("compiler: no nvcc, so FlashInfer and DeepGEMM can build no kernel")
    return notes
