"""Pod templates, the Jobs made of them, and what their states mean. No cluster is asked."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from harness.backends.base import Evicted
from harness.backends.kubernetes import job as jobs
from harness.backends.kubernetes import states
from harness.backends.kubernetes.backend import KubernetesBackend
from harness.backends.kubernetes.manifest import FILES, JobShape, job_manifest
from harness.backends.kubernetes.runtime import Pods
from harness.backends.kubernetes.template import read_template, shares_hub_cache
from harness.core.errors import CannotRunHere, MachineError, UnavailableError, UsageError
from harness.core.plan import NodeNeeds
from harness.core.target import Target
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.search.trials import circumstances

GPU = "nvidia.com/gpu"
WITH_MODELS = """
spec:
  volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
  affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [
    {matchExpressions: [{key: a, operator: Exists}]},
    {matchExpressions: [{key: b, operator: Exists}]}
  ]}}}
  containers:
    - {name: proxy, image: proxy}
    - name: vllm
      env: [{name: HF_HOME, value: /data/hf}]
      volumeMounts: [{name: models, mountPath: /data, subPath: team}]
      resources: {limits: {memory: 9Gi, rdma/ib: 1}}
"""


@pytest.fixture
def template(tmp_path):
    def read(text):
        (file := tmp_path / "pod.yaml").write_text(text)
        return read_template(file, GPU)

    return read


def pod_spec(template, shape, avoided=(), **needs):
    needs = NodeNeeds("case", "python3", "vllm:1", **needs)
    return job_manifest(template, needs, shape, GPU, avoided)["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is a Pod's `metadata` and `spec`"),
        ("kind: Deployment", "is a Pod's `metadata` and `spec`"),
        ("nodeSelector: {a: b}", "is a Pod's `metadata` and `spec`"),
        ("spec: {containers: [{image: mine}]}", "remove `image`, since --vllm names it"),
        ("spec: {containers: [{name: a}, {name: b}]}", "must be named vllm"),
        ("spec: {containers: [{resources: {limits: {nvidia.com/gpu: 8}}}]}", "remove `nvidia"),
        ("spec: {containers: [{env: [{name: HF_TOKEN, value: opensesame}]}]}", "secretKeyRef"),
        ("spec: {containers: [{env: [{name: N, value: 1}]}]}", "env.0.value: Input should be"),
        ("spec:\n  a: opensesame\n  a: opensesame", "pod.yaml:3: not valid YAML"),
        ("spec: &a {x: *a}", "at most 20,000 values"),
    ],
)
def test_a_template_that_cannot_work_is_refused_with_its_cause(template, text, words):
    with pytest.raises(UsageError) as refusal:
        template(text)
    assert words in str(refusal.value)
    assert "opensesame" not in str(refusal.value)


def test_a_nodes_pod_has_its_devices_and_a_scripts_has_none(template):
    own = template(WITH_MODELS)
    node = pod_spec(own, JobShape(2, 4, 4), ["bad"], shm_bytes=5, user="7:8")
    vllm, proxy = node["containers"]
    assert vllm["resources"] == {
        "limits": {"memory": "9Gi", "rdma/ib": 1, GPU: 4},
        "requests": {"cpu": 5},
    }
    assert (vllm["securityContext"], proxy["image"]) == ({"runAsUser": 7, "runAsGroup": 8}, "proxy")
    assert node["volumes"][-1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "5"}
    (required,) = node["affinity"]["nodeAffinity"].values()
    assert [term["matchFields"][0]["values"] for term in required["nodeSelectorTerms"]] == [
        ["bad"],
        ["bad"],
    ]
    script = pod_spec(own, JobShape())["containers"][0]
    assert script["resources"]["limits"] == {"memory": "9Gi"}
    assert script["env"][-1] == {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    assert own == template(WITH_MODELS)


def test_a_mount_is_sent_or_on_a_volume_or_refused(template):
    own, sent = template(WITH_MODELS), {f"{FILES}/1/a": "/here/a"}
    placed = {"/a": f"{FILES}/1/a", "/model": "/data/llama", "/data/b": "/large"}
    spec = pod_spec(own, JobShape(), placed=placed, sent=sent)
    parts = {m["mountPath"]: m.get("subPath") for m in spec["containers"][0]["volumeMounts"]}
    assert (parts["/a"], parts["/model"], "/data/b" in parts) == ("1/a", "team/llama", False)
    assert len(spec["initContainers"]) == 1
    with pytest.raises(MachineError, match="mounts /large, which is missing or over 200 MB"):
        pod_spec(own, JobShape(), placed={"/b": "/large"})


def test_only_a_cache_that_other_machines_see_is_filled_beforehand(template):
    own = WITH_MODELS.replace("persistentVolumeClaim: {claimName: models}", "emptyDir: {}")
    elsewhere = WITH_MODELS.replace("/data/hf", "/database")
    found = [shares_hub_cache(template(text)) for text in (WITH_MODELS, own, elsewhere, "spec: {}")]
    assert found == [True, False, False, False]


def test_a_case_takes_a_pod_for_each_node_and_a_wheel_is_refused(bench):
    settings = bench.settings(runtime="kubernetes", device="cuda")
    with pytest.raises(UsageError, match="is no image"):
        Session(settings)
    backend = KubernetesBackend(settings, "cuda")
    (large,) = load_cases(bench.scenario(parallel={"dp": 32}, nodes=4))
    assert (backend.shape(large.scenario), backend.share(large)) == (JobShape(4, 8, 8), 16)
    with pytest.raises(CannotRunHere, match="needs 16 GPUs in one pod"):
        backend.share(*load_cases(bench.scenario(parallel={"dp": 16})))


def test_a_dry_run_needs_no_kubectl(bench, ask, monkeypatch):
    monkeypatch.setenv("PATH", str(bench.folder))
    words = ("--runtime", "kubernetes", "--vllm", "0.26.0", "--device", "cuda", "--dry-run")
    (case,) = ask("run", bench.scenario(parallel={"dp": 4}, nodes=2), *words).cases
    assert case["reservation"].endswith("a Job of 2 pods, each with nvidia.com/gpu: 2")
    nodes = case["launches"][0]["nodes"]
    assert [node["env"]["CUDA_VISIBLE_DEVICES"] for node in nodes] == ["0,1", "0,1"]
    assert str(bench.folder) not in json.dumps([node["command"] for node in nodes])


def a_job(*conditions, **spec):
    listed = [{"type": "FailureTarget", "status": "True"} | one for one in conditions]
    return {"metadata": {}, "spec": {"parallelism": 2} | spec, "status": {"conditions": listed}}


def a_pod(state=None, node="n1", conditions=None, **status):
    listed = [{"type": k, "status": v, "message": "why"} for k, v in (conditions or {}).items()]
    containers = [{"name": "vllm", "state": state or {"running": {}}}]
    return {
        "metadata": {"name": "p"},
        "spec": {"nodeName": node, "containers": [{"image": "vllm:1"}]},
        "status": {"conditions": listed, "containerStatuses": containers, **status},
    }


@pytest.mark.parametrize(
    ("job", "pods", "words"),
    [
        (None, [], "it was deleted"),
        (a_job(), [], "pod p was deleted"),
        (a_job(suspend=True), [a_pod()], "its queue pre-empts it"),
        (a_job({"reason": "DeadlineExceeded"}), [], "reached its deadline"),
        (a_job(), [a_pod(conditions={"DisruptionTarget": "True"})], "pod p was evicted: why"),
        (a_job(), [a_pod(phase="Failed", reason="UnexpectedAdmissionError")], "UnexpectedAdm"),
        (a_job(), [a_pod({"terminated": {"reason": "OOMKilled"}})], "ran out of memory"),
        (a_job(), [a_pod({"terminated": {"exitCode": 137}})], "vllm: exit code 137"),
        (a_job(), [a_pod(conditions={"Ready": "False", "ContainersReady": "True"})], "node n1"),
    ],
)
def test_each_loss_has_its_cause(job, pods, words):
    assert words in states.disturbance(job, pods, ["p"])


def test_a_queue_or_a_sidecar_that_is_not_ready_is_no_loss():
    assert states.disturbance(a_job(suspend=True), []) is None
    unready = a_pod(conditions={"Ready": "False", "ContainersReady": "False"})
    assert states.disturbance(a_job(), [unready], ["p"]) is None


@pytest.mark.parametrize(
    ("message", "kind", "is_final"),
    [
        ('failed to resolve reference "vllm:1": vllm:1: not found', UnavailableError, True),
        ("vllm:1: pull access denied, repository does not exist: not found", MachineError, True),
        ("vllm:1: 429 Too Many Requests", MachineError, False),
    ],
)
def test_only_a_missing_image_is_untestable(message, kind, is_final):
    pod = a_pod({"waiting": {"reason": "ErrImagePull", "message": message}})
    error = states.failed_pull(pod, [])
    assert (type(error), states.is_final(error)) == (kind, is_final)


def test_pods_that_wait_for_their_peers_give_way_and_those_without_a_place_wait(monkeypatch):
    now, unplaced = [0.0], a_pod(node=None)
    monkeypatch.setattr(jobs.time, "monotonic", lambda: now[0])
    manifest = job_manifest(read_template(None, GPU), NodeNeeds("case", ""), JobShape(2), GPU)
    patience = jobs._Patience(jobs.Job(None, manifest))
    for now[0] in (0, 10**6):
        patience.check(a_job(), [unplaced, unplaced], [unplaced, unplaced], [], "")
    patience.check(a_job(), [a_pod(), unplaced], [unplaced], [], "")
    now[0] += 601
    with pytest.raises(jobs.PartlyPlaced):
        patience.check(a_job(), [a_pod(), unplaced], [unplaced], [], "")


def pods_of(*image_ids, answer=lambda script: "0"):
    pods = [jobs.Pod(f"p{n}", f"n{n}", "", "vllm:1", one, "") for n, one in enumerate(image_ids)]
    own = Pods(SimpleNamespace(pods=pods, cause=None), "vllm:1")
    own.run = lambda pod, script, **_: answer(script)
    return own


def test_a_patch_whose_exec_ends_without_an_answer_does_not_count_as_applied():
    recipe = json.dumps({"sent": {}, "scripts": ["write_the_patch()"]})
    needs = NodeNeeds("case", "python3", "vllm:1", recipe=recipe)
    pods_of("sha256:a").prepare(needs)
    cut_off = pods_of("sha256:a", answer=lambda script: "" if "write_the_patch" in script else "0")
    with pytest.raises(Evicted, match="broke before its answer"):
        cut_off.prepare(needs)


def test_a_node_with_another_image_under_the_same_name_is_an_error():
    target = replace(Target.expected("1", "/opt", "vllm:1"), image_digest="sha256:a")
    pods_of("sha256:a", "import@sha256:a").prepare(target.node_needs("case"))
    with pytest.raises(MachineError, match="node n1 has vllm:1 as sha256:b"):
        pods_of("sha256:a", "sha256:b").prepare(target.node_needs("case"))


def test_a_search_does_not_resume_from_the_trials_of_another_template(bench):
    (file := bench.folder / "pod.yaml").write_text("spec: {}")
    (bench.folder / "pyproject.toml").write_text(
        '[tool.vllm-harness]\nruntime = "kubernetes"\nkubernetes-pod-template = "pod.yaml"\n'
    )
    before = circumstances(bench.settings())
    file.write_text(WITH_MODELS)
    assert circumstances(bench.settings()) != before
