"""Every catalogue case fits the GPUs that it accepts, and is skipped on smaller ones."""

import pytest

from fixtures.catalogue_models import SHAPES
from harness.backends.host import gpus
from harness.core.gpus import Gpu
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.inheritance import bundled_folder
from harness.targets import hub

FILES = sorted(bundled_folder().rglob("[!_]*.yaml"))
_OVERHEAD = 1.5 * 2**30  # activations and graphs
# GPUs that are sold as having 24 GB and 48 GB report 22.5 GiB and 45 GiB at the least.
_BYTES_IN_A_GB = 22.49 / 24 * 2**30


def bytes_for_a_rank(scenario):
    """Its weights, and the KV cache of one request of the longest context."""
    shape, parallel = SHAPES[scenario.model.name], scenario.parallel
    config = shape.config.get("text_config", shape.config)
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    share = (scenario.model.layers or layers) / layers
    embeddings = 4 * config["vocab_size"] * hidden
    body = max(0, shape.gigabytes * 1e9 - embeddings) * share
    if any("experts" in key for key in config):  # a tenth at the most is outside the experts
        body *= 0.1 + 0.9 / parallel.dp
    if "kv_lora_rank" in config:
        for_a_token = 2 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    else:
        head = config.get("head_dim", hidden // config["num_attention_heads"])
        for_a_token = 4 * head * max(1, config["num_key_value_heads"] // parallel.tp)
    context = scenario.flags.get("max-model-len", config["max_position_embeddings"])
    cache = for_a_token * context * layers * share / config.get("full_attention_interval", 1)
    return ((embeddings + body) / parallel.tp + cache) / parallel.pp


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_case_fits_the_memory_that_it_requires(file):
    for case in load_cases(file):
        scenario = case.scenario
        memory = scenario.requires.gpu_memory / 1e9 * _BYTES_IN_A_GB
        budget = memory * scenario.flags.get("gpu-memory-utilization", 0.9)
        assert bytes_for_a_rank(scenario) + _OVERHEAD < budget, case.id


def test_dp2_ep_would_not_fit_with_its_models_own_context():
    scenario = load_cases(bundled_folder() / "dp2_ep.yaml")[0].scenario
    assert scenario.requires.gpu_memory == 24e9
    unlimited = scenario.model_copy(update={"args": {}})
    assert bytes_for_a_rank(unlimited) + _OVERHEAD > 24 * _BYTES_IN_A_GB * 0.9


@pytest.mark.parametrize(
    ("name", "gib", "capability", "options", "words"),
    [
        ("dp2_ep[graph]", 16, "9.0", {}, "2 GPUs of at least 24 GB"),
        ("dp2_ep[graph]", 24, "9.0", {"share_gpu": True}, "1 GPU of at least 48 GB"),
        ("all2all[deepep_high_throughput]", 80, "8.0", {}, "compute capability 9.0"),
        ("all2all[deepep_low_latency]", 80, "8.9", {}, "compute capability 9.0"),
    ],
)
def test_a_case_that_does_not_fit_is_skipped_before_any_download(
    bench, monkeypatch, name, gib, capability, options, words
):
    visible = [Gpu(n, f"GPU-{n}", "small", gib << 30, "580", capability) for n in (0, 1)]
    monkeypatch.setattr(gpus, "visible_gpus", lambda: visible)
    monkeypatch.delattr(hub, "download")
    cases = load_cases(bundled_folder() / f"{name.partition('[')[0]}.yaml")
    session = Session(bench.settings(device="cuda", **options))
    verdict = session.run(next(case for case in cases if case.id == name)).verdict
    assert (verdict.outcome, words in verdict.reason) == ("skipped", True), verdict
