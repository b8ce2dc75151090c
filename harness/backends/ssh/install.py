"""The shell scripts that put a copy of this harness on a host, and that start it there."""

import platform
import shlex
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from harness.backends import sending
from harness.core.cache import digest

ABSENT = b"vllm-harness is absent on "  # and then the machine's architecture
UNPACKING = b"vllm-harness is unpacking\n"

_PACKAGE = Path(__file__).parents[2]
_MAIN = "import sys; sys.path.insert(0, sys.argv[1]); from $module import main; main()"
_PLACES = """
root=${{VLLM_HARNESS_CACHE:-${{XDG_CACHE_HOME:-$HOME/.cache}}/vllm-harness}}/ssh
packages=$root/packages-{packages} source=$root/source-{source}
"""
_START = f"""
if [ -x "$packages/bin/python" ] && [ -d "$source" ]; then
    exec "$packages/bin/python" -I -c "{_MAIN}" "$source"
fi
echo "{ABSENT.decode()}$(uname -m) $([ -x "$packages/bin/python" ] && echo with-packages)"
"""
# Each folder gets its name only once it is whole, since hosts may share a home folder.
_INSTALL = f"""
set -e
mkdir -p "$root"
draft=$(mktemp -d "$root/draft-XXXXXX")
trap 'cd /; rm -rf "$draft"' EXIT
trap 'exit 1' HUP PIPE TERM
cd "$draft"
printf {shlex.quote(UNPACKING.decode())}
tar -xzf -
if [ ! -x "$packages/bin/python" ]; then
    if [ -x uv ]; then
        uv=./uv
    elif ! uv=$(command -v uv); then
        python3 -m pip install --quiet --target own uv
        uv=own/bin/uv
    fi
    "$uv" venv --quiet --relocatable --python '>=3.11' packages
    "$uv" pip install --quiet --python packages --no-deps -r requirements.txt
    [ -x "$packages/bin/python" ] || rm -rf "$packages"
    mv -T packages "$packages" || [ -x "$packages/bin/python" ]
fi
[ -d "$source" ] || mv -T source "$source" || [ -d "$source" ]
"""


def start_script(env: Mapping[str, str], module: str) -> bytes:
    return _script(env, f"module={module}{_START}")


def install_script(env: Mapping[str, str]) -> bytes:
    return _script(env, _INSTALL)


def _script(env: Mapping[str, str], body: str) -> bytes:
    """Gives input for `sh`, so that no secret is in a command line and the login shell is free.

    The braces make it read all of the script before it runs any, and no further.
    """
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    return f"{{\n{exports}{_places()}{body}exit\n}}\n".encode()


def archive(answer: str) -> bytes:
    """Packs what `install_script` reads. `answer` is what followed ABSENT."""
    architecture, *has_packages = answer.split()
    with NamedTemporaryFile("w") as listed:
        print(*requirements(), sep="\n", file=listed, flush=True)
        files = {"source/harness": str(_PACKAGE), "requirements.txt": listed.name}
        if architecture == platform.machine() and not has_packages:
            files["uv"] = find_uv_bin()
        return sending.archive(files)


@cache
def _places() -> str:
    source = sending.content_digest(_PACKAGE)
    return _PLACES.format(packages=digest(requirements()), source=source)


@cache
def requirements() -> list[str]:
    """Pins all that the harness depends on to the versions with which it runs here."""
    pinned: dict[str, str] = {}
    pending, seen = [Requirement("vllm-harness")], set()
    while pending:
        wanted = pending.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        installed = metadata.distribution(wanted.name)
        pinned[key[0]] = installed.version
        for needed in map(Requirement, installed.requires or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                pending.append(needed)
    del pinned["vllm-harness"]
    return [f"{name}=={version}" for name, version in sorted(pinned.items())]
