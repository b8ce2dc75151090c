"""Each early refusal, beside what real vLLM makes of the same config.json."""

import pytest

from harness.core.compat import model_config
from harness.core.compat.model_config import ModelFiles, mismatches
from harness.core.topology import Topology
from harness.scenario.project import find_project
from harness.scenario.settings import load_settings
from harness.search.runner import resolve_target
from harness.targets.probe import json_printed
from tests.support import REPOSITORY, execute

pytestmark = pytest.mark.real_vllm
TYPES = sorted({*model_config.DENSE_TYPES, *model_config.MOE_TYPES, *model_config.MULTIMODAL_TYPES})


@pytest.mark.parametrize("version", ["0.19.1", "0.32.0"])
def test_vllm_refuses_all_that_the_harness_refuses(version, tmp_path):
    options = {"vllm": f"community-cpu:{version}", "device": "cpu", "runtime": "local"}
    target, _ = resolve_target(load_settings(find_project(REPOSITORY), options))
    done = execute(target.python, "-P", REPOSITORY / "fixtures/read_configs.py", tmp_path, *TYPES)
    assert done.returncode == 0, done.stderr
    readings, refused = json_printed(done.stdout), []
    for read in readings:
        files, kind = ModelFiles(read["config"], []), read["config"]["model_type"]
        causes = " ".join(mismatches(files, Topology(tp=2, ep=True), {"max-model-len": 77_778}, {}))
        refused.append([words in causes for words in ("heads", "experts", "max-model-len")])
        by_vllm = [read["heads"] == 9, not read["experts"], read["takes"] == [True, False]]
        assert all(theirs for ours, theirs in zip(refused[-1], by_vllm, strict=True) if ours), kind
    counts = [sum(column) for column in zip(*refused, strict=True)]
    print(f"{len(readings)} configs, refused for heads, experts and length: {counts}")
    assert min(counts) >= len(TYPES) // 2
