"""The commands that start vLLM or send it a load, within any wrappers, scripts and containers."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

from harness.core.compat.flags import COMPILE_CACHES
from harness.core.recording.secrets import without_tokens
from harness.core.topology import DECODE, PREFILL
from harness.scenario.importing import containers
from harness.scenario.importing.arguments import are_vllms, is_known, load_of, parse_arguments
from harness.scenario.importing.containers import Container
from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.launch import Gap, ImportedLaunch, count
from harness.scenario.importing.shell.script import ASSIGNMENT, Shell, ShellCommand
from harness.scenario.importing.shell.variables import ARGUMENTS
from harness.scenario.importing.unknowns import MARK, UNKNOWN, in_words, shown, unknown

# Text that is worth reading as a shell's code.
STARTS_VLLM = re.compile(
    r"vllm[\s-]+serve\s|vllm\.entrypoints\S*\s|dynamo\.vllm\s|(?:docker|podman)\s+run\s"
)
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]*(?:api|grpc)_server|(?:.*/)?api_server\.py")
# These take vLLM's flags beside some of their own, and start its engine behind another front end.
_OTHER_SERVERS = re.compile(r"dynamo\.vllm(?:\.main)?|vllm-serve|huggingfaceserver")
_OFFLINE_EXAMPLE = re.compile(r"(?:.*/)?data_parallel\w*\.py")
_OTHER_NAMES = {
    "dp-size": "data-parallel-size",
    "tp-size": "tensor-parallel-size",
    "model-id": "model",
    "model-name": "served-model-name",
    "vllm-model-impl": "model-impl",
}
_OF_LIBRARIES = (
    *("VLLM_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "CUDA_", "OMP_", "RAY_", "TRITON_", "HF_"),
    *(
        "FLASHINFER_",
        "NVSHMEM_",
        "UCX_",
        "NIXL_",
        "LMCACHE_",
        "FI_",
        "HIP_",
        "HSA_",
        "LD_",
        "PYTHON",
    ),
    *("APPTAINER", "SINGULARITY"),
)
_SHELLS = ("sh", "bash", "zsh", "dash", "ash")
_ONLY_MENTION = ("pkill", "pgrep", "grep", "kill", "printf", "sed", "awk", "log", "info", "die")
_START_UNCHANGED = re.compile(
    r"exec|env|sudo|nohup|setsid|time|command|stdbuf|uv|run|tini|dumb-init|-[-muE]?|-oL|-eL"
    r"|(?:.*/)?python[\d.]*|.*=.*"
)
_CHANGES_VLLM = re.compile(r"(?:.* )?(?:pip3? install|git apply|(?:docker|podman) cp)\b|patch ")
_EDITS = re.compile(r"(?:.* )?sed -i")
_GIVES_A_VARIABLE = ("-x", "-e", "-E", "--env", "--setenv", "-i", "--")
_NO_SERVERS_IMAGE = re.compile(r"(?i)router|proxy|sidecar|-sim\b|bench|sglang|trt|frontend|webui")
_WRAPPERS_SWITCH = re.compile(r"-[EHSbni]*|--(?:preserve-env|ignore-environment)")
_MOST_LEVELS, _MOST_LAUNCHES = 8, 1024


def bears_on_vllm(name: str) -> bool:
    """Tells whether a variable is for vLLM or its libraries."""
    return name.startswith(_OF_LIBRARIES) or name in COMPILE_CACHES


class Commands:
    """Collects the launches, loads and Ray nodes of all the commands that it is shown."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.launches: list[ImportedLaunch] = []
        self.loads: list[tuple[dict[str, Any], list[str]]] = []
        self.manifests: list[str] = []  # as given to `kubectl apply -f -`
        self.ray_workers: list[str] = []  # for each `ray start --address`, its open branch
        self.roles_by_port: dict[str, str] = {}  # as a router's command has them
        self.unreadable: list[Gap] = []
        self._running: dict[str, ImportedLaunch] = {}  # containers, by name
        self._level = 0
        self._is_after_a_launch = False

    def shell(self, around: ImportedLaunch, arguments: Sequence[str] | None = None) -> Shell:
        """Makes a shell whose commands all start within `around`."""
        around, given = around.copy(), around.variables | around.env

        def on_command(command: ShellCommand) -> None:
            self._from_shell(command, shell, around)

        read_file = partial(self.inputs.text_of, launch=around)
        shell = Shell(
            self.inputs, on_command, given, is_closed=around.is_closed, read_file=read_file
        )
        shell.variables.exported = dict.fromkeys(given)
        if arguments is not None:
            shell.variables.set(ARGUMENTS, list(arguments))
        return shell

    def read_script(
        self, text: str, around: ImportedLaunch, arguments: Sequence[str] | None = None
    ) -> None:
        around, options = around.copy(), containers.batch_options(text)
        containers.take_slurm_options(options, around, self.inputs)
        around.variables |= containers.job_variables(options, around)
        found = len(self.launches)
        shell = self.shell(around, arguments)
        shell.read(text)
        self.unreadable += shell.gaps
        if len(self.launches) == found and STARTS_VLLM.search(text):
            shell = self.shell(around, arguments)
            shell.reads_every_branch = True
            shell.read(text)
            for name in [*shell.functions]:
                if len(self.launches) == found:
                    shell.read(f"{name} {unknown(ARGUMENTS)}")

    def _from_shell(self, command: ShellCommand, shell: Shell, around: ImportedLaunch) -> None:
        line = " ".join(word for word in command.words if " " not in word)  # not a nested script
        if _CHANGES_VLLM.match(line) or (_EDITS.match(line) and (around.image or ".py" in line)):
            name = without_tokens(shown(line))[:80]
            around.left_out.append(f"{name}: a scenario runs only vLLM; see --with and --patch")
        launch = around.copy()
        launch.source = launch.source or f"the command at line {command.line}"
        launch.line = launch.line or command.line
        launch.condition = command.condition or launch.condition
        launch.names += command.names
        launch.folder = launch.path_of(command.folder) if command.folder else launch.folder
        launch.gaps += shell.gaps
        launch.env, launch.variables = {}, {}
        for name, value in command.exported.items():
            is_scripts = name in shell.variables.used or name in around.variables
            if name in around.env or bears_on_vllm(name) or not is_scripts:
                launch.env[name] = value
                continue
            launch.variables[name] = value
            if name not in around.variables:
                launch.left_out.append(f"{name}: it is for the script itself")
        launch.env |= command.own_env
        for name in shell.variables.values.keys() - shell.variables.used - launch.env.keys():
            if (
                bears_on_vllm(name)
                and shell.variables.values[name]
                and name not in around.variables
            ):
                launch.left_out.append(f"{name}: it is not exported")
        found = len(self.launches)
        self.read_command(command.words, launch, command.stdin)
        if not command.words[0].startswith("-"):
            self._is_after_a_launch = len(self.launches) > found

    def end_passage(self) -> None:
        """Says that what follows is no part of the same script."""
        self._is_after_a_launch = False

    def read_container(self, container: Container) -> None:
        launch, command = container.launch, container.command
        launch.is_closed = not launch.gaps
        found, image = len(self.launches), launch.image or ""
        if container.entrypoint is not None or not "".join(command[:1]).startswith("-"):
            self.read_command([*(container.entrypoint or ()), *command], launch.copy(), None)
        if len(self.launches) > found or container.entrypoint is not None:
            return
        program = PurePath("".join(command[:1])).name
        if _NO_SERVERS_IMAGE.search(image) or program in (*_SHELLS, "sleep", "tail", "ray"):
            return
        has_action = program != "serve" and all(map(str.isalpha, [*command, "", ""][:2]))
        if has_action or re.fullmatch(r"python[\d.]*|vllm|hf|huggingface-cli|.*\.sh", program):
            return
        if "vllm" in image.lower() or are_vllms(command):
            if "vllm-openai" not in image:
                launch.assumed.append("the image passes its arguments on to `vllm serve`")
            if not command:
                launch.is_whole = False
                launch.gaps.append(Gap("the command", "only the image knows it", ("args",)))
            self.add(launch, command[1:] if command[:1] == ["serve"] else command)

    def read_command(self, words: list[str], launch: ImportedLaunch, stdin: str | None) -> None:
        """Looks for vLLM in a command. Whatever stands before it is a wrapper."""
        if not words or self._level >= _MOST_LEVELS or words[0] in _ONLY_MENTION:
            return
        self._level += 1
        try:
            self._note_router(words)
            notes: list[str] = []  # of the first wrapper
            for place, word in enumerate(words):
                if self._sets_variables(word, words[place - 1] if place else "", launch):
                    continue
                _withhold_variables(word, words[place + 1 : place + 20], launch)
                launch.left_out += notes
                if self._read_program(word, words[place + 1 :], launch, stdin, place):
                    return
                del launch.left_out[len(launch.left_out) - len(notes) :]
                if not (notes or _START_UNCHANGED.fullmatch(word)):
                    notes = [f"{shown(word)[:80]}: it and its options only wrap vLLM"]
        finally:
            self._level -= 1

    def _sets_variables(self, word: str, before: str, launch: ImportedLaunch) -> bool:
        """Takes a variable that a wrapper such as `env` gives to its command."""
        if before == "--env-file" or word.startswith("--env-file="):
            file = word.removeprefix("--env-file=")
            containers.take_option(launch, "--env-file", file, self.inputs)
            return True
        found = ASSIGNMENT.fullmatch(word.removeprefix("--setenv="))
        if not found or (before and STARTS_VLLM.search(found[2].partition(" ")[2])):
            return False  # the latter is a whole command, as for tmux
        is_an_options = before.startswith("-") and before not in _GIVES_A_VARIABLE
        if not is_an_options or found[1].isupper() or word.startswith("--"):
            launch.env[found[1]] = found[2]
        return True

    def _read_program(
        self, word: str, rest: list[str], launch: ImportedLaunch, stdin: str | None, place: int
    ) -> bool:
        """Returns False for a word that is no program of interest."""
        program, action = PurePath(word).name, "".join(rest[:1])
        is_vllm = (
            program == "vllm" or word.startswith("vllm.entrypoints.cli") or MARK.fullmatch(word)
        )
        if is_vllm and action == "serve":
            # Without a flag or a path, it is a sentence about the command.
            is_command = any(
                re.match("--?[A-Za-z]", one) or {"/", UNKNOWN} & {*one} for one in rest
            )
            if (
                is_command or launch.image or (not place and len(rest) == 2)
            ) and "--help" not in rest:
                self.add(launch, rest[1:])
        elif (is_vllm and rest[:2] == ["bench", "serve"]) or program == "benchmark_serving.py":
            self.loads += [load_of(rest)] if any(one.startswith("--") for one in rest) else []
        elif _SERVER_MODULE.fullmatch(word) and any(one.startswith(("-", UNKNOWN)) for one in rest):
            self.add(launch, rest)
        elif _OTHER_SERVERS.fullmatch(word):
            self.add(launch, rest, word)
        elif _OFFLINE_EXAMPLE.fullmatch(word):
            launch.is_whole, launch.is_offline = False, True
            self.add(launch, rest, program)
        elif program in ("docker", "podman", "nerdctl") and action in ("run", "exec"):
            self._within(
                containers.from_docker(action, rest[1:], launch, self.inputs, self._running)
            )
        elif program in ("apptainer", "singularity") and action in ("exec", "run"):
            self._within(containers.from_apptainer(action, rest[1:], launch, self.inputs))
        elif program in ("srun", "sbatch"):
            options, command = containers.split_options(rest, containers.SLURM_SWITCH)
            containers.take_slurm_options(options, launch, self.inputs)
            if script := dict(options).get("--wrap", stdin if program == "sbatch" else None):
                self.read_script(script, launch)
            self.read_command(command, launch, stdin)
        elif program == "ray" and action == "start":
            self.ray_workers += [launch.condition] * ("--head" not in rest)
        elif program in ("kubectl", "oc") and stdin:
            self.manifests.append(stdin)
        elif program in _SHELLS and (code := _code_in(rest, stdin)):
            launch.variables |= {"0": code[1]} if code[1:] else {}
            self.read_script(code[0], launch, code[2:])
        elif program == "ssh" and stdin:
            self.read_script(stdin, launch)
        elif place and STARTS_VLLM.search(word):  # as for tmux or su
            self.read_script(word, launch)
        elif word.endswith((".sh", ".bash", ".sbatch", ".slurm")):
            return self._read_called_script(word, rest, launch)
        elif not place and word.startswith("-" if self._is_after_a_launch else "--"):
            self._read_flags([word, *rest], launch)
        else:
            self._note_nodes(word, rest, launch)
            return False
        return True

    def _read_flags(self, words: list[str], launch: ImportedLaunch) -> None:
        """Reads flags that stand alone: a report's, or the cut-off end of the command before."""
        if self._is_after_a_launch:
            cause = "a comment or a missing backslash cuts it off from the command"
            for name in parse_arguments(words)[0]:
                self.launches[-1].gaps.append(Gap(f"--{name}", cause, ("args", name)))
        elif are_vllms(words):
            launch.source = launch.source.replace("the command", "the flags")
            launch.is_whole = False
            self.add(launch, words)

    def _within(self, container: Container | None) -> None:
        if container:
            self.read_container(container)

    def _read_called_script(self, file: str, words: list[str], launch: ImportedLaunch) -> bool:
        found, name = len(self.launches), shown(PurePath(file).name)
        if (text := self.inputs.text_of(file, launch)) is not None:
            self.read_script(text, launch, words)
            return len(self.launches) > found
        line = " ".join([*words, ""])
        if STARTS_VLLM.search(line) or "bench" in name.lower() or not are_vllms(words):
            return False
        launch.is_whole = False
        launch.gaps.append(Gap(name, f"it may add flags and variables; {self.inputs.advice(file)}"))
        self.add(launch, words, name)
        return True

    @staticmethod
    def _note_nodes(word: str, rest: list[str], launch: ImportedLaunch) -> None:
        """Takes the size of the group from a wrapper such as torchrun or `ray symmetric-run`."""
        name, has_value, value = word.partition("=")
        if name in ("--nnodes", "--min-nodes"):
            value = value if has_value else "".join(rest[:1])
            launch.nodes = launch.nodes or count(value) or value

    def _note_router(self, words: list[str]) -> None:
        role = None
        for word in words:
            if word.startswith("--"):
                role = next((one for one in (PREFILL, DECODE) if word[2:].startswith(one)), None)
            for port in re.findall(r"(?<![\w.])\d{4,5}\b", word) if role else ():
                self.roles_by_port[port] = str(role)

    def add(self, launch: ImportedLaunch, words: Sequence[str], program: str = "") -> None:
        """Adds a launch with these arguments. `program` is what takes them in place of vLLM."""
        flags, strays = parse_arguments(words)
        launch.flags |= flags
        if sum(word.partition("=")[0] == "--middleware" for word in words) > 1:
            cause = "it is given several times, and a scenario has only the last"
            launch.gaps.append(Gap("--middleware", cause, ("args", "middleware")))
        if strays:
            launch.is_whole = False
            what = in_words(" ".join(strays))
            cause = f"the text does not give {what}" if what else "it belongs to no flag"
            name = "words of the command" if what else repr(" ".join(strays)[:80])
            launch.gaps.append(Gap(name, cause, marks=" ".join(strays)))
        if program:
            without_own_flags(launch, program)
        self.inputs.note_secrets(launch.flags | launch.env)
        if len(self.launches) < _MOST_LAUNCHES:
            self.launches.append(launch)


