"""Diffs and checkouts as people have them. No target is started."""

import base64
import io
import os
import subprocess
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest

from fixtures.github import commit, git
from harness.core.errors import UnavailableError, UsageError
from harness.core.plan import NodeNeeds
from harness.targets.patch import read_patch, snapshot
from harness.targets.patching import changes_for

OLD, NEW = "a = 1\nb = 2\nc = 3\n", "a = 1\nb = 20\nc = 3\n"
HUNK = "@@ -1,3 +1,3 @@\n a = 1\n-b = 2\n+b = 20\n c = 3\n"
MOVED = "".join(f"line_{n} = {n}\n" for n in range(9))
BASE = {"vllm/__init__.py": "", "vllm/x.py": OLD, "vllm/gone.py": "g = 1\n", "vllm/old.py": MOVED}


def unified(old="a/vllm/x.py", new="b/vllm/x.py"):
    return f"--- {old}\n+++ {new}\n{HUNK}"


def touching(path):
    return unified(f"a/{path}", f"b/{path}")


@pytest.fixture
def outcome(tmp_path):
    """What a diff or a checkout does to the files of BASE."""
    for name, text in BASE.items():
        (tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "site" / name).write_text(text)

    def run_python(_needs, script):
        source, _, call = script.rstrip().rpartition("\n")
        names = {}
        exec(source, names)
        names["package_folder"] = lambda: str(tmp_path / "site/vllm")
        with redirect_stdout(io.StringIO()) as printed:
            exec(call, names)
        return printed.getvalue()

    def outcome(diff):
        if isinstance(diff, str | bytes):
            (tmp_path / "p.diff").write_bytes(diff.encode() if isinstance(diff, str) else diff)
            diff = tmp_path / "p.diff"
        runtime = SimpleNamespace(run_python=run_python)
        files = changes_for([read_patch(diff)], runtime, NodeNeeds("0.1.0", "")).files
        return {name: text and base64.b64decode(text).decode() for name, text in files.items()}

    return outcome


@pytest.fixture
def clone(tmp_path):
    git(tmp_path, "init", "-q", "-b", "main", "clone")
    commit(tmp_path / "clone", BASE | {".gitignore": "*.so\n"})
    return tmp_path / "clone"


@pytest.mark.parametrize(
    "diff",
    [
        unified("vllm/x.py", "vllm/x.py"),
        unified("./vllm/x.py.orig\t2026-01-01 10:00:00 +0000", "./vllm/x.py\t2026-01-02 10:00:00"),
        unified("vllm.orig/vllm/x.py", "vllm/vllm/x.py"),
        unified("vllm.orig/x.py", "vllm/x.py"),
        unified("/tmp/x.py", "/home/me/vllm/.venv/lib/site-packages/vllm/x.py"),
        unified(*["/home/me/tools/vllm/vllm/x.py"] * 2),
        "diff --git vllm/x.py vllm/x.py\n" + unified("vllm/x.py", "vllm/x.py"),
        "\ufeff" + unified().replace("\n", "\r\n"),
        unified().replace("\n", "\r\n").encode("utf-16"),
        unified().rstrip(),
        "".join(f"\x1b[1m{line}\x1b[m\n" for line in unified().splitlines()),
        unified() + touching("tests/vllm/test_x.cu") + touching("requirements/test.txt"),
    ],
    ids=range(12),
)
def test_every_form_of_one_change_has_the_same_effect(outcome, diff):
    assert outcome(diff) == {"vllm/x.py": NEW}


