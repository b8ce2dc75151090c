"""What differs between two releases, in the things that the harness knows about."""

from collections.abc import Iterator, Mapping, Set

from ci.check_versions.release import Release
from ci.check_versions.wording import Wordings, filled


def changes(old: Release, new: Release) -> Iterator[str]:
    yield from _came_and_went("flags", old.flags.keys(), new.flags.keys())
    for name in sorted(old.flags.keys() & new.flags.keys()):
        before, now = old.flags[name], new.flags[name]
        yield from _came_and_went(f"choices of --{name}", before.choices, now.choices)
    yield from _came_and_went("variables", old.variables.keys(), new.variables.keys())
    was, has = _defaults(old), _defaults(new)
    for name in sorted(was.keys() & has.keys()):
        if was[name] != has[name]:
            yield f"default of {name}: {has[name]}, was {was[name]}"
    names = ({*map(filled, release.process_names)} for release in (old, new))
    yield from _came_and_went("processes", *names)


def changed_wordings(old: Wordings, new: Wordings) -> Iterator[str]:
    for name in old:
        yield from _came_and_went(name, {*map(repr, old[name])}, {*map(repr, new[name])})


def _defaults(release: Release) -> Mapping[str, str]:
    of_flags = {f"--{name}": repr(flag.default) for name, flag in release.flags.items()}
    return of_flags | release.variables


def _came_and_went(subject: str, old: Set[str], new: Set[str]) -> Iterator[str]:
    for what, names in (("new", new - old), ("gone", old - new)):
        if names:
            yield f"{subject}, {what}: {', '.join(sorted(names))}"
