"""A systemd unit's `ExecStart`, with the variables that systemd would give it."""

import re
import shlex
from collections import defaultdict

from harness.core.errors import UsageError
from harness.scenario.importing import containers
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.launch import ImportedLaunch
from harness.scenario.importing.unknowns import secret, unknown

_SETTING = re.compile(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S|)")
_REFERENCE = re.compile(r"\$\$|%%|\$\{(?P<name>\w+)\}|%(?P<specifier>[A-Za-z])")
# A Podman quadlet's keys, as the options of `podman run`.
_OF_A_QUADLET = {
    "Environment": "--env",
    "EnvironmentFile": "--env-file",
    "Volume": "--volume",
    "Mount": "--mount",
    "WorkingDir": "--workdir",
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


def read_unit(text: str, commands: Commands, file_name: str = "") -> None:
    launch, inputs = ImportedLaunch("the unit's command", is_closed=True), commands.inputs
    drop_ins = sorted((inputs.folder / f"{file_name}.d").glob("*.conf")) if file_name else []
    texts = [text, *(inputs.text_of(f"{file_name}.d/{one.name}") or "" for one in drop_ins)]
    sections = _sections("\n".join([*texts, ""]))
    if "Image" in dict(sections["Container"]):
        _read_quadlet(sections["Container"], launch, commands)
        return
    settings = sections["Service"]
    for key, value in sorted(settings, key=lambda setting: setting[0] == "EnvironmentFile"):
        if key == "Environment":
            entries = (_specified(word, {}).partition("=") for word in _split(value))
            launch.env |= {name: given for name, _, given in entries}
        elif key == "EnvironmentFile":
            containers.take_option(launch, "--env-file", _specified(value.lstrip("-"), {}), inputs)
        elif key.startswith("Limit"):
            launch.left_out.append(f"{key}: a scenario sets limits only for a container")
        elif key in ("ExecStartPre", "PassEnvironment", "BindPaths", "BindReadOnlyPaths"):
            launch.left_out.append(f"{key}: {containers.NO_SUCH_KEY}")
    for entry in (
        one for key, value in settings if key == "UnsetEnvironment" for one in _split(value)
    ):
        name, has_value, value = entry.partition("=")
        if not has_value or launch.env.get(name) == value:
            launch.env.pop(name, None)
    launch.folder = dict(settings).get("WorkingDirectory", "").lstrip("-").replace("%h", "~")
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


def _sections(text: str) -> defaultdict[str, list[tuple[str, str]]]:
    """Returns each section's settings. An empty one takes back all of its name before it."""
    text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*[#;].*\n", "", text))
    parts = re.split(r"(?m)^[ \t]*\[(\w+)\][ \t]*$", text)
    bodies, sections = defaultdict[str, str](str), defaultdict[str, list[tuple[str, str]]](list)
    for name, body in zip(parts[1::2], parts[2::2], strict=True):
        bodies[name] += body
    for name, body in bodies.items():
        settings = [*enumerate(_SETTING.findall(body))]
        reset = {key: place for place, (key, value) in settings if not value}
        sections[name] = [one for place, one in settings if place > reset.get(one[0], -1)]
    return sections


def _read_quadlet(
    settings: list[tuple[str, str]], launch: ImportedLaunch, commands: Commands
) -> None:
    words, last = ["podman", "run"], dict(settings)
    for key, value in settings:
        source, *rest = value.split(",")
        if key == "PodmanArgs":
            words += _split(value)
        elif key in _OF_A_QUADLET:
            words += [f"{_OF_A_QUADLET[key]}={_specified(one, {})}" for one in _split(value)]
        elif key == "Secret" and "type=env" in rest:
            name = next((one[7:] for one in rest if one.startswith("target=")), source)
            words.append(f"--env={name}={secret(name)}")
        elif key not in ("Image", "Exec"):
            launch.left_out.append(f"{key}: {containers.NO_SUCH_KEY}")
    commands.read_command([*words, last["Image"], *_split(last.get("Exec", ""))], launch, None)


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
