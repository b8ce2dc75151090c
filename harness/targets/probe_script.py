"""Runs inside a target, and describes it without importing vLLM."""

import json
import os
import re
import shutil
import sys
import sysconfig
from importlib import metadata, util

_HEADER = re.compile(r"^(Name|Version): *(\S+)", re.MULTILINE)


def main() -> None:
    sys.path[:] = filter(None, sys.path)  # a `vllm` folder in the working folder is not installed
    packages = {}
    for distribution in reversed(list(metadata.distributions())):
        # Only the headers: parsing every package's README would take most of this script's time.
        text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        headers = dict(reversed(_HEADER.findall(text.partition("\n\n")[0])))
        if "Name" in headers and "Version" in headers:
            packages[headers["Name"].lower().replace("_", "-")] = headers["Version"]
    spec = util.find_spec("vllm")
    sources = [os.path.dirname(p) for p in spec.submodule_search_locations or []] if spec else []
    scripts = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    scripts += [os.path.dirname(sys.executable), "/usr/local/bin"]
    folders = [sys.prefix, sys.base_prefix, *sources, *sys.path]
    folders += [os.path.dirname(os.path.realpath(sys.executable))]
    if os.path.islink(sys.executable):
        folders += [os.path.dirname(os.readlink(sys.executable))]
    description = {
        "python": sys.executable,
        "executable": shutil.which("vllm", path=os.pathsep.join(scripts)),
        "packages": dict(sorted(packages.items())),
        "folders": [f for f in folders if os.path.isabs(f) and os.path.isdir(f)],
    }
    print("\n" + json.dumps(description))


if __name__ == "__main__":
    main()
