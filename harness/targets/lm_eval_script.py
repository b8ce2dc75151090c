"""Runs under lm-eval's own Python: checks a task without a server, or scores a server with it.

The job is JSON in HARNESS_JOB, and the result goes as JSON into the file that the job names.
"""

from __future__ import annotations

import difflib
import hashlib
import json
import logging
import math
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.dummy import DummyLM
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI
from lm_eval.tasks import TaskManager

_MOST_SHOWN = 20


class Mistake(Exception):
    """What the scenario has to change."""


class MadeUpAnswers(DummyLM):  # type: ignore[misc]
    """Takes a few samples through a task's templates, filters and metrics, without a server."""

    tokenizer = None  # lm-eval's dummy would download one


def load(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns lm-eval's index, and the tasks with their data. A group has several."""
    name = job["task"]
    if job["is_own_file"]:
        # Only a group names other tasks, and reading lm-eval's thousands takes seconds.
        group = re.search(r"""(?m)^group *: *['"]?([\w.+-]+)""", Path(name).read_text("utf-8"))
        manager = (
            TaskManager(include_path=Path.cwd()) if group else TaskManager(include_defaults=False)
        )
        name = group[1] if group else name  # lm-eval cannot load a group by its path
    elif name not in (manager := TaskManager()).all_tasks:
        near = difflib.get_close_matches(name, manager.all_tasks, 1)
        fix = f"did you mean '{near[0]}'?" if near else "a file of your own ends in .yaml"
        raise Mistake(f"lm-eval has no such task; {fix}")
    return manager, manager.load([name])["tasks"]


def client(job: dict[str, Any], tasks: dict[str, Any]) -> Any:
    needs_tokens = any(task.OUTPUT_TYPE != "generate_until" for task in tasks.values())
    if job["chat"] and needs_tokens:
        raise Mistake("it needs log-likelihoods, which the chat API lacks; remove `chat`")
    kind, path = (LocalChatCompletion, "chat/") if job["chat"] else (LocalCompletionsAPI, "")
    return kind(
        model=job.get("model"),
        base_url=f"{os.environ.get('OPENAI_BASE_URL')}/{path}completions",
        tokenizer=job["tokenizer"],
        tokenizer_backend="huggingface" if needs_tokens else None,
        tokenized_requests=needs_tokens,
        trust_remote_code=job["trust_remote_code"],
        max_length=job.get("context") or 2048,
        num_concurrent=job["concurrency"],
        max_retries=1,  # it counts attempts, and a retry would hide a failed request
        timeout=math.ceil(job["timeout"]),
    )


def evaluate(
    job: dict[str, Any], manager: Any, tasks: dict[str, Any], model: Any, limit: int | None
) -> Any:
    return lm_eval.simple_evaluate(
        model,
        tasks=list(tasks.values()),
        task_manager=manager,
        limit=limit,
        num_fewshot=job["num_fewshot"],
        gen_kwargs=job["gen_kwargs"] or None,
        apply_chat_template=job["chat"] and not isinstance(model, MadeUpAnswers),
        bootstrap_iters=0,
        torch_random_seed=None,
    )


def metric_in(results: Any, tasks: dict[str, Any], wanted: str | None) -> str:
    """Returns the metric with its filter: the first that all tasks have, and that is wanted."""
    first, *others = (results["results"][name] for name in tasks)
    shared = [key for key in first if "," in key and all(key in other for other in others)]
    shared = [key for key in shared if "_stderr," not in key]
    fitting = [key for key in shared if wanted in (None, key, key.partition(",")[0])]
    if not fitting:
        raise Mistake(f"it has no metric {wanted or 'in common'}; it has {'; '.join(shared)}")
    name = fitting[0].partition(",")[0]
    for task in tasks.values():
        is_mean = getattr(task.aggregation().get(name), "__name__", "") in ("mean", "nanmean")
        if not is_mean or task.higher_is_better().get(name) is False:
            raise Mistake(
                f"{name} is no mean of scores between 0 and 1, so chance cannot be allowed for; "
                f"its metrics are {'; '.join(shared)}"
            )
    return str(fitting[0])


def samples_of(results: Any, tasks: dict[str, Any], metric: str) -> list[dict[str, Any]]:
    name, _, chosen = metric.partition(",")
    samples = [
        {**sample, "task": task, "score": float(sample[name])}
        for task in sorted(tasks)
        for sample in sorted(results["samples"][task], key=lambda sample: sample["doc_id"])
        if sample["filter"] == chosen and name in sample
    ]
    for sample in samples:
        if not 0 <= sample["score"] <= 1:
            raise Mistake(f"a sample's {name} is {sample['score']}, and not between 0 and 1")
    return samples


def run(job: dict[str, Any]) -> dict[str, Any]:
    manager, tasks = load(job)
    model, is_check = client(job, tasks), "model" not in job
    sizes = (len(task.eval_docs) for task in tasks.values())
    due = sum(min(size, job["limit"] or size) for size in sizes)
    results = evaluate(
        job, manager, tasks, *((MadeUpAnswers(), 2) if is_check else (model, job["limit"]))
    )
    metric = metric_in(results, tasks, job["metric"])
    samples = samples_of(results, tasks, metric)
    if is_check:
        return {"metric": metric, "due": due}
    for sample in [sample for sample in samples if sample["score"] < 1][:_MOST_SHOWN]:
        print(
            f"{sample['task']} sample {sample['doc_id']} scores {sample['score']:g}: "
            f"wanted {sample['target']!r:.300}, got {sample['resps']!r:.600}"
        )
    asked = "".join(sample["prompt_hash"] + sample["target_hash"] for sample in samples)
    return {
        "metric": metric,
        "due": due,
        "scores": [round(sample["score"], 6) for sample in samples],
        "prompts": hashlib.sha256(asked.encode()).hexdigest()[:12],
    }


def main() -> None:
    refusals: list[str] = []

    def note_refusal(record: logging.LogRecord) -> bool:
        """Keeps what the server said, which lm-eval only logs."""
        if (message := record.getMessage()).startswith("API request failed"):
            refusals.append(message.removesuffix(" Retrying..."))
        return True

    logging.getLogger("lm_eval.models.api_models").addFilter(note_refusal)
    job = json.loads(os.environ["HARNESS_JOB"])
    try:
        result = run(job)
    except Mistake as mistake:
        result = {"error": str(mistake)}
    except Exception as error:
        traceback.print_exc()
        frames = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        cause = refusals[0] if refusals else f"{type(error).__name__}: {error}"
        result = {
            "error": " ".join(cause.split()),
            "request_failed": bool(frames & {"model_call", "amodel_call", "parse_logprobs"}),
        }
    Path(job["result"]).write_text(json.dumps(result))
    sys.exit("error" in result)


if __name__ == "__main__":
    main()