def test_a_series_of_commits_adds_removes_and_renames(outcome, clone):
    commit(clone, {"vllm/x.py": NEW, "vllm/gone.py": None, "docs/x.md": "x\n"}, "One\n\n+ a point")
    later = {"vllm/x.py": NEW + "d = 4\n", "vllm/old.py": None, "vllm/n é[w]/moved.py": MOVED}
    later |= {"vllm/empty.py": "", "vllm/dos.jinja": "a\r\nb\r\n"}
    commit(clone, later, "Two\n\n+ another")
    for form in (("format-patch", "--stdout", "-2"), ("diff", "HEAD~2")):
        diff = subprocess.check_output(["git", "-C", clone, *form])
        assert b"rename from" in diff
        assert outcome(diff) == later | {"vllm/gone.py": None}


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        ("", "is empty"),
        ("<html>Not Found</html>", "it has no unified diff"),
        (unified()[:-14], "corrupt patch"),
        (unified() + "+d = 4\n", "more lines than its @@ headers count"),
        ("--- a/vllm/x.py\n+++ b/vllm/x.py\n@@ -1,0 +2 @@\n+z = 0\n", "without -U0"),
        (unified("vllm/y.py", "vllm/y.py") + unified(), "with and without a prefix"),
        (unified() + "Only in b/vllm: new.py\n", "diff -ruN"),
        (unified() + touching("csrc/ops.h"), r"native code \(csrc/ops.h\)"),
        (touching("rust/src/main.rs"), "native code"),
        (touching("vllm/kernels/moe.cu"), "native code"),
        (unified() + touching("setup.py"), "how vLLM is built"),
        (touching("cmake/utils.cmake") + touching("CMakeLists.txt"), "how vLLM is built"),
        (touching("requirements/common.txt"), "vLLM's requirements"),
        (touching("requirements-cuda.txt"), "vLLM's requirements"),
        (touching("tests/vllm/x.py") + touching("README.md"), "changes nothing in the package"),
        (touching("vllm/../../x.py"), "leads outside"),
        ("diff --git a/vllm/l b/vllm/l\nnew file mode 120000\n", "symbolic link"),
        ("diff --git a/vllm/x.py b/x.py\nrename from vllm/x.py\nrename to x.py\n", "--no-renames"),
    ],
    ids=range(18),
)
def test_what_cannot_be_laid_over_a_build_is_refused(outcome, diff, message):
    with pytest.raises(UsageError, match=message):
        outcome(diff)


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        (unified().replace("c = 3", "c = 4"), "apply to 0.1.0: its lines are not those at vllm/x"),
        (unified() + touching("vllm/y.py"), "vllm/y.py: No such file"),
        (unified().replace("-b = 2\n+b = 20", "-b = 0\n+b = 2"), "has these changes already"),
        ("diff --git a/vllm/x.py b/vllm/x.py\nold mode 100644\nnew mode 100755\n", "nothing in"),
    ],
    ids=range(4),
)
def test_a_patch_that_does_not_fit_says_where(outcome, diff, message):
    with pytest.raises(UnavailableError, match=message):
        outcome(diff)


@pytest.mark.parametrize("start", ["main", "upstream", "release"])
def test_a_checkout_gives_its_own_work_and_is_only_read(outcome, clone, start):
    git(clone, "branch", "work")
    commit(clone, {"csrc/later.cu": "not theirs\n"})
    if start == "upstream":
        git(clone, "update-ref", "refs/remotes/upstream/main", "main")
    git(clone, "checkout", "-q", *(["-B", "main"] if start == "upstream" else []), "work")
    if start == "release":
        commit(clone, {"csrc/picked.cu": "for the release\n"})
        git(clone, "tag", "v0.1.0")
    commit(clone, {"vllm/gone.py": None})
    git(clone, "config", "diff.noprefix", "true")
    for name in ("vllm/x.py", "vllm/untracked.py", "vllm/_C.so", "notes.cu"):
        (clone / name).write_text(NEW)

    def state():
        return {file: os.stat(file).st_mtime_ns for file in clone.rglob("*")}

    before = state()
    assert outcome(clone) == {"vllm/gone.py": None, "vllm/x.py": NEW, "vllm/untracked.py": NEW}
    assert state() == before


def test_a_snapshot_goes_by_content_and_outlasts_an_edit(bench, outcome, clone):
    (clone / "vllm/x.py").write_text(NEW)
    first = snapshot(clone)
    assert snapshot(clone) == first
    (clone / "vllm/x.py").write_text(NEW + "d = 4\n")
    assert snapshot(clone) != first
    assert outcome(first) == {"vllm/x.py": NEW}


def test_a_path_that_is_no_patch_says_so(tmp_path, clone):
    os.mkfifo(tmp_path / "pipe")
    cases = {"no": "No such file", "pipe": "save it", ".": "not a git checkout", "clone": "empty"}
    for name, message in cases.items():
        with pytest.raises(UsageError, match=message):
            read_patch(tmp_path / name)
