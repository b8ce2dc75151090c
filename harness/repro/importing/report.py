"""Reading the input of `import`: its starts of vLLM, its version, its failure and its ranks."""

import ast
import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.analysis.checks.log_only import judge_logs
from harness.analysis.log_files.roster import LogOnlyRoster
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.reports.failures import summary
from harness.core.compat import markers
from harness.core.compat.choices import entries_of, tokens_of
from harness.core.compat.flags import DCP_FLAG, PARALLEL_FLAGS, is_unset
from harness.core.compat.versions import in_range
from harness.core.errors import UsageError
from harness.core.pooling import EMBEDDINGS, SCORE
from harness.core.recording.secrets import without_tokens
from harness.core.text import ANSI_ESCAPE
from harness.repro.importing.prose import read_prose
from harness.scenario.importing.account import Account, account_of, deployments_in, nth_of
from harness.scenario.importing.commands import Commands
from harness.scenario.importing.formats import (
    read_embedded,
    read_file,
    read_here_documents,
    why_not_understood,
)
from harness.scenario.importing.inputs import Inputs
from harness.scenario.importing.launch import ImportedLaunch
from harness.scenario.importing.server import VLLMS_IMAGE
from harness.scenario.importing.shape import Deployment, deployments_of
from harness.scenario.importing.unknowns import UNKNOWN, without_marks

_ARGUMENTS = re.compile(r"non-default args: \{|\bargs: (?P<all>Namespace)\(")
_CALL_OF = r"(?m)^[ \t]*(?:[\w.]+ *= *|return )?(?:[\w.]+\()?(?:vllm\.)?(%s)\("
_CALL = re.compile(_CALL_OF % "LLM|AsyncEngineArgs|EngineArgs")
_PASSES_ON = re.compile(r"def (\w+)\([^()]*\*\*(\w+)[^()]*\)")
_BLOCK = re.compile(r"^ *```[\w-]* *\n(.*?)^ *```", re.S | re.M)
_CONSTANT = re.compile(r"(?m)^[ \t]*(\w+)(?:: *\w+)? += +(['\"][^'\"\n]*['\"]|[\d.]+|True|False)")
_VARIABLE = re.compile(r"""os\.environ\[['"](\w+)['"]\] *= *['"]([^'"\n]*)['"]""")
_ENUM = re.compile(r"<(\w+)\.(\w+): ([^>]*)>")
_NO_FLAGS = ("subparser", "dispatch-function", "func", "command", "config", "model-tag")
# Its dump has every field. These are the ones that people set.
_OF_COMPILATION = ("mode", "level", "cudagraph_mode", "cudagraph_capture_sizes", "custom_ops")
# The engine's config is resolved already. These fields still say what was asked for.
_AS_ASKED = (
    *("model", "revision", "tokenizer-mode", "trust-remote-code", "load-format", "kv-cache-dtype"),
    *("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size", "seed"),
    *("decode-context-parallel-size", "quantization"),
)
_LONGEST = 100_000
_STATED_VERSION = re.compile(
    r"(?i)vllm(?: version *: *|==| +version +| +v)(\d+\.\d+\.\d[\w.+]{0,60})"
)
_OFFLINE = re.compile(r"Processed prompts:|Adding requests:|entrypoints/llm\.py")
_SERVER = re.compile(r"APIServer|ApiServer|api_server\.py|API server")
_BEFORE_DP_AND_EP = ">=0.2,<0.7.3"
_LARGEST = 200 << 20
_TASKS = re.compile(r"Supported[_ ]tasks: [\[(]([^\])\n]*)")
# In an access log, a URL or `vllm bench serve`; not in the routes that any server lists.
_ASKED = re.compile(
    r"(?:POST |:\d{2,5}|--endpoint[ =])(?:/v\d)?(?:/chat)?/(completions|embeddings|score|rerank)\b"
    r"|--backend[ =](?:openai|vllm)-(embeddings|rerank)"
)


