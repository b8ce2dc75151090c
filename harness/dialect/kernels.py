"""The kernels and compilers that vLLM's image has, and that its wheel does not bring."""

from collections.abc import Collection, Mapping

from harness.dialect.versions import in_range

CUBIN, JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
_WITH_PRECOMPILED = ">=0.11.1"
_WITH_SEPARATE_DEEP_GEMM = ">=0.10.2,<0.20"  # later wheels contain it


def flashinfer_version(packages: Mapping[str, str]) -> str:
    return packages.get("flashinfer-python", "").partition("+")[0]


def missing_precompiled(version: str, packages: Mapping[str, str]) -> list[str]:
    """Those of another version count as missing, since FlashInfer does not use them."""
    wanted = flashinfer_version(packages)
    names = (CUBIN, JIT_CACHE) if wanted and in_range(version, _WITH_PRECOMPILED) else ()
    return [name for name in names if packages.get(name, "").partition("+")[0] != wanted]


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
    """`tools` are the missing ones."""
    notes = []
    if for_triton := [tool for tool in tools if tool != "nvcc"]:
        notes.append(f"compiler: no {' and no '.join(for_triton)}, so Triton can build no kernel")
    if "nvcc" in tools:
        notes.append("compiler: no nvcc, so FlashInfer and DeepGEMM can build no kernel")
    return notes
