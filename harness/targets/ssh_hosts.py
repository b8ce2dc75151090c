"""Targets on SSH hosts. Each host's copy of the harness installs or pulls its own, by a recipe."""

from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, ConfigDict

from harness.backends.base import Runtime
from harness.backends.ssh.connection import NotInstalled
from harness.backends.ssh.hosts import first_that_answers, require_hosts
from harness.backends.ssh.runtime import UnreservedRuntime
from harness.core import downloads
from harness.core.errors import MachineError
from harness.core.target import Target
from harness.core.target_spec import Spec, SpecForm, parse_spec
from harness.scenario.settings import BUNDLED_FALLBACK, Settings
from harness.targets.nvidia_driver import Driver
from harness.targets.patch import Patch
from harness.targets.pins import Pins

_OF_A_TARGET = {
    *("additions", "dependencies_as_of", "base_image"),
    *("wheel_index", "image_repository", "cache_limit"),
}
_MOVING = (SpecForm.LATEST, SpecForm.NIGHTLY, SpecForm.IMAGE)
_CODE = """
import hashlib, importlib.util, pathlib, sys
sys.path[:] = filter(None, sys.path)
digest = hashlib.sha256()
for folder in importlib.util.find_spec("vllm").submodule_search_locations:
    for file in sorted(filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*.py"))):
        digest.update(bytes(file.relative_to(folder)) + b"\\0" + file.read_bytes())
print("\\n" + digest.hexdigest()[:12])
"""


class Recipe(BaseModel):
    """All that a host needs to know to get one vLLM."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    settings: dict[str, object]
    device: str
    vllm: str
    patches: list[Patch] = []
    may_replace_libcuda: bool = False
    expected: dict[str, str | None] | None = None  # the facts of what the first host made of it

    def require_same(self, target: Target) -> None:
        """The recording names one vLLM, and every node gets the same command."""
        own = _facts(target)
        first = self.expected or own
        for name in first | own:
            if own.get(name) != first.get(name):
                difference = f"{name} is {own.get(name)}, and not {first.get(name)}"
                raise MachineError(f"it differs from what the run began with: {difference}")


def _facts(target: Target) -> dict[str, str | None]:
    is_derived = target.additions or target.patches or target.mounts  # each host builds its own
    return {
        "vLLM": target.version,
        "its image": target.image_id and ("a derived one" if is_derived else target.image_id),
        "its Python": target.python,
        "its folder for sent files": target.files,
        **target.packages,
        "the digest of vLLM's Python files": target.code,
    }


def with_code(spec: Spec, target: Target, runtime: Runtime) -> Target:
    """Adds `code` to the user's own build, whose version stays the same when it is edited."""
    if spec.form not in (SpecForm.PYTHON, SpecForm.IMAGE):
        return target
    printed = runtime.run_python(target.node_needs(target.spec), _CODE)
    return replace(target, code=printed.split()[-1])


class SshInstaller:
    """Resolves a target on the first host that answers. Others follow as cases need them."""

    def __init__(self, settings: Settings, device: str) -> None:
        require_hosts(settings)
        self._settings, self._device = settings, device

    def install(self, spec: Spec, patches: list[Patch], driver: Driver) -> tuple[Target, Runtime]:
        name, pins = str(spec), Pins(self._settings)
        # Fixed now, so that a host which fetches it later gets the same.
        if spec.form in _MOVING and not downloads.is_dry_run():
            with suppress(MachineError):  # such as an image that each host builds for itself
                name = pins.agree(f"{spec} on SSH hosts", lambda: self.fixed_name(spec))
        recipe = self._recipe(name, patches, driver.is_replaced)
        try:
            with first_that_answers(self._settings) as connection:
                target = connection.target(recipe.model_dump_json())
        except NotInstalled:
            version = spec.value if spec.form is SpecForm.RELEASE else Target.UNKNOWN_VERSION
            expected = replace(Target.expected(version, "<on the hosts>"), files="<on the hosts>")
            raise downloads.NotInstalled(f"{spec}, on each host that lacks it", expected) from None
        if spec.form in (SpecForm.NIGHTLY, SpecForm.IMAGE):
            target = replace(target, spec=str(spec))
        recipe.expected = _facts(target)
        return replace(target, recipe=recipe.model_dump_json()), UnreservedRuntime(self._settings)

    def fixed_name(self, spec: Spec) -> str:
        with first_that_answers(self._settings) as connection:
            recipe = self._recipe(str(spec), [], False).model_dump_json()
            name = connection.call("fixed_name", recipe=recipe)
        return str(parse_spec(name, is_here=False))

    def runtime_for(self, target: Target) -> Runtime:
        return UnreservedRuntime(self._settings)

    def _recipe(self, vllm: str, patches: list[Patch], may_replace_libcuda: bool) -> Recipe:
        settings = self._settings
        keys = settings.model_dump(mode="json", by_alias=True, include=_OF_A_TARGET)
        # Without `vllm`, a host may fall back on a third party's build for the CPU.
        keys |= {"runtime": settings.ssh_runtime, "vllm": settings.vllm and vllm}
        if (fallback := settings.cpu_fallback) != BUNDLED_FALLBACK:
            keys["cpu-fallback"] = fallback and {"vllm": fallback.vllm, "sha256": fallback.sha256}
        return Recipe(
            settings=keys,
            device=self._device,
            vllm=vllm,
            patches=patches,
            may_replace_libcuda=may_replace_libcuda,
        )