def arguments_in(text: str, version: str | None) -> ImportedLaunch | None:
    """Reads the arguments that vLLM logs at startup."""
    if not (found := _ARGUMENTS.search(text)):
        return None
    values, is_whole = _settings(_rest_of_line(text, found.end()), {})
    launch = ImportedLaunch(f"the arguments at line {_line(text, found)}", is_whole=is_whole)
    launch.flags = {
        flag: _asked_for(flag, value, launch)
        for flag, value in values.items()
        if flag not in _NO_FLAGS and value is not None
        if not (found["all"] and is_unset(flag, value, version))
    }
    launch.flags |= {"model": values["model-tag"]} if values.get("model-tag") else {}
    return launch


def config_in(text: str) -> ImportedLaunch | None:
    """Reads the config that the engine logs at startup."""
    if not (found := markers.ENGINE_CONFIG.search(text)):
        return None
    values, _ = _settings(_rest_of_line(text, found.end()), None)
    launch = ImportedLaunch(f"the engine's config at line {_line(text, found)}", is_whole=False)
    launch.flags = {flag: values[flag] for flag in _AS_ASKED if values.get(flag)}
    if "enforce-eager" in values:
        launch.flags["enforce-eager"] = (
            values["enforce-eager"] or values.get("device-config") == "cpu"
        )
    if values.get("disable-custom-all-reduce") and values.get("device-config") != "cpu":
        launch.flags["disable-custom-all-reduce"] = True
    if values.get("enable-prefix-caching") is False and "V1" in found[0]:
        launch.flags["enable-prefix-caching"] = False
    if length := values.get("max-seq-len"):
        launch.flags["max-model-len"] = length
    launch.assumed.append("the flags: the engine's config shows only some, and those resolved")
    if values.get("speculative-config"):
        launch.left_out.append("--speculative-config: the log has only a part of it")
    return launch


def calls_in(text: str) -> Iterator[ImportedLaunch]:
    """Reads each call in the text's Python code that makes an engine, also through a helper."""
    if not _CALL.search(text):
        return
    constants = {name: _value(value, {}) for name, value in _CONSTANT.findall(text)}
    env, helpers = dict(_VARIABLE.findall(text)), dict[str, ImportedLaunch]()
    for found in _CALL.finditer(text):
        if not (launch := _call(text, found, constants)):
            continue
        launch.env = dict(env)
        around = _PASSES_ON.findall(text[max(0, found.start() - 2000) : found.start()])[-1:]
        passed = around and re.match(rf"[^)]*\*\*{around[0][1]}\b", text[found.end() :][:2000])
        if passed and re.search(_CALL_OF % around[0][0], text):
            helpers[around[0][0]] = launch
        elif not launch.is_whole or {*map(str, launch.flags.values())} - {UNKNOWN}:
            yield launch
    for name, inner in helpers.items():
        for found in re.finditer(_CALL_OF % name, text):
            if launch := _call(text, found, constants):
                flags = inner.flags | launch.flags
                yield replace(launch, flags=flags, env=dict(env), is_offline=inner.is_offline)


def _call(text: str, found: re.Match[str], constants: dict[str, Any]) -> ImportedLaunch | None:
    code = re.sub(r"(?m)(?:^|\s)# .*", "", text[found.end() : found.end() + _LONGEST])
    values, is_closed = _settings(re.sub(r"^(?=\s*[^\s=,)*]+\s*[,)])", "model=", code), constants)
    before = text[max(0, found.start() - 500) : found.start()]
    if not is_closed or re.search(r'File ".*\n$', before):  # a traceback shows only a part
        return None
    flags = {flag: value for flag, value in values.items() if value is not None}
    source, is_whole = (
        f"the {found[1]}(...) at line {_line(text, found)}",
        "**" not in code.partition(")")[0],
    )
    # An asynchronous engine is a server's.
    return ImportedLaunch(source, flags, is_whole=is_whole, is_offline="Async" not in found[1])


