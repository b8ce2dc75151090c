"""Kubernetes beyond what CI has time for. With REAL_KUBELET=1, it runs on a real kubelet."""

import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler

import psutil
import pytest

from fixtures.bundles import publish_wheel
from fixtures.hub import Hub
from fixtures.kubernetes import HAS_KUBELET, REPOSITORY, WITH_HUB, private_kubernetes, serving
from fixtures.kubernetes.project import ENDLESS, NEW, OLD, project_on
from fixtures.roles import with_roles
from harness.backends.kubernetes import job, manifest
from harness.backends.kubernetes.backend import KubernetesBackend
from harness.core.plan import NodeNeeds
from tests.support import COMMAND, cause, execute

pytestmark = pytest.mark.real_vllm
with_kubelet = pytest.mark.skipif(not HAS_KUBELET, reason="needs REAL_KUBELET=1")

CUDA = {"device": "cuda"}
PATCH = """--- /dev/null
+++ b/vllm/added.py
@@ -0,0 +1 @@
+ADDED = 1
"""


@pytest.fixture(scope="module")
def cluster():
    with private_kubernetes() as cluster:
        if HAS_KUBELET:
            gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "4"}}})
            cluster("patch", "node", "n1", "--subresource=status", "--type=merge", "-p", gpus)
        yield cluster


@pytest.fixture
def project(cluster, bench, monkeypatch):
    with project_on(cluster, bench, monkeypatch) as project:
        yield project


def error_of(attempt):
    verdict = attempt.verdict
    assert (verdict.outcome, "failed" in verdict.checks.values()) == ("error", False), verdict
    return verdict.root_cause.message


def require_pass(attempt):
    assert attempt.verdict.outcome == "passed", attempt.verdict
    return attempt


def test_a_rank_that_crashes_in_the_second_pod_is_named(project):
    attempt = project.run("segfault:1:load", nodes=2)
    assert (attempt.verdict.outcome, cause(attempt)[1:]) == ("failed", (1, "serving"))


def test_the_servers_in_one_pod_each_get_a_gpu_of_their_own(project):
    project.template(container={"env": [{"name": "DOUBLE_GPUS", "value": "2"}]})
    attempt = require_pass(project.run(options=CUDA, **with_roles()))
    assert [n["env"]["CUDA_VISIBLE_DEVICES"] for n in attempt.manifest["nodes"]] == ["0", "1"]
    project.template(container={"env": [{"name": "DOUBLE_GPUS", "value": "8"}]})
    assert "asked for 2 whole GPUs, and nvidia-smi shows it 8" in error_of(project.run("", CUDA))


