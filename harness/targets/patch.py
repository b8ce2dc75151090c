"""A diff, or a clone's own changes, that has been read and found fit to lay over a build."""

import hashlib
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from harness.core import cache
from harness.core.errors import MachineError, UsageError
from harness.core.text import as_utf8

PACKAGE = "vllm"
_NOT_SHIPPED = ("tests", "docs", "examples", "benchmarks", "tools", ".github", ".buildkite")
_NATIVE_FOLDERS = ("csrc", "rust")
_BUILD_FOLDERS = ("cmake", "docker")
TOP_FOLDERS = (*_NOT_SHIPPED, *_NATIVE_FOLDERS, *_BUILD_FOLDERS, "requirements")

_PROSE = re.compile(r"\.(md|rst)$")
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inl|hip|rs|pyx|so|a|o|cubin|ptx)(\.\d+)*$")
_BUILD = re.compile(
    r"setup\.(py|cfg)|pyproject\.toml|MANIFEST\.in|Dockerfile.*|rust-toolchain.*|build_rust\..*"
    r"|(.*/)?(CMakeLists\.txt|Cargo\.(toml|lock)|.*\.cmake)"
)
_FOR_DEVELOPERS = re.compile(r"requirements.*[/_-](test|docs|lint|dev)\b.*")


_PUBLISHED = ("refs/remotes/*/main", "refs/remotes/*/master", "refs/remotes/*/releases/*")
_LOCAL = ("refs/heads/main", "refs/heads/master")
_RELEASES = "refs/tags/v[0-9]*"
_FORM = ("--patch", "--binary", "--no-ext-diff", "--no-textconv", "--no-color", "--unified=3")
_PREFIXES = ("--src-prefix=a/", "--dst-prefix=b/")


_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_DEEPEST_PREFIX = 24
# git would pass over each of these, or apply it wrongly, without a word.
_TRAPS = {
    rb"^@@ -[1-9]\d*,0 ": "has an insertion without context; make it again without -U0",
    rb"^Only in .*\.py$": "names a file without its content; make it again with diff -ruN",
    rb"^(new file mode|new mode|index \S+) 1[26]0000$": "has a symbolic link or a submodule",
    rb"\A(?=(?s:.*)^\+{3} b/vllm/)(?s:.*)^\+{3} vllm/": "mixes paths with and without a prefix",
    rb"^diff --(cc|combined) ": "is the diff of a merge; make one between two commits",
    rb'^rename from ("?vllm/.*\nrename to (?!"?vllm/)|(?!"?vllm/).*\nrename to "?vllm/)': (
        "moves a file into or out of the package; make it again with --no-renames"
    ),
}


@dataclass(frozen=True)
class Patch:
    """A diff that has been checked, and can be applied to an installed vLLM without a build."""

    source: str  # for --patch, or pr:N
    origin: str  # in words
    diff: bytes
    strip: int  # as for patch -p
    files: tuple[str, ...]  # those of the package, by their names before and after
    ignored: tuple[str, ...]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.diff).hexdigest()[:12]


def read_patch(path: Path) -> Patch:
    """Reads a diff file, or the changes in a checkout."""
    if path.is_dir():
        diff, base = changes_in(path)
        return checked_patch(str(path), f"{path} since {base[:10]}", diff)
    if path.exists() and not path.is_file():  # a pipe could be read only once
        raise UsageError(f"the patch {path} is neither a file nor a checkout; save it to a file")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the patch {path}: {error.strerror}") from None
    return checked_patch(str(path), str(path), _as_git_wrote_it(content))


def snapshot(path: Path) -> Path:
    """Saves a patch in the cache, where later edits do not reach it, and returns that file."""
    patch = read_patch(path)

    def save(folder: Path) -> None:
        (folder / "saved.patch").write_bytes(patch.diff)

    return cache.build_once(cache.entry_path("patches", patch.digest), save) / "saved.patch"


