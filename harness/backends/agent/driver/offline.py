"""`LLM(...).generate` for a job, with one process for each DP rank. Python 3.8 or later.

The job is the JSON file that HARNESS_JOB names. Reports go to standard output, behind its mark.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_PARSER_MODULES = ("vllm.utils.argparse_utils", "vllm.utils")


def main() -> None:
    file = Path(os.environ["HARNESS_JOB"])
    job = json.loads(file.read_text())
    if len(sys.argv) > 1 or len(job["engines"]) == 1:
        _Driver(job, int(sys.argv[1]) if len(sys.argv) > 1 else 0, file.parent).run()
        return
    # Not multiprocessing, under which some releases hang at exit.
    drivers = [
        subprocess.Popen([sys.executable, __file__, str(number)], env={**os.environ, **own["env"]})
        for number, own in enumerate(job["engines"])
    ]
    codes = [driver.wait() for driver in drivers]
    sys.exit(1 if any(codes) else 0)


class _Driver:
    """One DP rank's process, which loads the model, generates and reports its steps."""

    def __init__(self, job: dict[str, Any], engine: int, folder: Path) -> None:
        self._job, self._engine, self._folder = job, engine, folder

    def run(self) -> None:
        self._report("started")
        vllm = importlib.import_module("vllm")
        keywords = _keywords(vllm, self._job["flags"])
        llm = vllm.LLM(self._job["model"], **keywords)
        self._report_steps_of(llm.llm_engine)
        self._report("ready")
        for number, batch in enumerate(self._job["engines"][self._engine]["batches"]):
            self._meet_the_others(f"batch{number}")
            time.sleep(batch["pause"])
            began = time.monotonic()
            self._report("generating")
            prompts = [request["prompt"] for request in batch["requests"]]
            params = [vllm.SamplingParams(**request["params"]) for request in batch["requests"]]
            outputs = llm.generate(prompts, params, use_tqdm=False)
            answers = [_answer(output.outputs[0]) for output in outputs]
            for answer in answers:
                self._report("answer", batch=number, seconds=time.monotonic() - began, **answer)
            self._report("generated", batch=number)
        self._meet_the_others("end")
        if len(self._job["engines"]) > 1:
            time.sleep(self._job["last_pause"])
        self._report("finished")
        _give_time_to_stop(llm, keywords.get("shutdown_timeout"))

    def _meet_the_others(self, occasion: str) -> None:
        """An engine that left early would break the collectives of those that still work."""
        seats = [self._folder / f"{occasion}.{n}" for n in range(len(self._job["engines"]))]
        seats[self._engine].touch()
        while not all(seat.exists() for seat in seats):
            time.sleep(0.01)

    def _report_steps_of(self, engine: Any) -> None:
        """`generate` shows nothing until it returns, which a hang looks like too."""
        step, reported = engine.step, time.monotonic()

        def reporting_step() -> Any:
            nonlocal reported
            outputs = step()
            if time.monotonic() - reported > self._job["heartbeat"]:
                reported = time.monotonic()
                self._report("step")
            return outputs

        engine.step = reporting_step

    def _report(self, kind: str, **fields: Any) -> None:
        report = json.dumps({"kind": kind, "engine": self._engine, **fields})
        data = f"{self._job['mark']}{report}\n".encode()
        while data:
            data = data[os.write(1, data) :]


def _give_time_to_stop(llm: Any, seconds: int | None) -> None:
    """At a plain exit vLLM kills its engine after 5 s, which a busy machine can need."""
    shutdown = getattr(getattr(llm.llm_engine, "engine_core", None), "shutdown", None)
    if seconds and shutdown and "timeout" in inspect.signature(shutdown).parameters:
        shutdown(timeout=seconds)


def _keywords(vllm: Any, flags: list[str]) -> dict[str, Any]:
    """vLLM's own parser reads the flags. What they leave alone keeps the default of `LLM`."""
    parser = vllm.EngineArgs.add_cli_args(_parser_class()(prog="vllm"))
    defaults = vars(parser.parse_args([]))
    named = {flag[2:].partition(".")[0].replace("-", "_") for flag in flags if flag[:2] == "--"}
    named |= {name[3:] for name in named if name.startswith("no_")}
    values = vars(parser.parse_args(flags))
    return {k: v for k, v in values.items() if k in named or v != defaults[k]}


def _parser_class() -> Any:
    for name in _PARSER_MODULES:
        try:
            return importlib.import_module(name).FlexibleArgumentParser
        except (ImportError, AttributeError):
            continue
    return argparse.ArgumentParser


def _answer(output: Any) -> dict[str, Any]:
    answer = {"tokens": len(output.token_ids), "finish_reason": output.finish_reason}
    answer["negative_ids"] = sum(token < 0 for token in output.token_ids)
    if output.logprobs:
        answer["text"] = output.text
        answer["logprobs"] = {
            "tokens": [f"token_id:{token}" for token in output.token_ids],
            "token_logprobs": [
                top[token].logprob for token, top in zip(output.token_ids, output.logprobs)
            ],
            "top_logprobs": [
                {f"token_id:{token}": entry.logprob for token, entry in top.items()}
                for top in output.logprobs
            ],
        }
    return answer


if __name__ == "__main__":
    main()
