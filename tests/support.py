import io
import json
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.analysis.checks.judge import judge
from harness.analysis.checks.log_only import judge_logs
from harness.analysis.log_files.source import Source
from harness.analysis.logs.rules import built_in_rules
from harness.core.recording.reader import Recording
from harness.run.session import Session
from harness.scenario.cases import load_cases
from harness.scenario.project import find_project
from harness.scenario.settings import load_settings

REPOSITORY = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("vllm-harness"))
ALL_PASSED = dict.fromkeys(("startup", "load", "shutdown", "illegal_memory_access"), "passed")

ABOUT_FETCHING = re.compile(r"\b(?:[Ff]etch|[Dd]ownload|[Pp]ull|[Ii]nstall)ing\b")


@dataclass
class Workbench:
    folder: Path
    double: Path
    id: str

    def scenario(self, faults="", name="case", **keys):
        """Two DP ranks, unless the keys say otherwise."""
        env = {"DOUBLE_FAULTS": faults, "DOUBLE_ID": self.id} | keys.pop("env", {})
        timeouts = {"startup": 60, "stall": 60, "shutdown": 30} | keys.pop("timeouts", {})
        content = {
            "model": "tiny-moe",
            "parallel": {"dp": 2},
            "load": {"requests": 4, "prompt_tokens": 16, "output_tokens": 4},
            "env": env,
            "timeouts": timeouts,
        } | keys
        file = self.folder / "scenarios" / f"{name}.yaml"
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in content.items()))
        return file

    def settings(self, **options):
        defaults = {"vllm": f"python:{self.double}", "device": "cpu"}
        return load_settings(find_project(self.folder), defaults | options)

    def run(self, faults="", options=None, **keys):
        (case,) = load_cases(self.scenario(faults, **keys))
        attempt = Session(self.settings(**options or {})).run(case)
        assert self.processes() == []
        return attempt

    def command(self, *arguments):
        device = [] if "--device" in arguments else ["--device", "cpu"]
        return [COMMAND, *arguments, *self._target(arguments), *device]

    def pytest_command(self, *arguments):
        options = [*self._target(arguments), "--vllm-device", "cpu"]
        return [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *options, *arguments]

    def _target(self, arguments):
        return [] if "--vllm" in arguments else ["--vllm", f"python:{self.double}"]

    def processes(self):
        """The live processes of this workbench's cases, in containers too."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("DOUBLE_ID") == self.id
        ]

    def wait_for_event(self, kind):
        def find():
            # Not the hidden draft of a recording, which is renamed at any moment.
            files = self.folder.glob("results/[!.]*/[!.]*/events.jsonl")
            return next((f.parent for f in files if f'"kind": "{kind}"' in f.read_text()), None)

        return wait_until(find)


def execute(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def judge_again(folder):
    return judge(Recording(folder), built_in_rules())


def as_bytes(log):
    """A log is its bytes, or a list of its lines."""
    return log if isinstance(log, bytes) else "".join(f"{line}\n" for line in log).encode()


def diagnose(*logs, rules=None):
    sources = [Source(f"{n}.log", io.BytesIO(as_bytes(log))) for n, log in enumerate(logs)]
    return judge_logs(sources, rules or built_in_rules())[0]


def recorded(name):
    return (REPOSITORY / f"fixtures/recordings/{name}.log").read_bytes()


def events(folder, kind):
    rows = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def cause(attempt):
    root = attempt.verdict.root_cause
    return root.kind, root.rank, root.phase


def failed_checks(attempt):
    return {check for check, status in attempt.verdict.checks.items() if status == "failed"}
