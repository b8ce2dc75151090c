"""The options of `docker run`, `apptainer exec` and `srun`, applied to the launch within."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.launch import Gap, ImportedLaunch, Mount, count
from harness.scenario.importing.shell.script import ASSIGNMENT
from harness.scenario.importing.unknowns import (
    MARK,
    UNKNOWN,
    in_words,
    shown,
    split_at_colons,
    unknown,
)

Options = list[tuple[str, str]]

DOCKER_SWITCH = re.compile(
    r"-[ditPq]+|--(?:rm|detach|interactive|tty|privileged|init|read-only|quiet|publish-all"
    r"|oom-kill-disable|no-healthcheck|sig-proxy|replace|use-api-socket)"
)
APPTAINER_SWITCH = re.compile(
    r"-[CcefipuqsvwS]+|--(?:nv|nvccli|rocm|cleanenv|contain|containall|compat|fakeroot|ipc|pid|userns"
    r"|unsquash|uts|net|writable|writable-tmpfs|disable-cache|sharens|no-(?!mount)[\w-]+)"
)
SLURM_SWITCH = re.compile(
    r"-[lOuvQkKEHs]+|--(?:label|overlap|exclusive|exact|unbuffered|pty|verbose|quiet|overcommit|requeue"
    r"|oversubscribe|kill-on-bad-exit|preserve-env|parsable|wait|no-[\w-]+"
    r"|container-(?:mount-home|remap-root|writable|readonly|entrypoint))"
)
_DOCKER_SHORT = {"-e": "--env", "-v": "--volume", "-u": "--user", "-w": "--workdir"}
_THE_HARNESS_DECIDES = "the harness gives each container its GPUs, network and life cycle"
_DECIDED = re.compile(
    r"-[ditPqp]+|--(?:rm|detach|interactive|tty|init|name|gpus|runtime|publish|network|net|restart)"
)
NO_SUCH_KEY = "a scenario has no such setting"


@dataclass
class Container:
    """What a container starts. Without an entrypoint, it is the image's."""

    launch: ImportedLaunch
    entrypoint: list[str] | None = None
    command: list[str] = field(default_factory=list)


def split_options(words: Sequence[str], switch: re.Pattern[str]) -> tuple[Options, list[str]]:
    """Splits a program's own options from the command that follows them."""
    rest, options = list(words), []
    while rest and (rest[0].startswith("-") or _may_be_options(rest)):
        word = rest.pop(0)
        name, has_value, value = word.partition("=")
        if word == "--":
            break
        if re.fullmatch(r"-[A-Za-z].+", name) and not switch.fullmatch(name):
            name, value = word[:2], word[2:]
        elif word.startswith("-") and not (has_value or switch.fullmatch(name)) and rest:
            value = rest.pop(0)
        options.append((name, value))
    return options, rest


def _may_be_options(words: list[str]) -> bool:
    """Whether an unknown word stands for options, and not for the image."""
    found = MARK.fullmatch(words[0])
    is_named = found and re.search(
        r"(?i)(?:arg|opt|option|flag|mount|bind|env)s?\b|\+-", found["name"]
    )
    return bool(is_named and words[1:])


def enter(launch: ImportedLaunch, image: str) -> None:
    """Leaves the caller's variables outside."""
    launch.left_out += [f"{name}: the container is not given it" for name in launch.env]
    launch.env, launch.variables, launch.image = {}, {}, image


def from_docker(
    action: str,
    words: Sequence[str],
    launch: ImportedLaunch,
    inputs: Inputs,
    running: dict[str, ImportedLaunch],
) -> Container | None:
    """Reads the words after `docker run`, which adds to `running`, or after `docker exec`."""
    options, rest = split_options(words, DOCKER_SWITCH)
    options = [(_DOCKER_SHORT.get(name, name), value) for name, value in options]
    if not rest:
        return None
    outer = launch.variables | launch.env
    entrypoint: list[str] | None = None
    passed = {value.partition("=")[0] for name, value in options if name == "--env"}
    launch.env = {name: value for name, value in launch.env.items() if name not in passed}
    enter(launch, rest[0])
    if action == "exec":
        entrypoint, launch.image = [], unknown("the:image of the running container")
        # Its name may be a command's output, so the only one will do.
        if started := running.get(
            rest[0], next(iter(running.values())) if len(running) == 1 else None
        ):
            own = started.copy()
            launch.image, launch.env, launch.mounts, launch.keys = (
                own.image,
                own.env,
                own.mounts,
                own.keys,
            )
            launch.left_out += own.left_out
            launch.gaps += own.gaps
    for name, value in sorted(options, key=lambda option: option[0] != "--env-file"):
        if name == "--entrypoint":
            entrypoint = value.split()
        elif name == "--env":
            variable, is_given, text = value.partition("=")
            launch.env[variable] = text if is_given else outer.get(variable, unknown(variable))
        elif name != "--workdir":
            take_option(launch, name, value, inputs)
    launch.folder = dict(options).get("--workdir", "")
    if action == "run":
        running[dict(options).get("--name", "")] = launch.copy()
    return Container(launch, entrypoint, rest[1:])


