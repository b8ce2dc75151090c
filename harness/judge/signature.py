"""What stays the same when one bug shows again: in another run, rank, place or version."""

import hashlib
import re
from pathlib import PurePath

from harness.dialect import markers
from harness.judge.problem import Problem
from harness.kinds import Kind
from harness.logs.findings import Finding, Form

ALGORITHM = "1"

_INCIDENTAL = re.compile(
    r"""(?x)
    \b[a-z]{2,5}://[\w.:\[\]-]+ | (?<![\w.-])[\w.-]{1,80}:\d{2,5}\b  # hosts, by name or number
    | \bv?\d+(?:\.\d+)+(?:[.+]?[a-z]+\d[\w.+]*|\+\w+)        # versions
    | (?:(?<![\w/])[\w.+~-]*(?:/[\w.+@~=-]+)+/?)(?::\d+)?   # paths, URLs' tails and model names
    | \[[\d, -]*\] | \([\d, -]*\)                         # shapes, of any number of dimensions
    | \b(?:0x)?[0-9a-f]{6,}\b | (?<![A-Za-z])\d[\d.,]*(?:\ ?[KMGT]i?B\b|\ bytes\b)?
    """
)
_NAME_WITH_NUMBER = re.compile(
    r"(?i)\b(?:[\w-]*?(?:rank|worker|core|[dtpe]p|pid|psm|cuda))[_-]?\d\w*"
)
_REQUEST_ID = re.compile(r"\b(?:chatcmpl|cmpl|resp|embd|req|request|tmp)[\w-]{6,}")
_RUNS_OF_BLANKS = re.compile(r"#(?:[\s,:.#_-]*#)+")
_MODULE = re.compile(r"^(?:\w+\.)+(?=\w+(?::|$))")
# Sentences that versions add to the same error.
_ADVICE = re.compile(r"\.? +(?:Did you mean|Please |Try |See |For more |Set TORCH|Consider ).*")
_COMMON_FUNCTIONS = ("forward", "__init__", "__post_init__", "apply", "build", "load_weights")
_WRAPPER = re.compile(r"Error in model execution(?: \(input dumped to \S+\))?: ")


def signature(problem: Problem) -> str:
    digest = hashlib.sha256(f"{problem.kind}|{_essence(problem)}".encode(errors="replace"))
    return f"{ALGORITHM}:{digest.hexdigest()[:16]}"


def _essence(problem: Problem) -> str:
    # CUDA reports an illegal access late, so its wording and its stack are a bystander's.
    if problem.kind is Kind.ILLEGAL_MEMORY_ACCESS:
        return ""
    if problem.kind is Kind.WRONG_OUTPUT:  # which answers go wrong varies
        return problem.message.partition("; ")[0]
    finding, rule = problem.finding, problem.rule
    # A native crash says little but where it happened.
    place = problem.function if problem.kind is Kind.NATIVE_CRASH else None
    if finding and rule and rule.identity != "message":
        return f"{rule.name}|{_plain(finding.matched) if rule.identity == 'match' else ''}|{place}"
    message = problem.message
    if relay := markers.RELAY.match(message):
        message = relay["error"]
    if finding and finding.form is Form.LINE:
        message = message[max(0, message.find(finding.matched)) :]
    message = _ADVICE.sub("", _WRAPPER.sub("", _MODULE.sub("", message)))
    if finding and " " not in message:
        return f"{message}|{problem.function}|{_place_of_wordless(finding)}"
    return f"{_plain(message)}|{problem.function}"


def _place_of_wordless(finding: Finding) -> str:
    """A bare `AssertionError` in a `forward` could be any of hundreds."""
    asserted = finding.asserted or ""
    if asserted or finding.function not in _COMMON_FUNCTIONS:
        return _plain(asserted)
    paths = (frame.partition(":") for frame in reversed(finding.frames))
    return next(PurePath(path).name for path, _, name in paths if name == finding.function)


def _plain(text: str) -> str:
    for incidental in (_REQUEST_ID, _NAME_WITH_NUMBER, _INCIDENTAL, _RUNS_OF_BLANKS):
        text = incidental.sub("#", text)
    return " ".join(text.split())[:200]
