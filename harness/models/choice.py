"""Which model a case runs here, and where its files are."""

from dataclasses import dataclass

import psutil

from harness.errors import CannotRunHere
from harness.models.tiny import tiny_model
from harness.scenario.cases import Case
from harness.scenario.consistency import model_folder
from harness.scenario.schema import Model

_SHORTEST_CONTEXT = 512


@dataclass(frozen=True)
class ReadyModel:
    name: str
    folder: str
    dummy_weights: bool
    stands_in_for: str | None = None
    revision: str | None = None
    mounts: tuple[str, ...] = ()  # the host's folders that a container needs to read it


def choose_model(case: Case, device: str, tiny: bool) -> Model:
    scenario = case.scenario
    if scenario.stand_in and (tiny or device == "cpu"):
        return scenario.stand_in
    if tiny and not scenario.model.is_tiny:
        raise CannotRunHere("the tiny option needs a stand_in, and this scenario has none")
    return scenario.model


def prepare_model(model: Model, case: Case, device: str, token: str | None) -> ReadyModel:
    scenario = case.scenario
    revision = None
    if model.is_tiny:
        folder = tiny_model(model.name, scenario.parallel.topology, _context(case))
        mounts = {folder}
    elif local := model_folder(model, case.file.parent):
        folder = local
        mounts = {folder} | {
            file.resolve().parent for file in folder.iterdir() if file.is_symlink()
        }
    else:
        from harness.models import hub  # slow to import, and most CPU runs never need it

        memory = psutil.virtual_memory().total // scenario.parallel.dp
        folder = hub.download(model, token, memory if device == "cpu" else None)
        mounts, revision = {hub.hub_cache()}, folder.name
    return ReadyModel(
        name=model.name,
        folder=str(folder),
        dummy_weights=model.is_tiny or model.weights == "dummy",
        stands_in_for=None if model == scenario.model else scenario.model.name,
        revision=revision,
        mounts=tuple(sorted(map(str, mounts))),
    )


def _context(case: Case) -> int:
    asked = case.scenario.flags.get("max-model-len")
    longest = max(load.context_wanted for load in case.scenario.load)
    needed = max(longest + 1, _SHORTEST_CONTEXT)
    return max(1 << (needed - 1).bit_length(), asked if isinstance(asked, int) else 0)
