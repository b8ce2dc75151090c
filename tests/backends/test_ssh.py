"""The test double on two hosts with real sshd. test_contract.py has what all back ends do."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer

import psutil
import pytest

from fixtures import hub
from fixtures.bundles import add_ray, image_archive, publish_wheel
from fixtures.index import IndexHandler
from fixtures.simulated_gpus import simulate
from fixtures.ssh import HOME, HOSTS, SWITCH
from harness.analysis.reports.terminal import describe
from harness.backends import sending
from harness.backends.ssh import connection, link
from harness.core.errors import UsageError
from harness.run.session import Session
from harness.scenario.cases import load_cases
from tests.support import ALL_PASSED, cause, events, execute, judge_again, wait_until

pytestmark = pytest.mark.xdist_group("ssh")

ENDLESS = {"pattern": "soak", "duration": 600, "concurrency": 2, "output_tokens": 4}
FIRST_HOST = {"ssh-hosts": ["h1"]}
PATCH = """\
--- /dev/null
+++ b/vllm/patched.py
@@ -0,0 +1 @@
+WORD = "patched"
"""


def configure(bench, hosts, **keys):
    (bench.folder / "pyproject.toml").write_text(hosts.table(runtime="ssh", **keys))


@contextmanager
def served_to_the_hosts(hosts, handler):
    server = hosts.on_the_switch(lambda: ThreadingHTTPServer((SWITCH, 0), handler))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield f"http://{SWITCH}:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("", "needs `ssh-hosts`"),
        ('ssh-hosts = ["-oProxyCommand=x"]', "is not one host"),
        ('ssh-hosts = ["a, b"]', "is not one host"),
        ('ssh-hosts = ["a"]\nssh-env = {"A;B" = "1"}', "ssh-env"),
    ],
)
def test_a_mistake_in_the_settings_is_named(bench, table, words):
    (bench.folder / "pyproject.toml").write_text(f"[tool.vllm-harness]\n{table}\n")
    with pytest.raises(UsageError, match=words):
        Session(bench.settings(runtime="ssh"))


@pytest.mark.slow
def test_a_cut_link_is_an_error_and_ends_the_nodes_on_both_sides(bench, hosts, monkeypatch):
    monkeypatch.setattr(link, "SILENCE", 8.0)

    def cut():
        bench.wait_for_event("ready")
        hosts.link("h2", "down")

    (case,) = load_cases(bench.scenario(nodes=2, load=ENDLESS))
    with ThreadPoolExecutor() as pool:
        done = pool.submit(cut)
        attempt = Session(bench.settings()).run(case)
        done.result()
    verdict = attempt.verdict
    assert (verdict.outcome, verdict.root_cause.kind) == ("error", "machine")
    assert "the SSH connection to h2 was lost" in verdict.root_cause.message
    assert "failed" not in verdict.checks.values()
    assert judge_again(attempt.folder) == verdict
    wait_until(lambda: hosts.left() == [])  # while the link is still down


@pytest.mark.slow
def test_a_host_with_an_unknown_key_is_never_used_nor_a_reason_to_skip(bench, hosts):
    known = (hosts.folder / "known_hosts").read_text().splitlines()
    (own := bench.folder / "known_hosts").write_text(known[1] + "\n")
    options = ["-o", f"UserKnownHostsFile={own}", "-o", "StrictHostKeyChecking=no"]
    configure(bench, hosts, **{"ssh-options": options})

    verdict = bench.run(nodes=2).verdict
    assert verdict.outcome == "error"
    assert "cannot use h1 through SSH: its host key is unknown" in verdict.root_cause.message
    alone = bench.run()
    assert (alone.verdict.outcome, alone.manifest["nodes"][0]["host"]) == ("passed", "h2")
    assert own.read_text() == known[1] + "\n"


@pytest.mark.slow
def test_two_names_of_one_host_are_not_two_nodes(bench, hosts):
    configure(bench, hosts, **{"ssh-hosts": ["h1", "root@h1"]})
    assert "root@h1 is another name for h1" in bench.run(nodes=2).verdict.root_cause.message


@pytest.mark.slow
def test_gpus_are_leased_and_watched_on_their_hosts(bench, hosts):
    (folder := hosts.folder / "driver").mkdir()
    hosts.simulate_gpus(simulate(folder))
    seen = {}

    def look():
        bench.wait_for_event("ready")
        for host in HOSTS:
            files = hosts.path(host, "/tmp/vllm-harness-leases").glob("*.json")
            seen[host] = [gpu for file in files for gpu in json.loads(file.read_text())["held"]]
        seen["commands"] = [str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"])]

    configure(bench, hosts, **{"ssh-env": {"SOME_TOKEN": "a-token-for-the-hosts"}})
    keys = {"nodes": 2, "parallel": {"dp": 2, "tp": 2}, "timeouts": {"stall": 5}}
    (case,) = load_cases(bench.scenario("hang:3:load", **keys))
    with ThreadPoolExecutor() as pool:
        done = pool.submit(look)
        attempt = Session(bench.settings(device="cuda")).run(case)
        done.result()

    manifest = attempt.manifest
    uuids = [gpu["uuid"] for gpu in manifest["gpus"]]
    assert (seen["h1"] + seen["h2"], len(set(uuids))) == (uuids, 4)
    memory = {one["when"]: list(one["bytes"]) for one in events(attempt.folder, "gpu-memory")}
    assert memory == dict.fromkeys(("before", "peak", "after"), uuids)
    assert manifest["driver_cuda"] == "13.0"
    envs = [node["env"] for node in manifest["nodes"]]
    assert [env["CUDA_VISIBLE_DEVICES"] for env in envs] == ["0,1", "2,3"]
    assert [env["VLLM_HOST_IP"] for env in envs] == list(HOSTS.values())
    assert not [command for command in seen["commands"] if "a-token-for-the-hosts" in command]
    # py-spy came with the case.
    assert cause(attempt) == ("hang", 3, "serving")
    assert attempt.verdict.hang.groups[0].place.startswith("sleep_forever (")


@pytest.mark.slow
def test_a_wheel_a_patch_and_a_hub_model_get_to_a_host_without_them(bench, hosts, serve):
    publish_wheel(bench.folder / "site/pypi", "vllm", "0.31.0")
    (bench.folder / "fix.patch").write_text(PATCH)
    script = bench.scenario().with_name("look.py")
    script.write_text(
        "import sys, vllm.patched\n"
        "print(vllm.patched.WORD, open(sys.argv[1] + '/model.safetensors').read())\n"
        "vllm.LLM(model=sys.argv[1])\n"
    )
    keys = {"model": "acme/small", "parallel": {}, "script": ["look.py", "{model}"]}
    index = partial(IndexHandler, directory=bench.folder / "site")
    with served_to_the_hosts(hosts, index) as site, served_to_the_hosts(hosts, hub.Hub) as url:
        bench.run(parallel={})  # its copy of the harness needs the usual index
        script.with_name("case.yaml").write_text(json.dumps(keys))
        env = {"HF_ENDPOINT": url, "UV_DEFAULT_INDEX": f"{site}/pypi", "UV_OFFLINE": "0"}
        wheels = bench.folder / "site/wheels/0.31.0/cpu"
        publish_wheel(wheels, "vllm", "0.31.0+cpu")
        configure(bench, hosts, **{"ssh-env": env, "wheel-index": f"{site}/wheels"} | FIRST_HOST)
        command = bench.command("run", "case", "--vllm", "0.31.0", "--patch", "fix.patch", "--json")
        done = execute("env", f"HF_ENDPOINT={serve(hub.Hub)}", *command)

    (attempt,) = json.loads(done.stdout)["attempts"]
    assert attempt["verdict"]["outcome"] == "passed", done.stderr
    log = max(bench.folder.glob("results/*/case/combined.log"), key=lambda f: f.stat().st_mtime)
    assert "patched weights" in log.read_text()
    assert list((bench.folder / "hub").rglob("*.safetensors")) == []
    assert not (bench.folder / "cache/environments").exists()


@pytest.mark.slow
def test_a_mounted_model_may_be_on_the_hosts_alone(bench, hosts):
    (model := hosts.path("h1", f"{HOME}/models/own")).mkdir(parents=True)
    (model / "config.json").write_text('{"vocab_size": 2048}')
    (model / "model.safetensors").write_text("weights")
    keys = {"model": "/models/own", "mounts": [f"{HOME}/models:/models"]}

    verdict = bench.run(nodes=2, **keys).verdict
    assert verdict.outcome == "error"
    assert f"on h2: there is no {HOME}/models" in verdict.root_cause.message
    shutil.copytree(model, hosts.path("h2", f"{HOME}/models/own"))
    attempt = bench.run(nodes=2, **keys)
    assert attempt.verdict.checks == ALL_PASSED
    assert attempt.manifest["nodes"][1]["command"][2] == f"{HOME}/models/own"


@pytest.mark.slow
def test_a_host_with_another_vllm_is_not_taken_for_the_first(bench, hosts):
    for host, version in zip(HOSTS, ("0.32.0", "0.31.0"), strict=True):
        shutil.copytree(bench.double, own := hosts.path(host, f"{HOME}/env"), symlinks=True)
        record = next(own.glob("lib/*/site-packages/vllm-*/METADATA"))
        record.write_text(record.read_text().replace("0.32.0", version))
    verdict = bench.run(options={"vllm": f"python:{HOME}/env"}, nodes=2).verdict
    assert verdict.outcome == "error"
    assert (
        "h2: it differs from what the run began with: vLLM is 0.31.0" in verdict.root_cause.message
    )


def own_copies(bench, hosts, name):
    """Gives each host its own double, and returns where this machine sees them."""
    copies = [hosts.path(host, f"{HOME}/{name}") for host in HOSTS]
    for own in copies:
        shutil.copytree(bench.double, own, symlinks=True)
        script = own / "bin/vllm"
        script.write_text(script.read_text().replace(str(bench.double), f"{HOME}/{name}"))
    return copies


@pytest.mark.slow
def test_a_host_with_an_edited_vllm_of_the_same_version_is_not_used(bench, hosts):
    edited = own_copies(bench, hosts, "edited")[1]
    with next(edited.glob("lib/*/site-packages/vllm/model.py")).open("a") as file:
        file.write("FIXED = True\n")
    verdict = bench.run(options={"vllm": f"python:{HOME}/edited"}, nodes=2).verdict
    assert verdict.outcome == "error"
    assert "the digest of vLLM's Python files is" in verdict.root_cause.message


@pytest.mark.slow
def test_ray_spans_the_hosts(bench, hosts):
    for own in own_copies(bench, hosts, "ray"):
        add_ray(own)
    keys = {"parallel": {"tp": 2}, "nodes": 2, "args": {"distributed-executor-backend": "ray"}}
    attempt = bench.run(options={"vllm": f"python:{HOME}/ray"}, **keys)
    assert attempt.verdict.checks == ALL_PASSED


@pytest.mark.slow
def test_variables_are_recorded_or_left_out_and_secrets_stay_private(bench, hosts):
    env = {"NCCL_IB_DISABLE": "1", "VLLM_API_KEY": "key-of-the-hosts", "A_TOKEN": "hosts-t0ken"}
    configure(bench, hosts, **{"ssh-env": env} | FIRST_HOST)
    hosts.export("h1", VLLM_ATTENTION_BACKEND="FLASHINFER")
    attempt = bench.run("print-env", parallel={})

    assert attempt.verdict.checks == ALL_PASSED
    assert attempt.manifest["nodes"][0]["env"]["NCCL_IB_DISABLE"] == "1"
    files = filter(os.path.isfile, (bench.folder / "results").rglob("*"))
    written = "".join(file.read_text() for file in files)
    assert "env A_TOKEN=[masked]" in written
    for word in ("VLLM_ATTENTION_BACKEND", "key-of-the-hosts", "hosts-t0ken"):
        assert word not in written
    assert hosts.path("h1", f"{HOME}/.cache/vllm-harness/sent").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_hosts_older_script_does_not_run_in_place_of_one_too_large_to_send(bench, hosts):
    configure(bench, hosts, **FIRST_HOST)
    (script := bench.scenario().with_name("repro.py")).write_text("raise SystemExit(1)\n")
    with script.with_name("prompts.bin").open("w") as file:
        file.truncate(sending.MOST_BYTES + 1)
    (theirs := hosts.path("h1", script)).parent.mkdir(parents=True)
    theirs.write_text("import sys, vllm\nvllm.LLM(model=sys.argv[1])\n")
    keys = {"model": "tiny-dense", "script": ["repro.py", "{model}"]}
    (file := script.with_name("case.yaml")).write_text(json.dumps(keys))

    verdict = Session(bench.settings()).run(*load_cases(file)).verdict
    assert verdict.outcome == "error"
    assert f"{script} differs from your machine's" in verdict.root_cause.message
    shutil.copy(theirs, script)
    assert Session(bench.settings()).run(*load_cases(file)).verdict.outcome == "passed"


def test_new_weights_with_the_old_size_and_time_are_told_apart(tmp_path):
    weights, seen = tmp_path / "model/model.safetensors", []
    weights.parent.mkdir()
    for content in ("old", "new"):
        (draft := tmp_path / "draft").write_text(content)
        os.utime(draft, (0, 0))
        draft.rename(weights)
        seen.append((sending.place_for("/sent", weights.parent), sending.mark_of(weights)))
    assert all(old != new for old, new in zip(*seen, strict=True))


@pytest.mark.slow
def test_an_image_runs_in_the_hosts_own_docker(bench, hosts):
    with hosts.engine("h1") as client:
        client.api.import_image_from_data(image_archive("0.32.0"), "localhost/double", "1")
        configure(bench, hosts, **FIRST_HOST)
        keys = {"container": {"image": "localhost/double:1"}, "shm_size": "3GiB"}
        (case,) = load_cases(bench.scenario("print-shm-size", **keys))
        attempt = Session(bench.settings(vllm=None)).run(case)
        assert attempt.verdict.checks == ALL_PASSED, attempt.verdict.root_cause
        assert attempt.manifest["target"]["image_id"] == client.images.get("localhost/double:1").id
        assert f"/dev/shm has {3 << 30} bytes" in (attempt.folder / "combined.log").read_text()
        assert client.api.containers(all=True) == []


@pytest.mark.slow
def test_a_login_that_hangs_is_an_error(bench, hosts, monkeypatch):
    monkeypatch.setattr(connection, "LOGIN_PATIENCE", 1)
    hosts.path("h1", f"{HOME}/.bashrc").write_text("read; cat >/dev/null; exit")
    configure(bench, hosts, **FIRST_HOST)
    assert "its login hangs" in bench.run().verdict.root_cause.message


@pytest.mark.slow
def test_a_case_that_the_hosts_can_never_hold_is_skipped(bench, hosts):
    roles = {"prefill": {"nodes": 2, "parallel": {"dp": 2}}, "decode": {}}
    attempt = bench.run(parallel={}, roles=roles)
    assert attempt.verdict.outcome == "skipped"
    assert "needs 3 hosts, and ssh-hosts has 2" in describe(attempt)
