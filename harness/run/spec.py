"""One description of a run, for all that repeats one: a replay, a rerun or a bisection."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

from harness.core.recording.format import Manifest
from harness.scenario.options import BY_ATTRIBUTE, OPTIONS
from harness.scenario.settings import Settings, parse_options

_DECIDING = [option.attribute for option in OPTIONS if option.decides_run]
# A manifest says what came of these. It has each of the others as a field of the same name.
_RESOLVED = ("vllm", "patch", "additions", "runtime", "device", "tiny")
_RECORDED = [name for name in _DECIDING if name not in _RESOLVED]


@dataclass(frozen=True)
class RunSpec:
    """The options that decide how a case runs, as JSON values by their names in `Settings`.

    An option that is absent is left to the project's settings. Whoever repeats a run starts
    from all of them and names those that it changes, so a new option is never lost.
    """

    options: Mapping[str, Any]

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls({name: _as_json(getattr(settings, name)) for name in _DECIDING})

    @classmethod
    def from_manifest(cls, manifest: Manifest, vllm: str) -> Self:
        """Describes a case that was launched. `vllm` names its build again, since a tag moves."""
        target, model = manifest["target"], manifest["model"]
        sources = (patch["source"] for patch in target.get("patches") or ())
        recorded = cls(manifest).manifest_fields()
        # In the order of a command: where it ran, the switches, and then the values.
        return cls(
            {
                "vllm": vllm,
                "patch": next((one for one in sources if not one.startswith("pr:")), None),
                "device": manifest["device"],
                "runtime": manifest["runtime"],
                "tiny": manifest["device"] != "cpu" and bool(model.get("stands_in_for")),
                **{name: value for name, value in recorded.items() if isinstance(value, bool)},
                **{name: value for name, value in recorded.items() if name != "rules"},
                "additions": list(target.get("additions") or ()),
                "rules": recorded.get("rules"),
            }
        )

    def manifest_fields(self) -> dict[str, Any]:
        """Gives the options that a manifest stores just as they were given."""
        return {name: self.options[name] for name in _RECORDED if name in self.options}

    def replace(self, **options: Any) -> Self:
        return type(self)({**self.options, **{k: _as_json(v) for k, v in options.items()}})

    def without(self, *names: str) -> Self:
        return type(self)({k: v for k, v in self.options.items() if k not in names})

    def without_missing_rules(self) -> Self:
        """Drops the rules if their file, which a recording only names, is not on this machine."""
        rules = self.options.get("rules")
        return self if rules and Path(rules).is_file() else self.without("rules")

    def apply_to(self, settings: Settings) -> Settings:
        return settings.model_copy(update=parse_options(self.options))

    def flags(self) -> list[str]:
        """Gives the options that are not at their defaults, as words of a command line."""
        words = []
        for name, value in self.options.items():
            flag = BY_ATTRIBUTE[name].flag
            if value is True:
                words.append(flag)
            elif value not in (None, Settings.model_fields[name].default):
                for one in value if isinstance(value, list) else [value]:
                    words += [flag, str(one)]
        return words

    def command(self, *arguments: str) -> str:
        """Gives a shell command. `arguments` are the subcommand and what else it takes."""
        return shlex.join(["vllm-harness", *arguments, *self.flags()])


def _as_json(value: Any) -> Any:
    return str(value) if isinstance(value, Path | date) else value
