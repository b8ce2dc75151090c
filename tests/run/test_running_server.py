"""--url against the test double, which each test starts by hand, and gateways in front of it."""

import base64
import itertools
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import psutil
import pytest
from junitparser import JUnitXml

import harness
from harness.backends.host.ports import free_block
from harness.cli.main import main
from harness.core.errors import UsageError
from harness.core.server_url import ServerUrl
from harness.run import idle, traffic
from harness.run.running_server import logs
from harness.run.running_server.scope import scope_of
from harness.scenario.cases import load_cases
from harness.scenario.project import Project
from harness.scenario.settings import load_settings
from harness.targets import lm_eval
from tests.support import COMMAND, REPOSITORY, events, recorded, wait_until

ALWAYS = ["startup", "shutdown", "its flags", "its processes and GPUs"]
ILLEGAL_ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered\n"
LOAD = {"requests": 4, "prompt_tokens": 16, "output_tokens": 4}
CLIENT = """
import json, os, sys, urllib.request
for path in sys.argv[1:]:
    body = json.dumps({"prompt": [1] * 16, "max_tokens": 2}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    url = os.environ["OPENAI_BASE_URL"].removesuffix("/v1") + path
    try:
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).read()
    except OSError as error:
        print(error)
"""
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    for name in ("_QUIET", "_QUIET_AFTER_FAILURE", "_BETWEEN_MARKS"):
        monkeypatch.setattr(logs, name, 0.15)
    monkeypatch.setattr(traffic, "_COUNTER_PATIENCE", 0.2)
    monkeypatch.setattr(idle, "_WAITS", (0.05, 0.05))


@pytest.fixture
def start(bench):
    """Starts a server with two DP engines, as somebody else would."""
    (model := bench.folder / "tiny-moe").mkdir()
    (model / "config.json").write_text("{}")

    def start(faults="", *more):
        port = free_block()
        log = bench.folder / f"server-{port}.log"
        words = [bench.double / "bin/vllm", "serve", model, "--data-parallel-size", "2"]
        words += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "tiny-moe"]
        env = os.environ | {"DOUBLE_FAULTS": faults, "DOUBLE_ID": bench.id}
        with log.open("ab") as output:
            started.append(subprocess.Popen([*words, *more], env=env, stdout=output, stderr=output))
        wait_until(lambda: b"startup complete" in log.read_bytes())
        return SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, log=log)

    started = []
    yield start
    for process in bench.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in started:
        process.wait()


@pytest.fixture
def run(bench, ask):
    def run(url, *options, **keys):
        done = ask("run", bench.scenario(**keys), "--url", url, *options)
        (attempt,) = done.attempts
        done.verdict, done.folder = attempt["verdict"], Path(done.results, attempt["folder"])
        done.cause, done.more = done.verdict["root_cause"], [*done.verdict["not_run"]][4:]
        return done

    return run


def gateway(*servers, prefix="", hidden=(), login=None, seen=None, before_post=None, sticky=False):
    """Passes requests on in turn. With `sticky`, the first server gets all that only read."""
    turns = itertools.cycle(servers)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.removeprefix(prefix)
            if seen is not None:
                seen.append(f"{self.command} {path}")
            if login and self.headers["Authorization"] != f"Basic {login}":
                return self.send_error(401)
            if not self.path.startswith(prefix) or path in hidden:
                return self.send_error(404)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            if before_post and body:
                before_post()
            server = servers[0] if sticky and not body else next(turns)
            connection = HTTPConnection("127.0.0.1", server.port)
            connection.request(self.command, path, body or None, dict(self.headers))
            answer = connection.getresponse()
            self.send_response(answer.status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer.read())
            return connection.close()

        do_POST = do_GET

        def log_message(self, *_):
            pass

    return Handler


def complete(server, tokens=2):
    body = json.dumps({"prompt": [1] * tokens, "max_tokens": 2}).encode()
    with urlopen(Request(f"{server.url}/v1/completions", body)) as answer:
        return answer.status


def command(*paths):
    return {"command": [sys.executable, "-c", CLIENT, *paths]}


