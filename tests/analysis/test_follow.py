"""diagnose --follow, on logs that grow by a clock that the test moves."""

import gzip
import json
import os
import random
import signal
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from fixtures import logs
from harness.analysis import follow
from harness.analysis.diagnose import diagnosis_of
from harness.analysis.log_files import growing
from harness.analysis.logs.rules import built_in_rules
from harness.cli.main import main
from tests.support import COMMAND, REPOSITORY, as_bytes, diagnose

RECORDED = sorted((REPOSITORY / "fixtures").glob("[rs]*s/*.log"))
CLOSED = f"{logs.API}INFO:     Application shutdown complete."
DRAINING = [*logs.started(), *logs.stopped(12)]
HEALTHY = [*DRAINING, CLOSED]
IMPORTING = logs.logged("", 20, "Automatically detected platform cuda.")
ACCESS = logs.worker_failure(1, 10, logs.ACCESS)


class Followed:
    def __init__(self, undo, count, is_strict):
        self.now, self.files = 0, [Path(f"{number}.log") for number in range(count)]
        self.sources = [
            undo.enter_context(closing(growing.GrowingSource(str(file), lambda: False)))
            for file in self.files
        ]
        self.follower = follow.Follower(self.sources, built_in_rules(), is_strict, lambda: self.now)

    def add(self, log, then=0, file=0):
        """Appends, lets so many seconds pass, and returns the answer if there is one."""
        with self.files[file].open("ab") as stream:
            stream.write(as_bytes(log))
        return self.follower.look() or (then and self.after(then)) or None

    def after(self, seconds):
        self.now += seconds
        return self.follower.look()


@pytest.fixture
def followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as undo:
        yield lambda count=1, is_strict=False: Followed(undo, count, is_strict)


@pytest.fixture(params=["short", "long"])
def log(request, followed, monkeypatch):
    """A long log is never read a second time."""
    if request.param == "long":
        for module in (follow, growing):
            monkeypatch.setattr(module, "MOST_KEPT", 0)
    return followed()


@pytest.mark.slow
@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
def test_any_pieces_of_a_recorded_log_give_the_failure_of_the_whole(log, file):
    text, whole = file.read_bytes(), diagnosis_of([str(file)], None)[0]
    cuts = sorted(random.Random(file.name).sample(range(len(text)), 4))
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        assert log.add(text[start:end], then=0.5) is None
    verdict = log.after(600)
    assert (verdict and verdict.root_cause) == whole.root_cause
    assert verdict is None or verdict.as_json() == whole.as_json()


def test_it_answers_as_diagnose_does_for_the_text_so_far(log):
    assert log.add(logs.started(), then=3600) is None
    assert log.add(ACCESS, then=2) is None
    assert log.after(1).as_json() == diagnose([*logs.started(), *ACCESS]).as_json()


def test_half_a_line_is_not_judged(log):
    request = "Received request 1: prompt: 'CUDA error: an illegal memory access was encountered"
    line = as_bytes(logs.logged(logs.API, 9, f"{request}?', params: SamplingParams(n=1)"))
    assert log.add(as_bytes(logs.started()) + line[: line.index(b"?")], then=3600) is None
    assert log.add(line[line.index(b"?") :], then=3600) is None


def test_half_a_traceback_waits_for_its_exception(log):
    harmless = logs.traceback("KeyboardInterrupt")
    assert log.add([*logs.started(), *harmless[:-1]], then=60) is None
    assert log.add(harmless[-1:], then=20) is None


def test_the_cause_on_another_node_may_come_after_its_knock_on_error(followed):
    log = followed(2)
    assert log.add([*logs.started(), *logs.aftermath(10)], then=10) is None
    cause = log.add(ACCESS, then=3, file=1).root_cause
    assert (cause.kind, cause.rank, cause.file) == ("illegal-memory-access", 1, "1.log")


@pytest.mark.parametrize(
    "error",
    [
        ["ValueError: the adapter has no such layer"],
        [logs.ANSWERED.replace("200 OK", "500 Internal Server Error")],
        [f"(Trainer pid=7) {line}" for line in logs.traceback("KeyError: 1", ["train.py:step"])],
    ],
)
@pytest.mark.parametrize("later", [[], [logs.ANSWERED]])
def test_what_later_lines_excuse_is_a_failure_only_if_they_do_not_come(log, error, later):
    assert log.add([*logs.started(), *error], then=500) is None
    assert "whether vLLM gets past this" in log.follower.step
    verdict = log.add(later, then=100)
    assert (verdict and verdict.outcome) == (None if later else "failed")


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_plain_error_counts_under_strict(followed, is_strict):
    error = logs.logged(logs.API, 9, "something odd", level="ERROR")
    verdict = followed(is_strict=is_strict).add([*logs.started(), *error, logs.ANSWERED], then=15)
    assert (verdict and verdict.root_cause.kind) == ("logged-error" if is_strict else None)


def test_a_stop_passes_once_nothing_more_comes(log):
    assert log.add(HEALTHY, then=29) is None
    assert log.after(1).outcome == "passed"