def take_option(launch: ImportedLaunch, name: str, value: str, inputs: Inputs) -> None:
    """Applies one option of `docker run`. Compose files and pods have the same settings."""
    match name:
        case "--env-file":
            for variable, (text, _) in variables_from(value, launch, inputs).items():
                launch.env[variable] = unknown(variable) if text is None else text
        case "--volume":
            add_mount(launch, value, inputs)
        case "--mount":
            parts = {k: v for k, _, v in (part.partition("=") for part in value.split(","))}
            place = parts.get("target") or parts.get("dst") or parts.get("destination", "")
            source = parts.get("source") or parts.get("src") or parts.get("type", "")
            mode = "ro" if {"ro", "readonly"} & parts.keys() else "rw"
            add_mount(launch, f"{source}:{place}:{mode}", inputs)
        case "--shm-size" if size := re.fullmatch(r"(?i)([\d.]+) ?([kmgt]?)i?b?", value):
            launch.keys["shm_size"] = f"{size[1]}{size[2].upper()}{'i' * len(size[2])}B"
        case "--user":
            launch.container["user"] = value
        case "--ipc" if value == "host":
            launch.container["ipc"] = value
        case "--cap-add":
            names = [one.upper().removeprefix("CAP_") for one in value.split(",")]
            launch.container["capabilities"] = [*launch.container.get("capabilities", ()), *names]
        case "--device" if not re.match(r"nvidia\.com/|/dev/nvidia", value):
            paths = ":".join(dict.fromkeys(re.sub(r":[rwm]+$", "", value).split(":")))
            launch.container["devices"] = [*launch.container.get("devices", ()), paths]
        case "--ulimit" if limit := re.fullmatch(r"(\w+)=(-?\d{1,19}|unlimited)(?::.*)?", value):
            soft = -1 if limit[2] == "unlimited" else int(limit[2])
            launch.container.setdefault("ulimits", {})[limit[1]] = soft
        case "--shm-size" if UNKNOWN in value:
            launch.keys["shm_size"] = value
        case _ if UNKNOWN in name:
            cause = f"the text does not give {in_words(name)}"
            launch.gaps.append(Gap("the container's options", cause, ("container",)))
        case _:
            is_decided = name == "--device" or _DECIDED.fullmatch(name)
            launch.left_out.append(f"{name}: {_THE_HARNESS_DECIDES if is_decided else NO_SUCH_KEY}")


def variables_from(
    file: str, launch: ImportedLaunch, inputs: Inputs
) -> dict[str, tuple[str | None, bool]]:
    if (variables := inputs.variables_of(file, launch)) is None:
        cause = f"its variables are not known; {inputs.advice(file)}"
        launch.gaps.append(Gap(shown(PurePath(file).name), cause))
    return variables or {}


def add_mount(launch: ImportedLaunch, text: str, inputs: Inputs, is_bind: bool = False) -> None:
    """Reads SOURCE:PLACE:OPTIONS. One path alone is a bind, or else an anonymous volume."""
    source, *rest = split_at_colons(text)
    place = rest[0] if rest else source
    source = source if rest or is_bind else "an anonymous volume"
    source = launch.path_of(source) if source.startswith(".") else source
    # Whoever runs the scenario has a home of their own, and starts beside the text.
    source = re.sub(f"^{unknown('HOME')}", "~", source)
    source = re.sub(f"^(?:{unknown('PWD')}|{unknown('cmd:pwd')})", ".", source)
    source = inputs.on_host(source) if source.startswith(".") else source
    is_read_only = "ro" in re.split("[,+]", "".join(rest[1:]))
    take_mount(launch, place.rstrip("/") or "/", Mount(source, is_read_only))


def take_mount(launch: ImportedLaunch, place: str, mount: Mount) -> None:
    if place == "/dev/shm":
        launch.left_out.append("/dev/shm: each container gets its own")
    elif re.fullmatch(r"/dev/(?:infiniband|gdrdrv|kfd|dri|cxi).*", place) and mount.source == place:
        launch.container["devices"] = [*launch.container.get("devices", ()), place]
    else:
        launch.mounts[place] = mount


