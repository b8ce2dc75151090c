"""Runs inside a target: reads, replaces and checks files of its vLLM, without importing it.

Files go by their names in the repository. Their content is in base64, and None if there is none.
"""

import base64
import contextlib
import glob
import hashlib
import json
import os
import sys
import sysconfig
from importlib import machinery, util

_PIN = """\
import sys
from importlib.machinery import PathFinder


class PatchedVllm:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [{root}]) if name == "vllm" else None


sys.meta_path.insert(0, PatchedVllm)
"""


def package_folder() -> str:
    sys.path[:] = filter(None, sys.path)  # a `vllm` folder in the working folder is not installed
    spec = util.find_spec("vllm")
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def read(names: "list[str]") -> object:
    package = package_folder()
    found = {name: _content(os.path.join(os.path.dirname(package), name)) for name in names}
    files = {k: None if v is None else base64.b64encode(v).decode() for k, v in found.items()}
    return {"package": package, "files": files}


def write(root: str, files: "dict[str, str | None]") -> None:
    # Removals come first, since a folder may take a file's place.
    for name, content in sorted(files.items(), key=lambda item: item[1] is not None):
        path = os.path.join(root, name)
        mode = os.stat(path).st_mode if os.path.isfile(path) else 0o644
        # Never written in place: the file may be a link to the original.
        for old in (path, *_bytecode_of(path)):
            with contextlib.suppress(FileNotFoundError):
                os.remove(old)
        if content is None:
            # Python would take an empty folder for a package.
            for folder in ("__pycache__", ""):
                with contextlib.suppress(OSError):
                    os.removedirs(os.path.join(os.path.dirname(path), folder))
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(base64.b64decode(content))
            os.chmod(path, mode)


def write_from(file_name: str) -> None:
    with open(file_name) as file:
        write_into_own(json.load(file))


def write_into_own(files: "dict[str, str | None]") -> None:
    root = os.path.dirname(package_folder())
    write(root, files)
    pin(sysconfig.get_path("purelib"), root)


def pin(site: str, root: "str | None" = None) -> None:
    """Makes `import vllm` find the patched copy.

    Ray and `python -m` put the working folder first, which may be a checkout of vLLM.
    """
    module = _PIN.format(root=repr(root) if root else "__file__.rpartition('/')[0]")
    os.makedirs(site, exist_ok=True)
    for suffix, text in ((".py", module), (".pth", "import _patched_vllm\n")):
        with open(os.path.join(site, "_patched_vllm" + suffix), "w") as file:
            file.write(text)


def faults(hashes: "dict[str, str | None]") -> "list[str]":
    """Returns the reasons why an import would not get the files with these hashes."""
    sys.dont_write_bytecode = True
    root, found = os.path.dirname(package_folder()), []
    for name, expected in hashes.items():
        path = os.path.join(root, name)
        content = _content(path)
        if expected != (None if content is None else hashlib.sha256(content).hexdigest()):
            found.append(f"its Python reads {path}, which is not as the patch has it")
        elif content is not None and name.endswith(".py"):
            try:
                code = compile(content, path, "exec", dont_inherit=True)
            except (SyntaxError, ValueError) as error:
                found.append(f"{name} is not valid Python: {error}")
                continue
            is_cached = os.path.exists(util.cache_from_source(path))
            loader = machinery.SourceFileLoader(name, path)
            # Code with a NaN among its constants does not equal itself.
            is_comparable = code == compile(content, path, "exec", dont_inherit=True)
            if is_cached and is_comparable and loader.get_code(name) != code:
                found.append(f"stale bytecode hides {path}")
    return found


def _bytecode_of(path: str) -> "list[str]":
    if not path.endswith(".py"):
        return []
    folder, name = os.path.split(glob.escape(path[: -len(".py")]))
    return [path + "c", *glob.glob(os.path.join(folder, "__pycache__", name + ".*.pyc"))]


def _content(path: str) -> "bytes | None":
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return file.read()
