"""The JSON Schema of scenario files, for editors.

`python -m harness.scenario.json_schema > scenarios/scenario.schema.json` renews the file.
"""

import json
from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from harness.scenario.roles import ROLE_KEYS
from harness.scenario.schema import Scenario
from harness.scenario.sections import TINY_MODELS

_LENGTH = "A number, or a range such as [16, 400]."
_GROWTH = "The most that any process or GPU may grow after the warm-up, such as 200MB."

DESCRIPTIONS = {
    "Scenario": {
        "extends": "A scenario, bundled or beside this one, or a deployment file to start from.",
        "matrix": "Keys such as parallel.tp, each with a list. Each combination is a case.",
        "variants": "More cases: names, each with the keys that differ.",
        "format": "The version of this format.",
        "description": "Shown by `vllm-harness list`.",
        "model": "A hub id, a folder, tiny-dense or tiny-moe; or the long form.",
        "stand_in": "The model that replaces `model` on the CPU or under --tiny.",
        "parallel": "How many ranks there are, and how they share the work.",
        "nodes": "A head and headless nodes, or with Ray as a back end a private Ray cluster.",
        "roles": "Prefill and decode as separate servers. {} is enough for each.",
        "router": "vllm-router, or your own router's command, in front of the roles.",
        "mode": "Without or with CUDA graphs. A list gives a case for each.",
        "entrypoint": "A server, LLM(...).generate, or your own script.",
        "script": "Your own Python file, or a list of it and its arguments.",
        "placeholder_prompt": "Whether an offline DP rank without prompts sends a placeholder.",
        "args": "Flags of `vllm serve`. true gives --flag, false --no-flag, and a mapping JSON.",
        "env": "Variables for vLLM. true and false become 1 and 0, and ${NAME} is a secret.",
        "container": "Your own image, and how it is started.",
        "mounts": "Read-only folders, each HOST_PATH:PATH_INSIDE or one path for both.",
        "load": "One pattern of requests, or a list of them that run in turn.",
        "limits": "Bounds for the whole load. A pattern has its own `limits` too.",
        "outputs": "true looks for NaN. With a `reference`, answers are compared too.",
        "accuracy": "An lm-eval task that the server is scored on, after the load.",
        "shutdown": "How and when the server is asked to stop.",
        "fault": "A rank or a role's server that is killed or frozen under load.",
        "timeouts": "Each is written like 90, 90s, 1.5m or 1h.",
        "shm_size": "The size of each container's /dev/shm, such as 16GiB.",
        "plugin_flags": "Flags in args that no known vLLM has. They are passed on unchecked.",
        "seed": "For vLLM and for the prompts.",
        "tags": "pytest marks.",
        "requires": "Where this is not met, the case is skipped.",
        "affected": "The bug report that this reproduces. It changes no verdict.",
        "known_failure": "Failures that are expected. The case still runs.",
    },
    "Model": {
        "name": "A hub id, a folder, tiny-dense or tiny-moe.",
        "revision": "A branch, a tag or a commit.",
        "weights": "With dummy, only the configuration and the tokenizer are fetched.",
        "dtype": "Replaces the flag of that name, for this model alone.",
        "layers": "With dummy weights, run only the first so many.",
    },
    "Accuracy": {
        "task": "The name of an lm-eval task or group, or your own task's .yaml file.",
        "metric": "Such as acc or exact_match,strict-match. By default the task's first.",
        "limit": "Score only the first so many samples of each task.",
        "num_fewshot": "Examples in each prompt. By default the task's own number.",
        "concurrency": "Requests that lm-eval keeps open at once.",
        "chat": "Ask through the chat API. Only for generation tasks.",
        "gen_kwargs": "lm-eval's settings for generation, such as max_gen_toks.",
        "min_score": "Between 0 and 1. A score fails if it is lower by more than chance.",
        "reference": "one_rank, one_server, eager or another vLLM, scored on the same samples.",
        "max_drop": "How far the score may lie below the reference's, such as 0.03.",
        "timeout": "For all of lm-eval's run.",
    },
    "Bounds": {
        "min": "The figure fails below this.",
        "max": "The figure fails above this.",
    },
    "Parallel": {
        "dp": "Data-parallel engines.",
        "tp": "Tensor-parallel ranks of each pipeline stage.",
        "pp": "Pipeline stages of each engine.",
        "ep": "Expert parallelism: true, false, or its size, which must be dp x tp.",
        "dcp": "Decode context parallelism: how many TP ranks shard the KV cache. It divides tp.",
        "load_balancing": "external gives each DP engine an API server, and hybrid each node.",
    },
    "Roles": {
        "prefill": "The servers that compute each prompt's KV cache.",
        "decode": "The servers that fetch it and generate.",
    },
    "Role": {
        "replicas": "How many such servers there are.",
        **dict.fromkeys(ROLE_KEYS, "Merged into the scenario's own key, for this role alone."),
    },
    "Container": {
        "image": "The vLLM to run, unless the run names one.",
        "entrypoint": "The words that replace `vllm serve`. No shell reads them.",
        "user": "A name or a number, with or without :GROUP.",
        "ipc": "host joins the host's IPC namespace.",
        "devices": "Device files, or folders of them, such as /dev/infiniband.",
        "capabilities": "Linux capabilities to add, such as IPC_LOCK.",
        "ulimits": "Resource limits, such as memlock. -1 is no limit.",
    },
    "Load": {
        "figures": "Bounds on the figures that the command writes as JSON into {figures}.",
        "pattern": "When requests are sent. It decides which other keys apply.",
        "requests": "How many are sent.",
        "prompt_tokens": f"The length of a prompt. {_LENGTH}",
        "output_tokens": f"The length of an answer. {_LENGTH}",
        "api": "The endpoint that is asked. A pooling model needs embeddings or score.",
        "stream": "Whether answers are streamed.",
        "sampling": "More fields of each request, such as temperature.",
        "seed": "Gives this pattern the same requests wherever it stands.",
        "mix": "Weighted kinds of request: adapters, tool calls, JSON schemas and pictures.",
        "limits": "Bounds on speed, and on the growth of memory, during this pattern.",
        "concurrency": "For concurrency, soak and replay: how many requests are open at a time.",
        "rate": "For poisson and ramp: requests a second.",
        "duration": "For soak: how long it lasts.",
        "waves": "For waves: how many bursts there are.",
        "idle": "For waves: the gap between two bursts.",
        "dp_rank": "For one_rank: the DP engine that gets every request.",
        "sizes": "For sweep: the size of each burst.",
        "prefix_tokens": "For shared_prefix: the length of the start that prompts share.",
        "file": "For replay: a JSONL file with a request on each line.",
        "command": "Your own client, as a list of words. No shell reads them.",
        "timeout": "For command: how long it may take.",
        "before": "Steps on the idle server before this pattern, such as [sleep, wake_up].",
        "during": "Steps while its requests are open, such as [pause, reload_weights, resume].",
    },
    "CaseLimits": {"memory_growth": _GROWTH},
    "Limits": {
        "memory_growth": _GROWTH,
        "e2e": "For the 99th percentile of the end-to-end latency.",
        "ttft_p50": "For the median time to first token.",
        "itl_p50": "For the median inter-token latency.",
        "e2e_p50": "For the median end-to-end latency.",
        "ttft": "For the 99th percentile of the time to first token.",
        "itl": "For the 99th percentile of the inter-token latency.",
        "throughput": "The least, in generated tokens a second; for pooling, prompt tokens.",
    },
    "RequestKind": {
        "weight": "This kind's share of the requests.",
        "prompt": "A text, or a list to draw from.",
        "output_tokens": f"The length of an answer. {_LENGTH}",
        "adapter": "A name in args.lora-modules.",
        "json_schema": "The schema that every answer must fit.",
        "tools": "As in OpenAI's API. Every answer must call one.",
        "tool_choice": "required, auto, or a tool's name.",
        "image": "A picture's file, or true for a generated one.",
        "tolerance": "The change in log-probability that an adapter or a picture must exceed.",
    },
    "Tool": {
        "name": "The function's name.",
        "description": "What the model is told of it.",
        "parameters": "The JSON schema of its arguments.",
        "strict": "Whether vLLM must hold the arguments to that schema.",
    },
    "Outputs": {
        "reference": "The same scenario on one_rank or one_server, eager, or on another vLLM.",
        "tolerance": "How far log-probabilities, embeddings or scores may be apart.",
        "prompts": "Your own texts.",
        "padding": "Words put before each prompt, for bugs of long contexts.",
        "tokens": "Generated for each prompt.",
        "under_load": "What a difference from the idle server's answers is; off sends no probes.",
        "query": "With `api: score`, what each of the prompts is scored against.",
    },
    "Shutdown": {
        "signal": "By default, the one that suits this version of vLLM.",
        "to": "The server alone, or its whole process group, as Ctrl-C does.",
        "when": "After the load, with streams open, or during startup.",
        "restart": "Then start again on the same devices and port.",
    },
    "Fault": {
        "kill": "The rank, or the role's server, that gets SIGKILL.",
        "freeze": "The rank, or the role's server, that gets SIGSTOP.",
        "replica": "Which of the role's servers. The default is the first.",
        "rank": "One rank of that server. The default is all of its processes.",
        "restart": "Whether that server is started again, and has to serve.",
    },
    "Timeouts": {
        "startup": "Until the server is ready.",
        "stall": "Without progress, under load.",
        "shutdown": "From the signal until every process is gone.",
    },
    "Requires": {
        "device": "The only kind of device that the case runs on.",
        "gpus": "How many the case gets; by default one for each rank.",
        "gpu_memory": "The least for each GPU, as it is sold, such as 80GB.",
        "compute_capability": "The lowest, such as 9.0.",
        "versions": 'A PEP 440 range of vLLM, such as ">=0.10,<0.11".',
    },
    "Affected": {
        "versions": "The PEP 440 range of vLLM that the report names.",
        "link": "The report.",
    },
    "KnownFailure": {
        "device": "Where it is known. This or `versions` is required.",
        "versions": "The PEP 440 range of vLLM in which it is known.",
        "kind": "The kind of failure.",
        "message": "A regular expression, searched in the error's message and its lines.",
        "reason": "Why it fails. This or `link` is required.",
        "link": "A report of it.",
    },
}