def from_apptainer(
    action: str, words: Sequence[str], launch: ImportedLaunch, inputs: Inputs
) -> Container | None:
    """Reads the words after `apptainer exec` or `apptainer run`."""
    options, rest = split_options(words, APPTAINER_SWITCH)
    if not rest:
        return None
    own: dict[str, str] = {}
    for name, value in (launch.variables | launch.env).items():
        if found := re.fullmatch(r"(?:APPTAINER|SINGULARITY)(ENV_|_)(\w+)", name):
            launch.env.pop(name, None)
            if found[1] == "ENV_":
                own[found[2]] = value
            elif found[2] in ("BIND", "BINDPATH"):
                options.insert(0, ("--bind", value))
            else:
                launch.left_out.append(f"{name}: it is for Apptainer itself")
    if {"-e", "--cleanenv", "-C", "--containall", "--compat"} & {name for name, _ in options}:
        enter(launch, "")
    launch.env, launch.image = launch.env | own, rest[0].removeprefix("docker://")
    for name, value in options:
        if name in ("-B", "--bind"):
            for bind in filter(None, value.split(",")):
                add_mount(launch, bind, inputs, is_bind=True)
        elif name == "--env":
            launch.env |= _assignments(value)
        elif name in ("--env-file", "--mount") or UNKNOWN in name:
            take_option(launch, name, value, inputs)
        else:
            launch.left_out.append(f"{name}: the harness starts the container in its own way")
    return Container(launch, None if action == "run" else [], rest[1:])


def _assignments(text: str) -> dict[str, str]:
    """Reads A=1,B=2, where a value may have commas too."""
    parts = map(ASSIGNMENT.fullmatch, re.split(r",(?=[A-Za-z_]\w*=)", text))
    return {found[1]: found[2] for found in parts if found}


def take_slurm_options(options: Options, launch: ImportedLaunch, inputs: Inputs) -> None:
    """Applies those of `#SBATCH` or `srun`, with Pyxis's among them."""
    others = []
    for name, value in options:
        if name in ("-N", "--nodes"):
            # One step of a job may be one node of vLLM, so the job's count stays.
            launch.nodes = launch.nodes or count(value.partition("-")[0]) or value
        elif name == "--gpus-per-node" or (name == "--gres" and "gpu" in value):
            gpus = next(one for one in value.split(",") if "gpu" in one or name != "--gres")
            launch.gpus_per_node = launch.gpus_per_node or count(gpus.rpartition(":")[2])
        elif name == "--container-image":
            launch.image = value.removeprefix("docker://").replace("#", "/")
        elif name == "--container-mounts":
            for bind in filter(None, value.split(",")):
                add_mount(launch, bind, inputs, is_bind=True)
        elif name == "--export":
            launch.env |= _assignments(value)
        else:
            others.append(shown(name))
    launch.left_out += [f"{name}: the harness asks Slurm for a job of its own" for name in others]


def batch_options(text: str) -> Options:
    """Returns the options of a script's `#SBATCH` lines."""
    lines = re.findall(r"(?m)^[ \t]*#SBATCH[ \t]+(-[^#\n]*)", text)
    words = ([word.strip("'\"") for word in line.replace('="', "=").split()] for line in lines)
    return [option for one in words for option in split_options(one, SLURM_SWITCH)[0]]


def job_variables(options: Options, launch: ImportedLaunch) -> Mapping[str, str]:
    """Returns what Slurm sets on a job's first node, as far as its options decide that."""
    given = dict(options)
    nodes, gpus = count(launch.nodes or 1), launch.gpus_per_node
    if total := count(given.get("--gpus", given.get("-G", "")).rpartition(":")[2]):
        launch.gpus_per_node = gpus = gpus or total // (nodes or 1) or None
    tasks = count(given.get("--ntasks-per-node"))
    values = {
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), gpus),
        **dict.fromkeys(("NODEID", "PROCID", "LOCALID"), 0),
        "GPUS": total,
        "NTASKS": count(given.get("--ntasks", given.get("-n")))
        or (tasks and nodes and tasks * nodes),
        "NTASKS_PER_NODE": tasks,
        "CPUS_PER_TASK": count(given.get("--cpus-per-task", given.get("-c"))),
    }
    known = {f"SLURM_{name}": str(value) for name, value in values.items() if value is not None}
    return known if options else {}
