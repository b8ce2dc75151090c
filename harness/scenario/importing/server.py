"""From one server's flags and variables to a scenario's keys."""

import json
import os
import re
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError

from harness.core.compat.flags import (
    BEFORE_OPTIMIZATION_LEVEL,
    COMPILE_CACHES,
    DCP_FLAG,
    GRAPH_MODES,
    PARALLEL_FLAGS,
    RESERVED_FLAGS,
    is_default,
    why_variable_is_reserved,
)
from harness.core.compat.options import WITHOUT_GRAPHS, backend_in, unknown_flags
from harness.core.compat.versions import in_range
from harness.core.recording.secrets import (
    DISTINCTIVE_LENGTH,
    is_secrets_name,
    secrets_in,
    without_tokens,
)
from harness.core.target_spec import is_image_file
from harness.scenario.consistency import conflicts
from harness.scenario.document import KeyPath
from harness.scenario.importing.account import Account
from harness.scenario.importing.launch import MODE, MODEL, TOPOLOGY, Gap, ImportedLaunch, Mount
from harness.scenario.importing.unknowns import (
    MARK,
    UNKNOWN,
    in_words,
    shown,
    variable_of,
    with_placeholders_marked,
)
from harness.scenario.schema import Scenario
from harness.scenario.values import texts_in, with_texts
from harness.scenario.writing import Keys, with_key

VLLMS_IMAGE = re.compile(
    r"(?:docker\.io/)?vllm/vllm-openai(?::v?(?P<version>\d+\.\d[\w.]*)|:latest|:nightly)?"
)
_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?")
_HUB_ID = re.compile(r"\w[\w.-]*(?:/[\w.-]+)?")
_FOR_ACCESS = ("api-key", "hf-token", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "VLLM_API_KEY")
_AN_ADDRESS = re.compile(
    r"(?i)(?:.*_)?(?:PROXY|IFNAME|IP|PORT|HOST|HOSTNAME|ADDR|ADDRESS|OFFLINE)|USER|LOGNAME|CC|CXX"
    rf"|(?:HIP|ROCR|HABANA)_VISIBLE_\w+|{'|'.join(COMPILE_CACHES)}"
)
_A_FOLDER = re.compile(r"(?!\w*(?:ABLE|USE|SKIP)_)\w*(?:PATH|HOME|_CACHE|DIR|_ROOT)")
_SECRET, _OF_THAT_MACHINE = "a secret", "it belongs to that machine"
_CUDAGRAPH_MODE = "compilation-config.cudagraph_mode"
_MAY_HOLD_CODE = re.compile(r"(?:site|dist)-packages|\.(?:py|so|json|jinja2?|ya?ml)$")
_NO_DATA = re.compile(r"/dev(?:/.*)?|/tmp|/sys/.*|.*/\.cache(?:/.*)?")
# Without these, a scenario has other ranks than the deployment.
_CHANGES_THE_RANKS = ("prefill-context-parallel-size", "data-parallel-multi-port-external-lb")