_Schema = dict[str, Any]
_TEXT = {"type": "string"}
_NULL = {"type": "null"}


def _either(*forms: _Schema) -> _Schema:
    return {"anyOf": [one for form in forms for one in form.get("anyOf", [form])]}


def _list_of(item: _Schema) -> _Schema:
    return {"type": "array", "items": item, "minItems": 1}


def _closed(properties: _Schema) -> _Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_or_list(form: _Schema) -> _Schema:
    return _either(form["items"], form)


def _model(form: _Schema) -> _Schema:
    return _either(_TEXT | {"examples": [*TINY_MODELS]}, form)


def _tools(form: _Schema) -> _Schema:
    as_in_a_request = _closed({"type": {"const": "function"}, "function": form["items"]})
    return _list_of(_either(form["items"], as_in_a_request))


# What a file may have, given what the key is once it is read.
_SHORT_FORMS: dict[tuple[str, str], Callable[[_Schema], _Schema]] = {
    ("Scenario", "model"): _model,
    ("Scenario", "stand_in"): _model,
    ("Scenario", "mode"): lambda form: _one_or_list(_list_of(form)),
    ("Scenario", "script"): lambda form: _either(_TEXT, form),
    ("Scenario", "load"): _one_or_list,
    ("Scenario", "outputs"): lambda form: _either({"type": "boolean"}, form),
    ("Outputs", "under_load"): lambda form: _either({"type": "boolean"}, form),
    ("Scenario", "known_failure"): _one_or_list,
    ("RequestKind", "prompt"): _one_or_list,
    ("RequestKind", "tools"): _tools,
}


