"""Models from the Hugging Face hub, fetched into its usual cache."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from harness.core import downloads
from harness.core.debug import debug
from harness.core.errors import CannotRunHere, MachineError, UsageError
from harness.core.plan import Snapshot
from harness.core.text import progress
from harness.core.waiting import Wait
from harness.scenario.sections import Model

# In order of preference. Many repositories hold their weights in several of these.
_WEIGHT_FORMATS = (".safetensors", ".bin", ".pt", ".gguf")
_OTHER_WEIGHTS = (".pth", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel")
WEIGHTS = _WEIGHT_FORMATS + _OTHER_WEIGHTS


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).resolve()


def download(
    model: Model,
    token: str | None,
    memory_limit: int | None,
    role: str = "model",
    config: str = "config.json",
    preview: Callable[[Path, list[str]], None] | None = None,
    for_nodes: list[str] | None = None,
) -> Path:
    """Fetches one commit of a model, and returns its folder, which is named after the commit.

    If files are missing, `preview` first gets a folder with only the config, and all their names.
    With `for_nodes`, this host fetches no weights, and that list gets the names of all files.
    """
    try:
        api = huggingface_hub.HfApi(token=token)
        info = api.model_info(model.name, revision=model.revision, files_metadata=True, timeout=30)
    except errors.HFValidationError as error:
        raise UsageError(f"{role} '{model.name}' is neither a hub id nor a folder") from error
    except Exception as error:  # the hub's HTTP library, and so its errors, vary by release
        debug(f"the hub says nothing of {model.name} ({error}), so looking in its cache")
        cached = _cached(model, error, role, config)
        if for_nodes is not None:
            names = [str(file.relative_to(cached)) for file in cached.rglob("*") if file.is_file()]
            for_nodes += files_to_fetch(sorted(names), with_weights=model.weights == "real")
        return cached

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    to_fetch = files_to_fetch(list(sizes), with_weights=model.weights == "real")
    if for_nodes is not None:
        for_nodes += to_fetch
        to_fetch = files_to_fetch(to_fetch, with_weights=False)
    total = sum(sizes[name] for name in to_fetch)
    if memory_limit is not None and total > memory_limit:
        raise CannotRunHere(
            f"{model.name} takes {total / 2**30:.0f} GiB, which does not fit this machine's "
            "memory; give the scenario a stand_in"
        )
    repository = "--".join(["models", *model.name.split("/")])
    snapshot = hub_cache() / repository / "snapshots" / str(info.sha)
    absent = {name: sizes[name] for name in to_fetch if not (snapshot / name).exists()}
    debug(f"{snapshot} lacks {len(absent)} of {len(to_fetch)} files")
    if absent:
        if preview and config in to_fetch:
            _preview(model, str(info.sha), token, lambda folder: preview(folder, to_fetch))
        downloads.note(f"the {role} {model.name}", sum(absent.values()) or None)
    if downloads.is_dry_run():
        return snapshot
    try:
        with _shown(model, absent) as bar:
            folder = huggingface_hub.snapshot_download(
                model.name,
                revision=model.revision,
                allow_patterns=to_fetch,
                token=token,
                tqdm_class=bar,
            )
    except Exception as error:
        raise _explained(model, error, role) from error
    # When the connection drops, the library falls back on whatever part it has.
    if missing := [name for name in to_fetch if not Path(folder, name).exists()]:
        raise MachineError(f"the download of {model.name} broke off before {missing[0]}")
    return Path(folder).resolve()


def describe(
    model: Model, token: str | None, role: str = "model", config: str = "config.json"
) -> tuple[Path, Snapshot]:
    """Fetches a model without its weights, and says what other machines have to fetch."""
    names: list[str] = []
    folder = download(model, token, None, role, config, for_nodes=names)
    downloads.note(f"the {role} {model.name}, on each node that lacks it")
    return folder, Snapshot(model.name, folder.name, tuple(names), token)


def _preview(model: Model, commit: str, token: str | None, look: Callable[[Path], None]) -> None:
    """Fetches config.json outside the cache, where it could pass for a model with dummy weights."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            file = huggingface_hub.hf_hub_download(
                model.name, "config.json", revision=commit, token=token, cache_dir=scratch
            )
        except Exception as error:
            raise _explained(model, error, "model") from error
        look(Path(file).parent)


@contextmanager
def _shown(model: Model, sizes: dict[str, int]) -> Iterator[type[tqdm]]:
    """Shows the download of these files, if any, and yields what replaces the hub's own bars."""
    step, total = f"downloading {model.name}" if sizes else "", sum(sizes.values())
    if sizes:
        size = f" ({total / 2**20:,.0f} MiB)" if total else ""  # some mirrors give no sizes
        progress(f"Fetching {model.name}{size}")
    counts: dict[int, float] = {}  # one bar counts what has arrived, and one what is on disk

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords | {"disable": True})  # type: ignore[no-untyped-call]
            self._counts_bytes = keywords.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes and total:
                counts[id(self)] = counts.get(id(self), 0) + (n or 0)
                done = min(total, max(counts.values()))
                wait.update(step, f"{done / 2**20:,.0f} of {total / 2**20:,.0f} MiB")

    with Wait(step, is_announced=True) as wait:
        yield Bar


def files_to_fetch(names: Sequence[str], with_weights: bool) -> list[str]:
    """Chooses a repository's files, with the weights in only one format."""
    weights = [name for name in names if name.endswith(WEIGHTS)]
    to_fetch = [name for name in names if name not in weights and not name.startswith("runs/")]
    for suffix in _WEIGHT_FORMATS if with_weights else ():
        if chosen := [name for name in weights if name.endswith(suffix) and "/" not in name]:
            return to_fetch + chosen
    return to_fetch


def _cached(model: Model, error: Exception, role: str, config_name: str) -> Path:
    """Returns a model from the cache when the hub is out of reach, but not when it refuses."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    config = huggingface_hub.try_to_load_from_cache(
        model.name, config_name, revision=model.revision
    )
    if status not in (401, 403, 404) and isinstance(config, str):
        folder = Path(config).parent.resolve()
        if model.weights == "dummy" or _has_all_weights(folder):
            return folder
    raise _explained(model, error, role) from error


def _has_all_weights(folder: Path) -> bool:
    files = [file.name for file in folder.iterdir() if file.name.endswith(_WEIGHT_FORMATS)]
    shards = [name for name in files if "-of-" in name]  # model-00001-of-00004.safetensors
    counts = [name.rpartition("-of-")[2].partition(".")[0] for name in shards]
    return bool(files) and all(n.isdigit() and counts.count(n) >= int(n) for n in counts)


def _explained(model: Model, error: Exception, role: str) -> MachineError:
    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated; accept its terms on the hub, and set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        cause = f"it has no revision '{model.revision}'"
    elif isinstance(error, errors.RepositoryNotFoundError):
        cause = "the hub has no such model, or it is private; check the name and HF_TOKEN"
    else:
        cause = " ".join(str(error).split()) or type(error).__name__
    what = model.name if role == "model" else f"the {role} {model.name}"
    return MachineError(f"cannot fetch {what}: {cause}")
