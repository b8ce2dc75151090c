"""Checks harness/core/compat against the source of vLLM's releases, which it only reads.

Exits with 1 if they disagree, and with 3 if a source cannot be had.
"""

import argparse
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from packaging.version import Version

from ci.check_versions.changes import changed_wordings, changes
from ci.check_versions.claims import Claim, claims_about, flags_of_the_tables
from ci.check_versions.release import Release, read
from ci.check_versions.sources import Index
from ci.check_versions.wording import OF_STACKS, Wordings, wordings
from harness.core.compat.versions import NEWEST_CHECKED, OLDEST_CHECKED
from harness.core.errors import MachineError
from harness.core.text import counted

_DISAGREES, _UNAVAILABLE = 1, 3


class Check:
    """Compares the harness with one release after another, and collects the disagreements."""

    def __init__(self) -> None:
        self._index = Index()
        self._read = lru_cache(maxsize=2)(self._read_release)
        self._undecided: dict[str, list[str]] = defaultdict(list)
        self._wrong: dict[str, list[str]] = defaultdict(list)
        self._unseen_flags, self._seen_patterns = flags_of_the_tables(), set[str]()

    def chosen(self, words: Sequence[str]) -> list[Version]:
        """Returns the releases that the arguments name, or else all that can be checked."""
        listed = sorted(v for v in self._index.sdists if v >= Version(OLDEST_CHECKED))
        listed = [version for version in listed if not version.is_prerelease]
        if not listed:
            raise MachineError(f"the package index has no vLLM from {OLDEST_CHECKED} on")
        if words:
            named = {"known": Version(NEWEST_CHECKED), "latest": listed[-1]}
            return sorted({named.get(word) or Version(word) for word in words})
        # A new release without a source must not pass for a checked one.
        bare = [v for v in listed if not self._index.sdists[v] and v < Version(NEWEST_CHECKED)]
        if bare:
            print(f"Without a source release, so not checked: {', '.join(map(str, bare))}")
        return sorted({*listed, Version(NEWEST_CHECKED)} - {*bare})

    def release(self, version: Version, wants_changes: bool) -> None:
        """Checks one release. For a new one, or on request, it also prints what changed."""
        is_new = version > Version(NEWEST_CHECKED)
        earlier = [v for v, sdist in self._index.sdists.items() if sdist and v < version]
        before = self._read(max(earlier)) if earlier and (is_new or wants_changes) else None
        release, matched = self._read(version)
        claims = list(claims_about(release, matched))
        self._record(release.version, claims)
        self._unseen_flags -= release.flags.keys()
        self._seen_patterns |= {name for name, words in matched.items() if words}
        print(f"{version}: {sum(c.by_source is not None for c in claims)} claims", flush=True)
        if before:
            print(f"  since {before[0].version}:")
            for line in (*changes(before[0], release), *changed_wordings(before[1], matched)):
                print(f"    {line}")
        if is_new:  # until somebody has looked, the harness expects every earlier wording
            for name, words in self._read(Version(NEWEST_CHECKED))[1].items():
                lost = sorted(words - matched[name]) if not name.startswith(OF_STACKS) else []
                self._record(
                    str(version), (Claim(f"{name} finds {w!r}", True, False) for w in lost)
                )

    def whole_range(self) -> None:
        """Reports the flags and patterns that no release has, which are mistakes or dead code."""
        for flag in sorted(self._unseen_flags):
            self._record("all", [Claim(f"one has --{flag}", True, False)])
        for name in sorted(self._read(Version(NEWEST_CHECKED))[1].keys() - self._seen_patterns):
            if not name.startswith("the rule "):  # most of these know other programs' words
                self._record("all", [Claim(f"{name} matches something", True, False)])

    def conclude(self) -> int:
        """Prints the results, and returns the exit code."""
        for text, versions in self._undecided.items():
            print(f"The source does not show whether {text}: {_listed(versions)}")
        for text, versions in self._wrong.items():
            print(f"DISAGREES: {text}: {_listed(versions)}")
        print(counted(len(self._wrong), "disagreement"))
        return _DISAGREES if self._wrong else 0

    def _record(self, version: str, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if claim.by_source is None:
                self._undecided[claim.text].append(version)
            elif claim.by_source != claim.by_harness:
                who = "the harness" if claim.by_harness else "the source"
                self._wrong[f"only {who} says that {claim.text}"].append(version)

    def _read_release(self, version: Version) -> tuple[Release, Wordings]:
        release = read(str(version), self._index.folder(version))
        return release, wordings(release)


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m ci.check_versions", description=__doc__)
    parser.add_argument(
        "versions",
        nargs="*",
        type=lambda word: word if word in ("known", "latest") else str(Version(word)),
        metavar="VERSION",
        help=f"a release, latest, or known for {NEWEST_CHECKED} (default: all)",
    )
    parser.add_argument("--changes", action="store_true", help="also those of a known release")
    arguments = parser.parse_args(words)
    try:
        check = Check()
        for version in check.chosen(arguments.versions):
            check.release(version, arguments.changes)
        if not arguments.versions:
            check.whole_range()
    except MachineError as error:
        print(f"error: {error}", file=sys.stderr)
        return _UNAVAILABLE
    return check.conclude()


def _listed(versions: Sequence[str]) -> str:
    many = f"{len(versions)} releases from {versions[0]} to {versions[-1]}"
    return many if len(versions) > 6 else ", ".join(versions)


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # syntax trees have no cycles, and looking for some takes long
    sys.exit(main(sys.argv[1:]))