def test_a_healthy_server_passes_in_part_and_is_not_changed(bench, start, serve, run, capsys):
    server, seen = start(), []
    with server.log.open("a") as log:
        log.write(ILLEGAL_ACCESS)  # from before the run
    processes = bench.processes()
    done = run(
        serve(gateway(server, seen=seen)) + "/v1/",
        *("--server-log", server.log),
        load=[LOAD | {"before": ["reset_prefix_cache"]}, LOAD | {"pattern": "one_rank"}],
        fault={"kill": 1},
    )
    assert (done.code, [*done.verdict["checks"].values()]) == (0, ["not-run", "passed"] * 2)
    assert [*done.verdict["not_run"]] == [*ALWAYS, "the steps", "the fault"]
    assert {call for call in seen if call.startswith("POST")} == {"POST /v1/completions"}
    assert all(events(done.folder, "engines")[0]["tokens"])
    assert bench.processes() == processes
    assert complete(server) == 200

    headline = "PASSED case in part; not run: startup, shutdown, its flags, "
    assert headline in done.progress
    passed, rest = next(iter(JUnitXml.fromfile(str(done.folder.parent / "junit.xml"))))
    assert (passed.is_passed, rest.is_skipped) == (True, True)
    assert rest.result[0].message.endswith("the steps, the fault")
    assert main(["diagnose", str(done.folder)]) == 0
    assert capsys.readouterr().out.startswith(headline)
    for words in (["run", done.folder], ["bundle", done.folder], ["shrink", done.folder]):
        assert main([*map(str, words)]) == 2
        assert "no launch to repeat" in capsys.readouterr().err


def test_a_rank_that_fails_under_the_load_is_named_by_the_log(start, run):
    server = start("illegal-access:1:load")
    done = run(server.url, "--server-log", server.log)
    cause = done.cause["kind"], done.cause["rank"], done.cause["phase"]
    assert (done.code, cause) == (1, ("illegal-memory-access", 1, "serving"))
    assert [*done.verdict["checks"].values()] == ["not-run", "failed"] * 2


@slow
@pytest.mark.parametrize(
    ("fault", "keys", "kind"),
    [
        ("sigkill:1:load", {}, "request-failed"),
        ("hang:1:load", {"timeouts": {"stall": 0.5}}, "hang"),
        ("hang:1:first-request", {"timeouts": {"startup": 0.5}}, "hang"),
        ("idle-engine", {}, "wrong-topology"),
        ("counts-errors", {}, "request-failed"),
        ("leak-blocks", {}, "resource-leak"),
        ("ignores-pin", {"load": LOAD | {"pattern": "one_rank"}}, "wrong-topology"),
        ("http-500", {"load": command("/v1/completions")}, "request-failed"),
        ("", {"load": LOAD | {"limits": {"throughput": 1e9}}}, "too-slow"),
        ("", {"parallel": {"dp": 4}}, "wrong-topology"),
        ("", {"parallel": {"dp": 1}}, "wrong-topology"),
    ],
)
def test_what_fails_a_launch_fails_without_a_log(start, run, fault, keys, kind):
    done = run(start(fault).url, **keys)
    assert (done.code, done.cause["kind"], done.verdict["checks"]["load"]) == (1, kind, "failed")
    assert done.verdict["checks"]["illegal_memory_access"] == "not-run"


@slow
@pytest.mark.parametrize(
    ("name", "first_error", "cause"),
    [
        ("gpu-0.26.0-tp2-eager-ima1.node1", b" ERROR ", ("illegal-memory-access", 1)),
        ("cpu-0.32.0-tp2-kill1-json", b"died unexpectedly", ("peer-lost", 1)),
    ],
)
def test_a_real_log_without_its_startup_names_the_rank(start, serve, run, name, first_error, cause):
    server, log, whole = start(), Path("real.log"), recorded(name)
    cut = whole.rfind(b"\n", 0, whole.index(first_error)) + 1
    log.write_bytes(whole[:cut])
    parts = [whole[cut:]]

    def crash():
        with log.open("ab") as file:
            file.write(parts.pop() if parts else b"")

    url = serve(gateway(server, before_post=crash, hidden=["/metrics"]))
    done = run(url, "--server-log", log, parallel={"tp": 2})
    assert (done.code, (done.cause["kind"], done.cause["rank"])) == (1, cause)


@slow
def test_lm_eval_scores_the_server_without_its_reference(bench, start, run, monkeypatch):
    words = [sys.executable, "-I", "-S", str(REPOSITORY / "fixtures/lm_eval_double.py")]
    monkeypatch.setattr(lm_eval, "lm_eval_command", lambda: words)
    accuracy = {"task": "sums", "min_score": 0.9, "reference": "one_rank", "max_drop": 0.03}
    done = run(start().url, model="../tiny-moe", accuracy=accuracy)
    assert (done.code, done.more) == (0, ["the comparison with the reference", "its log"])
    assert [score["value"] for score in done.verdict["scores"]] == [1]
    assert events(done.folder, "accuracy")[0]["responses"] == {"2xx": 24}