class _Generator(GenerateJsonSchema):
    """pydantic's generator without titles, and without null, which `_keys` adds to every key."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> _Schema:
        return self.generate_inner(schema["schema"])


def json_schema() -> _Schema:
    root = Scenario.model_json_schema(
        ref_template="#/definitions/{model}", schema_generator=_Generator
    )
    generated = {"Scenario": root} | root.pop("$defs")
    del generated["Kind"]["description"]  # its docstring, which is not written for editors
    # No key is required, since the file that this one extends may have it.
    definitions = {
        name: _closed(_keys(name, one["properties"])) if "properties" in one else one
        for name, one in generated.items()
    }
    scenario = definitions.pop("Scenario")["properties"]
    axes = _axes(root["properties"], definitions)
    variant = _closed({key: {"$ref": f"#/properties/{key}"} for key in [*scenario, "matrix"]})
    deployment = {
        "file": _TEXT | {"description": "A compose file, a manifest, a script or the like."},
        "nth": {"type": "integer", "minimum": 1, "description": "Which of its deployments."},
        "set": {"type": "object", "description": "The values that it leaves open, by name."},
        "ignore": {"type": "array", "description": "What it leaves open, to run without."},
    }
    expanding = {
        "extends": _either(_TEXT, _closed(deployment)),
        "matrix": axes,
        "variants": {"type": "object", "additionalProperties": _either(variant, _NULL)},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",  # the one that every editor reads
        "title": "A vllm-harness scenario",
        **_closed(scenario | _keys("Scenario", expanding)),
        "patternProperties": {"^x-": {"description": "A place for YAML anchors."}},
        "definitions": definitions,
    }


def _keys(section: str, properties: _Schema) -> _Schema:
    keys = {}
    for key, generated in properties.items():
        form = {word: value for word, value in generated.items() if word != "default"}
        form = _SHORT_FORMS.get((section, key), dict)(form)
        # null drops what an extended file has.
        keys[key] = {"description": DESCRIPTIONS[section][key]} | _either(form, _NULL)
    return keys


def _axes(scenario: _Schema, definitions: _Schema) -> _Schema:
    """Returns the schema of `matrix`, in which each key of a scenario can be an axis."""
    axes = {}
    for key, form in scenario.items():
        axes[key] = _axis(f"#/properties/{key}", DESCRIPTIONS["Scenario"][key])
        section = form.get("items", form).get("$ref", "").rpartition("/")[2]
        for inner, one in definitions.get(section, {}).get("properties", {}).items():
            place = f"#/definitions/{section}/properties/{inner}"
            axes[f"{key}.{inner}"] = _axis(place, one["description"])
    description = "Combinations that are no case, such as [{mode: graph, parallel.tp: 4}]."
    axes["exclude"] = {"description": description, "type": "array", "items": {"type": "object"}}
    return _closed(axes) | {
        "patternProperties": {r"^(args|env|roles\.(prefill|decode))\.": _list_of({})}
    }


def _axis(place: str, description: str) -> _Schema:
    return {"description": description} | _list_of({"$ref": place})


if __name__ == "__main__":
    print(json.dumps(json_schema(), indent=1))
