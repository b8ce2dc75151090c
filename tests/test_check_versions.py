"""The check of harness/core/compat, against made-up source releases on a loopback index."""

import hashlib
import io
import tarfile

import pytest

from ci.check_versions.__main__ import main
from harness.core.compat.flags import DCP_FLAG
from harness.core.compat.timeouts import INNER_TIMEOUTS
from harness.core.compat.versions import NEWEST_CHECKED as KNOWN
from harness.core.compat.versions import Feature

NEW = "99.0.0"
FLAGS = (
    *("served-model-name", "seed", "tensor-parallel-size", "pipeline-parallel-size", "node-rank"),
    *("enforce-eager", "master-addr", "master-port", "hf-overrides", "structured-outputs-config"),
    *(f"data-parallel-{what}" for what in ("size-local", "address", "rpc-port", "start-rank")),
    *(feature.label[2:] for feature in Feature if feature.label.startswith("--")),
    *(timeout.flag for timeout in INNER_TIMEOUTS if timeout.flag),
    "enable-log-requests",
)
VARIABLES = (
    *("CONFIGURE_LOGGING", "LOGGING_LEVEL", "NO_USAGE_STATS", "HOST_IP", "CPU_KVCACHE_SPACE"),
    *("CPU_OMP_THREADS_BIND", "WORKER_SHUTDOWN_TIMEOUT_SECONDS", "DP_SIZE"),
    *("ENGINE_READY_TIMEOUT_S", "EXECUTE_MODEL_TIMEOUT_SECONDS"),
)
FILES = {
    "PKG-INFO": "Requires-Python: >=3.11,<3.15\n",
    "vllm/envs.py": f"""
VLLM_ENGINE_READY_TIMEOUT_S: int = 600
VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS: int = 300
environment_variables: dict = { {f"VLLM_{v}": 0 for v in VARIABLES} }
""",
    "vllm/v1/engine/core.py": """
wait(envs.VLLM_ENGINE_READY_TIMEOUT_S, envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)
def sleep(self): self.pause_scheduler(error="Generation is paused. Please retry")
logger.info("Reloading and processing weights took %.2f seconds")
""",
    "vllm/entrypoints/rl/api_router.py": 'post("/weight_checker", reset_running_requests)',
    "vllm/config/lora.py": """
Kinds = Literal["auto", "half"]
class Adapters:
    max_loras: int = Field(default=1)
    kind: Kinds = "auto"
""",
    "vllm/config/model.py": """
class ModelConfig:
    def verify(self):
        if total_num_attention_heads % tensor_parallel_size != 0:
            raise ValueError
        if parallel_config.enable_expert_parallel:
            self._verify_with_expert_parallelism()
        max_dcp_size = 1
        if envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
            pass
        else:
            raise ValueError
""",
    "vllm/engine/arg_utils.py": """
of_adapters = get_kwargs(Adapters)
group.add_argument("--max-loras", **of_adapters["max_loras"])
group.add_argument("--lora-dtype", **{**of_adapters["kind"], "help": "any"})
group.add_argument("--quantization", "-q", default=None)
"""
    + "".join(f"group.add_argument('--{flag}')\n" for flag in FLAGS if flag != DCP_FLAG)
    + f"group.add_argument('--{DCP_FLAG}', default=1)",
    "vllm/entrypoints/openai/cli_args.py": """
class FrontendArgs:
    return_tokens_as_token_ids: bool = False
""",
    "vllm/entrypoints/cli/serve.py": "executor.start_worker_monitor(inline=True)",
    "vllm/v1/executor/multiproc_executor.py": """
logger.debug("Parent process exited")
shutdown_requested.set()
process_name += f"_DCP{rank}"
""",
    "vllm/distributed/device_communicators/shm_broadcast.py": """
MessageQueue.recv(self.remote_socket, timeout)
self.shared_memory.unlink()
""",
    "vllm/v1/engine/utils.py": "ray.kill(actor)\npass\nray.util.remove_placement_group(pg)",
    "vllm/v1/executor/ray_executor.py": "ray.kill(worker)",
    "vllm/entrypoints/launcher.py": "loop.run_in_executor(None, partial(engine_client.shutdown))",
    "vllm/entrypoints/openai/protocol.py": "class CompletionRequest:\n    cache_salt: str",
    "vllm/v1/core/sched/scheduler.py": "outputs[0] = eco = EngineCoreOutputs()",
    "vllm/v1/core/block_pool.py": "total = self.num_gpu_blocks - 1",
    "vllm/v1/engine/async_llm.py": "resources.stop_requested",
    "vllm/v1/executor/uniproc_executor.py": "def load_model(): pass",
    "vllm/v1/worker/gpu_worker.py": """
raise SystemExit("it was imported")
FORMAT = f"{own}(%(name)s pid=%(process)d) %(levelname)s %(asctime)s [%(f)s:%(n)d] %(message)s"
WORDS = "nobind", "X-data-parallel-rank", "not supported/useful for dense models"
METRICS = ("vllm:generation_tokens", "vllm:num_requests_running", "vllm:request_success",
           "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc",
           "vllm:num_preemptions", "vllm:prompt_tokens", "vllm:prompt_tokens_by_source",
           "vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens")
PARTS = ["Avg prompt throughput: %.1f tokens/s", "Avg generation throughput: %.1f tokens/s",
         "Running: %d"]
def setup_server(): pass
def execute_model(title="Capturing CUDA graphs"):
    set_process_title(f"Worker_TP{n}")
    bar(f"{title} ({mode})")
    logger.info("Initializing a V1 LLM engine (v%s) with config: %s")
    show(f"tensor_parallel_size={t}, pipeline_parallel_size={p}, "
         f"decode_context_parallel_size={c}, enforce_eager={e}, device_config={d}")
    logger.info("non-default args: %s")
    logger.info("[EP Rank %s/%s] Expert parallelism is enabled")
    logger.info("Starting to load model %s")
    logger.info("%s KV cache size: %s")
    logger.info("Available KV cache memory: %s")
    logger.info("Using %s all2all manager.")
    logger.info("Starting ray-based data parallel backend")
    logger.info("Graph capturing finished in %d")
    logger.info("init engine (profile, create kv cache)")
    logger.error("WorkerProc hit an exception")
    logger.warning("[shutdown] so, sending SIGKILL")
    if backend in ("pplx", "naive"):
        logger.warning("That all2all backend has been removed")
""",
    "vllm/../../escaped.py": "",
    "vllm/models/unread.py": "(",
}


