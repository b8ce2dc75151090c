"""The driver and the compilers that vLLM would find here. This file also runs by itself."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
import sysconfig


def driver() -> dict[str, int]:
    """Describes the libcuda that loads here, which can be a forward-compatibility library."""
    try:
        library, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        if library.cuDriverGetVersion(ctypes.byref(version)) != 0:
            return {}
        return {"driver_cuda": version.value, "cuda_init": library.cuInit(0)}
    except (OSError, AttributeError):
        return {}


def missing_tools(own: dict[str, str]) -> list[str]:
    """Names the compilers that Triton and FlashInfer would miss under the variables `own`."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    env = {**os.environ, "PATH": path, **own}

    def has(*programs: str) -> bool:
        return any(shutil.which(program, path=env["PATH"]) for program in programs)

    includes = [sysconfig.get_path("include", "posix_prefix")]
    includes += [f for name in ("CPATH", "C_INCLUDE_PATH") for f in env.get(name, "").split(":")]
    home = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    found = {
        "C compiler": has(env["CC"]) if "CC" in env else has("gcc", "clang"),
        "Python.h": any(os.path.isfile(f"{folder}/Python.h") for folder in includes if folder),
        "nvcc": has(f"{home}/bin/nvcc") if home else has("nvcc", "/usr/local/cuda/bin/nvcc"),
    }
    return [tool for tool, is_found in found.items() if not is_found]
