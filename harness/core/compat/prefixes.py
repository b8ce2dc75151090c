"""The parts of one of vLLM's log lines: who wrote it, and which text it only quotes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from harness.core.text import ANSI_ESCAPE, remembering

_KEY = re.compile(
    r"""(?i)(?:\b|_)(?:prompts?|texts?|content|messages|outputs?|responses?|completions?|answer"""
    r"""|question|query|inputs?|input_value|arguments)\\?['"]?(?: ?#?\d+)?\s?[:=]\s*"""
    r"""(?=[\[{(]*\\?['"])"""
)
# As Python and JSON write it, or as JSON within a string does. What follows a line that was cut
# off can bring a quote of its own, but then mostly an opening one.
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\\".*?(?<!\\)\\")(?!\w)"""
# A logger that writes JSON, such as loguru, can have its own message under "text".
_JSON_RECORD = re.compile(r'\{.*?(?<!\\)"(?:level(?:name)?|severity)": ?[{"]')
_ANY_STRING = re.compile(rf"(?<![a-z]{{2}}){_STRING}")
_TOKEN = re.compile(rf"""(?P<string>{_STRING})|(?P<open>[\[{{(])|(?P<close>[\]}})])|['"]""")

# Ray gives its actors' output a prefix of the same form, whatever they are called.
_PREFIX = r"\((?:(?P<name>[A-Za-z_][\w .:=#-]{0,80}?) )?pid=(?P<pid>\d{1,9})(?:, ip=[^)\s]+)?\) ?"
_RECORD = (
    r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]{5,10} [\d:.,]{8,20} "
    r"\[?(?P<site>[\w./<>-]{1,200}:\d{1,6})\] ?"
)
_TORCH_RANK = r"\[rank(?P<rank>\d{1,6})\]: ?"
_TORCH_RECORD = (
    r"\[?(?P<torch>[IWEF])(?:\d{3,4} [\d:.]{8,20} +(?:\d+ )?| )[\w./-]{1,200}:\d+\] ?"
    r"(?:\[\d+/[\d_]+\] ?)?"
)
# Python's usual format, which a logging configuration puts in place of vLLM's.
_CONFIGURED_RECORD = (
    r"(?:[\d-]{10} [\d:,.]{8,12} )?- (?P<logger>vllm[\w.]*) - (?P<named_level>[A-Z]{4,8}) - "
)
_RAYLET = r"\(raylet(?:, ip=[^)\s]+)?\) "
_ANY_HEAD = re.compile(
    "|".join((_PREFIX, _RECORD, _TORCH_RANK, _TORCH_RECORD, _CONFIGURED_RECORD, _RAYLET))
)
_GLUED_HEAD = re.compile("|".join((_PREFIX, _RECORD, _TORCH_RANK)))
_HINT_OF_HEAD = re.compile(r"pid=\d|\d\]")
_RAY_REPEAT = re.compile(r" ?\[repeated \d+x across cluster\].*")
_TORCH_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}
# The level in any other logger's header, after its stamps, ids and name.
_OTHER_LEVEL = re.compile(
    r"\s*+(?:(?>[^\s\d]{0,60}\d\S{0,80})\s++|\[[^\]]{0,80}\]\s*+|[-|]\s++){0,8}?"
    r"(?:[\w.-]{1,60}:?\s++(?:[-|] )?)??"
    r"(?:\[?(?P<word>DEBUG|INFO|WARN|ERROR|CRITICAL|FATAL)(?:ING)?(?![\w=])"
    r"|\[(?P<bracketed>(?i:debug|info|warn|error|critical|fatal))(?i:ing)?\]"
    r"|(?P<plain>Error|error|[Ff]atal): )"
)
_OTHER_LEVELS = {"WARN": "WARNING", "FATAL": "CRITICAL"}


class Role(StrEnum):
    """What one of vLLM's processes is for."""

    API_SERVER = "api-server"
    COORDINATOR = "coordinator"
    ENGINE = "engine"
    WORKER = "worker"


class ParsedLine(NamedTuple):
    """A log line, split into what its prefixes say and its message."""

    name: str | None
    pid: int | None
    torch_rank: int | None
    level: str | None
    message: str
    site: str | None = None  # the file and line that logged it, if vLLM's logger did
    outer: tuple[str, int] | None = None  # the name and pid of a prefix before the writer's own


@dataclass(frozen=True)
class ProcessName:
    """The role and ranks in the name that a vLLM process has in log prefixes and in its title."""

    role: Role
    index: int | None = None  # of an API server, or of a worker within its engine
    dp: int | None = None
    pp: int | None = None
    tp: int | None = None
    ep: int | None = None
    dcp: int | None = None
    is_v0_worker: bool = False
    is_ray_worker: bool = False


def is_quoted(text: str, position: int) -> bool:
    """Whether a place in a line lies within something like `prompt: '…'`."""
    return any(start <= position < end for start, end in _quoted(text))


def follows_a_key(text: str, position: int) -> bool:
    """Whether something like `prompt: '` comes before a place, closed or not."""
    return _KEY.search(text, 0, position + 1) is not None


def without_quoted(text: str, every_string: bool = False) -> str:
    """The line with its quoted prompts and answers blanked, so that positions stay as they are."""
    spans = (found.span() for found in _ANY_STRING.finditer(text)) if every_string else None
    parts, position = [], 0
    for start, end in spans or _quoted(text):
        parts += [text[position:start], "_" * (end - start)]
        position = end
    return "".join([*parts, text[position:]])