class ServerDraft:
    """The keys of one server. Its launch gets a note for all that they lack."""

    def __init__(self, launch: ImportedLaunch, account: Account, model: str | None) -> None:
        self.missing: dict[str, str] = {}  # of model, topology and mode: what stands in for it
        self.launch, self._account = launch, account
        self.keys: Keys = dict(launch.keys)
        self._flags = {name: _marked(value) for name, value in launch.flags.items()}
        self._topology()
        self._mode()
        self._model(model)
        self._settings()
        self._image()
        self._mounts()

    def _lose(self, name: str, value: Any, key: KeyPath) -> None:
        """Notes a value that is not known, or that makes no sense."""
        text = " ".join(texts_in(value)).strip()
        what = "its value" if variable_of(text) == name else in_words(text)
        cause = f"the text does not give {what}" if what else f"{json.dumps(value)} is not allowed"
        self.launch.gaps.append(Gap(name, cause, key, text))

    def _take(self, flag: str, kind: type, default: Any, key: KeyPath) -> Any:
        """Removes a flag and returns its value, or None if the text does not decide it."""
        is_given, value = flag in self._flags, self._flags.pop(flag, None)
        if type(value) is kind:
            return value
        if is_given and flag not in self._account.shown:
            self._lose(f"--{flag}", value, key)
        return default if self.launch.is_whole and not is_given else self._account.shown.get(flag)

    def _topology(self) -> None:
        parallel, unknown, guessed = {}, [], self._account.guessed
        for flag, key in PARALLEL_FLAGS.items():
            if key != "ep":
                size = self._take(flag, int, 1, ("parallel", key))
                parallel[key] = guessed.get(flag) or 1 if size is None else size
                if size is None:
                    unknown.append(f"{key.upper()} {parallel[key]}")
        given = self._flags.get(DCP_FLAG)
        if (dcp := self._take(DCP_FLAG, int, 1, ("parallel", "dcp"))) is None:
            dcp = guessed.get(DCP_FLAG, 1)
            unknown += [f"DCP {dcp}"] if dcp > 1 or given else []
        if dcp > 0 and parallel["tp"] % dcp == 0:
            parallel["dcp"] = dcp
        else:  # that vLLM refuses it may be what the report is about
            self._flags[DCP_FLAG] = dcp
        has_ep = self._take("enable-expert-parallel", bool, False, ("parallel", "ep"))
        can_share = parallel["dp"] * parallel["tp"] > 1
        if has_ep is None and (can_share or unknown):
            unknown.append("no EP")
        elif has_ep and not can_share and unknown:
            cause = "it needs the sizes"
            self.launch.gaps.append(Gap("--enable-expert-parallel", cause, ("parallel", "ep")))
        elif has_ep and not can_share:
            self.launch.left_out.append("--enable-expert-parallel: one rank shares no experts")
        sizes = {key: size for key, size in parallel.items() if size != 1}
        self.keys["parallel"] = sizes | ({"ep": True} if has_ep and can_share else {})
        if self.launch.env.get("VLLM_DP_SIZE", str(parallel["dp"])) != str(parallel["dp"]):
            cause = "it gives other engines than the flags do"
            self.launch.gaps.append(Gap("VLLM_DP_SIZE", cause, ("parallel", "dp")))
        if unknown:
            self.missing[TOPOLOGY] = ", ".join(unknown)
        self._load_balancing()

    def _load_balancing(self) -> None:
        """Reads the flags as vLLM does: a rank on a node with an API server implies the mode."""
        flags = self._flags
        has_api = not flags.get("headless") and self.launch.is_whole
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
            if not (self.launch.is_offline or first_mistake({"model": "m/m"} | sizes)):
                self.keys = keys
                self._flags = {k: v for k, v in flags.items() if k not in (switch, rank)}
                self.launch.left_out += [f"--{rank}: {_why_reserved(rank)}"] * (rank in flags)
            elif flags.pop(switch, None):
                self.launch.left_out.append(f"--{switch}: these sizes leave nothing to balance")
            return

    def _mode(self) -> None:
        is_eager, flags = self._take("enforce-eager", bool, False, ("mode",)), self._flags
        version = self._account.version
        if (
            version
            and in_range(version, BEFORE_OPTIMIZATION_LEVEL)
            and "optimization-level" in flags
        ):
            flags.setdefault("compilation-config", flags.pop("optimization-level"))
        config = flags.get("compilation-config")
        nested = config.get("cudagraph_mode") if isinstance(config, dict) else None
        asked = str(flags.get(_CUDAGRAPH_MODE, nested or "")).lower()
        levels = (config, flags.get("optimization-level"))
        backend = backend_in(flags, self.launch.env)
        if is_eager:
            self.keys["mode"] = "eager"
        elif asked == "none" or any(type(level) is int and level == 0 for level in levels):
            self.keys["mode"] = "eager"
            self.launch.assumed.append("eager mode, the nearest to a server without CUDA graphs")
        elif backend in WITHOUT_GRAPHS and "dp" in self.keys["parallel"]:
            self.launch.assumed.append(f"no `mode`, since vLLM has no CUDA graphs with {backend}")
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
        names = (chosen, own, self._account.shown.get("model"))
        name = next(
            (n for n in names if isinstance(n, str) and n.strip() and UNKNOWN not in n), None
        )
        if name is None or re.search(r"^[<\[]|[>\]]$|^\.{3}|\$\{", name):
            name = self.missing[MODEL] = (
                "tiny-moe" if "ep" in self.keys["parallel"] else "tiny-dense"
            )
            self._lose("the model", own, ("model",)) if own else None
        elif snapshot := _SNAPSHOT.fullmatch(name):
            name, revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]
        elif "://" in name:
            cause = "a scenario takes a hub id or a folder; see --model"
            self.launch.gaps.append(Gap(without_tokens(name), cause, ("model",)))
            name = self._mounted_model(f"/path/to/{PurePath(name.partition('?')[0]).name}")
        else:
            name = self._hub_id_or_folder(name, is_the_texts=not chosen)
        self.keys["model"] = {"name": name}
        if revision and chosen:
            self.launch.left_out.append("--revision: it is that of the text's own model")
        elif UNKNOWN in str(revision):
            self._lose("--revision", revision, ("model",))
        elif revision:
            self.keys["model"]["revision"] = str(revision)
        if self._flags.get("load-format") == "dummy":
            del self._flags["load-format"]
            self.keys["model"] |= {} if name.startswith("tiny-") else {"weights": "dummy"}

    def _hub_id_or_folder(self, name: str, is_the_texts: bool) -> str:
        """As in vLLM, a folder in the working directory comes before a hub id of its name."""
        launch, inputs = self.launch, self._account.inputs
        path = os.path.normpath(launch.path_of(name)) if is_the_texts and launch.folder else name
        if not _HUB_ID.fullmatch(name) or (is_the_texts and inputs.has_folder(path, launch)):
            return self._mounted_model(path)
        is_mounted = any(PurePath(path).is_relative_to(place) for place in launch.mounts)
        if path != name and (is_mounted or "/" not in name):
            launch.assumed.append(f"{name} is a hub id, and no folder in {launch.folder}")
        return name

    def _mounted_model(self, path: str) -> str:
        """Mounts a model's folder, so that it need exist only where the case runs."""
        launch, inputs = self.launch, self._account.inputs
        path = os.path.expanduser(path)
        if any(PurePath(path).is_relative_to(place) for place in launch.mounts):
            return path
        is_here = os.path.isdir(inputs.folder / path) and not launch.image
        if not (is_here or path.startswith("/")):
            launch.gaps.append(Gap(path, "there is no such folder here; see --model", ("model",)))
            path = f"/path/to/{PurePath(path).name}"
        elif not is_here:
            launch.assumed.append(
                "the model's folder will be there; --model names another or a hub id"
            )
        path = os.path.normpath(inputs.folder / path)
        self.keys["mounts"] = [path]
        return path

    def _settings(self) -> None:
        launch, flags = self.launch, self._flags
        if UNKNOWN in str(seed := flags.pop("seed", None)):
            self._lose("--seed", seed, ("seed",))
        elif seed:
            self.keys["seed"] = seed
        if launch.is_offline:
            self.keys["entrypoint"] = "offline"
        env = {name: self._given(name, _marked(value)) for name, value in launch.env.items()}
        for section, entries, dashes in (("args", flags, "--"), ("env", env, "")):
            self.keys[section] = {}
            for name, value in entries.items():
                cause = (
                    self._why_not_flag(name, value)
                    if dashes
                    else self._why_not_variable(name, value)
                )
                value = self._with_references(name, value)
                if cause := cause or self._why_not_secret(name, value):
                    launch.left_out.append(f"{dashes}{shown(name)}: {cause}")
                elif name in _CHANGES_THE_RANKS:
                    launch.gaps.append(Gap(f"--{name}", _why_reserved(name), (section, name)))
                elif UNKNOWN in json.dumps([name, value], ensure_ascii=False, default=str):
                    self._lose(
                        dashes + shown(name), [name * (UNKNOWN in name), value], (section, name)
                    )
                elif self._has_secret(name, value):
                    launch.gaps.append(Gap(dashes + name, _SECRET, (section, name)))
                else:
                    self.keys[section][name] = value
        for flag in self.keys["args"]:
            if unknown_flags([flag], ()):
                launch.assumed.append(f"a plugin or a fork has --{flag}; see `plugin_flags`")

    def _given(self, name: str, value: str) -> str:
        given = self._account.inputs.value(name) if UNKNOWN in value else None
        return value if given is None else given

    def _why_not_flag(self, flag: str, value: Any) -> str | None:
        if value == {} or is_default(flag, value, self._account.version):
            return "it has vLLM's default"
        if flag in RESERVED_FLAGS and (flag not in _CHANGES_THE_RANKS or value is False):
            return _why_reserved(flag)
        if flag.startswith("ssl-") or flag == "enable-ssl-refresh":
            return _why_reserved("host")
        return _OF_THAT_MACHINE if flag == "download-dir" else None

    def _why_not_variable(self, name: str, value: str) -> str | None:
        if cause := why_variable_is_reserved(name, value):
            return cause
        is_folder = _A_FOLDER.fullmatch(name) and re.search(f"[/~.{UNKNOWN}]", value)
        # Code or a configuration, unlike a cache, is no less of use for being read-only.
        is_mounted = name.endswith("PATH") and any(place in value for place in self.launch.mounts)
        if _AN_ADDRESS.fullmatch(name) or (is_folder and not is_mounted):
            return _OF_THAT_MACHINE
        return None

    def _with_references(self, name: str, value: Any) -> Any:
        """Writes `${NAME}` for each secret that the text refers to, and escapes any other."""

        def reference(found: re.Match[str]) -> str:
            variable = found["name"] if found["secret"] else variable_of(found[0]) or ""
            is_secret = found["secret"] or is_secrets_name(variable)
            # A stranger's report must not put the reader's secrets into just any flag.
            is_secret = _is_for_access(name) or (is_secret and not self._account.is_report)
            return f"${{{variable}}}" if is_secret and variable.isidentifier() else found[0]

        return with_texts(value, lambda text: MARK.sub(reference, text.replace("${", "$${")))

    @staticmethod
    def _why_not_secret(name: str, value: Any) -> str | None:
        is_reference = all(
            re.fullmatch(r"\$\{\w+\}", str(one)) for one in [*texts_in(value)] or [""]
        )
        is_secret = _is_for_access(name) and not (is_reference or isinstance(value, bool))
        return _SECRET if is_secret else None

    def _has_secret(self, name: str, value: Any) -> bool:
        texts = [*texts_in(value)]
        known = (one for one in self._account.inputs.secrets if len(one) >= DISTINCTIVE_LENGTH)
        found = {one for one in secrets_in({name: value}) if not re.fullmatch(r"\$\{\w+\}", one)}
        return (
            any(secret in text for secret in known for text in texts)
            or any(without_tokens(text) != text for text in texts)
            or bool(found)
        )

    def _image(self) -> None:
        launch = self.launch
        for key, value in [
            *self.keys.get("container", {}).items(),
            ("", self.keys.get("shm_size")),
        ]:
            if any(UNKNOWN in text for text in texts_in(value)):
                path = ("container", key) if key else ("shm_size",)
                self._lose(".".join(path), value, path)
                self.keys = with_key(self.keys, path, None)
        if not (image := launch.image and _marked(launch.image)):
            return
        if UNKNOWN in image:
            self._lose("the image", image, ("container", "image"))
        elif self._account.is_report and VLLMS_IMAGE.fullmatch(image):
            launch.left_out.append(f"{image}: it is vLLM's own, so --vllm chooses the release")
        else:
            if is_image_file(image):
                image = os.path.normpath(self._account.inputs.folder / os.path.expanduser(image))
            self.keys = with_key(self.keys, ("container", "image"), image)
        if "shm_size" not in self.keys and "ipc" not in self.keys.get("container", {}):
            launch.assumed.append("a /dev/shm of 16 GiB, since the text gives no size")

    def _mounts(self) -> None:
        launch = self.launch
        used = " ".join(texts_in([self.keys[key] for key in ("model", "args", "env")]))
        for place, mount in launch.mounts.items():
            is_named = re.search(rf"(?<![\w.-]){re.escape(place)}(?![\w.-])", used)
            may_matter = _MAY_HOLD_CODE.search(place) or (mount.is_read_only and _is_on_host(mount))
            if UNKNOWN in place and UNKNOWN in mount.source:
                launch.left_out.append(f"{shown(place)}: no flag or variable names this mount")
            elif place.startswith("/") and (
                is_named or (may_matter and not _NO_DATA.fullmatch(place))
            ):
                self._mount(place, mount, is_needed=bool(is_named))
            else:
                launch.left_out.append(f"{shown(place)}: no flag or variable names this mount")
        for flag, value in self.keys["args"].items():
            paths = (text for text in texts_in(value) if text.startswith(("/", "./", "~/")))
            unmounted = [one for one in paths if not any(map(one.startswith, launch.mounts))]
            if unmounted and "endpoints" not in flag:
                launch.assumed.append(f"the path in --{flag} will be there; see `mounts`")

    def _mount(self, place: str, mount: Mount, is_needed: bool) -> None:
        source = mount.source
        if not _is_on_host(mount):
            if not is_needed and not re.search(r"-packages|\.(?:py|so)$", place):
                self.launch.left_out.append(f"{shown(place)}: no flag or variable names this mount")
                return
            what = in_words(source + place) or f"a folder of the host for {source}"
            cause = f"the text does not give {what}"
            self.launch.gaps.append(Gap(shown(place), cause, ("mounts",), source))
            source = f"/path/to/{PurePath(place).name}"
        if UNKNOWN not in place:
            self.keys["mounts"] = [*self.keys.get("mounts", ()), f"{source}:{place}"]


def _marked(value: Any) -> Any:
    """Marks a value that only stands for one, such as <model>. A template's text is left alone."""
    is_placeholder = isinstance(value, str) and re.fullmatch(r"<[^<>]*[\w]>|\{\{[^{}]*\}\}", value)
    return with_placeholders_marked(value) if is_placeholder else value


def _is_on_host(mount: Mount) -> bool:
    return mount.source.startswith(("/", "~", "./")) and UNKNOWN not in mount.source


def _is_for_access(name: str) -> bool:
    return name in _FOR_ACCESS or is_secrets_name(name)


def _why_reserved(flag: str) -> str:
    return RESERVED_FLAGS[flag].removesuffix("; remove it")


def first_mistake(keys: Keys, folder: Path = Path("/nonexistent")) -> tuple[KeyPath, str] | None:
    try:
        return next(conflicts(Scenario.model_validate(keys), folder), None)
    except ValidationError as error:
        first = error.errors()[0]
        return first["loc"], first["msg"].removeprefix("Value error, ")
