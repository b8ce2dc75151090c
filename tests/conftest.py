import compileall
import json
import os
import secrets
import threading
from functools import partial
from http.server import ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from fixtures.apptainer import Tags
from fixtures.bundles import add_packages_for_roles, add_torch, make_environment
from fixtures.index import IndexHandler
from fixtures.nvml import FakeNvml
from fixtures.registry import PASSWORD, USER
from fixtures.signals import let_children_hear_signals
from harness.analysis.checks import known
from harness.backends.docker import engine
from harness.backends.host import gpus, leases
from harness.cli.main import main
from harness.core.errors import MachineError
from harness.run import stages, traffic
from harness.search import trials
from harness.search.command import CommandSubject
from harness.search.trial import Bug, Trial, TrialResult
from harness.targets import community
from tests.support import REPOSITORY, Workbench


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The everyday tests mostly wait for processes, so by default several run at once."""
    option = config.option
    is_real = option.real_vllm or option.cuda_build or option.gpu
    is_special = is_real or option.usepdb or hasattr(config, "workerinput")
    if option.numprocesses is None and not is_special:
        option.numprocesses = 3


def pytest_configure(config):
    let_children_hear_signals()
    # Where PYTHONDONTWRITEBYTECODE is set, each of the tests' processes would compile it anew.
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(REPOSITORY / "harness", quiet=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # These look at everything that the engine has, so they take turns.
        if "docker_client" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("docker"))
            if not item.get_closest_marker("real_vllm"):
                item.add_marker(pytest.mark.slow)
    for tier in ("real_vllm", "cuda_build", "slow", "gpu"):
        if not config.getoption(tier):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(tier)])
            items[:] = [item for item in items if not item.get_closest_marker(tier)]


@pytest.fixture(scope="session", autouse=True)
def _same_examples_in_every_run():
    """Hypothesis would draw on the literals of whichever modules this worker has imported."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(providers, "_get_local_constants", Constants)  # it has no setting for this
        yield


@pytest.fixture(scope="session")
def double(tmp_path_factory):
    environment = add_torch(make_environment(tmp_path_factory.mktemp("double") / "env", "0.32.0"))
    add_packages_for_roles(environment)
    compileall.compile_dir(environment / "lib", quiet=1)
    return environment


@pytest.fixture
def bench(tmp_path, double, monkeypatch):
    """An empty project, with its own cache, whose vLLM is the test double."""
    for name in list(os.environ):
        if name.startswith(("VLLM_", "UV_", "PIP_", "HF_")) or name == "CUDA_VISIBLE_DEVICES":
            monkeypatch.delenv(name)
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_HARNESS_LEASES", str(tmp_path / "leases"))
    # With leases of its own, it could choose the ports that another worker is about to bind.
    low = 20_000 + 1_500 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8)
    monkeypatch.setenv("VLLM_HARNESS_PORTS", f"{low}-{low + 1_499}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    bench = Workbench(tmp_path, double, secrets.token_hex(4))
    yield bench
    Path(f"/dev/shm/double-{bench.id}").unlink(missing_ok=True)


@pytest.fixture
def _short_waits(monkeypatch):
    monkeypatch.setattr(stages, "_QUIET_AFTER_CRASH", 0.3)
    monkeypatch.setattr(stages, "_GPU_MEMORY_PATIENCE", 0.2)
    monkeypatch.setattr(known, "_EARLIEST_KILL", 0)  # the double kills at once
    monkeypatch.setattr(traffic, "_COUNTER_PATIENCE", 0.5)


@pytest.fixture
def simulate_gpus(monkeypatch, tmp_path):
    def simulate(count):
        nvml = FakeNvml(count, tmp_path / "gpu-memory")
        monkeypatch.setattr(gpus, "pynvml", nvml)
        monkeypatch.setattr(leases, "_PATIENCE", 0.1)
        monkeypatch.setenv("DOUBLE_GPU_MEMORY", str(nvml.memory_file))
        monkeypatch.setenv("DOUBLE_GPU_EVENTS", str(nvml.events_file))
        return nvml

    return simulate


@pytest.fixture(scope="session")
def docker_client():
    try:
        return engine.connect()
    except MachineError as error:
        if os.environ.get("REQUIRE_DOCKER"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def serve():
    """Starts a web server on loopback, for a handler or a folder, and returns its URL."""
    servers = []

    def start(source):
        handler = partial(IndexHandler, directory=source) if isinstance(source, Path) else source
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def tags(bench, serve, monkeypatch):
    """A registry on loopback, and the login to it as Apptainer takes one."""
    tags = Tags()
    tags.repository = serve(tags.handler).removeprefix("http://") + "/team/vllm"
    for name, value in (("NOHTTPS", "1"), ("DOCKER_USERNAME", USER), ("DOCKER_PASSWORD", PASSWORD)):
        monkeypatch.setenv(f"APPTAINER_{name}", value)
    return tags


@pytest.fixture
def site(bench, serve, monkeypatch):
    """A folder on the web: `pypi` is the package index, and `wheels` is vLLM's own."""
    folder = bench.folder / "site"
    (folder / "pypi").mkdir(parents=True)
    url = serve(folder)
    monkeypatch.setenv("PIP_INDEX_URL", f"{url}/pypi")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/no-engine")
    monkeypatch.setattr(community, "_TORCH_CPU_INDEX", f"{url}/no-torch/")
    (bench.folder / "pyproject.toml").write_text(
        f'[tool.vllm-harness]\nwheel-index = "{url}/wheels"\n'
    )
    return folder


@pytest.fixture
def ask(bench, capsys, monkeypatch):
    """Runs a command in this process, and gives its JSON with its exit code and progress."""
    monkeypatch.setattr(trials, "_PAUSES", (0, 0))

    def run(command, *arguments):
        code = main([command, "--json", *map(str, arguments)])
        printed = capsys.readouterr()
        return SimpleNamespace(**json.loads(printed.out or "{}"), code=code, progress=printed.err)

    return run


@pytest.fixture
def bisect(ask):
    return partial(ask, "bisect", "--device", "cpu")


@pytest.fixture
def on_double(ask, bench):
    return lambda *words: ask(*words, "--vllm", f"python:{bench.double}", "--device", "cpu")


@pytest.fixture
def scripted(bisect, monkeypatch):
    """A bisection in which a function gives each candidate's result, and nothing is started."""

    def run(decide, *arguments):
        tried = []

        def try_(name, _wanted):
            tried.append(name)
            result = decide(name)
            result = {True: "reproduced", False: "clean"}.get(result, result)
            return Trial(
                name, TrialResult(result), bug=Bug("boom") if result == "reproduced" else None
            )

        monkeypatch.setattr(CommandSubject, "prepare", lambda _, name, *__: partial(try_, name))
        found = bisect("--run", "x", "--no-install", *arguments)
        found.tried = tried
        return found

    return run