def _asked_for(flag: str, value: Any, launch: ImportedLaunch) -> Any:
    """Reduces a full dump of the compilation config to the fields that people set."""
    if flag == "compilation-config" and isinstance(value, dict) and "cache_dir" in value:
        launch.assumed.append(f"of --{flag}, only {', '.join(_OF_COMPILATION)} were set")
        return {key: value[key] for key in _OF_COMPILATION if value.get(key) not in (None, [])}
    return value


def _settings(text: str, names: Mapping[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """Parses `name=value` entries, and also tells whether the list was closed.

    `names` are the known constants. Without them, a bare word is taken as a string.
    """
    *entries, last = entries_of(tokens_of(text))
    values = {
        entry[0].strip("'\"").replace("_", "-"): _value("".join(entry[2:]), names)
        for entry in entries  # the last of an open list may be cut
        if len(entry) > 2 and entry[1] in "=:"
    }
    return values, last in ([")"], ["}"])


def _value(text: str, names: Mapping[str, Any] | None) -> Any:
    text = _ENUM.sub(lambda enum: repr(enum[2]) if enum[1] == "CUDAGraphMode" else enum[3], text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _literal(ast.parse(text, mode="eval").body, names)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return UNKNOWN


def _literal(node: ast.expr, names: Mapping[str, Any] | None) -> Any:
    match node:
        case ast.Name(id=name):
            return name if names is None else names.get(name, UNKNOWN)
        case ast.Attribute(attr=name) if names is None:
            return name.lower()
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [_literal(item, names) for item in items]
        case ast.Dict(keys=keys, values=items):
            pairs = zip(keys, items, strict=True)
            return {str(_literal(k, names)): _literal(v, names) for k, v in pairs if k}
        case ast.Call(args=[], keywords=[_, *_] as keywords):  # a config's class
            fields = {str(one.arg): _literal(one.value, names) for one in keywords}
            return {k: v for k, v in fields.items() if v not in (None, "") and k != "engine_id"}
    return ast.literal_eval(node)


def _rest_of_line(text: str, start: int) -> str:
    return text[start : start + _LONGEST].partition("\n")[0]


def _line(text: str, found: re.Match[str]) -> int:
    return text.count("\n", 0, found.start()) + 1


def read_report(
    source: Source, folder: Path, nth: int | None, values: Mapping[str, str] | None = None
) -> Account:
    """Reads a text. `nth` chooses among its commands, and `folder` has the files that it names."""
    content = bytearray()
    for block in source.blocks():
        content += block
        if len(content) > _LARGEST:
            raise UsageError(f"{source.name} is over 200 MiB; give its start and its error")
    text = re.sub(r"\r\n?", "\n", ANSI_ESCAPE.sub("", content.decode(errors="replace")))
    text, commands = without_marks(text), Commands(Inputs(folder, values))
    # Output that was pasted below a script makes it a report.
    is_report = bool(_ARGUMENTS.search(text) or markers.ENGINE_CONFIG.search(text))
    if is_report or not read_file(text, source.name, commands):
        return _read_prose(text, Source(source.name, io.BytesIO(content)), commands, nth)
    if not (deployments := deployments_in(commands, [])):
        raise _refusal(text, source.name, commands)
    chosen = nth_of(deployments, 1 if nth is None else nth, source.name)
    account = account_of(chosen, deployments, commands, nth is not None)
    account.pooling_api = _pooling_api(text)
    return account


def _refusal(text: str, name: str, commands: Commands) -> UsageError:
    cause = why_not_understood(text, name, commands)
    return UsageError(f"{name} has no command or log of vLLM{'; ' * bool(cause)}{cause}")


def _read_prose(text: str, source: Source, commands: Commands, nth: int | None) -> Account:
    verdict, roster = judge_logs([source], built_in_rules())
    stated = _STATED_VERSION.search(text) or VLLMS_IMAGE.search(text)
    version = verdict.vllm_version or (stated and stated[1] and stated[1].rstrip(".")) or None

    blocks = [block[1] for block in _BLOCK.finditer(text)]
    read_prose(_without_deployments(text, commands), commands)
    commands.launches.sort(key=lambda launch: launch.line)
    read_here_documents(commands)
    commands.launches += calls_in(text)
    written = deployments_in(commands, blocks)
    launches = [*filter(None, (arguments_in(text, version), config_in(text)))]
    for launch in launches:
        launch.is_offline = bool(_OFFLINE.search(text)) and not _SERVER.search(text)
        commands.inputs.note_secrets(launch.flags)
    logged = [one for launch in launches for one in deployments_of([launch], commands)]
    if not (written or logged or verdict.root_cause or any(p.name for p in roster.processes)):
        raise _refusal(text, source.name, commands)
    whole = [one for one in (*written[:1], *logged) if one.servers[0].is_whole]
    chosen = [*whole, *written, *logged, Deployment([ImportedLaunch("a log", is_whole=False)])][0]
    chosen = chosen if nth is None else nth_of(written, nth, source.name)
    chosen.servers[0].left_out += map(str, commands.unreadable[:3])

    account = account_of(chosen, written, commands, nth is not None)
    account.is_report, account.version, account.pooling_api = True, version, _pooling_api(text)
    shown, account.guessed = _of_ranks(roster, text)
    for one in reversed(launches):
        wanted = ("model", "enforce-eager", *PARALLEL_FLAGS, DCP_FLAG)
        shown |= {k: v for k, v in one.flags.items() if k in wanted}
    if version and in_range(version, _BEFORE_DP_AND_EP):
        shown = {"data-parallel-size": 1, "enable-expert-parallel": False} | shown
    account.shown = shown
    account.failure = without_tokens(summary(verdict.root_cause)) if verdict.root_cause else None
    return account


def _without_deployments(text: str, commands: Commands) -> str:
    """Reads the code blocks that are deployment files, and blanks them."""

    def read(block: re.Match[str]) -> str:
        found = len(commands.launches)
        read_embedded(textwrap.dedent(block[1]), commands)
        for launch in commands.launches[found:]:
            launch.line = _line(text, block)
        return "\n" * block[0].count("\n") if len(commands.launches) > found else block[0]

    return _BLOCK.sub(read, text)


def _pooling_api(text: str) -> str | None:
    """Tells a pooling model by the requests that it got, or else by the tasks that vLLM lists."""
    tasks = found[1] if (found := _TASKS.search(text)) else ""
    asked = {name for match in _ASKED.findall(text) for name in match if name}
    if "generate" in tasks or ("completions" in asked and not tasks):
        return None
    if asked & {"score", "rerank"}:
        return SCORE
    if "embeddings" in asked or re.search("'embed'", tasks):
        return EMBEDDINGS
    return SCORE if re.search("'(?:classify|score)'", tasks) else None


def _of_ranks(roster: LogOnlyRoster, text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the flags that the log's ranks prove, and the least sizes that they imply."""
    layout, names = roster.layout, [process.name for process in roster.processes if process.name]
    # Some versions name their only engine DP0 too, so that proves nothing either way.
    is_one_engine = not layout.has_dp and all(name.dp is None for name in names) and layout.tp
    has_ep = markers.EXPERT_MAP.search(text) or any(name.ep is not None for name in names)
    proven = (layout.dp or (1 if is_one_engine else None), layout.tp, layout.pp, has_ep and True)
    shown = {flag: value for flag, value in zip(PARALLEL_FLAGS, proven, strict=True) if value}
    if re.search(r"Capturing (?:CUDA graph|cudagraph)|Graph capturing finished", text):
        shown["enforce-eager"] = False
    engines = max((name.dp + 1 for name in names if name.dp is not None), default=1)
    engines = max(engines, 2 if "DPEngineCoreProc" in text else 1)
    seen = max((int(rank) + 1 for rank in re.findall(r"\[rank(\d{1,3})\]:", text)), default=1)
    within = layout.ranks_per_engine or (max(seen, 2 if has_ep else 1) if engines == 1 else 1)
    return shown, {
        "data-parallel-size": engines,
        "tensor-parallel-size": within // (layout.pp or 1),
        DCP_FLAG: max((name.dcp + 1 for name in names if name.dcp is not None), default=1),
    }
