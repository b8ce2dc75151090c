"""A systemd unit's `ExecStart`, with the variables that systemd would give it."""

import re
import shlex

from harness.core.errors import UsageError
from harness.scenario.importing import containers
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.launch import ImportedLaunch
from harness.scenario.importing.unknowns import unknown

_SETTING = re.compile(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S|)")
_REFERENCE = re.compile(r"\$\$|%%|\$\{(?P<name>\w+)\}|%(?P<specifier>[A-Za-z])")
# A Podman quadlet's keys, as the options of `podman run`.
_OF_A_QUADLET = {
    "Environment": "--env",
    "EnvironmentFile": "--env-file",
    "Volume": "--volume",
    "ShmSize": "--shm-size",
    "AddDevice": "--device",
    "AddCapability": "--cap-add",
    "Ulimit": "--ulimit",
    "User": "--user",
    "Entrypoint": "--entrypoint",
}


def is_unit(text: str) -> bool:
    has_section = re.search(r"(?m)^\[(?:Service|Container)\][ \t]*$", text)
    is_quoted = has_section and re.search("```|<<", text[: has_section.start()])
    return bool(has_section and not is_quoted and re.search(r"(?m)^(?:ExecStart|Image) *=", text))


def read_unit(text: str, commands: Commands) -> None:
    text = re.sub(r"(?m)^[ \t]*[#;].*\n", "", text)
    settings = _SETTING.findall(re.sub(r"\\[ \t]*\n", " ", text))
    launch, inputs = ImportedLaunch("the unit's command", is_closed=True), commands.inputs
    if image := dict(settings).get("Image"):
        words = ["podman", "run"]
        for key, value in settings:
            if key == "PodmanArgs":
                words += _split(value)
            elif key in _OF_A_QUADLET:
                words += [f"{_OF_A_QUADLET[key]}={one}" for one in _split(value)]
        commands.read_command(
            [*words, image, *_split(dict(settings).get("Exec", ""))], launch, None
        )
        return
    for key, value in sorted(settings, key=lambda setting: setting[0] == "EnvironmentFile"):
        if key == "Environment":
            entries = (_specified(word, {}).partition("=") for word in _split(value))
            launch.env |= {name: given for name, _, given in entries}
        elif key == "EnvironmentFile":
            containers.take_option(launch, "--env-file", _specified(value.lstrip("-"), {}), inputs)
        elif key.startswith("Limit"):
            launch.left_out.append(f"{key}: a scenario sets limits only for a container")
    launch.is_closed = not launch.gaps
    for start in (value for key, value in settings if key == "ExecStart" and value):
        words = []
        for word in _split(start.lstrip("-@+!:")):
            names = re.findall(r"\$\{?(\w+)", word)
            known = {name: launch.env.get(name, inputs.value(name)) for name in names}
            if found := re.fullmatch(r"\$(\w+)", word):
                words += _split(unknown(found[1]) if (one := known[found[1]]) is None else one)
            else:
                words.append(_specified(word, known))
        commands.read_command(words, launch.copy(), None)


def _specified(word: str, known: dict[str, str | None]) -> str:
    def value(found: re.Match[str]) -> str:
        if letter := found["specifier"]:
            return unknown("HOME" if letter == "h" else f"the:specifier {letter}")
        if not (name := found["name"]):
            return found[0][0]
        return unknown(name) if (given := known.get(name)) is None else given

    return _REFERENCE.sub(value, word)


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"the unit cannot be split into words: {str(error).lower()}") from None
