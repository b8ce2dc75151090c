"""The test double on a real API server that enforces the shipped Role and the baseline standard.

A stand-in takes the kubelet's place, unless REAL_KUBELET is set.
"""

import json
import signal
import subprocess

import pytest

from fixtures.kubernetes.project import NEW, OLD
from fixtures.manual import blocks
from harness.doctor.machine import examine
from harness.scenario.project import find_project
from tests.support import ALL_PASSED, execute, judge_again

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]


def doctors_line(bench):
    line = next(examine(find_project(bench.folder), bench.settings(vllm=NEW, device="cuda")))
    assert line.name == "kubernetes"
    return line.status, line.detail


def test_two_pods_pass_and_then_run_their_reference_from_another_image(pods, bench):
    (bench.folder / "template.jinja").write_text("{{ messages }}")
    variables = {"env": [{"name": "VLLM_ATTENTION_BACKEND", "value": "FLASHINFER"}]}
    pods.template(container=variables)
    attempt = pods.run(
        model="../local", nodes=2, outputs={"reference": OLD}, mounts=["../template.jinja:/opt/t"]
    )
    assert (attempt.verdict.outcome, attempt.verdict.checks) == ("passed", ALL_PASSED)
    own, reference = (
        json.loads((attempt.folder / part / "manifest.json").read_text())
        for part in (".", "reference")
    )
    assert (own["runtime"], own["job"]) == ("kubernetes", reference["job"])
    assert [one["target"]["version"] for one in (own, reference)] == ["0.32.0", "0.31.0"]
    assert own["pod_variables"] == reference["pod_variables"] == variables
    assert "0.31.0" in (attempt.folder / "reference/combined.log").read_text()
    hosts = [node["host"] for node in own["nodes"]]
    assert len(set(hosts)) == 2
    assert hosts == [node["host"] for node in reference["nodes"]]
    assert judge_again(attempt.folder).outcome == "passed"


def test_a_deleted_pod_is_an_error_and_no_secret_was_in_its_spec(pods, kubernetes, monkeypatch):
    monkeypatch.setenv("GATEWAY_KEY", "a-key-of-ours")
    monkeypatch.setenv("HF_TOKEN", "hf_letmein123")

    def delete():
        stored = kubernetes("get", "jobs,pods,events", "-o", "json")
        assert "vllm-harness/job" in stored
        assert not any(secret in stored for secret in ("a-key-of-ours", "hf_letmein123"))
        kubernetes("delete", "pod", pods.pods()[1], "--wait=false")

    verdict = pods.disturbed(delete, env={"VLLM_API_KEY": "${GATEWAY_KEY}"}).verdict
    assert (verdict.outcome, "failed" in verdict.checks.values()) == ("error", False)
    assert verdict.root_cause.message.endswith(" was deleted")


def test_a_pending_pod_shows_why_and_goes_with_a_killed_harness(pods, bench, kubernetes):
    pods.template(nodeSelector={"gpu": "none-has-it"})
    with pods.start("run", bench.scenario(), stderr=subprocess.PIPE) as harness:
        assert any("didn't match Pod's node affinity/selector" in line for line in harness.stderr)
        assert len(kubernetes.left()) == 2
        # Without --stdin it goes to the API server, which lets it as far as the missing node.
        done = execute("kubectl", "exec", *pods.pods(), "--", "true")
        assert "does not have a host assigned" in done.stderr
        harness.send_signal(signal.SIGKILL)
    kubernetes.wait(lambda: not kubernetes.left())


def test_the_role_is_enforced_and_doctor_names_what_it_lacks(pods, bench, kubernetes):
    (example,) = (block for block in blocks("text") if block.name == "pod.yaml")
    (bench.folder / "pod.yaml").write_text(example.text)
    assert doctors_line(bench)[0] == "ok"
    for words in (["get", "secrets"], ["get", "nodes"], ["get", "pods", "--namespace=default"]):
        assert "Forbidden" in execute("kubectl", *words).stderr
    pods.template(volumes=[{"name": "host", "hostPath": {"path": "/tmp"}}])
    status, detail = doctors_line(bench)
    assert (status, "hostPath volumes" in detail) == ("warning", True)
    assert 'violates PodSecurity "baseline' in pods.run().verdict.root_cause.message
    with (bench.folder / "pyproject.toml").open("a") as file:
        file.write('kubernetes-namespace = "default"\n')
    status, detail = doctors_line(bench)
    assert (status, "create jobs" in detail, "create pods/exec" in detail) == ("error", True, True)