@pytest.fixture
def publish(tmp_path, serve, monkeypatch):
    folder = tmp_path / "index/vllm"
    folder.mkdir(parents=True)
    (folder / "index.html").touch()
    monkeypatch.setenv("UV_DEFAULT_INDEX", serve(folder.parent))
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(tmp_path / "cache"))

    def add(version, *edits, ending=".tar.gz", link="#sha256={}"):
        file = folder / f"vllm-{version}{ending}"
        with tarfile.open(file, "w:gz") as archive:
            for path, text in FILES.items():
                for old, new in edits:
                    text = text.replace(old, new)
                entry = tarfile.TarInfo(f"vllm-{version}/{path}")
                entry.size = len(text)
                archive.addfile(entry, io.BytesIO(text.encode()))
        fragment = link.format(hashlib.sha256(file.read_bytes()).hexdigest())
        with (folder / "index.html").open("a") as page:
            page.write(f'<a href="{file.name}{fragment}">{file.name}</a>')

    return add


def test_a_release_that_agrees(publish, tmp_path, capsys):
    publish(KNOWN)
    assert main(["known"]) == 0
    assert "\n0 disagreements" in capsys.readouterr().out
    kept = {file.name for file in (tmp_path / "cache").rglob("*.py")}
    assert ("envs.py" in kept, kept & {"escaped.py", "unread.py"}) == (True, set())