@slow
def test_tokens_from_before_the_run_prove_no_engine(start, serve, run):
    server = start()
    assert [complete(server), complete(server)] == [200, 200]

    class ToTheFirstEngine(gateway(server)):
        def do_POST(self):
            del self.headers["X-data-parallel-rank"]
            self.headers["X-data-parallel-rank"] = "0"
            self.do_GET()

    assert run(serve(ToTheFirstEngine)).cause["message"] == "DP engines [1] generated no tokens"


@slow
def test_a_second_run_does_not_find_its_prompts_in_the_prefix_cache(start, run):
    server = start("prefix-cache exception:0:prefill-5 exception:1:prefill-5")
    assert [run(server.url).code, run(server.url).code] == [0, 1]


@slow
def test_the_model_and_the_engines_come_from_the_server(start, run):
    done = run(start().url, model="team/other", parallel={}, outputs={"tokens": 4})
    assert (done.code, done.more) == (0, ["the scenario's model", "its log"])
    assert {request["engine"] for request in events(done.folder, "request")} >= {0, 1}
    assert done.verdict["under_load"]["probes"] > 0


@slow
def test_other_clients_errors_and_requests_are_not_this_runs(start, serve, run):
    server = start("counts-errors stuck-requests")
    url = serve(gateway(server, before_post=lambda: complete(server, tokens=16)))
    done = run(url, load=LOAD | {"prompt_tokens": 4})  # too short to have these faults itself
    assert (done.code, done.more) == (0, ["its log", "the counters of errors", "the idle check"])
    assert "with the finish reason error, maybe theirs" in done.verdict["evidence_notes"][-1]


@slow
def test_other_clients_tokens_do_not_pass_for_a_commands(start, run):
    server = start()
    other = f"import urllib.request as u; u.urlopen('{server.url}/v1/completions', %r).read()"
    body = json.dumps({"prompt": [1], "max_tokens": 2}).encode()
    done = run(server.url, load={"command": [sys.executable, "-c", other % body]})
    assert done.cause["message"] == "the load's command succeeded, but vLLM generated nothing"


@slow
@pytest.mark.parametrize("how", ["in turn", "sticky", "hidden"])
def test_counters_that_are_not_the_one_servers_are_not_run(start, serve, run, how):
    first, second = start(), start()
    hidden = ("/metrics", "/version") if how == "hidden" else ()
    url = serve(gateway(first, second, sticky=how == "sticky", hidden=hidden))
    limited = command("/v1/completions") | {"limits": {"throughput": 1e9}}
    loads = [LOAD | {"pattern": "one_rank"}, limited]
    done = run(url, "--server-log", first.log, "--server-log", second.log, load=loads)
    unchecked = {"each engine's counters", "the engine of one_rank", "the command's throughput"}
    assert (done.code, unchecked - {*done.more}) == (0, set())
    assert done.verdict["checks"]["illegal_memory_access"] == "not-run"
    assert [figures["pattern"] for figures in done.verdict["load"]] == ["one_rank"]


@slow
def test_https_a_prefix_and_a_password_serve_a_command_too(bench, start, run, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    key, certificate, seen = bench.folder / "key.pem", bench.folder / "certificate.pem", []
    words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*words.split(), *names], check=True, capture_output=True)
    login = base64.b64encode(b"ci:pass/word-123").decode()
    handler = gateway(start(), prefix="/canary", login=login, seen=seen)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as front:
        front.socket = context.wrap_socket(front.socket, server_side=True)
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        url = f"https://ci:pass%2Fword-123@127.0.0.1:{front.server_port}/canary"
        untrusted = run(url)
        scenario = bench.scenario(load=command("/v1/completions", "/reset_prefix_cache"))
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # which is read at the start
        done = subprocess.run([COMMAND, "run", scenario, "--url", url, "-v"], capture_output=True)
        front.shutdown()
    assert (untrusted.code, "SSL_CERT_FILE" in untrusted.cause["message"]) == (3, True)
    assert (done.returncode, "POST /reset_prefix_cache" in seen) == (0, False)
    assert b"not run:  POST /reset_prefix_cache: " in done.stdout
    kept = [file.read_bytes() for file in bench.folder.glob("results/**/*") if file.is_file()]
    for secret in (b"word-123", login.encode()):
        assert not any(secret in text for text in (done.stdout, done.stderr, *kept))


@slow
def test_the_api_key_comes_from_the_environment_or_the_scenario(start, run, monkeypatch):
    url = start("", "--api-key", "key-of-the-canary").url
    assert "wants an API key (HTTP 401); give it in VLLM_API_KEY" in run(url).cause["message"]
    assert run(url, args={"api-key": "key-of-the-canary"}, env={"X": "${NOT_SET}"}).code == 0
    monkeypatch.setenv("VLLM_API_KEY", "key-of-the-canary")
    assert run(url, args={"api-key": "key-of-a-launch"}).code == 0


