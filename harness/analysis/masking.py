"""A verdict without the secrets of its log, since people paste it into issues."""

import re
from dataclasses import fields, is_dataclass, replace
from typing import Any

from harness.core.recording.secrets import MASK, is_secrets_name, secret_spans
from harness.core.verdict import Verdict

_WORD_OF_A_SENTENCE = re.compile(r"(?<= )[A-Za-z][a-z]{0,13}[.,:]?")  # as in "--api-key is needed"


def without_secrets(verdict: Verdict) -> Verdict:
    """Masks the verdict's texts. It follows judging, so that rules have seen the real lines."""
    masked: Verdict = _masked(verdict)
    return masked


def _masked(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _masked(getattr(value, f.name)) for f in fields(value)})
    if isinstance(value, list | tuple):
        return type(value)(map(_masked, value))
    return masked_text(value) if type(value) is str else value


def masked_text(text: str) -> str:
    """Masks what looks like a secret in one line."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(secret_spans(text)):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        elif not _is_prose_or_source(text, start, end):
            spans.append((start, end))
    for start, end in reversed(spans):
        # Word by word, because a rule that is printed for the line takes a mask for one word.
        text = text[:start] + re.sub(r"\S+", MASK, text[start:end]) + text[end:]
    return text


def _is_prose_or_source(text: str, start: int, end: int) -> bool:
    value = text[start:end]
    is_variable = bool(re.fullmatch(r"(?:[a-z]+_)*(?:token|key|password)", value))
    return (
        bool(_WORD_OF_A_SENTENCE.fullmatch(text, start, end))
        or value.startswith("${")
        or (is_variable and is_secrets_name(value))  # as in a traceback's `token=hf_token`
    )
