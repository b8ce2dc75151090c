"""Targets on SSH hosts. Each host's copy of the harness installs or pulls its own, by a recipe."""

from contextlib import suppress
from dataclasses import replace

from pydantic import BaseModel, ConfigDict

from harness.backends.base import Runtime
from harness.backends.ssh.connection import NotInstalled, connected
from harness.backends.ssh.hosts import require_hosts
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


class Recipe(BaseModel):
    """All that a host needs to know to get one vLLM."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    settings: dict[str, object]
    device: str
    vllm: str
    patches: list[Patch] = []
    may_replace_libcuda: bool = False


class SshInstaller:
    """Resolves a target on the first host that answers. Others follow as cases need them."""

    def __init__(self, settings: Settings, device: str) -> None:
        require_hosts(settings)
        self._settings, self._device = settings, device
        self._host: str | None = None

    def install(self, spec: Spec, patches: list[Patch], driver: Driver) -> tuple[Target, Runtime]:
        name, pins = str(spec), Pins(self._settings)
        # Fixed now, so that a host which fetches it later gets the same.
        if spec.form in _MOVING and not downloads.is_dry_run():
            with suppress(MachineError):  # such as an image that each host builds for itself
                name = pins.agree(f"{spec} on SSH hosts", lambda: self.fixed_name(spec))
        recipe = self._recipe(name, patches, driver.is_replaced)
        try:
            with connected(self._settings, host := self._first_host()) as connection:
                target = connection.target(recipe)
        except NotInstalled:
            version = spec.value if spec.form is SpecForm.RELEASE else Target.UNKNOWN_VERSION
            expected = replace(Target.expected(version, "<on the hosts>"), files="<on the hosts>")
            raise downloads.NotInstalled(f"{spec}, on each host that lacks it", expected) from None
        if spec.form in (SpecForm.NIGHTLY, SpecForm.IMAGE):
            target = replace(target, spec=str(spec))
        return replace(target, recipe=recipe), UnreservedRuntime(self._settings, host)

    def fixed_name(self, spec: Spec) -> str:
        with connected(self._settings, self._first_host()) as connection:
            name = connection.call("fixed_name", recipe=self._recipe(str(spec), [], False))
        return str(parse_spec(name, is_here=False))

    def runtime_for(self, target: Target) -> Runtime:
        return UnreservedRuntime(self._settings, self._first_host())

    def _first_host(self) -> str:
        if self._host is None:
            errors = []
            for host in self._settings.ssh_hosts:
                try:
                    with connected(self._settings, host):
                        self._host = host
                        return host
                except MachineError as error:
                    errors.append(str(error))
            raise MachineError("; ".join(errors))
        return self._host

    def _recipe(self, vllm: str, patches: list[Patch], may_replace_libcuda: bool) -> str:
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
        ).model_dump_json()
