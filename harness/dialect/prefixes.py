"""How vLLM's processes name themselves, in log prefixes and in titles, since 0.6."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from harness.text import ANSI_ESCAPE

_PREFIX = re.compile(r"\((?P<name>[A-Za-z][\w .=-]{0,80}?) pid=(?P<pid>\d+)(?:, ip=[\w.:]+)?\) ?")
_TORCH_RANK = re.compile(r"\[rank(\d+)\]: ?")
_LEVEL = r"(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.,]+ \[?[\w./-]+:\d+\] ?"
_VLLM_RECORD = re.compile(rf"(?:{_PREFIX.pattern})?{_LEVEL}")
_RECORD = re.compile(
    _LEVEL + r"|(?P<torch>[IWE])\d{4} [\d:.]+ \d+ [\w./-]+:\d+\] ?(?:\[\d+/[\d_]+\] ?)?"
)
_TORCH_LEVELS = {"I": "INFO", "W": "WARNING", "E": "ERROR"}


class Role(StrEnum):
    API_SERVER = "api-server"
    COORDINATOR = "coordinator"
    ENGINE = "engine"
    WORKER = "worker"


class ParsedLine(NamedTuple):
    name: str | None
    pid: int | None
    torch_rank: int | None
    level: str | None
    message: str


@dataclass(frozen=True)
class Name:
    role: Role
    index: int | None = None  # of an API server, or of a worker within its engine
    dp: int | None = None
    pp: int | None = None
    tp: int | None = None
    ep: int | None = None
    is_v0_worker: bool = False


_NAMES = (
    (Role.API_SERVER, r"(?i:apiserver)(?:_(?P<index>\d+))?(?:_DP\d+)?"),
    (Role.COORDINATOR, r"(?:VLLM_DP_|DP)Coordinator"),
    (Role.ENGINE, r"(?:DP)?(?:MoE)?EngineCore(?:Actor)?(?:_(?:DP)?(?P<dp>\d+))?"),
    (Role.WORKER, r"VllmWorker(?: rank=|-)(?P<index>\d+)"),
    (Role.WORKER, r"VllmWorkerProcess|RayWorker(?:Wrapper|Proc)"),
    (
        Role.WORKER,
        r"(?:Vllm)?Worker(?:[_ ](?:DP(?P<dp>\d+)|PP(?P<pp>\d+)|TP(?P<tp>\d+)|EP(?P<ep>\d+)"
        r"|[A-Z]+\d+))*",
    ),
)


def parse_line(text: str) -> list[ParsedLine]:
    """A line's parts: a progress bar redraws itself with \\r, and a record can be glued to it."""
    if "\x1b" in text:
        text = ANSI_ESCAPE.sub("", text)
    parts = []
    for redrawn in text.rstrip("\r").split("\r"):
        part = _without_prefixes(redrawn)
        if part.level is None and (glued := _VLLM_RECORD.search(part.message)):
            parts.append(part._replace(message=part.message[: glued.start()]))
            part = _without_prefixes(part.message[glued.start() :])
        parts.append(part)
    return parts


def _without_prefixes(text: str) -> ParsedLine:
    """Where prefixes nest, the last one names the writer."""
    name = pid = torch_rank = level = None
    position = 0
    while True:
        if (found := _PREFIX.match(text, position)) and parse_name(found["name"]):
            name, pid = found["name"], int(found["pid"])
        elif found := _TORCH_RANK.match(text, position):
            torch_rank = int(found[1])
        elif level is None and (found := _RECORD.match(text, position)):
            level = found["level"] or _TORCH_LEVELS[found["torch"]]
        else:
            return ParsedLine(name, pid, torch_rank, level, text[position:])
        position = found.end()


@lru_cache(maxsize=1024)
def parse_name(name: str) -> Name | None:
    for role, pattern in _NAMES:
        if found := re.fullmatch(pattern, name):
            numbers = {key: int(value) for key, value in found.groupdict().items() if value}
            return Name(role, is_v0_worker=name == "VllmWorkerProcess", **numbers)
    return None


def parse_title(title: str) -> Name | None:
    """`VLLM::Worker_TP1`; the part before the colons can be configured."""
    found = re.fullmatch(r"[\w-]+::([\w =-]+)", title)
    return parse_name(found[1]) if found else None