def without_own_flags(launch: ImportedLaunch, program: str) -> None:
    """Leaves out the flags that another program keeps to itself, and takes a role from them."""
    flags = {_OTHER_NAMES.get(name, name): value for name, value in launch.flags.items()}
    for role in (PREFILL, DECODE):
        if flags.get(f"is-{role}-worker") or flags.get("disaggregation-mode") == role:
            launch.role = role
    launch.flags = {name: value for name, value in flags.items() if is_known(name)}
    own = (name for name in flags if not is_known(name))
    launch.left_out += [f"--{name}: it is for {program}, and not for vLLM" for name in own]
    if _OTHER_SERVERS.fullmatch(program):
        launch.assumed.append(f"`vllm serve` in place of {program}, which has its own front end")
        launch.can_transfer = program.startswith("dynamo")


def _withhold_variables(program: str, rest: list[str], launch: ImportedLaunch) -> None:
    """Removes the variables that `env -u`, `env -i`, `sudo` and `ssh` keep from their command."""
    if program not in ("env", "sudo", "ssh"):
        return
    options = containers.split_options(rest, _WRAPPERS_SWITCH)[0]
    withheld = [*launch.env]
    if program == "env" and not {"-i", "-", "--ignore-environment"} & dict(options).keys():
        withheld = [value for name, value in options if name in ("-u", "--unset")]
    for name, value in options if program == "sudo" else ():
        if name == "--preserve-env" or re.fullmatch(r"-\w*E\w*", name):
            withheld = [one for one in withheld if value and one not in value.split(",")]
    for name in withheld:
        if launch.env.pop(name, None) is not None:
            launch.left_out.append(f"{name}: {program} does not pass it on")


def _code_in(words: list[str], stdin: str | None) -> list[str]:
    """Returns the code that a shell is given, and then its `$0` and its arguments."""
    for place, word in enumerate(words):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word):
            rest = words[place + 1 :]
            return rest[1:] if rest[:1] == ["--"] else rest
        if not word.startswith("-") and not re.fullmatch(r"-[a-z]*o", words[place - 1]):
            return []
    return [stdin] if stdin else []
