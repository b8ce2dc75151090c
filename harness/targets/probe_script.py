"""Runs inside a target, and describes it without importing vLLM."""

import glob
import json
import os
import re
import shutil
import sys
import sysconfig
from importlib import metadata, util

_HEADER = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)
# A flag is either spelt out, or made from a field of a class.
_FLAG = re.compile(r"""["']--([a-z][\w-]*)["']|^    ([a-z]\w*): """, re.MULTILINE)
_VLLM_ITSELF = re.compile(r"vllm(?:[-_]cpu)?")
_VARIABLE = re.compile(r"\b(VLLM_\w+)")
_TORCH_CUDA = re.compile(r"""^cuda\b.*= *["'](\d+\.\d+)""", re.MULTILINE)
_MAIN_CUDA = re.compile(r"""\bVLLM_MAIN_CUDA_VERSION: str = ["'](\d+\.\d+)""")


def main() -> None:
    sys.path[:] = filter(None, sys.path)  # a `vllm` folder in the working folder is not installed
    packages, plugins = {}, set()
    for distribution in reversed(list(metadata.distributions())):
        # Only the headers: parsing every package's README would take most of this script's time.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        headers = dict(reversed(_HEADER.findall(text.partition("\n\n")[0])))
        if "Name" in headers and "Version" in headers:
            packages[headers["Name"].lower().replace("_", "-")] = headers["Version"]
        entry_points = distribution.read_text("entry_points.txt") or ""
        if "[vllm." in entry_points and not _VLLM_ITSELF.fullmatch(headers.get("Name", "")):
            plugins.add(headers.get("Name", ""))
    spec = util.find_spec("vllm")
    sources = [os.path.dirname(p) for p in spec.submodule_search_locations or []] if spec else []
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    scripts += [os.path.dirname(sys.executable), "/usr/local/bin"]
    folders = [sys.prefix, sys.base_prefix, *sources, *sys.path]
    folders += [os.path.dirname(os.path.realpath(sys.executable))]
    if os.path.islink(sys.executable):
        folders += [os.path.dirname(os.readlink(sys.executable))]
    vocabulary = _vocabulary(os.path.join(sources[0], "vllm")) if sources else {}
    description = {
        "python": sys.executable,
        "python_version": sysconfig.get_python_version(),
        "executable": shutil.which("vllm", path=os.pathsep.join(scripts)),
        "packages": dict(sorted(packages.items())),
        "folders": [f for f in folders if os.path.isabs(f) and os.path.isdir(f)],
        "vocabulary": {**vocabulary, "plugins": sorted(plugins)},
        "cuda": _stated("torch", "version.py", _TORCH_CUDA),
        "main_cuda": _stated("vllm", "envs.py", _MAIN_CUDA),
    }
    print("\n" + json.dumps(description))


def _stated(package: str, name: str, pattern: "re.Pattern[str]") -> "str | None":
    """Searches one file of a package for a pattern, without importing the package."""
    spec = util.find_spec(package)
    for folder in spec.submodule_search_locations or [] if spec else []:
        if os.path.isfile(path := os.path.join(folder, name)):
            with open(path, encoding="utf-8", errors="replace") as file:
                found = pattern.search(file.read())
            return found[1] if found else None
    return None


def _vocabulary(package: str) -> "dict[str, list[str]]":
    """Reads vLLM's flags and variables from its source: `--help` is slow, and needs a GPU."""

    def text(*patterns: str) -> str:
        root, texts = glob.escape(package), []
        for pattern in patterns:
            for path in glob.glob(os.path.join(root, pattern), recursive=True):
                with open(path, encoding="utf-8", errors="replace") as file:
                    texts.append(file.read())
        return "\n".join(texts)

    def flags(source: str) -> "list[str]":
        return sorted({"".join(found).replace("_", "-") for found in _FLAG.findall(source)})

    front_end = text("entrypoints/**/cli_args.py")
    return {
        "engine_flags": flags(text("engine/arg_utils.py")),
        "server_flags": flags(front_end and front_end + text("entrypoints/cli/serve.py")),
        "variables": sorted(set(_VARIABLE.findall(text("envs.py")))),
    }


if __name__ == "__main__":
    main()
