"""A regular expression for one error, in this run and the next."""

import re

from harness.record.secrets import MASK

_WORD, _HEX, _NUMBER = r"\w+", "[0-9a-f-]+", r"\d+"
# What differs between two runs with the same failure, each with the pattern that replaces it.
# None keeps a number that says which failure it is.
_PARTS = (
    (re.escape(MASK), r"\S+"),  # the log itself has the secret there
    (r"\b(?:rank ?|engine|driver|launcher|node|code:? -?|Errno |error |signal )\d+", None),
    (r"(?:(?<=/psm_)|(?<=/sem\.mp-)|(?<=/nccl-)|(?<=/torch_))\w+", _WORD),
    (r"(?<=/vllm-harness-)\d+-\w+", r"\d+-\w+"),
    (r"(?<=/tmp)\w{8}\b", _WORD),
    (r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", _HEX),
    (r"(?<=\b0x)[0-9a-f]+", _HEX),
    (r"(?<![A-Za-z0-9])(?=[a-f]*\d)(?=\d*[a-f])[0-9a-f]{6,}(?![A-Za-z0-9])", _HEX),
    (r"(?<![A-Za-z0-9])\d{8,}(?![A-Za-z0-9])", _HEX),  # an id can happen to have no letter
    (r"(?:(?<![A-Za-z0-9])|(?<=pid)|(?<=api-server))(?!0x)\d+", _NUMBER),
)
_VARYING = re.compile("|".join(f"({found})" for found, _ in _PARTS))
# Whether a leaked file's owner was seen is a matter of timing.
_SIZE_AND_OWNER = re.compile(r"(?<= was left behind) \(\d+ bytes?\).*")


def pattern_for(text: str) -> str:
    """It matches the whole text, with any numbers, ids, random names and secrets."""
    text, has_more = _SIZE_AND_OWNER.subn("", text)
    parts, position = [], 0
    for found in _VARYING.finditer(text):
        replacement = _PARTS[(found.lastindex or 1) - 1][1]
        parts += [_escaped(text[position : found.start()]), replacement or _escaped(found[0])]
        position = found.end()
    return f"^{''.join(parts)}{_escaped(text[position:])}{'' if has_more else '$'}"


def _escaped(text: str) -> str:
    """`re.escape` would also escape every space and hyphen."""
    return re.sub(r"[\\.^$*+?()[\]{}|]", r"\\\g<0>", text)