@pytest.mark.parametrize(
    ("later", "outcome"),
    [([CLOSED], "passed"), (logs.worker_failure(1, 50, logs.ACCESS), "failed")],
)
def test_a_stop_that_drains_in_silence_is_waited_for(log, later, outcome):
    assert log.add(DRAINING, then=599) is None
    assert "has not finished a stop" in log.follower.step
    assert log.add(later, then=30).outcome == outcome


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (DRAINING, "the server that came up at line 7 has not finished a stop"),
        ([*logs.started(), *HEALTHY], "the server that came up at line 7 has not finished a stop"),
        ([*HEALTHY, *IMPORTING], "vLLM starts again at line 12"),
    ],
    ids=["hangs in its stop", "was killed and replaced", "is restarted"],
)
def test_a_stop_does_not_pass_a_server_that(log, text, words):
    assert log.add(text, then=599) is None
    for verdict in (log.after(1), log.follower.interrupted()):
        assert verdict.outcome == "unknown"
        assert words in verdict.reason


def test_a_restart_passes_with_its_own_stop(log):
    assert log.add([*HEALTHY, *IMPORTING], then=60) is None
    assert log.add(HEALTHY, then=30).outcome == "passed"


def test_one_servers_stop_does_not_pass_another(followed):
    log = followed(2)
    log.add(logs.started(), file=1)
    assert log.add(HEALTHY, then=60) is None
    assert "line 7 of 1.log" in log.follower.step
    assert log.add([*logs.stopped(14), CLOSED], then=30, file=1).outcome == "passed"


@pytest.mark.parametrize("name", ["cpu-0.19.1-dp2-moe", "sim-0.36.0-dp2-ep-graph"])
def test_a_real_stop_passes(followed, name):
    text = (REPOSITORY / f"fixtures/recordings/{name}.log").read_bytes()
    assert followed().add(text, then=30).outcome == "passed"


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (b"See https://nanobind.readthedocs.io/en/latest/refleaks.html", "passed"),
        (b"Fatal Python error: Segmentation fault", "failed"),
    ],
)
def test_the_last_line_of_a_stop_needs_no_newline(log, end, outcome):
    assert log.add(as_bytes(HEALTHY) + end, then=30) is None
    assert log.add([], then=30).outcome == outcome


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        (logs.started(), "unknown"),
        (HEALTHY, "passed"),
        (as_bytes(HEALTHY) + b"Segmentation fa", "unknown"),
        (logs.crashed(), "failed"),
    ],
)
def test_an_interrupt_passes_only_a_server_that_has_stopped(log, text, outcome):
    log.add(text)
    assert log.follower.interrupted().outcome == outcome


def test_a_log_that_never_appears_keeps_the_others_from_passing(followed):
    log = followed(2)
    assert log.add(HEALTHY, then=3600) is None
    verdict = log.follower.interrupted()
    assert (verdict.outcome, verdict.reason) == ("unknown", "1.log never appeared")


@pytest.mark.parametrize("how", ["truncated", "replaced"])
def test_new_text_continues_the_old_even_if_it_is_longer(log, how, capsys):
    log.add(logs.started())
    if how == "replaced":
        log.files[0].rename("old.log")
    new = [*ACCESS, *logs.aftermath(10)]
    log.files[0].write_bytes(as_bytes(new))
    assert log.add([], then=3).root_cause == diagnose([*logs.started(), *new]).root_cause
    assert f"was {how}; its first line now counts as line 9" in capsys.readouterr().err


def test_a_rotated_file_is_read_while_the_server_still_writes_to_it(log):
    log.add(logs.started())
    old = log.files[0].rename("old.log")
    log.add([])
    with old.open("ab") as stream:
        stream.write(as_bytes(ACCESS))
    assert log.add([], then=3).root_cause.kind == "illegal-memory-access"


def test_a_long_log_is_read_once_and_not_kept(followed, monkeypatch):
    for module in (follow, growing):
        monkeypatch.setattr(module, "MOST_KEPT", 2000)
    log, answers = followed(), [logs.ANSWERED] * 20
    log.add([*logs.started(), *answers])
    monkeypatch.setattr(follow, "LogOnlyRun", None)
    log.add(answers, then=1)
    assert log.add(ACCESS, then=3).root_cause.line == 48 + len(ACCESS)
    assert log.sources[0]._kept == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (gzip.compress(b"a\n", mtime=0), "packed"),
        ("a\n".encode("utf-16"), "not UTF-8"),
        (None, "a folder"),
    ],
)
def test_what_cannot_be_followed(tmp_path, capsys, content, words):
    if content:
        (tmp_path / "log").write_bytes(content)
    assert main(["diagnose", "--follow", str(tmp_path / "log" if content else tmp_path)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (HEALTHY, 0),
        (DRAINING, 3),
        (logs.started(), 3),
        ([], 3),
        (as_bytes(logs.started()) + b"Fatal Python error: Segmentation fault", 1),
    ],
)
def test_the_end_of_a_pipe(monkeypatch, text, code):
    reader, writer = os.pipe()
    os.write(writer, as_bytes(text))
    os.close(writer)
    with open(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(["diagnose", "--follow", "-"]) == code


@pytest.mark.slow
def test_the_command_answers_while_its_pipe_is_open_and_at_ctrl_c(tmp_path):
    command, pipe = [COMMAND, "diagnose", "--follow", "--json"], subprocess.PIPE
    with subprocess.Popen([*command, "-"], stdin=pipe, stdout=pipe) as process:
        os.write(process.stdin.fileno(), as_bytes([*logs.started(), *ACCESS]))
        assert (json.load(process.stdout)["root_cause"]["rank"], process.wait()) == (1, 1)
    with subprocess.Popen([*command, tmp_path / "none"], stdout=pipe, stderr=pipe) as process:
        assert b"does not exist yet" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert (json.load(process.stdout)["outcome"], process.wait()) == ("unknown", 3)