def checked_patch(source: str, origin: str, diff: bytes) -> Patch:
    """Makes a Patch, or raises UsageError if the diff is malformed or needs a build."""

    def mistake(text: str) -> UsageError:
        return UsageError(f"the patch {origin} {text}")

    if not diff.strip():
        raise mistake("is empty")
    for pattern, text in _TRAPS.items():
        if re.search(pattern, diff, re.MULTILINE):
            raise mistake(text)
    try:
        strip = _prefix_length(diff)
        added, paths = _numstat(diff, strip)
        paths = sorted({*paths, *_numstat(diff, strip, "--reverse")[1]})
    except GitRefusal as error:
        cause = "it has no unified diff" if "No valid patches" in str(error) else error
        raise mistake(f"cannot be read: {cause}. Make it with git diff or diff -u") from None
    if added < _lines_with_plus(diff):
        raise mistake("has more lines than its @@ headers count; was it edited by hand?")
    if outside := [path for path in paths if {"", ".", "..", ".git"} & {*path.split("/")}]:
        raise mistake(f"has a path that leads outside vLLM: {outside[0]}")
    reasons = {path: why for path in paths if (why := why_it_needs_a_build(path))}
    if reasons:
        what = " and ".join(sorted(set(reasons.values())))
        raise mistake(
            f"changes {what} ({some_of(list(reasons))}), and only Python can be laid over a build. "
            "Build it yourself, and name that with --vllm python:PATH or image:REF"
        )
    files = tuple(filter(is_laid_over, paths))
    if not files:
        raise mistake(f"changes nothing in the package {PACKAGE}/, only {some_of(paths)}")
    return Patch(source, origin, diff, strip, files, tuple(p for p in paths if p not in files))


def some_of(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


def _as_git_wrote_it(content: bytes) -> bytes:
    """Undoes what editors, terminals and Windows do to a diff."""
    content = b"".join(as_utf8([content]))
    if re.search(rb"^\x1b\[[0-9;]*m(@@|diff) ", content, re.MULTILINE):
        content = _COLOUR.sub(b"", content)
    # In the diff of a file that has CRLF itself, the headers have none.
    if re.search(rb"^(\+\+\+|diff) .*\r$", content, re.MULTILINE):
        content = content.replace(b"\r\n", b"\n")
    return content if content.endswith(b"\n") else content + b"\n"


def _prefix_length(diff: bytes) -> int:
    """Counts the folders before the repository's root. A clone may be called vllm too."""
    best = 1
    for strip in range(_DEEPEST_PREFIX):
        with suppress(GitRefusal):
            paths = [path.split("/") for path in _numstat(diff, strip)[1]]
            tops = {parts[0] for parts in paths if parts[1:]}
            if tops & {*TOP_FOLDERS} and (strip < 2 or PACKAGE in tops):
                return strip
            best = strip if PACKAGE in tops else best
            if strip and not any(PACKAGE in parts[1:-1] for parts in paths):
                break
    return best


def _numstat(diff: bytes, strip: int, *options: str) -> tuple[int, list[str]]:
    """Returns the number of lines that a diff adds, and its files."""
    listed = git_apply(Path("/"), diff, "--numstat", "-z", f"-p{strip}", *options)
    rows = [os.fsdecode(row).split("\t", 2) for row in listed.split(b"\0") if row]
    return sum(int(row[0]) for row in rows if row[0].isdigit()), [row[2] for row in rows]


def _lines_with_plus(diff: bytes) -> int:
    """Counts the lines that look added, but for those in commit messages."""
    mails = re.split(rb"(?m)^From [0-9a-f]{40} ", diff)
    hunks = b"\n".join(mail.partition(b"\n@@ -")[2] for mail in mails)
    return len(re.findall(rb"(?m)^\+(?!\+\+ )", hunks))


class GitRefusal(Exception):
    """A git command failed. The message is git's own."""


def git(folder: Path, *arguments: str, data: bytes = b"", also_fine: int = 0, **env: str) -> bytes:
    """Runs git in `folder`, whatever repository the harness itself was started in."""
    # Under a hook or `git bisect`, git's variables name another repository.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG")
    }
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            input=data,
            capture_output=True,
            env=inherited | {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"} | env,
        )
    except FileNotFoundError:
        raise MachineError("a patch needs git, which is not installed") from None
    if done.returncode not in (0, also_fine):
        lines = done.stderr.decode(errors="replace").splitlines()
        said = [line.removeprefix("error: ").removeprefix("fatal: ") for line in lines[:4]]
        raise GitRefusal("; ".join(said))
    return done.stdout


