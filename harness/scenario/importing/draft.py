"""From what a text says to a valid scenario, with a list of all that had to be made up."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError

from harness.core.compat.flags import (
    COMPILE_CACHES,
    DCP_FLAG,
    GRAPH_MODES,
    PARALLEL_FLAGS,
    RESERVED_FLAGS,
    is_default,
)
from harness.core.compat.pooling import api_by_flags
from harness.core.errors import UsageError
from harness.core.pooling import PATHS
from harness.core.recording.secrets import DISTINCTIVE_LENGTH, secrets_in, without_tokens
from harness.repro.importing.launch import MODE, MODEL, TOPOLOGY, UNKNOWN
from harness.repro.importing.report import VLLMS_IMAGE, BugReport
from harness.scenario.consistency import conflicts
from harness.scenario.document import KeyPath
from harness.scenario.load import for_api
from harness.scenario.schema import Scenario
from harness.scenario.values import texts_in, with_texts
from harness.scenario.writing import Keys, with_key

_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_HUB_ID = re.compile(r"\w[\w.-]*(?:/[\w.-]+)?")
_FOR_ACCESS = ("api-key", "hf-token", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")
_OF_THAT_MACHINE = re.compile(
    r"(?i).*(?:PATH|_HOME|_CACHE|_DIR|_proxy|_IFNAME|_HOST_IP|_PORT|_OFFLINE)|download-dir"
    rf"|{'|'.join(COMPILE_CACHES)}"
)
_NO_LOSS = ("host", "port")
_CUDAGRAPH_MODE = "compilation-config.cudagraph_mode"


class Draft:
    """A valid scenario made from a bug report, with what had to be assumed or left out."""

    def __init__(self, report: BugReport, model: str | None) -> None:
        launch = report.launch
        self.assumed, self.left_out = [*launch.assumed], [*launch.left_out]
        self.missing: dict[str, str] = {}  # of model, topology and mode: what stands in for it
        self._report, self._flags = report, dict(launch.flags)
        self.keys: Keys = dict(launch.keys)
        self._topology()
        self._mode()
        self._model(model)
        self._settings()
        self._container()
        self._load()
        self._pooling()
        while mistake := _first_mistake(self.keys):
            self._drop(*mistake)

    def _take(self, flag: str, kind: type, default: Any) -> Any:
        """Removes a flag and returns its value, or None if the text does not decide it."""
        is_given, value = flag in self._flags, self._flags.pop(flag, None)
        if type(value) is kind:
            return value
        is_unset = self._report.launch.is_whole and not is_given
        return default if is_unset else self._report.shown.get(flag)

    def _topology(self) -> None:
        parallel, unknown = {}, []
        for flag, key in PARALLEL_FLAGS.items():
            if key != "ep":
                size = self._take(flag, int, 1)
                parallel[key] = self._report.guessed.get(flag) or 1 if size is None else size
                if size is None:
                    unknown.append(f"{key.upper()} {parallel[key]}")
        given = self._flags.get(DCP_FLAG)
        if (dcp := self._take(DCP_FLAG, int, 1)) is None:
            dcp = self._report.guessed.get(DCP_FLAG, 1)
            unknown += [f"DCP {dcp}"] if dcp > 1 or given else []
        if dcp > 0 and parallel["tp"] % dcp == 0:
            parallel["dcp"] = dcp
        else:  # that vLLM refuses it may be what the report is about
            self._flags[DCP_FLAG] = dcp
        has_ep = self._take("enable-expert-parallel", bool, False)
        can_share = parallel["dp"] * parallel["tp"] > 1
        if has_ep is None and (can_share or unknown):
            unknown.append("no EP")
        elif has_ep and not can_share:
            self.left_out.append("--enable-expert-parallel: one rank shares no experts")
        sizes = {key: size for key, size in parallel.items() if size != 1}
        self.keys["parallel"] = sizes | ({"ep": True} if has_ep and can_share else {})
        if unknown:
            self.missing[TOPOLOGY] = ", ".join(unknown)
        nodes, local = self._flags.get("nnodes"), self._flags.get("data-parallel-size-local")
        nodes = nodes or (parallel["dp"] // local if type(local) is int and local else 1)
        self.keys |= {"nodes": nodes} if nodes != 1 else {}
        self._load_balancing()

    def _load_balancing(self) -> None:
        """Reads the flags as vLLM does: a rank on a node with an API server implies the mode."""
        flags = self._flags
        has_api = not flags.get("headless") and self._report.launch.is_whole
        for how, rank in (
            ("external", "data-parallel-rank"),
            ("hybrid", "data-parallel-start-rank"),
        ):
            switch = f"data-parallel-{how}-lb"
            if not (flags.get(switch) is True or (has_api and rank in flags)):
                continue
            keys = with_key(self.keys, ("parallel", "load_balancing"), how)
            if how == "external":  # each engine is a node then, on whatever machine
                keys = with_key(keys, ("nodes",), None)
            sizes = {key: keys[key] for key in ("parallel", "nodes") if key in keys}
            if not (self._report.launch.is_offline or _first_mistake({"model": "m/m"} | sizes)):
                self.keys = keys
                self._flags = {k: v for k, v in flags.items() if k not in (switch, rank)}
            return

    def _mode(self) -> None:
        is_eager, flags = self._take("enforce-eager", bool, False), self._flags
        config = flags.get("compilation-config")
        nested = config.get("cudagraph_mode") if isinstance(config, dict) else None
        asked = (
            str(flags.get(_CUDAGRAPH_MODE, nested)).lower()
            if nested or _CUDAGRAPH_MODE in flags
            else ""
        )
        levels = (config, flags.get("optimization-level"))
        if is_eager:
            self.keys["mode"] = "eager"
        elif asked == "none" or any(type(level) is int and level == 0 for level in levels):
            self.keys["mode"] = "eager"
            self.assumed.append("eager mode, the nearest to a server without CUDA graphs")
        elif asked in GRAPH_MODES:
            self.keys["mode"] = asked
            flags.pop(_CUDAGRAPH_MODE, None)
            if isinstance(config, dict):
                flags["compilation-config"] = with_key(config, ("cudagraph_mode",), None)
        elif is_eager is None:
            self.missing[MODE] = "vLLM's default"
        else:
            self.keys["mode"] = "graph"

    def _model(self, chosen: str | None) -> None:
        own, revision = self._flags.pop("model", None), self._flags.pop("revision", None)
        names = (chosen, own, self._report.shown.get("model"))
        name = next(
            (n for n in names if isinstance(n, str) and n.strip() and UNKNOWN not in n), None
        )
        if name is None or name.strip("<>[].") != name.strip("."):  # such as <model>
            name = self.missing[MODEL] = (
                "tiny-moe" if "ep" in self.keys["parallel"] else "tiny-dense"
            )
        elif snapshot := _SNAPSHOT.fullmatch(name):
            name, revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]
        elif not _HUB_ID.fullmatch(name):
            name = self._mounted_model(name)
        is_pinned = revision and UNKNOWN not in str(revision) and not chosen
        self.keys["model"] = {"name": name} | ({"revision": str(revision)} if is_pinned else {})
        if self._flags.get("load-format") == "dummy":
            del self._flags["load-format"]
            self.keys["model"] |= {} if name.startswith("tiny-") else {"weights": "dummy"}

    def _mounted_model(self, path: str) -> str:
        """Mounts a model's folder, so that it need exist only where the case runs."""
        is_here = os.path.isdir(os.path.expanduser(path))
        if is_here or path.startswith("/"):
            path = os.path.abspath(os.path.expanduser(path))
        else:
            path = f"/path/to/{PurePath(path).name}"
        if not any(PurePath(path).is_relative_to(place) for place in self._report.launch.mounts):
            self.keys["mounts"] = [path]
        if not is_here:
            self.assumed.append(
                "the model's folder will be there; --model names another or a hub id"
            )
        return path

    def _settings(self) -> None:
        launch, version = self._report.launch, self._report.version
        if seed := self._flags.pop("seed", None):
            self.keys["seed"] = seed
        if launch.is_offline:
            self.keys["entrypoint"] = "offline"
        flags = {
            flag: value
            for flag, value in self._flags.items()
            if flag not in _NO_LOSS and value != {} and not is_default(flag, value, version)
            if not (flag in RESERVED_FLAGS and value is False)
        }
        for section, entries, dashes in (("args", flags, "--"), ("env", launch.env, "")):
            self.keys[section] = {}
            for name, value in entries.items():
                if cause := _reason_to_omit(name, value, self._report.secrets):
                    self.left_out.append(f"{dashes}{name}: {cause}")
                else:  # in a scenario, `${X}` would draw on the reader's environment
                    self.keys[section][name] = with_texts(value, lambda t: t.replace("${", "$${"))

    def _container(self) -> None:
        launch = self._report.launch
        for flag, value in self.keys["args"].items():
            if any(text.startswith(("/", "./", "~/")) for text in texts_in(value)):
                self.assumed.append(f"the path in --{flag} will be there; see `mounts`")
        if launch.image and not VLLMS_IMAGE.fullmatch(launch.image):
            self.keys = with_key(self.keys, ("container", "image"), launch.image)
        used = " ".join(texts_in([self.keys[key] for key in ("model", "args", "env")]))
        for place, source in launch.mounts.items():
            if place.startswith("/") and place.rstrip("/") in used:
                is_known = source.startswith(("/", "~")) and UNKNOWN not in source
                if not is_known:
                    source = f"/path/to/{PurePath(place).name}"
                    self.assumed.append(f"{source} is the folder for {place}")
                self.keys["mounts"] = [*self.keys.get("mounts", ()), f"{source}:{place}"]

    def _load(self) -> None:
        longest = self.keys["args"].get("max-model-len")
        longest = longest if type(longest) is int and longest > 1 else 512
        plain = {"requests": 20, "prompt_tokens": min(256, longest // 2)}
        plain["output_tokens"] = min(64, longest // 2)
        given = self._report.load
        mistake = given and _first_mistake({"model": "m/m", "load": given})
        if (
            given
            and not mistake
            and given["prompt_tokens"] + given["output_tokens"]
            <= (longest if "max-model-len" in self.keys["args"] else 1 << 30)
        ):
            self.keys["load"] = given
            self.assumed.append("the benchmark's prompts, which are random here")
        else:
            self.keys["load"] = plain
            self.assumed.append(
                f"the load: {'the benchmark does not fit' if given else 'none is given'}"
            )

    def _pooling(self) -> None:
        api = api_by_flags(self.keys["args"])
        api = api if api == "completions" else self._report.pooling_api or api
        if api not in PATHS:
            return
        load = self.keys["load"]
        if "max-model-len" not in self.keys["args"] and load is not self._report.load:
            load["prompt_tokens"] = 64  # an encoder's context can be short
        self.keys["load"] = for_api(load, api)
        if self.keys.pop("entrypoint", None):
            self.assumed.append("a server in place of LLM(...), since the model is a pooling one")

    def _drop(self, path: KeyPath, cause: str) -> None:
        """Removes a key that makes the scenario invalid, and notes why."""
        section = str(path[0]) if path else ""
        path = path[:2] if section in ("args", "env", "container", "mounts") else path[:1]
        if section == "load" and self.keys.pop("entrypoint", None):
            return  # a benchmark needs a server
        smaller = (
            with_key(self.keys, path[:1] if section == "mounts" else path, None)
            if path
            else self.keys
        )
        if section in ("model", "parallel") or smaller == self.keys:
            raise UsageError(f"the text's {section or 'settings'} cannot be used: {cause}")
        self.keys = smaller
        name = f"--{path[-1]}" if section == "args" else str(path[-1 if section == "env" else 0])
        cause = re.sub(r"^\S+ cannot be set(?: to this)?: |; remove it.*", "", cause)
        self.left_out.append(f"{name}: {without_tokens(cause)}")


def _reason_to_omit(name: str, value: Any, secrets: set[str]) -> str | None:
    texts = [*texts_in(value)]
    if any(s in text for s in secrets if len(s) >= DISTINCTIVE_LENGTH for text in texts):
        return "a secret"
    if (
        name in _FOR_ACCESS
        or secrets_in({name: value})
        or any(without_tokens(t) != t for t in texts)
    ):
        return "a secret"
    if any(UNKNOWN in text for text in texts):
        return "the text does not give its value"
    return "it belongs to that machine" if _OF_THAT_MACHINE.fullmatch(name) else None


def _first_mistake(keys: Keys) -> tuple[KeyPath, str] | None:
    try:
        return next(conflicts(Scenario.model_validate(keys), Path("/nonexistent")), None)
    except ValidationError as error:
        first = error.errors()[0]
        return first["loc"], first["msg"].removeprefix("Value error, ")
