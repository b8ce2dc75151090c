import errno
import json
import resource
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import Error, Failure, JUnitXml, Properties, Skipped

from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.terminal import describe
from harness.core.errors import UsageError
from harness.core.recording import writer
from harness.core.recording.reader import Recording
from harness.core.recording.secrets import Masker, secrets_in
from harness.core.verdict import Outcome, Verdict
from harness.run import runner
from harness.run.results import ResultsFolder
from tests.support import events, judge_again

TOKEN = "hf_s3cr3tT0k3nValue"


def test_the_layout(bench):
    attempt = bench.run(mode="eager")
    run = attempt.folder.parent
    files = {str(f.relative_to(run)) for f in run.rglob("*") if f.is_file()}
    own = ["manifest.json", "events.jsonl", "combined.log", "lines.tsv", "verdict.json"]
    own += [f"ranks/{n}.log" for n in ("api-server0", "engine0", "engine1", "rank0", "rank1")]
    assert files == {"index.json", "junit.xml", *(f"case-eager/{name}" for name in own)}
    (entry,) = json.loads((run / "index.json").read_text())["attempts"]
    assert (entry["case"], entry["number"], entry["folder"]) == ("case[eager]", 1, "case-eager")
    manifest = json.loads((attempt.folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["target"]["packages"]["vllm"]) == (1, "0.32.0")
    assert manifest["nodes"][0]["command"][1] == "serve"


def test_output_is_kept_unaltered_and_every_line_is_in_one_rank_log(bench):
    folder = bench.run("odd-bytes").folder
    combined = (folder / "combined.log").read_bytes()
    assert b"invalid \xff\xfe bytes, a NUL \0 and \x1b]0;a title\x07\r\n" in combined
    assert b"10%\r20%\r" + b"x" * 300_000 + b"\n" in combined
    split = b"".join(file.read_bytes() for file in (folder / "ranks").iterdir())
    assert sorted(split.split(b"\n")) == sorted(combined.split(b"\n"))
    times = [line.time for line in Recording(folder).lines()]
    assert len(times) == combined.count(b"\n")
    assert times == sorted(times)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([b"a", b"\n", b"\xff\r", b"b\nc"]))))
def test_any_interleaving_of_writers_loses_no_byte_and_tears_no_line(writes):
    with tempfile.TemporaryDirectory() as folder:
        recorder = writer.Recorder(Path(folder), Masker([]))
        lines = [line for pid, data in writes for line in recorder.output(0, pid, data)]
        lines += recorder.unfinished_lines()
    for pid in (1, 2, 3):
        written = b"".join(data for writer_pid, data in writes if writer_pid == pid)
        expected = written.removesuffix(b"\n").split(b"\n") if written else []
        assert [raw for line, raw in lines if line.pid == pid] == expected


def test_a_secret_is_masked_across_the_cut_of_an_endless_line(tmp_path):
    recorder = writer.Recorder(tmp_path, Masker([TOKEN]))
    recorder.output(0, 1, b"x" * (1 << 20) + TOKEN[:9].encode())
    recorder.output(0, 1, TOKEN[9:].encode() + b"\n")
    assert (tmp_path / "combined.log").read_text().replace("\n", "").lstrip("x") == "[masked]"


@pytest.mark.parametrize("source", ["variable", "file"])
def test_secrets_reach_vllm_and_no_result_file(bench, monkeypatch, source):
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    else:
        (bench.folder / "hub").mkdir()
        (bench.folder / "hub/token").write_text(f"{TOKEN}\n")
    env = {"DB_PASSWORD": "hunter2hunter2", "HTTPS_PROXY": "http://me:pr0xypass@127.0.0.1:1"}
    attempt = bench.run("print-env", env=env, args={"api-key": "k3y"})
    assert attempt.verdict.outcome == "passed"
    assert "env HF_TOKEN=[masked]\n" in (attempt.folder / "combined.log").read_text()
    kept = b"".join(f.read_bytes() for f in (bench.folder / "results").rglob("*") if f.is_file())
    assert [s for s in (TOKEN, "hunter2", "pr0xypass", "k3y") if s.encode() in kept] == []


def test_settings_that_only_sound_secret_are_left_alone():
    settings = {"max-num-batched-tokens": 16384, "TOKENIZERS_PARALLELISM": "false", "X_TOKEN": "1"}
    assert secrets_in(settings) == set()
    assert Masker(["error"]).text("CUDA error: key='error'") == "CUDA error: key='[masked]'"


def test_judging_again_gives_the_same_verdict_whatever_unknown_things_were_added(bench):
    attempt = bench.run("exception:1:load")
    with (attempt.folder / "events.jsonl").open("a") as file:
        file.write('{"time": 999, "kind": "from-the-future", "x": 1}\n')
    assert judge_again(attempt.folder) == attempt.verdict


