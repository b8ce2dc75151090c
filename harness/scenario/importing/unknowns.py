"""Marks within a value for what only a run would know, such as an unset variable.

They are made of Unicode's noncharacters, so a mark stays one word through any number of shells.
"""

import re
from collections.abc import Iterable

UNKNOWN, _END, _END_OF_SECRET = "\ufdd0", "\ufdd1", "\ufdd2"
MARK = re.compile(f"{UNKNOWN}(?P<name>[\\w.@:+-]*)(?:{_END}|(?P<secret>{_END_OF_SECRET}))?")
_VARIABLE = re.compile(r"\w+|@")
_TEMPLATE = re.compile(r"\$?\{\{-? *([\w.$][^{}]*)\}\}|^<([A-Za-z][^<>]*)>$")


def unknown(name: str) -> str:
    """Marks a variable's value. `cmd:NAME` is a command's output, and `the:WORDS` anything else."""
    return UNKNOWN + re.sub(r"[^\w.@:+-]+", "_", name)[:200] + _END


def secret(name: str) -> str:
    """Marks a value that the deployment takes from a store of secrets."""
    return UNKNOWN + re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) + _END_OF_SECRET


def depending_on(cause: str, flags: Iterable[str]) -> str:
    """Marks what only one side of a branch sets. `cause` has the mark that left the branch open."""
    found = MARK.search(cause)
    name = found["name"].partition("+")[0] if found else ""
    return unknown(f"{name}+{'+'.join(dict.fromkeys(flags))}")


def variable_of(text: str) -> str | None:
    """Returns the name of the unset variable that a text consists of."""
    found = MARK.fullmatch(text)
    is_plain = found and not found["secret"] and _VARIABLE.fullmatch(found["name"])
    return found["name"] if found and is_plain else None


def variables_in(text: str) -> list[str]:
    """Lists the variables that would decide a text's marks."""
    names = (found["name"].partition("+")[0] for found in MARK.finditer(text))
    return [*dict.fromkeys(filter(_VARIABLE.fullmatch, names))]


def in_words(text: str) -> str:
    """Says what a text's marks stand for."""
    return " and ".join(dict.fromkeys(_in_words(one["name"]) for one in MARK.finditer(text)))


def _in_words(name: str) -> str:
    name, _, flags = name.partition("+")
    kind, _, rest = name.rpartition(":")
    words = {"cmd": f"the result of {rest}", "the": f"the {rest.replace('_', ' ')}"}
    said = words.get(kind, f"${name}") if name else "its value"
    return said + (f" (which decides {flags.replace('+', ', ')})" if flags else "")


def split_at_colons(text: str) -> list[str]:
    """Splits a text, but none of its marks."""
    return re.split(f":(?![^{UNKNOWN}]*[{_END}{_END_OF_SECRET}])", text)


def with_placeholders_marked(text: str) -> str:
    """Marks what a template or a reader was to fill in: `{{ size }}`, or a whole `<model>`."""
    return _TEMPLATE.sub(lambda one: unknown(f"the:placeholder {(one[1] or one[2]).strip()}"), text)


def shown(text: str) -> str:
    return MARK.sub(lambda one: f"${one['name']}" if one["name"].isidentifier() else "?", text)


def without_marks(text: str) -> str:
    """Removes from a file's text what could pass for a mark, or end a C string."""
    return re.sub(f"[\0{UNKNOWN}{_END}{_END_OF_SECRET}]", "", text)