def test_pods_fetch_a_gated_model_and_this_host_no_weights(
    project, bench, cluster, serve, monkeypatch
):
    monkeypatch.setenv("HF_ENDPOINT", serve(Hub))
    monkeypatch.setenv("HF_TOKEN", "hf_letmein123")
    command = bench.command("run", bench.scenario(model="gated/b", nodes=2), "--vllm", NEW)
    with serving(cluster.node.listening_socket(), Hub) as hub:
        env = [WITH_HUB, {"name": "HF_ENDPOINT", "value": f"http://{hub}"}]
        project.template(container={"env": env})
        done = execute(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(bench.folder.glob("hub/**/config.json"))
    assert not list(bench.folder.glob("hub/**/*.safetensors"))
    done = execute(*command)
    assert (done.returncode, "cannot fetch gated/b" in done.stdout) == (3, True), done.stdout


def test_a_shared_cache_is_filled_once_by_a_pod_without_gpus(
    project, bench, cluster, serve, monkeypatch
):
    held = []

    class Watched(Hub):
        def do_GET(self):
            if self.path.endswith(".safetensors"):
                held.append("nvidia.com/gpu" in cluster("get", "pods", "-o", "jsonpath={..limits}"))
            super().do_GET()

    access = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    folder = {"path": str(cluster.folder / "models"), "type": "DirectoryOrCreate"}
    for kind, spec in (
        ("PersistentVolume", {"capacity": {"storage": "1Gi"}, "hostPath": folder}),
        ("PersistentVolumeClaim", {"resources": {"requests": {"storage": "1Gi"}}}),
    ):
        described = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "models"}}
        cluster("create", "--filename=-", given=described | {"spec": spec | access})
    monkeypatch.setenv("HF_ENDPOINT", serve(Hub))
    with serving(cluster.node.listening_socket(), Watched) as hub:
        env = {"HF_ENDPOINT": f"http://{hub}", "HF_HOME": "/models"}
        project.template(
            container={
                "env": [WITH_HUB, *({"name": name, "value": env[name]} for name in env)],
                "volumeMounts": [{"name": "models", "mountPath": "/models"}],
            },
            volumes=[{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        )
        words = ("run", bench.scenario(model="a/b", nodes=2), "--vllm", NEW, "--device", "cuda")
        done = execute(*bench.command(*words))
    assert (done.returncode, held) == (0, [False]), done.stdout + done.stderr


def test_a_patch_and_an_added_package_reach_the_pods_and_leave_no_trace(site, project, bench):
    publish_wheel(site / "pypi", "extra", "1.0")
    (patch := bench.folder / "fix.patch").write_text(PATCH)
    start = "import importlib.util as u, os, sys; print('has', bool(u.find_spec('vllm.added')), "
    start += "bool(u.find_spec('extra')), flush=True); os.execvp('vllm', ['vllm', *sys.argv[1:]])"
    attempt = project.run(
        options={"patch": patch, "additions": ["extra==1.0"]},
        container={"entrypoint": ["python3", "-c", start, "serve"]},
        model="../local",
        outputs={"reference": NEW},
    )
    assert "has True True" in (require_pass(attempt).folder / "combined.log").read_text()
    assert "has False True" in (attempt.folder / "reference/combined.log").read_text()
    project.template(container={"securityContext": {"runAsUser": 1000}})
    require_pass(project.run())
    assert "user 1000 cannot change the image's" in error_of(project.run("", {"patch": patch}))


def test_what_a_container_asks_for_reaches_the_pod_or_is_refused(project, bench):
    start = ["sh", "-c", 'echo "user $(id -u) files $(ulimit -n) $(cat /opt/a/b)"; exec vllm "$@"']
    (bench.folder / "a").mkdir()
    (bench.folder / "a/b").write_text("sent")
    container = {"entrypoint": [*start, "sh", "serve"], "user": "1000", "ulimits": {"nofile": 999}}
    attempt = require_pass(project.run(container=container, mounts=["../a:/opt/a"]))
    assert "user 1000 files 999 sent" in (attempt.folder / "combined.log").read_text()
    for keys, words in (
        ({"container": {"devices": ["/dev/infiniband"]}}, "has no /dev/infiniband; a pod gets"),
        ({"container": {"user": "1000", "ulimits": {"memlock": -1}}}, "capability IPC_LOCK"),
        ({"container": {"capabilities": ["IPC_LOCK"]}}, 'must not include "IPC_LOCK"'),
        ({"mounts": ["/no/such/folder:/data"]}, "let the pod template mount a volume"),
    ):
        assert words in error_of(project.run(**keys))


def test_a_comparison_keeps_its_pods_for_both_images(project, bench):
    words = (
        "run",
        bench.scenario(),
        "--vllm",
        OLD,
        "--vllm",
        NEW,
        "--max-launches",
        "2",
        "--repeat",
        "2",
    )
    done = execute(*bench.command(*words))
    assert done.returncode in (0, 4), done.stdout + done.stderr
    found = [
        json.loads(file.read_text()) for file in bench.folder.glob("results/2*/*/manifest.json")
    ]
    assert {one["target"]["version"] for one in found} == {"0.31.0", "0.32.0"}
    assert len({one["nodes"][0]["host"] for one in found}) == 1


def test_a_bisection_goes_from_image_to_image(project, bench):
    scenario = bench.scenario("segfault:1:load@0.32.0")
    images = ("--image-template", f"{REPOSITORY}:v{{version}}", "--versions", "0.31.0,0.32.0")
    done = execute(COMMAND, "bisect", scenario, *images, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["first_bad"] == "0.32.0"


def test_xdist_a_night_and_doctor_run_in_pods(project, bench):
    for name in ("one", "two"):
        bench.scenario(name=name)
    done = execute(*bench.pytest_command("-n2", "--vllm", NEW, "scenarios"))
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    done = execute(*bench.command("nightly", "--night", "first", "--vllm", NEW))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "@sha256:" in next(bench.folder.glob("results/**/pins.json")).read_text()
    done = execute(*bench.command("doctor", "--vllm", NEW))
    assert re.search(r"^ok +all-reduce", done.stdout, re.MULTILINE), done.stdout + done.stderr


class NoImages(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    do_HEAD = do_GET


def test_a_missing_image_is_an_error(project, cluster):
    with serving(cluster.node.listening_socket("127.0.0.1"), NoImages) as registry:
        attempt = project.run(options={"vllm": f"image:{registry}/vllm:1"})
    assert error_of(attempt) == f"there is no image {registry}/vllm:1"


def test_a_quota_is_waited_for_while_other_cases_fill_it_and_else_is_an_error(
    project, bench, cluster
):
    cluster("create", "quota", "one", "--hard=pods=1")
    assert "exceeded quota: one, requested: pods=1" in error_of(project.run(nodes=2))
    for name in ("one", "two"):
        bench.scenario(name=name, load=ENDLESS | {"duration": 5})
    done = execute(*bench.command("run", "one", "two", "--vllm", NEW))
    assert (done.returncode, "exceeded quota" in done.stderr) == (0, True), done.stdout


def test_an_eviction_is_an_error_with_its_cause(project, cluster):
    def evict():
        pod = project.pods()[1]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/harness/pods/{pod}/eviction"
        cluster("create", "--raw", path, "--filename=-", given=eviction)

    assert re.search(r"pod \S+-1-\w+ was evicted", error_of(project.disturbed(evict)))


def test_a_broken_connection_is_an_error(project):
    def cut():
        clients = psutil.Process().children()
        next(p for p in clients if "supervisor.main" in " ".join(p.cmdline())).kill()

    assert re.match(r"the connection to pod \S+ broke", error_of(project.disturbed(cut)))


@with_kubelet
def test_a_memory_limit_is_an_error_and_no_fault_of_a_rank(project, cluster):
    project.template(container={"resources": {"limits": {"memory": "400Mi", "cpu": "500m"}}})

    def fill():
        cluster("exec", project.pods()[1], "--", "python3", "-c", "b'x' * 10**9", check=False)

    attempt = project.disturbed(fill, load=ENDLESS | {"duration": 10})
    assert "ran out of memory" in error_of(attempt)


def test_the_wait_for_a_queue_outlasts_the_deadline_and_the_cases_timeouts(
    project, cluster, monkeypatch
):
    monkeypatch.setattr(manifest, "LEASE", 10)
    monkeypatch.setattr(job, "LEASE", 10)
    monkeypatch.setattr(job, "_BETWEEN_RENEWALS", 1)
    project.template(nodeSelector={"gpu": "later"})
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(project.run)
        cluster.wait(project.pods)
        time.sleep(20)
        (waiting,) = cluster.items("jobs")
        assert (waiting["status"]["active"], running.done()) == (1, False)
        cluster("delete", "jobs", "--all")
        assert error_of(running.result()).endswith("it was deleted")


def test_after_the_loss_of_all_its_processes_a_job_goes_by_itself(project, bench, cluster):
    """One Job runs and one is pending. A third, which a queue holds back, is left to `clean`."""
    running = project.start("run", bench.scenario(load=ENDLESS, nodes=2))
    cluster.wait(lambda: project.has_event("request"))
    project.template(nodeSelector={"gpu": "none-has-it"})
    pending = project.start("run", bench.scenario())
    cluster.wait(lambda: len(project.pods()) == 3)
    backend = KubernetesBackend(bench.settings(vllm=NEW), "cpu")
    assert backend.clean() == []
    for harness in (running, pending):
        harness.send_signal(signal.SIGSTOP)
        for process in psutil.Process(harness.pid).children(recursive=True):
            process.kill()
        harness.kill()
        harness.wait()
    began = time.monotonic()
    assert len(cluster.left()) == 5
    cluster.wait(lambda: not cluster.left(), 240)
    print(f"the namespace was empty after {time.monotonic() - began:.0f} s")
    assert bench.processes() == []

    held = manifest.job_manifest(
        backend._namespace.template, NodeNeeds("held", "", "any"), manifest.JobShape(), "a/gpu"
    )
    held["spec"]["suspend"] = True
    held["metadata"]["annotations"] |= {manifest.OWNER: "elsewhere", manifest.RENEWED: "0"}
    cluster("create", "--filename=-", given=held)
    assert backend.clean() == [f"Job {held['metadata']['name']}"]


@with_kubelet
def test_a_lost_node_is_an_error(project, cluster):
    def silence():
        (kubelet := cluster.node.kubelet()).suspend()
        try:
            cluster.wait(lambda: project.has_event("machine-error"), 200)
        finally:
            kubelet.resume()

    assert "the node n1, which no longer answers" in error_of(project.disturbed(silence))
