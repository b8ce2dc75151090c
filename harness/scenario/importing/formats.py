"""Telling what kind of file a text is, and handing it to the reader of that kind."""

import re
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from harness.core.errors import UsageError
from harness.scenario.importing.arguments import flags_by_name, is_known
from harness.scenario.importing.commands import STARTS_VLLM, Commands
from harness.scenario.importing.compose import is_compose, read_compose
from harness.scenario.importing.documents import (
    NotYaml,
    at,
    documents_in,
    mapping,
    mapping_in,
    within,
)
from harness.scenario.importing.inputs import MOST_MIB, Inputs
from harness.scenario.importing.kubernetes import Pods, objects_in
from harness.scenario.importing.launch import Gap, ImportedLaunch
from harness.scenario.importing.layouts import read_layouts
from harness.scenario.importing.systemd import is_unit, read_unit
from harness.scenario.importing.unknowns import shown, with_placeholders_marked
from harness.scenario.schema import Scenario

_SCRIPTS = (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".pbs", ".job")
_SHEBANG = re.compile(r"\s*#!.*\b(?:ba|z|da|k)?sh\b|(?:\s*+#(?!SBATCH).*+)*+\s*#SBATCH")
_A_SCENARIOS_ALONE = Scenario.model_fields.keys() - {"model", "seed"}
_RENDER = "give the output of `helm template`"
# What a text without a launch may be, and what to give instead. The first that matches counts.
_LOOKS = {
    r"\A#!.*sh\b": "a script that does not start vLLM itself; give the one that does, or its log",
    r"\{\{-? *(?:\.Values|\.Release|include|if|range|with|define)\b": f"a Helm template; {_RENDER}",
    r"(?m)^kind: *(?:Kustomization|Component)\b|^resources:\n *- [\w./-]+$": (
        "a kustomization; give the output of `kubectl kustomize`"
    ),
    r"(?m)^apiVersion: v[12]\n(?:.*\n)*?(?:appV|v)ersion:": f"a Chart.yaml; {_RENDER}",
    r"(?m)^releases:": "a helmfile; give the output of `helmfile template`",
    r"(?m)^kind: *(?:HelmRelease|Application)$": f"an object that names a chart; {_RENDER}",
    r"(?m)^FROM +\S+": "a Dockerfile; give the command or the manifest that starts its image",
    r'(?m)^(?:resource|module) +"': "Terraform; give the manifest or the command that it applies",
    r"\{%-? *\w+": "a Jinja template; give the file that it renders",
    r"sglang|trtllm|text-generation-(?:inference|launcher)": "for another server than vLLM",
    r"(?m)^apiVersion:": "Kubernetes objects without vLLM's command; add the one that has it",
    r"(?m)^services:": "a compose file without vLLM's command; give the script that has it",
    r"(?m)^(?:import \w|from [\w.]+ import )": (
        "a Python program without a plain `LLM(...)`; give the log of its start"
    ),
    r"(?m)^(?:replicaCount|image|nameOverride):": f"the values of an unknown chart; {_RENDER}",
}


def read_file(text: str, name: str, commands: Commands) -> bool:
    """Reads a deployment file or a script. Returns False for a text that is neither."""
    if len(text) > MOST_MIB << 20:
        if PurePath(name).suffix.lower() in (".yaml", ".yml", *_SCRIPTS):
            raise UsageError(f"{name} is larger than the limit of {MOST_MIB} MiB")
        return False
    if is_unit(text):
        read_unit(text, commands, PurePath(name).name)
    elif _SHEBANG.match(text) or PurePath(name).suffix.lower() in _SCRIPTS:
        commands.read_script(text, ImportedLaunch(""))
    else:
        try:
            documents = documents_in(text)
        except NotYaml:
            return PurePath(name).suffix.lower() in (".yaml", ".yml", ".tpl")
        read_documents(documents, PurePath(name).name, commands)
        if not commands.launches and PurePath(name).suffix.lower() not in (".md", ".txt", ".log"):
            _read_any_yaml(documents, commands)
        return bool(commands.launches) or any(
            at(one, "kind") or is_compose(one) for one in documents
        )
    read_here_documents(commands)
    return True