def test_each_difference_is_named(publish, capsys):
    differences = {
        ("'--nnodes'", "'--hosts'"): "harness says that it has --nnodes",
        ("'--seed'", "'--salt'"): "harness says that it takes seed",
        ("NO_USAGE_STATS", "QUIET"): "harness says that it takes VLLM_NO_USAGE_STATS",
        ("default=1", "default=2"): "harness says that --max-loras is 1 by default",
        ('= "auto"', '= "half"'): "harness says that --lora-dtype is left to vLLM",
        ('"-q"', '"-z"'): "source says that -z means --quantization",
        ("capturing finished", "capture ended"): "harness says that markers.GRAPHS_CAPTURED",
        ('info("non-default', 'debug("non-default'): "harness says that it has the `non-default",
        ("enforce_eager=", "eager="): "harness says that the engine's config shows the topology",
        ("requests_running", "running"): "harness says that it has the metric vllm:num_requests",
        (" pid=", " process="): "harness says that a line's prefix",
        ("%(n)d]", "%(n)d|]"): "harness says that a record's head",
        ("Worker_TP", "Shard_TP"): "source says that a process is called Shard_TP1",
        ('"naive"', '"deepep"'): "source says that the all-to-all back end deepep is removed",
        ("int = 600", "int = 60"): "harness says that VLLM_ENGINE_READY_TIMEOUT_S is 600 by",
        ("envs.VLLM_EXECUTE", "envs.STEP"): "harness says that it has the timeout VLLM_EXECUTE",
        ("'--cpu-distributed", "'--gloo"): "harness says that it has the timeout --cpu-distributed",
        ("socket, timeout", "socket, cancel"): "harness says that it has the cause of follower-",
        (".stop_requested", ".dead"): "source says that it has the cause of engine-dead-error",
        ("size != 0:", "size != 0 and not pads:"): "harness says that it refuses heads",
        ("if parallel_config", "if strict and parallel_config"): "harness says that it refuses EP",
        ("ALLOW_LONG", "REFUSE_LONG"): "harness says that it refuses a max-model-len",
        ("<3.15", "<3.16"): "source says that it runs on Python 3.15",
        ("setup_server(): pass", "setup_server(): signal.signal(signal.SIGTERM, stop)"): (
            "source says that with several API servers"
        ),
    }
    publish(KNOWN, *differences)
    assert main([KNOWN]) == 1
    printed = capsys.readouterr().out
    assert [
        text for text in differences.values() if f"DISAGREES: only the {text}" not in printed
    ] == []


def test_a_feature_that_came_earlier_than_the_harness_says(publish, capsys):
    publish("0.17.0")
    assert main(["0.17.0"]) == 1
    assert "only the source says that it has --shutdown-timeout: 0.17.0" in capsys.readouterr().out


def test_a_new_release_shows_what_has_changed(publish, capsys):
    publish(KNOWN)
    publish(NEW, ('--quantization", "-q', "--bits"), ('"half"', '"int3"'), ("=None", "=8"))
    assert main(["latest"]) == 0
    assert capsys.readouterr().out.splitlines()[1:6] == [
        f"  since {KNOWN}:",
        "    flags, new: bits",
        "    flags, gone: quantization",
        "    choices of --lora-dtype, new: int3",
        "    choices of --lora-dtype, gone: half",
    ]


def test_a_new_release_may_not_drop_a_line_that_a_rule_knows(publish, capsys):
    publish(KNOWN)
    publish(NEW, ("sending SIGKILL", "ending it"), ("=None", "=8"))
    assert main([NEW]) == 1
    printed = capsys.readouterr().out
    assert "DISAGREES: only the harness says that the rule forced-kill finds" in printed
    assert "default of --quantization: 8, was None" in printed


def test_the_whole_range_has_to_have_all_that_the_tables_name(publish, capsys):
    publish(KNOWN)
    publish("0.15.0", ending="-py3-none-any.whl")
    assert main([]) == 1
    printed = capsys.readouterr().out
    assert "not checked: 0.15.0" in printed
    assert "says that one has --enable-eplb" in printed
    assert "says that markers.RELAY matches something" in printed


@pytest.mark.parametrize(
    ("version", "edits", "keys"),
    [
        ("0.5.0", [], {}),
        ("0.17.0", [], {"ending": "-py3-none-any.whl"}),
        (KNOWN, [], {"link": f"#sha256={'0' * 64}"}),
        (KNOWN, [], {"link": ""}),
        (KNOWN, [("def load_model", "def")], {}),
    ],
)
def test_having_checked_nothing_is_not_green(publish, version, edits, keys):
    publish(version, *edits, **keys)
    assert main([]) == 3
