"""Real vLLM on the CPU, as two pods under a real kubelet, with nothing but the shipped Role.

The image is nearly empty. Its vLLM and its system are the host's, mounted by the container runtime.
"""

import hashlib
import json
import signal
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import huggingface_hub
import psutil
import pytest

from fixtures.kubernetes import HAS_KUBELET, serving
from fixtures.kubernetes.images import make_root
from fixtures.kubernetes.project import ENDLESS, project_on
from fixtures.kubernetes.real_node import real_cluster
from harness.scenario.settings import Settings
from harness.targets.resolve import Resolver
from tests.support import ALL_PASSED, cause

pytestmark = [
    pytest.mark.real_vllm,
    pytest.mark.skipif(not HAS_KUBELET, reason="needs REAL_KUBELET=1"),
]

IMAGE, MODEL = "example.test/vllm:1", "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
REAL = {"vllm": f"image:{IMAGE}"}
TWO_PODS = {"model": "tiny-dense", "nodes": 2, "mode": "eager", "args": {"api-server-count": 1}}
TWO_PODS["timeouts"] = {"startup": 600, "stall": 300, "shutdown": 60}


@pytest.fixture(scope="module")
def cluster():
    target, _ = Resolver(Settings(vllm="community-cpu:0.32.0"), "cpu").resolve()
    environment = Path(target.python).parents[1]
    with real_cluster([environment]) as cluster:
        root = make_root(cluster.folder / "image", environment, is_copied=False)
        cluster.node.add_image(IMAGE, root)
        yield cluster


@pytest.fixture(scope="module")
def snapshot():
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=FILES))


@pytest.fixture
def project(cluster, bench, monkeypatch):
    with project_on(cluster, bench, monkeypatch) as project:
        yield project


def mirror_of(snapshot):
    """A hub with one real model, since the cluster's network leads nowhere."""

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            sizes = {name: (snapshot / name).stat().st_size for name in FILES}
            if "/tree/" in path:
                tree = [{"type": "file", "path": n, "size": sizes[n], "oid": n} for n in FILES]
                body = json.dumps(tree).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name, "size": sizes[name]} for name in FILES]
                body = json.dumps(
                    {"id": MODEL, "sha": snapshot.name, "siblings": siblings}
                ).encode()
            else:
                body = (snapshot / Path(path).name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", snapshot.name)
            self.send_header("ETag", hashlib.sha256(path.encode()).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    return Mirror


def test_two_pods_fetch_a_hub_model_and_pass(snapshot, project, bench, cluster, serve, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", serve(mirror_of(snapshot)))
    with serving(cluster.node.listening_socket(), mirror_of(snapshot)) as hub:
        project.template(container={"env": [{"name": "HF_ENDPOINT", "value": f"http://{hub}"}]})
        file = bench.scenario(**TWO_PODS | {"model": MODEL})
        with project.start("run", file, "--vllm", REAL["vllm"]) as harness:
            assert harness.wait() == 0
    (folder,) = (file.parent for file in bench.folder.glob("results/2*/*/verdict.json"))
    verdict, manifest = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("verdict", "manifest")
    )
    assert (verdict["outcome"], verdict["checks"]) == ("passed", ALL_PASSED)
    addresses = {node["env"]["VLLM_HOST_IP"] for node in manifest["nodes"]}
    assert [address.startswith("10.77.0.") for address in addresses] == [True, True]
    for rank in (0, 1):
        assert "Loading weights took" in (folder / f"ranks/rank{rank}.log").read_text()
    assert not list(bench.folder.glob("hub/**/*.safetensors"))


def in_pods(cluster, words):
    found = []
    for one in psutil.Process(cluster.daemons["unshare"].pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [one] if words in " ".join(one.cmdline()) else []
    return found


def workers(cluster):
    """The ranks in the cluster's pods, the head's first."""
    found = in_pods(cluster, "VLLM::Worker")
    return sorted(found, key=lambda one: any("--headless" in p.cmdline() for p in one.parents()))


def test_a_killed_rank_is_named(project, cluster):
    attempt = project.disturbed(lambda: workers(cluster)[1].kill(), options=REAL, **TWO_PODS)
    assert (attempt.verdict.outcome, cause(attempt)[1:]) == ("failed", (1, "serving"))
    assert "SIGKILL" in attempt.verdict.root_cause.message


def test_a_deleted_pod_is_an_error(project, cluster):
    def delete():
        cluster("delete", "pod", project.pods()[1], "--wait=false")

    verdict = project.disturbed(delete, options=REAL, **TWO_PODS).verdict
    assert (verdict.outcome, "failed" in verdict.checks.values()) == ("error", False)
    assert verdict.root_cause.message.endswith(" was deleted")


def test_nothing_stays_after_sigkill_to_the_harness(project, bench, cluster):
    file = bench.scenario(load=ENDLESS, **TWO_PODS)
    with project.start("run", file, "--vllm", REAL["vllm"]) as harness:
        cluster.wait(lambda: len(in_pods(cluster, "vllm serve")) >= 2, 600)
        assert len(cluster.left()) == 3
        harness.send_signal(signal.SIGKILL)
    cluster.wait(lambda: not cluster.left(), 30)
    assert in_pods(cluster, "/opt/vllm") == []