def read_here_documents(commands: Commands) -> None:
    """Reads what a script applies, and the files that it writes if it starts nothing itself."""
    written = [] if commands.launches else [*commands.inputs.written.values()]
    for text in [*commands.manifests, *written]:
        read_embedded(text, commands)


def read_embedded(text: str, commands: Commands) -> None:
    """Reads a here-document or a code block, if it is a deployment file."""
    if is_unit(text):
        read_unit(text, commands)
    elif _SHEBANG.match(text) and text in commands.inputs.written.values():
        commands.read_script(text, ImportedLaunch("a script that the text writes"))
    else:
        with suppress(NotYaml):
            read_documents(documents_in(text), "", commands)


def read_documents(documents: list[Any], file_name: str, commands: Commands) -> None:
    objects = objects_in(documents)
    pods = Pods(objects, commands)
    runtimes = {str(at(one, "spec.predictor.model.runtime")) for one in objects}
    for document in objects:
        if is_compose(document):
            read_compose(document, file_name, commands)
        elif (
            str(at(document, "kind")).endswith("Runtime")
            and at(document, "metadata.name") in runtimes
        ):
            continue  # it is a part of the object that names it
        elif not read_layouts(document, objects, commands):
            pods.read_object(document)


def _read_any_yaml(documents: list[Any], commands: Commands) -> None:
    """Reads vLLM's own `--config` file, or else the commands within a file of an unknown kind."""
    for document in documents:
        if flags := config_flags(document):
            commands.add(ImportedLaunch("a --config file", flags), [])
            continue
        for path, value in within(document):
            launch = ImportedLaunch(f"the command at {'.'.join(path)}")
            cause = "its kind is not known, so only that command was read"
            launch.gaps.append(Gap("the rest of the file", cause))
            if isinstance(value, str) and STARTS_VLLM.search(value):
                commands.read_script(with_placeholders_marked(value), launch)
            elif isinstance(value, list) and all(isinstance(w, str | int | float) for w in value):
                words = [with_placeholders_marked(str(word)) for word in value]
                if not any(map(STARTS_VLLM.search, words)):
                    commands.read_command(words, launch, None)


def config_flags(document: Any) -> dict[str, Any]:
    """Returns the flags of a mapping, if it can be a `--config` file: nearly all must be vLLM's."""
    flags = flags_by_name(mapping(document))
    known = [name for name in flags if is_known(name)]
    is_config = {*known} - {"model", "seed"} and len(known) >= 0.75 * len(flags)
    is_config = is_config and not mapping(document).keys() & _A_SCENARIOS_ALONE
    return flags if is_config and not isinstance(flags.get("model"), dict) else {}


def fill_in_config(launch: ImportedLaunch, inputs: Inputs, blocks: list[str]) -> None:
    """Adds the flags of `--config`, from its file or else from one of the text's code blocks.

    The command line wins, as in vLLM.
    """
    if not (name := str(launch.flags.pop("config", ""))):
        return
    text = inputs.text_of(name, launch) if name.endswith((".yaml", ".yml")) else None
    if (found := mapping_in(text or "")) is not None:
        flags = flags_by_name(found)
    elif flags := next(filter(None, (config_flags(mapping_in(one)) for one in blocks)), {}):
        launch.assumed.append(f"a code block in the text is {shown(name)}")
    else:
        launch.is_whole = False
        cause = f"{shown(PurePath(name).name)} cannot be read as YAML; {inputs.advice(name)}"
        launch.gaps.append(Gap("--config", cause))
    launch.flags = flags | launch.flags
    inputs.note_secrets(flags)


def why_not_understood(text: str, name: str, commands: Commands) -> str:
    """Says what a text without a launch seems to be, and what to give instead."""
    start = text[: MOST_MIB << 20]
    looks = next((what for sign, what in _LOOKS.items() if re.search(sign, start[:200_000])), None)
    if PurePath(name).suffix.lower() in (".yaml", ".yml", ".json") and "template" not in (
        looks or ""
    ):
        if len(text) > len(start):
            return f"it is larger than the limit of {MOST_MIB} MiB"
        try:
            documents_in(text)
        except NotYaml as error:
            return f"it is not valid YAML at {error}"
    if commands.unreadable and STARTS_VLLM.search(start):
        return str(commands.unreadable[0])
    return f"it seems to be {looks}" if looks else ""
