"""This host's copy of the config and the tokenizer of a model that only the nodes have."""

import base64
from pathlib import Path, PurePath

from harness.backends.base import Runtime
from harness.core import cache, downloads
from harness.core.errors import MachineError
from harness.core.plan import NodeNeeds
from harness.core.waiting import Wait
from harness.targets.probe import json_printed

_SCRIPT = Path(__file__).with_name("remote_folder_script.py")


def copy_without_weights(runtime: Runtime, needs: NodeNeeds, folder: str) -> Path:
    """Copies a node's folder into the cache, with empty files in place of the weights."""
    from harness.targets.hub import WEIGHTS  # slow to import

    if downloads.is_dry_run():
        return Path(folder)
    with Wait(f"reading {folder} on a node"):
        script = f"{_SCRIPT.read_text()}\nmain({folder!r}, {list(WEIGHTS)!r})"
        files: dict[str, str] = json_printed(runtime.run_python(needs, script))
    if not files:
        raise MachineError(f"the model {folder} is neither on this host nor on the nodes")
    if any(PurePath(name).is_absolute() or ".." in PurePath(name).parts for name in files):
        raise MachineError(f"a node names files outside of {folder}")

    def write(copy: Path) -> None:
        for name, content in files.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(base64.b64decode(content))

    entry = cache.entry_path("models", f"remote-{cache.digest([folder, files])}")
    return cache.build_once(entry, write)