def _is_json(text: str) -> bool:
    return _JSON_RECORD.match(text) is not None


def _quoted(text: str) -> Iterator[tuple[int, int]]:
    """Yields the spans of quoted prompts and answers, which can hold any words.

    A quote that is never closed does not count, since other output may have run into it.
    """
    position = 0
    while key := _KEY.search(text, position):
        position, depth = key.end(), 0
        if key[0].startswith('text"') and text.count("{", 0, position) == 1 and _is_json(text):
            continue
        for token in _TOKEN.finditer(text, position):
            if token.lastgroup is None:
                break
            position = token.end()
            if token["string"]:
                yield token.span()
            depth += bool(token["open"]) - bool(token["close"])
            if depth <= 0:
                break


_NAMES = (
    (Role.API_SERVER, r"(?i:apiserver)(?:_(?P<index>\d+))?(?:_DP\d+)?"),
    (Role.COORDINATOR, r"(?:VLLM_DP_|DP)Coordinator"),
    (Role.ENGINE, r"(?:DP)?(?:MoE)?EngineCore(?:Actor)?(?:_(?:DP)?(?P<dp>\d+))?"),
    (Role.WORKER, r"VllmWorker(?: rank=|-)(?P<index>\d+)"),
    (Role.WORKER, r"VllmWorkerProcess|RayWorker(?:Wrapper|Proc|Vllm)?"),
    (
        Role.WORKER,
        r"(?:Vllm)?Worker(?:[_ ](?:DP(?P<dp>\d+)|PP(?P<pp>\d+)|TP(?P<tp>\d+)|EP(?P<ep>\d+)"
        r"|DCP(?P<dcp>\d+)|[A-Z]+\d+))*",
    ),
)


@remembering
def parse_line(text: str) -> Sequence[ParsedLine]:
    """Parses each part of a line: a progress bar redraws with \\r, and a record can follow it."""
    if "\x1b" in text:
        text = ANSI_ESCAPE.sub("", text)
    if "[repeated " in text:
        text = _RAY_REPEAT.sub("", text)
    parts = []
    for redrawn in text.rstrip("\r").split("\r"):
        part = _without_prefixes(redrawn)
        may_be_glued = part.level is None or "ERROR " in part.message
        if may_be_glued and (start := glued_head(part.message)):
            parts.append(part._replace(message=part.message[:start]))
            glued = _without_prefixes(part.message[start:])
            part = glued if glued.pid else glued._replace(name=part.name, pid=part.pid)
        parts.append(part)
    return parts


def glued_head(text: str) -> int | None:
    """Where the first prefix or record starts, unless it is part of a prompt."""
    if not _HINT_OF_HEAD.search(text):
        return None
    start = _first_head(text)
    # Looking for quotes costs more than looking for heads.
    return start and _first_head(without_quoted(text))


def _first_head(text: str) -> int | None:
    for found in _GLUED_HEAD.finditer(text):
        # Messages mention processes too, as in "Engine process (pid=7) died".
        if found["name"] or not found["pid"] or not found.start():
            return found.start()
    return None


def head_of_json_record(record: Mapping[str, object]) -> str:
    """The prefix and header that a record of vLLM's JSON formatter would have had as text."""
    level, logger, name = map(record.get, ("levelname", "name", "vllm_process_name"))
    prefix = f"({name} pid={record.get('process')}) " if name else ""
    head = f"{prefix}{level} {record.get('asctime')} [{logger}:0] "
    return head if str(logger).startswith("vllm") and not _without_prefixes(head).message else ""


def level_of(parsed: ParsedLine) -> str | None:
    """Returns a line's level, also from FlashInfer's, uvicorn's, Ray's and other loggers."""
    if parsed.level or not (found := _OTHER_LEVEL.match(parsed.message)):
        return parsed.level
    word = (found["word"] or found["bracketed"] or found["plain"]).upper()
    return _OTHER_LEVELS.get(word, word)


def _without_prefixes(text: str) -> ParsedLine:
    """Parses a line's prefixes. Where they nest, the last one names the writer."""
    name = pid = torch_rank = level = site = outer = None
    position = 0
    while found := _ANY_HEAD.match(text, position):
        if found["pid"]:
            if name and pid and pid != int(found["pid"]):
                outer = (name, pid)
            name, pid = found["name"], int(found["pid"])
        elif found["rank"]:
            torch_rank = int(found["rank"])
        elif found["level"]:
            level, site = found["level"], found["site"]
        elif found["torch"]:
            level = _TORCH_LEVELS[found["torch"]]
        elif found["logger"]:
            level, site = found["named_level"], found["logger"]
        position = found.end()
    return ParsedLine(name, pid, torch_rank, level, text[position:], site, outer)


@lru_cache(maxsize=1024)
def parse_name(name: str) -> ProcessName | None:
    if re.search(r"\d{7}", name):
        return None
    for role, pattern in _NAMES:
        if found := re.fullmatch(pattern, name):
            numbers = {key: int(value) for key, value in found.groupdict().items() if value}
            is_v0, is_ray = name == "VllmWorkerProcess", name.startswith("Ray")
            return ProcessName(role, is_v0_worker=is_v0, is_ray_worker=is_ray, **numbers)
    return None


def parse_title(title: str) -> ProcessName | None:
    """Parses a title such as `VLLM::Worker_TP1`. The part before the colons can be configured."""
    found = re.fullmatch(r"[\w-]+::([\w =-]+)(?:\.\w+)?", title)  # Ray adds the method
    return parse_name(found[1]) if found else None
