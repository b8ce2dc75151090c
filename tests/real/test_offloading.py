"""The offload pattern, with vLLM's example connector on the CPU, which keeps KV in files."""

import json

import pytest

from tests.support import REPOSITORY

pytestmark = pytest.mark.real_vllm


@pytest.mark.parametrize(
    ("connector", "words"),
    [
        ("ExampleConnector", None),
        ("FindsNothing", "an evicted prompt was recomputed; the connector loaded 0 of"),
        ("CopiesNothing", "an answer from loaded KV differs from the first"),
    ],
)
def test_only_a_connector_that_loads_passes(real, tmp_path, connector, words):
    config = {"kv_connector": connector, "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "store")}
    config |= {"kv_connector_module_path": "planted_connector"} if words else {}
    keys = {
        "model": {"name": "distilbert/distilgpt2", "dtype": "float32"},
        "args": {"kv-transfer-config": config},
        # Compiling the log-probabilities would take a minute.
        "env": {"PYTHONPATH": str(REPOSITORY / "fixtures"), "TORCHDYNAMO_DISABLE": 1},
        "load": {"pattern": "offload", "requests": 4, "prompt_tokens": [400, 600]},
    }
    (tmp_path / "case.yaml").write_text(json.dumps(keys))
    options = ("--vllm=community-cpu:0.32.0", "--device=cpu", "--runtime=local")
    (attempt,) = real("run", "case.yaml", *options)["attempts"]
    verdict, cause = attempt["verdict"], attempt["verdict"]["root_cause"]
    assert verdict["outcome"] == ("failed" if words else "passed"), cause
    assert not words or (cause["kind"], words in cause["message"]) == ("kv-transfer", True), cause
