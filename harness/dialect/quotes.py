"""Where a line quotes a prompt or an answer, which can hold any words."""

import re
from collections.abc import Iterator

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
    """A quote that is never closed quotes nothing: any other output may have run into it."""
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
