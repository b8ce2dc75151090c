"""Trying many patterns at the cost of one: only those whose literal words occur can match."""

import importlib
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

from ahocorasick_rs import BytesAhoCorasick, Implementation

from harness.core.text import remembering

# The standard library's own parser of patterns. It has had this name since 3.11, but no stubs.
_parser: Any = importlib.import_module("re._parser")

_SHORTEST_WORD = 3
_MOST_SPELLINGS = 24
# Not those that JSON escapes, since a log can be searched before it is unwrapped.
_PLAIN = {code: chr(code).lower() for code in range(32, 127) if chr(code) not in '"\\<>&'}
_WINDOW, _OVERLAP = 2000, 500


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern on first use. All rules would take as long as judging a small log."""
    return re.compile(pattern, re.MULTILINE)


@cache
def required_words(pattern: str) -> set[str] | None:
    """Returns lower-case words of which every match holds one, or None if there are none."""
    words = _best_words(_parser.parse(pattern))
    return words if _shortest(words) >= _SHORTEST_WORD else None


def word_finder(words: Iterable[str]) -> BytesAhoCorasick:
    return BytesAhoCorasick([word.encode() for word in words], implementation=Implementation.DFA)


class PatternIndex:
    """A list of patterns, of which only those are tried whose literal words are in the text."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self.words = [required_words(pattern) for pattern in patterns]
        self._always = {index for index, words in enumerate(self.words) if words is None}
        pairs = [(word, index) for index, words in enumerate(self.words) for word in words or ()]
        self._finder = word_finder(word for word, _ in pairs)
        self._owners = [index for _, index in pairs]
        # Each pattern that matches a text, by its index and in that order.
        self.matches = remembering(lambda text: tuple(self._matches(text)))

    def _matches(self, text: str) -> Iterator[tuple[int, re.Match[str]]]:
        if len(text) <= _WINDOW + _OVERLAP:
            for index in self._candidates(text):
                if found := compiled(self._patterns[index]).search(text):
                    yield index, found
            return
        # Windows keep a pattern that backtracks linear in the length of the line.
        firsts: dict[int, re.Match[str]] = {}
        for start in range(0, len(text), _WINDOW):
            end = start + _WINDOW + _OVERLAP
            for index in self._candidates(text[start:end]):
                if index not in firsts and (
                    found := compiled(self._patterns[index]).search(text, start, end)
                ):
                    firsts[index] = found
        yield from sorted(firsts.items())

    def _candidates(self, text: str) -> list[int]:
        lowered = text.encode(errors="ignore").lower()
        hits = self._finder.find_matches_as_indexes(lowered, overlapping=True)
        if not (hits or self._always):
            return []
        return sorted(self._always.union([self._owners[hit[0]] for hit in hits]))


def _best_words(items: Iterable[tuple[Any, Any]]) -> set[str]:
    choices, run = [], {""}
    for operation, argument in items:
        if operation is _parser.LITERAL and argument in _PLAIN and len(run) == 1:
            run = {run.pop() + _PLAIN[argument]}
            continue
        spellings = _spellings([(operation, argument)])
        if spellings and len(run) * len(spellings) <= _MOST_SPELLINGS:
            run = {start + end for start in run for end in spellings}
            continue
        choices.append(run)
        run = spellings or {""}
        if operation is _parser.SUBPATTERN:
            choices.append(_best_words(argument[-1]))
        elif operation is _parser.BRANCH:
            choices.append({word for branch in argument[1] for word in _best_words(branch)})
        elif operation in (_parser.MAX_REPEAT, _parser.MIN_REPEAT) and argument[0]:
            choices.append(_best_words(argument[2]))
    return max([*choices, run], key=_shortest)


def _spellings(items: Iterable[tuple[Any, Any]]) -> set[str] | None:
    """Returns every text that the items match, if those are few."""
    spellings = {""}
    for operation, argument in items:
        if operation is _parser.LITERAL:
            if argument not in _PLAIN:
                return None
            spellings = {start + _PLAIN[argument] for start in spellings}
            continue
        if operation is _parser.SUBPATTERN:
            ends = [_spellings(argument[-1]) or set()]
        elif operation is _parser.BRANCH:
            ends = [_spellings(branch) or set() for branch in argument[1]]
        elif operation is _parser.IN:
            ends = [_spellings([member]) or set() for member in argument]
        elif operation is _parser.MAX_REPEAT and argument[:2] == (0, 1):
            ends = [{""}, _spellings(argument[2]) or set()]
        else:
            return None
        spellings = {start + end for start in spellings for some in ends for end in some}
        if not all(ends) or len(spellings) > _MOST_SPELLINGS:
            return None
    return spellings


def _shortest(words: set[str]) -> int:
    return min(map(len, words))
