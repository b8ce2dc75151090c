"""Searches that keep their servers, with real vLLM on the CPU."""

import json
import subprocess
from pathlib import Path

import pytest

from harness.scenario.cases import load_cases
from harness.scenario.settings import Settings
from harness.search.runner import resolve_target
from tests.support import COMMAND, events

pytestmark = pytest.mark.real_vllm

PROMPT_TOKENS = 300  # more than two blocks of the CPU's KV cache
WORKER = """
import random

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def execute_model(self, scheduler_output, *args, **kwargs):
        for request in scheduler_output.scheduled_new_reqs:
            if len(request.prompt_token_ids) >= {tokens}:
                print("prefill from token", request.num_computed_tokens, flush=True)
                if not request.num_computed_tokens and random.SystemRandom().random() < {rate}:
                    raise RuntimeError("planted in an uncached prefill")
        return super().execute_model(scheduler_output, *args, **kwargs)
"""


def candidate(folder, rate, tokens=PROMPT_TOKENS):
    """Returns the real vLLM under another name, with a worker that fails at this rate."""
    target, _ = resolve_target(Settings(vllm="community-cpu:0.19.1", device="cpu", runtime="local"))
    subprocess.run([target.python, "-m", "venv", "--without-pip", folder], check=True)
    real = next(Path(target.python).parents[1].glob("lib/python*/site-packages"))
    own = next(folder.glob("lib/python*/site-packages"))
    (own / "real.pth").write_text(f"import site; site.addsitedir({str(real)!r})\n")
    (own / "planted.py").write_text(WORKER.format(tokens=tokens, rate=rate))
    script = folder / "bin/vllm"
    main = "from vllm.entrypoints.cli.main import main\nif __name__ == '__main__': main()"
    script.write_text(f"#!{folder}/bin/python\n{main}\n")
    script.chmod(0o755)
    return f"python:{folder}"


def command(folder, load, *words):
    keys = {"model": "tiny-dense", "mode": "eager", "load": load}
    keys["args"] = {"worker-cls": "planted.Worker", "max-model-len": 512}
    (folder / "case.yaml").write_text(json.dumps(keys))
    words = [COMMAND, *words, "case.yaml", "--device=cpu", "--json"]
    return json.loads(subprocess.run(words, cwd=folder, stdout=subprocess.PIPE).stdout)


def prefills(folder):
    lines = (
        line for log in folder.glob("**/combined.log") for line in log.read_text().splitlines()
    )
    return [int(line.split()[-1]) for line in lines if "prefill from token" in line]


LOAD = {"requests": 1, "prompt_tokens": PROMPT_TOKENS, "output_tokens": 4, "seed": 1}


def test_a_repeated_prompt_would_miss_the_planted_fault(tmp_path):
    command(tmp_path, [LOAD, LOAD], "run", "--vllm", candidate(tmp_path / "a", 0))
    assert [start > 0 for start in prefills(tmp_path / "results")] == [False, True]


def test_a_flaky_fault_in_prefill_takes_fewer_than_half_as_many_launches_as_runs(tmp_path):
    rates = {"a": 0, "b": 0, "c": 0, "d": 0.3, "e": 0.3, "f": 0.3}
    versions = [candidate(tmp_path / name, rate) for name, rate in rates.items()]
    found = command(tmp_path, LOAD, "bisect", "--versions", ",".join(versions))
    print(found["markdown"])
    assert found["first_bad"] == versions[3]
    assert "planted in an uncached prefill" in found["error"]["summary"]
    assert prefills(tmp_path / "results") == [0] * found["runs"]
    assert 2 * found["launches"] < found["runs"]


def test_a_load_is_shrunk_on_kept_servers_and_shown_on_a_fresh_one(tmp_path):
    vllm = candidate(tmp_path / "a", 1, tokens=19)
    found = command(tmp_path, LOAD | {"prompt_tokens": 64}, "shrink", "--vllm", vllm)
    print(found)
    assert found["outcome"] == "smallest"
    assert load_cases(Path(found["file"]))[0].scenario.load[0].prompt_tokens[1] == 32
    assert found["launches"] < found["runs"]
    assert events(Path(found["recording"]), "next-load") == []