def git_apply(folder: Path, diff: bytes, *arguments: str) -> bytes:
    """Runs `git apply` on a plain folder, ignoring any repository above it and git's settings."""
    return git(
        folder,
        *("apply", "--whitespace=nowarn", *arguments),
        data=diff,
        GIT_DIR=os.devnull,
        GIT_CONFIG_GLOBAL=os.devnull,
        GIT_CONFIG_NOSYSTEM="1",
    )


def is_laid_over(path: str) -> bool:
    """Tells whether a file of vLLM's repository is one that a patch replaces in a build."""
    is_bytecode = path.endswith(".pyc")
    return path.startswith(f"{PACKAGE}/") and not (is_bytecode or _PROSE.search(path))


def why_it_needs_a_build(path: str) -> str | None:
    """Returns what a change to this file affects, if only a new build could include it."""
    top = PurePosixPath(path).parts[0]
    if top in _NOT_SHIPPED or _PROSE.search(path) or _FOR_DEVELOPERS.fullmatch(path):
        return None
    if top in _BUILD_FOLDERS or _BUILD.fullmatch(path):
        return "how vLLM is built"
    if top in _NATIVE_FOLDERS or _NATIVE.search(path):
        return "native code"
    return "vLLM's requirements" if top.startswith("requirements") else None


def changes_in(folder: Path) -> tuple[bytes, str]:
    """Returns a clone's own changes, committed or not, and their base. The clone is only read."""
    try:
        top = Path(os.fsdecode(git(folder, "rev-parse", "--show-toplevel").removesuffix(b"\n")))
        if not (top / PACKAGE / "__init__.py").is_file():
            raise GitRefusal(f"{top} has no {PACKAGE}/__init__.py")
        if git(top, "ls-files", "--unmerged"):
            raise UsageError(f"the patch {folder} has conflicts that are not resolved")
        base = _base(top)
        diff = git(top, "diff-index", *_FORM, *_PREFIXES, "--ignore-submodules", base, "--")
        new = git(top, "ls-files", "-z", "--others", "--exclude-standard", "--", PACKAGE, "csrc")
        for name in map(os.fsdecode, filter(None, new.split(b"\0"))):
            pair = ("--", os.devnull, name)
            diff += git(top, "diff", "--no-index", *_FORM, *_PREFIXES, *pair, also_fine=1)
    except GitRefusal as error:
        raise UsageError(f"the patch {folder} is not a git checkout of vLLM: {error}") from None
    return diff, base


def _base(top: Path) -> str:
    """Returns HEAD's newest ancestor that is on main, on a release branch or in a release."""

    def words(*arguments: str) -> list[str]:
        return git(top, *arguments).decode(errors="replace").split()

    def refs(*patterns: str) -> list[str]:
        return words("for-each-ref", "--format=%(refname)", *patterns)

    # A local main may hold the very commits in question.
    own = words("rev-parse", "--symbolic-full-name", "HEAD")
    mains = refs(*_PUBLISHED) or [ref for ref in refs(*_LOCAL) if ref not in own]
    return words("merge-base", "HEAD", *([*mains, *refs(_RELEASES)] or ["HEAD"]))[0]
