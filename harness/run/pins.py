"""A run's targets, resolved once for all of its processes: `nightly` must not move under it."""

from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from harness import cache
from harness.errors import MachineError
from harness.record.format import write_atomically
from harness.runtime.base import Runtime
from harness.runtime.local import LocalRuntime
from harness.targets.nvidia_driver import DriverError
from harness.targets.target import Target

Resolved = tuple[Target, Runtime]
_PIN: TypeAdapter[Target | str] = TypeAdapter(Target | str)  # a text is why there is none


def resolve_once(folder: Path, name: object, resolve: Callable[[], Resolved]) -> Resolved:
    """`name` is JSON that tells this target from the run's others."""
    file = folder / f"target-{cache.digest(name)}.json"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            try:
                resolved = resolve()
            except DriverError:
                raise  # another scenario may bring its own libcuda
            except MachineError as error:
                write_atomically(file, _PIN.dump_json(str(error)).decode())
                raise
            write_atomically(file, _PIN.dump_json(resolved[0]).decode())
            return resolved
    if isinstance(target := _PIN.validate_json(file.read_bytes()), str):
        raise MachineError(target)
    if not target.image_id:
        return target, LocalRuntime()
    from harness.runtime import container, engine  # the SDK is slow to import

    return target, container.DockerRuntime(engine.connect())