def answering(status, body, **headers):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    return Handler


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (None, "cannot reach http://127.0.0.1:"),
        (answering(503, "no healthy upstream"), "answers with HTTP 503: 'no healthy upstream'"),
        (answering(302, "", Location="/login?state=1"), "redirects to /login (HTTP 302)"),
        (answering(200, "<html>"), "gives no list of models, but '<html>'"),
        (answering(200, '{"data": []}'), "lists no model"),
        (answering(200, '{"data": [{"id": "a"}, {"id": "b"}]}'), "none is tiny-moe: a, b; name"),
    ],
)
def test_what_is_no_usable_server_is_an_error(run, serve, handler, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = run(serve(handler) if handler else f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (done.code, {*done.verdict["checks"].values()}) == (3, {"not-run"})
    assert words in done.cause["message"]


def followers():
    """The tests' followers are those with their own variable."""
    marked = (p for p in psutil.process_iter(["environ", "status"]) if p.info["environ"])
    return [p for p in marked if p.info["environ"].get("FOLLOWS") == os.getcwd()]


@slow
def test_a_commands_old_lines_do_not_count_and_its_pods_are_named(start, run):
    server = start()
    with server.log.open("a") as log:
        log.write(ILLEGAL_ACCESS)
    follow = "FOLLOWS=$PWD tail -n +1 -F {} | sed -u 's,^,[pod/canary-0/vllm] ,'"
    done = run(server.url, "--server-log-command", follow.format(server.log))
    assert (done.code, done.verdict["checks"]["illegal_memory_access"]) == (0, "passed")
    assert followers() == []

    server = start("illegal-access:1:load")
    cause = run(server.url, "--server-log-command", follow.format(server.log)).cause
    assert (cause["rank"], cause["container"]) == (1, "pod/canary-0/vllm")


@slow
def test_a_follower_that_dies_or_shows_nothing_is_no_evidence(bench, start, run, monkeypatch):
    server = start()
    done = run(server.url, "--server-log-command", "echo no such pod; exit 1")
    assert done.cause["message"].endswith("does not follow a log: it exited with 1: no such pod")
    assert (done.code, events(done.folder, "request")) == (3, [])

    until_the_load = "until grep -qs '\"load\"' results/*/*/events.jsonl; do sleep 0.02; done"
    follow = f"tail -F {server.log} | grep --line-buffered =start & {until_the_load}"
    done = run(server.url, "--server-log-command", follow)
    assert (done.code, done.verdict["checks"]["illegal_memory_access"]) == (3, "not-run")
    assert "ended before the run did" in done.cause["message"]

    assert "there is no file" in run(server.url, "--server-log", "none.log").cause["message"]
    (bench.folder / "other.log").write_text("")
    monkeypatch.setattr(logs, "_FOR_A_MARK", 0.3)
    for option, log in (("--server-log", "other.log"), ("--server-log-command", "sleep 600")):
        done = run(server.url, option, log)
        assert (done.code, done.more) == (0, ["its log"])
        assert done.verdict["checks"]["illegal_memory_access"] == "not-run"


@slow
def test_a_log_without_the_runs_own_requests_cannot_pass(start, run):
    server = start("no-access-log print-model")
    done = run(server.url, "--server-log", server.log)
    assert (done.code, done.more) == (0, ["a part of its log"])
    assert done.verdict["checks"]["illegal_memory_access"] == "not-run"


@slow
def test_a_follower_ends_with_the_harness_and_the_server_does_not(bench, start):
    server, scenario = start(), bench.scenario(load={"pattern": "soak", "duration": 60})
    follow = ["--server-log-command", f"FOLLOWS=$PWD tail -F {server.log}"]
    running = subprocess.Popen([COMMAND, "run", scenario, "--url", server.url, *follow])
    bench.wait_for_event("ready")
    assert followers()
    running.kill()
    assert running.wait() != 0
    wait_until(lambda: not followers())
    assert complete(server) == 200


@slow
def test_pytest_takes_turns_at_the_server(bench, start):
    scenario = bench.scenario(matrix={"seed": [1, 2]})
    words = [sys.executable, "-m", "pytest", "-n2", "--vllm-url", start().url, scenario]
    done = subprocess.run([*words, "--junitxml=pytest.xml"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(" in part; not run: startup")) == (0, 2)
    assert "other clients" not in done.stdout
    assert 'name="check.shutdown" value="not-run"' in Path("pytest.xml").read_text()


@slow
def test_a_programs_own_client_is_lent_the_server(bench, start):
    with harness.serve(bench.scenario(), url=start().url) as server:
        assert complete(server) == 200
    assert [*server.result.verdict["not_run"]] == [*ALWAYS, "its log"]


@slow
def test_a_partial_pass_does_not_fix_a_full_runs_failure(bench, start, run, ask, on_double):
    assert on_double("run", bench.scenario("exception:1:load"), "--night", "1").code == 1
    url = start().url
    assert run(url, "--night", "2").code == 0
    report = ask("report")
    states = {case["case"]: case["state"] for case in report.cases}
    assert (report.code, states) == (1, {"case": "not-run", f"case at {url}": "passed"})

    night = ask("nightly", bench.scenario(parallel={"dp": 3}), "--url", url)
    summary = Path("nightly-report/summary.md").read_text()
    assert (night.code, f"New failure: `case at {url}`" in summary) == (1, True)
    assert f"vllm-harness run case --url {url}\n" in summary


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("bisect case --bad 0.2", "a search has to launch servers of its own"),
        ("shrink case", "a search has to launch servers of its own"),
        ("explore case", "a search has to launch servers of its own"),
        ("doctor --self-test", "this test has to launch servers of its own"),
        ("run case --vllm 0.1 --vllm 0.2", "cannot go with --vllm"),
        ("run case --runtime local --share-gpu", "cannot go with --runtime, --share-gpu"),
    ],
)
def test_what_needs_a_launch_refuses(bench, ask, serve, words, reason):
    bench.scenario()
    done = ask(*words.split(), "--url", serve(answering(500, "")))
    assert (done.code, reason in done.progress) == (2, True)


def test_a_dry_run_asks_nothing_and_doctor_only_reads(bench, ask, serve, start):
    seen = []
    url = serve(gateway(start(), seen=seen))
    (case,) = ask("run", bench.scenario(fault={"kill": 0}), "--url", url, "--dry-run").cases
    assert (case["sends"], seen) == (["the burst load"], [])
    assert [*case["not_run"]] == [*ALWAYS, "the fault", "its log"]
    done = ask("doctor", "--url", url)
    assert (done.code, done.checks[1]["detail"]) == (0, "2 DP engines, idle")
    assert {call.split()[0] for call in seen} == {"GET"}


def test_references_restarts_and_cache_resets_are_left_out(bench):
    offload = {"pattern": "offload", "prompt_tokens": 256}
    (case,) = load_cases(
        bench.scenario(
            model="team/model",
            args={"kv-offloading-size": 1},
            load=[offload, {"pattern": "soak", "duration": 60}],
            limits={"memory_growth": "200MB"},
            outputs={"reference": "one_rank"},
            accuracy={"task": "gsm8k", "reference": "one_rank", "max_drop": 0.05},
            shutdown={"when": "load", "restart": True},
        )
    )
    scope = scope_of(case)
    assert [*scope.left_out] == [
        *("the offload load", "the restart", "the comparison with the reference"),
        *("memory_growth", "accuracy"),
    ]
    left = scope.case.scenario
    assert (left.reference, left.shutdown.when, left.checks_offloading) == (None, "idle", False)


def test_a_case_without_a_server_is_skipped(run, serve):
    done = run(serve(answering(500, "")), entrypoint="offline", load=LOAD)
    assert (done.code, done.verdict["outcome"]) == (3, "skipped")


@pytest.mark.parametrize(
    "written",
    ["http://Host:80/a", " http://host:80/a/\n", "HTTP://u:p@host:80/a/v1/chat/completions"],
)
def test_a_url_as_people_write_it(written):
    assert ServerUrl.parse(written).base == "http://host:80/a"


@pytest.mark.parametrize(
    "url",
    [
        *("", "host:8000", "ftp://host", "http://", "http://host:port", "http://[::1"),
        *("http://u:hunter2/x@host", "http://u:1/hunter2@host", "http://host?key=hunter2"),
    ],
)
def test_a_bad_url_is_refused_without_being_shown(tmp_path, url):
    with pytest.raises(UsageError, match=r"^the url option: ") as refusal:
        load_settings(Project(tmp_path, None), {"url": url})
    assert "hunter2" not in str(refusal.value)


def test_a_log_needs_a_url_and_the_tables_launch_options_give_way(tmp_path):
    with pytest.raises(UsageError, match="--server-log needs --url"):
        load_settings(Project(tmp_path, None), {"server_logs": ["a.log"]})
    project = Project(tmp_path, {"vllm": "0.36.0", "runtime": "slurm"})
    settings = load_settings(project, {"url": "http://host"})
    assert (settings.vllm, settings.runtime) == (None, None)
