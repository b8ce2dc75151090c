"""What `nightly` and other names that move stand for in one night, kept in its results."""

import time
from collections.abc import Callable
from contextlib import suppress

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter

from harness.core import downloads
from harness.core.recording.format import write_atomically
from harness.core.text import progress
from harness.scenario.settings import Settings

# So that a job that reuses one id does not test an old vLLM for ever.
_LIFETIME = 48 * 3600


class _Pin(BaseModel):
    """What a name stood for when a night's first run asked."""

    night: str
    name: str
    value: str
    time: float


_PINS = TypeAdapter(list[_Pin])


class Pins:
    """Gives all shards and reruns of a night the first one's answer. Other runs keep none."""

    def __init__(self, settings: Settings) -> None:
        self.night, self._file = settings.night, settings.results / "pins.json"

    def get(self, name: str) -> str | None:
        pins = self._read() if self.night else []
        return next((p.value for p in pins if (p.night, p.name) == (self.night, name)), None)

    def agree(self, name: str, look_up: Callable[[], str]) -> str:
        """Returns the night's value for the name. `look_up` gives it, if this run is the first."""
        if not self.night or downloads.is_dry_run():
            return self.get(name) or look_up()
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._file.with_name(".pins.lock")):
            if not (value := self.get(name)):
                value = look_up()
                pin = _Pin(night=self.night, name=name, value=value, time=time.time())
                write_atomically(self._file, _PINS.dump_json([*self._read(), pin]).decode())
        progress(f"In the night {self.night}, {name} is {value}")
        return value

    def _read(self) -> list[_Pin]:
        with suppress(FileNotFoundError, ValueError):  # the report tells if shards then differ
            pins = _PINS.validate_json(self._file.read_bytes())
            return [pin for pin in pins if time.time() - pin.time < _LIFETIME]
        return []
