"""After a kernel's fault: the dumps into the recording, with cuda-gdb's reading of them."""

import asyncio
import base64
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from harness.deploy.deployment import Deployment
from harness.evidence.instruments import has_dumps
from harness.kinds import OF_A_KERNEL
from harness.record.format import DUMPS, DumpFields, EventKind
from harness.record.writer import append
from harness.runtime.supervisor import dumps
from harness.text import progress

_WRITING_PATIENCE = 60.0
_MOST_READ = 2  # when all ranks fault, they do so in one kernel
_KEPT_FREE = 1 << 30


async def let_dumps_finish(deployment: Deployment) -> None:
    """The driver reports the fault before it writes the dump, and ends the process afterwards."""
    deadline = deployment.now() + _WRITING_PATIENCE
    while deployment.now() < deadline and not deployment.broken.is_set():
        faulted = (f.process for f in deployment.findings if "Detected an exception" in f.matched)
        if all(process.has_exited for process in faulted):
            return
        await asyncio.sleep(0.05)


async def collect_dumps(deployment: Deployment, has_xid: bool, limit: int) -> None:
    nodes = deployment.plan.nodes
    faulted = [found.process for found in deployment.findings if found.kind in OF_A_KERNEL]
    is_on = any(map(has_dumps, nodes))
    if not (faulted or has_xid or (is_on and deployment.has_fatal_error)):
        return
    answers = [await deployment.ask(node, "dumps") for node in range(len(nodes))]
    found = [
        cast(DumpFields, {"node": n, **dump})
        for n, a in enumerate(answers)
        for dump in a.get("dumps", [])
    ]
    order = [(process.node, process.pid) for process in faulted]
    order += [(dump["node"], dump["pid"]) for dump in found]
    found.sort(key=lambda dump: order.index((dump["node"], dump["pid"])))
    ours = dumps.find_debugger()
    for dump in found[:_MOST_READ]:
        progress("  reading a core dump")
        stem = (
            f"{DUMPS}/{deployment.roster.label(deployment.roster.get(dump['node'], dump['pid']))}"
        )
        file = deployment.recorder.folder / f"{stem}.nvcudmp"
        if dump["bytes"] <= limit and await _fetch(deployment, dump, file):
            limit, dump["file"] = limit - dump["bytes"], f"{stem}.nvcudmp"
        if theirs := answers[dump["node"]]["debugger"]:  # an image's own fits its CUDA
            answer = await deployment.ask(
                dump["node"], "debug", dumps.PATIENCE, debugger=theirs, pid=dump["pid"]
            )
            dump["output"] = answer.get("output") or answer.get("trouble")
        elif ours and "file" in dump:
            dump["output"] = await asyncio.to_thread(dumps.debug, ours, str(file), None)
        if output := dump.get("output"):
            deployment.recorder.write_text(f"{stem}.cuda-gdb.txt", output)
    has_debugger = bool(ours or any(answer.get("debugger") for answer in answers))
    deployment.record(EventKind.CORE_DUMPS, is_on=is_on, has_debugger=has_debugger, dumps=found)


async def _fetch(deployment: Deployment, dump: DumpFields, file: Path) -> bool:
    """Never the last of the disk, which the verdict needs."""
    offset = 0
    with suppress(OSError):
        file.parent.mkdir(exist_ok=True)
        has_room = shutil.disk_usage(file.parent).free > dump["bytes"] + _KEPT_FREE
        while has_room and offset < dump["bytes"]:
            answer = await deployment.ask(dump["node"], "dump", pid=dump["pid"], offset=offset)
            if not (data := base64.b64decode(answer.get("data", ""))):
                break
            append(file, data)
            offset += len(data)
    return _is_whole(file, dump["bytes"])


def _is_whole(file: Path, size: int) -> bool:
    """Else it is removed."""
    if file.exists() and file.stat().st_size != size:
        file.unlink()
    return file.exists()