def test_no_part_of_a_passing_recording_passes(bench):
    folder = bench.run().folder
    rows = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    damaged = ["".join(rows[:count]) + rows[count][:10] for count in range(len(rows))]
    for kind in ("ready", "request", "load-done", "leftovers"):
        damaged.append("".join(row for row in rows if f'"kind": "{kind}"' not in row))
    for text in damaged:
        (folder / "events.jsonl").write_text(text)
        assert judge_again(folder).outcome != "passed"


def test_a_full_disk_is_an_error_and_leaves_nothing_running(bench, monkeypatch):
    real_append = writer.append

    def append(file, data):
        if b"KV cache size" in data:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_append(file, data)

    monkeypatch.setattr(writer, "append", append)
    verdict = bench.run().verdict
    assert verdict.outcome == "error"
    assert "No space left on device" in verdict.root_cause.message


def test_a_results_folder_that_cannot_be_made_is_an_error(bench):
    (bench.folder / "results").touch()
    assert bench.run(options={"results": "results/inner"}).verdict.outcome == "error"
    with pytest.raises(UsageError, match="needs a folder"):
        bench.run()


def test_a_full_disk_leaves_no_half_line(tmp_path):
    recorder = writer.Recorder(tmp_path, Masker([]))
    recorder.output(0, 7, b"first" * 20 + b"\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (110, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            recorder.output(0, 8, b"it does not fit\n")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    recorder.output(0, 9, b"third\n")
    recorder.write_manifest({})
    lines = [(line.pid, line.text[:5]) for line in Recording(tmp_path).lines()]
    assert lines == [(7, "first"), (9, "third")]


def test_a_line_without_an_end_keeps_the_time_at_which_it_was_written(bench):
    attempt = bench.run("quiet-illegal-access:1:startup")
    assert attempt.verdict.root_cause.phase == "startup"


@pytest.mark.parametrize(("cases", "red"), [("ab", "b"), ("a", "the run is complete")])
def test_junit_is_red_until_the_run_has_ended(tmp_path, cases, red):
    def errors():
        tests = ElementTree.parse(results.folder / "junit.xml").iter("testcase")
        return [test.get("name") for test in tests if test.find("error") is not None]

    results = ResultsFolder(tmp_path)
    results.begin([*cases], None, None)
    manifest = {"device": "cpu", "topology": {"dp": 1, "tp": 1, "pp": 1, "ep": False}}
    results.add(Attempt("a", manifest, Verdict(outcome=Outcome.SKIPPED)))
    assert errors() == [red]
    results.end()
    assert errors() == [*cases[1:]]


def test_a_crashing_check_is_an_error_and_loses_no_evidence(bench, monkeypatch):
    monkeypatch.setattr(runner, "judge", lambda *_: 1 / 0)
    attempt = bench.run()
    assert attempt.verdict.outcome == "error"
    assert events(attempt.folder, "closed")


@pytest.mark.slow
def test_a_signature_is_the_same_on_another_rank_and_differs_for_another_bug(bench):
    faults = ("sigkill:0:startup", "sigkill:1:startup", "abort:1:startup")
    first, second, other = (bench.run(fault).verdict.root_cause.signature for fault in faults)
    assert first == second != other


def junit_case(attempt):
    ((case,),) = JUnitXml.fromfile(str(attempt.folder.parent / "junit.xml"))
    return case, {entry.name: entry.value for entry in case.child(Properties)}


def test_a_failure_names_rank_phase_lines_and_logs_in_the_terminal_and_in_junit(bench):
    attempt = bench.run("illegal-access:1:load")
    text = describe(attempt)
    assert text.startswith("FAILED case: illegal-memory-access on rank 1 (DP1) while serving: ")
    assert '|   File "/srv/vllm/model.py", line 7, in forward' in text
    assert f"{attempt.folder.relative_to(bench.folder)}/ranks/rank1.log" in text
    assert "stand-in: device: the CPU" in text
    case, properties = junit_case(attempt)
    assert [(type(result), result.text) for result in case.result] == [(Failure, text)]
    wanted = {"vllm_version": "0.32.0", "topology": "dp=2 tp=1 pp=1 ep=off", "rank": "1"}
    assert wanted.items() <= properties.items()


@pytest.mark.parametrize(
    ("keys", "element"), [({"mode": "graph"}, Skipped), ({"faults": "stale-server"}, Error)]
)
def test_junit_tells_skips_and_errors_from_failures(bench, keys, element):
    case, _ = junit_case(bench.run(**keys))
    assert [type(result) for result in case.result] == [element]


def test_a_logs_text_stays_text(bench):
    attempt = bench.run("hostile-error")
    (result,) = junit_case(attempt)[0].result
    assert "<b>&</b> ]]>" in result.message
    assert not {"\x1b", "\x07", "\0"} & set(describe(attempt) + result.text)
