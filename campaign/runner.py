"""A small CI runner for one trial: its own folders, the harness's process, and what it started."""

import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from campaign.engine import Engine
from campaign.trial import Trial
from fixtures.ssh import Hosts

PATIENCE = 120.0
_COMMAND = str(Path(sys.executable).with_name("vllm-harness"))
_NOT_PASSED_ON = ("VLLM_", "UV_", "PIP_", "HF_", "PYTEST_", "DOCKER_")
_T = TypeVar("_T")


class Runner(ExitStack):
    """What an accident sets up is undone when the runner is closed."""

    def __init__(self, trial: Trial, site: Path, ports: str, engine: Engine | None) -> None:
        super().__init__()
        self.trial, self.engine, self.id = trial, engine, secrets.token_hex(4)
        self.folder, self.double = site / self.id, site / "double"
        self.results, self.temp = self.folder / "disk/results", self.folder / "disk/tmp"
        self.target = f"python:{self.double}"
        self.hosts: Hosts | None = None  # for the ssh runtime
        self.was_signalled = False
        self.was_killed = False  # so it could not wait for its servers to go, nor give a verdict
        self.mend: Callable[[], None] | None = None  # after which another run has to pass
        self.keys: dict[str, Any] = dict(trial.keys)  # for the scenario
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_PASSED_ON)} | {
            "DOUBLE_ID": self.id,  # every process of the trial inherits it
            "TMPDIR": str(self.temp),
            "HF_HOME": str(self.folder / "hub"),
            "VLLM_HARNESS_CACHE": str(site / "cache"),
            "VLLM_HARNESS_LEASES": str(self.folder / "disk/leases"),
            "VLLM_HARNESS_PORTS": ports,
        }
        (self.folder / "scenarios").mkdir(parents=True)
        (self.folder / "disk").mkdir()

    def start(self, front: str = "command", cases: int = 1) -> None:
        """`front` is the command, or pytest with xdist's workers."""
        self.cases = cases
        self.temp.mkdir(exist_ok=True)
        if self.hosts:
            self._configure(self.hosts)
        for number in range(cases):
            (self.folder / f"scenarios/c{number}{self.id}.yaml").write_text(self._scenario())
        options = {"device": "cpu", "runtime": self.trial.runtime, "results": self.results}
        words = [f"{name}={value}" for name, value in options.items()]
        words += ["share-gpu"] * self.trial.node_per_rank
        if front == "command":
            command = [_COMMAND, "run", "scenarios", *(f"--{word}" for word in words)]
        else:
            command = [sys.executable, "-m", "pytest", "-n", "1", "-p", "no:cacheprovider"]
            command += [f"--vllm-{word}" for word in words]
        self.harness = self._spawn([*command, "--vllm", self.target], "output")
        self.callback(self._end_all)
        if self.trial.roles and self.trial.roles.replica:  # replicas differ only in their ports
            port = self.wait_for(lambda: next(map(self.port, self.results.glob("*/[!.]*/")), None))
            (self.double / f"struck-{self.id}-{port}").touch()

    def port(self, recording: Path) -> int | None:
        """That of the server which has the trial's faults, once the launch is planned."""
        try:
            manifest = json.loads((recording / "manifest.json").read_text())
        except FileNotFoundError:
            return None
        if "nodes" not in manifest:
            return None
        node = 0
        if roles := self.trial.roles:
            node = [one for one in manifest["servers"] if one["role"] == roles.role][-1]["nodes"][0]
        command = manifest["nodes"][node]["command"]
        return int(command[command.index("--port") + 1])

    def clean(self) -> str:
        """What it says that it has removed."""
        self._spawn([_COMMAND, "clean", "--json"], "cleaned", stderr=subprocess.DEVNULL).wait()
        return (self.folder / "cleaned").read_text()

    def reach_gate(self) -> Path:
        """Waits until a rank stands at its gate, and gives the recording."""

        def find() -> Path | None:
            logs = self.results.glob("*/[!.]*/combined.log")
            return next((log.parent for log in logs if b"at the gate" in log.read_bytes()), None)

        return self.wait_for(find)

    def open_gate(self) -> None:
        (self.double / f"gate-{self.id}").touch()

    def wait_for(self, condition: Callable[[], _T | None]) -> _T:
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            if time.monotonic() > deadline or self.harness.poll() is not None:
                raise RuntimeError("the moment for the accident never came")
            time.sleep(0.02)
        return result

    def processes(self) -> list[psutil.Process]:
        listed = psutil.process_iter(["environ", "cmdline"])
        return [p for p in listed if (p.info["environ"] or {}).get("DOUBLE_ID") == self.id]

    def containers(self) -> list[dict[str, Any]]:
        """Those of its cases, and those in which its harness only looks at the target."""
        marks = (self.id, f" {self.harness.pid} ")
        listed = self.engine.containers() if self.engine else []
        return [c for c in listed if any(mark in json.dumps(c["Labels"]) for mark in marks)]

    def _configure(self, hosts: Hosts) -> None:
        env = {name: self.env[name] for name in ("DOUBLE_ID", "TMPDIR", "VLLM_HARNESS_PORTS")}
        env["VLLM_HARNESS_LEASES"] = f"/tmp/leases-{self.id}"  # which is each host's own
        (self.folder / "pyproject.toml").write_text(hosts.table(runtime="ssh", **{"ssh-env": env}))
        self.env |= hosts.variables

    def _scenario(self) -> str:
        keys: dict[str, Any] = {
            "model": "tiny-moe",
            "parallel": self.trial.parallel,
            "load": {"requests": 8, "prompt_tokens": 16, "output_tokens": 4},
            "env": {"DOUBLE_FAULTS": " ".join(self.trial.faults), "DOUBLE_ID": self.id},
            "timeouts": dict.fromkeys(("startup", "stall", "shutdown"), 90) | self.trial.timeouts,
        }
        if roles := self.trial.roles:
            keys |= roles.keys(self.trial.parallel, keys["env"])
        return "".join(f"{key}: {json.dumps(value)}\n" for key, value in (keys | self.keys).items())

    def _spawn(
        self, command: list[str], output: str, stderr: int = subprocess.STDOUT
    ) -> subprocess.Popen[bytes]:
        address = self.engine.address if self.engine else f"unix://{self.folder}/no-engine"
        with (self.folder / output).open("wb") as file:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env | {"DOCKER_HOST": address},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=stderr,
                start_new_session=True,
            )

    def _end_all(self) -> None:
        """What a faulty harness has left must not burden the next trial."""
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.harness.wait()
