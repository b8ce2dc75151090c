"""An exploration: one server after another, each with as many sequences as its time allows."""

import statistics
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, count
from pathlib import Path

from harness.analysis.checks import pooling
from harness.analysis.checks.recorded_run import RecordedRun
from harness.analysis.checks.steps import pattern_with_failed_step
from harness.analysis.checks.under_load import pattern_with_wrong_outputs
from harness.analysis.logs.rules import built_in_rules
from harness.analysis.reports.attempt import Attempt
from harness.analysis.reports.failures import summary
from harness.analysis.reports.terminal import headline
from harness.core.compat.versions import Feature, has
from harness.core.errors import CannotRunHere, UsageError
from harness.core.kinds import Kind
from harness.core.recording.format import EventKind, write_atomically
from harness.core.recording.reader import Recording
from harness.core.text import counted, duration, progress, shorten
from harness.core.verdict import Check, Failure, Outcome, Status
from harness.run.environment import masker_for
from harness.run.placement import PreparedCase, choose_device
from harness.run.results import ResultsFolder, folder_name
from harness.scenario.cases import Case
from harness.scenario.schema import Scenario
from harness.scenario.sections import TINY_MODELS
from harness.scenario.settings import Settings
from harness.scenario.steps import Step
from harness.scenario.writing import (
    Keys,
    as_yaml,
    keys_of,
    valid_scenario,
    with_absolute_paths,
    without_masks,
)
from harness.search.belief import TRIES
from harness.search.explore.draws import RequestSequence, SetUp, sequences
from harness.search.explore.roles import as_requests_meet_it, set_ups_of, with_set_up
from harness.search.explore.step_draws import possible_steps, sequences_with_steps
from harness.search.runner import Budget, TrialRunner, must_run_here
from harness.search.shrink.load_steps import step_groups, without_steps
from harness.targets.models import attention_heads

# In a set-up that the harness made up, these say that it does not fit, and not that vLLM is wrong.
_MISFITS = (Kind.BAD_CONFIG, Kind.GPU_OOM, Kind.KV_CACHE_TOO_SMALL, Kind.HOST_OOM)
_SERVERS_IN_A_BUDGET = 5
_MOST_TRIES_WITHOUT_STEPS = 8  # for one failure; each is a launch


@dataclass
class ExploredServer:
    """One server of an exploration, with the sequences that were drawn for it."""

    set_up: SetUp
    keys: Keys  # without a load
    drawn: list[RequestSequence]
    attempt: Attempt

    @cached_property
    def _recording(self) -> Recording:
        assert self.attempt.folder
        return Recording(self.attempt.folder)

    @cached_property
    def _ends(self) -> list[float]:
        return [event.time for event in self._recording.all(EventKind.PATTERN_DONE)]

    @property
    def sequences(self) -> int:
        """The number of sequences that were answered to their end."""
        return self._sequence_of(len(self._ends))

    @property
    def has_taken_its_load(self) -> bool:
        return self._recording.first(EventKind.LOAD_DONE) is not None

    @property
    def requests(self) -> int:
        return sum(
            event.fields["stage"] == "load" for event in self._recording.all(EventKind.REQUEST)
        )

    @property
    def load_seconds(self) -> float:
        ready = self._recording.first(EventKind.READY)
        return self._ends[-1] - ready.time if ready and self._ends else 0.0

    def suspects(self, failure: Failure) -> list[list[RequestSequence]]:
        """Returns what to replay: the sequence that failed, the last two, and all up to it."""
        pattern = len(self._ends)
        if failure.line and not self.attempt.verdict.part:
            lines = (line for line in self._recording.lines() if line.number == failure.line)
            pattern = next((bisect_right(self._ends, line.time) for line in lines), pattern)
        if self._recording.first(EventKind.LOAD_DONE):
            pattern = min(pattern, len(self._ends) - 1)
        if (stepped := self._pattern_of_step(failure)) is not None:
            pattern = stepped
        elif failure.kind is Kind.WRONG_OUTPUT:
            probed = pattern_with_wrong_outputs(self._recording)
            probed = (
                pooling.pattern_with_wrong_outputs(self._recording) if probed is None else probed
            )
            pattern = pattern if probed is None else probed
        elif not self._recording.first(EventKind.LOAD_DONE):  # it may have failed among probes
            pattern = self._last_probed(pattern)
        end = self._sequence_of(pattern) + 1
        return [self.drawn[start:end] for start in sorted({end - 1, max(0, end - 2), 0})[::-1]]

    def _pattern_of_step(self, failure: Failure) -> int | None:
        if failure.kind not in (Kind.STEP_FAILED, Kind.WRONG_OUTPUT):
            return None
        run = RecordedRun(self._recording, built_in_rules())
        return pattern_with_failed_step(run, failure.message)

    def _last_probed(self, otherwise: int) -> int:
        sent = (request.fields for request in reversed(self._recording.all(EventKind.REQUEST)))
        return next((r["pattern"] for r in sent if r["stage"] in ("probe", "rerun")), otherwise)

    def _sequence_of(self, pattern: int) -> int:
        return bisect_right([*accumulate(map(len, self.drawn))], pattern)


@dataclass(frozen=True)
class ExploreOptions:
    """The seed and the limits of an exploration."""

    seed: int
    seconds: float
    max_launches: int | None
    max_ranks: int | None
    sequences: int  # for one server, at most


@dataclass
class FoundFailure:
    """A failure that an exploration found, and the scenario file that was saved for it."""

    error: str
    signature: str
    set_up: str
    file: Path
    recording: Path | None  # of its replay, if that showed it
    replays: bool | None = None  # None where no time was left to try
    times: int = 1


@dataclass
class ExploreResult:
    """All that an exploration has run and found so far."""

    folder: Path
    launches: list[ExploredServer] = field(default_factory=list)
    failures: dict[str, FoundFailure] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # set-ups, each with the reason
    known_failures: list[str] = field(default_factory=list)  # of set-ups that still took the load
    errors: list[str] = field(default_factory=list)


class Exploration:
    """Starts servers with varied set-ups, and sends each of them drawn sequences of requests."""

    def __init__(self, case: Case, options: ExploreOptions, settings: Settings) -> None:
        if case.scenario.entrypoint != "serve" or case.scenario.shutdown.when == "startup":
            raise UsageError(f"{case.id} has no server that stays up, so nothing can be sent to it")
        self._case, self._options, self._device = case, options, choose_device(settings)
        results = ResultsFolder(settings.results / "explore")
        self._runner = TrialRunner(settings, results)
        self.explored = ExploreResult(results.folder)
        self._budget = Budget(options.max_launches, options.seconds)

    def run(self) -> None:
        with must_run_here(self._case):
            prepared = self._runner.prepare(self._case)
        # Its clock starts again, since fetching does not count.
        self._budget = Budget(self._options.max_launches, self._options.seconds)
        waiting, errors_in_a_row = self._set_ups(prepared), 0
        own, can_pin = waiting[0], has(prepared.target.version, Feature.DP_RANK_HEADER)
        steps = possible_steps(self._case.scenario, lambda load: self._can_take(own, load))
        for number in count():
            if not waiting or errors_in_a_row == TRIES:
                return
            if number and not self._budget.allows_another(number, self._overhead + 1):
                return
            set_up = waiting.pop(0)
            # Steps change the server's flags, and leave less time for requests.
            has_steps = bool(self._case.scenario.steps) or number % 2 == 1
            seed = f"{self._options.seed}/{number}"
            launch = self._launch(set_up, can_pin, steps if has_steps else [], seed)
            verdict = launch.attempt.verdict
            errors_in_a_row = errors_in_a_row + 1 if verdict.outcome is Outcome.ERROR else 0
            if errors_in_a_row:
                self.explored.errors.append(f"{set_up}: {headline(launch.attempt)}")
                waiting.insert(0, set_up)
            elif self._add_launch(launch, set_up == own):
                waiting.append(set_up)

    def _set_ups(self, prepared: PreparedCase) -> list[SetUp]:
        """Returns the set-ups that can run here, within the limit on ranks."""
        scenario, model = self._case.scenario, prepared.model
        most = self._options.max_ranks or max(2, scenario.ranks)
        # A tiny model is made to fit its ranks.
        heads = None if model.name in TINY_MODELS else attention_heads(Path(model.folder))

        def fits(set_up: SetUp) -> bool:
            topology = set_up.topology
            if topology.world_size > most or (heads or topology.tp) % topology.tp:
                return False
            one = valid_scenario(self._keys(set_up), self._case.file.parent)
            if not one or one.ranks > most:
                return False
            return self._can_run(self._keys(set_up))

        drawn = set_ups_of(scenario, self._device, model.has_experts, str(self._options.seed))
        if not (fitting := [*filter(fits, drawn)]):
            raise UsageError(f"no set-up around {self._case.id} has only {counted(most, 'rank')}")
        return fitting

    def _can_run(self, keys: Keys) -> bool:
        if not (one := valid_scenario(keys, self._case.file.parent)):
            return False
        try:
            self._runner.prepare(replace(self._case, scenario=one))
        except CannotRunHere:
            return False
        return True

    def _can_take(self, set_up: SetUp, load: Keys) -> bool:
        least = {"prompt_tokens": 1, "output_tokens": 1}
        is_ruled_out = self._case.scenario.pooling_api or self._case.scenario.roles
        return not is_ruled_out and self._can_run(self._keys(set_up) | {"load": [load | least]})

    def _keys(self, set_up: SetUp) -> Keys:
        keys = with_set_up(keys_of(self._case.scenario), set_up)
        # The limits are for the scenario's own load, which is not sent.
        left_out = ("description", "tags", "affected", "limits")
        return {k: v for k, v in keys.items() if k not in left_out}

    def _case_with(self, keys: Keys, sent: list[RequestSequence]) -> Case:
        scenario = Scenario.model_validate(keys | {"load": [load for one in sent for load in one]})
        return replace(self._case, id=self._case.file.stem, scenario=scenario)

    @property
    def _overhead(self) -> float:
        """The median seconds that a launch takes beside its load."""
        costs = [one.attempt.seconds - one.load_seconds for one in self.explored.launches]
        return statistics.median(costs or [0.0])

    def _has_time_for(self, seconds: float) -> bool:
        return self._overhead + seconds < self._budget.seconds_left

    def _launch(self, set_up: SetUp, can_pin: bool, steps: list[Step], seed: str) -> ExploredServer:
        keys, options = self._keys(set_up), self._options
        scenario = as_requests_meet_it(Scenario.model_validate(keys))
        can_pin, most = can_pin and not scenario.router, options.sequences
        drawn = sequences_with_steps(scenario, steps, can_pin, most, seed) if steps else []
        what = "requests and steps" if drawn else "requests"
        drawn = drawn or sequences(scenario, can_pin, most, seed)
        left = self._budget.seconds_left - self._overhead
        # At least as long as a start takes, or most of the budget would go to starting.
        seconds = max(1.0, min(left, max(options.seconds / _SERVERS_IN_A_BUDGET, self._overhead)))
        progress(f"Exploring {set_up}, with {what} for up to {duration(seconds)}")
        case = replace(self._case_with(keys, drawn), load_seconds=seconds)
        return ExploredServer(set_up, keys, drawn, self._runner.run(case))

    def _add_launch(self, launch: ExploredServer, is_own: bool) -> bool:
        """Adds a launch to the result. Returns whether its set-up is worth another server."""
        verdict, explored = launch.attempt.verdict, self.explored
        cause, outcome = verdict.root_cause, headline(launch.attempt)
        is_misfit = cause and cause.phase == "startup" and cause.kind in _MISFITS and not is_own
        outcome += "".join(f"; also {summary(failure)}" for failure in verdict.other_failures)
        # Running out of memory can bring other errors with it, but no illegal access.
        is_misfit = is_misfit and verdict.checks[Check.ILLEGAL_MEMORY_ACCESS] is not Status.FAILED
        is_stopped = verdict.expected and not launch.has_taken_its_load
        if not verdict.has_run or is_stopped or is_misfit:
            known = "a known failure: " if verdict.expected else ""
            explored.left_out.append(f"{launch.set_up}: {known}{outcome}")
            progress(f"  left out: {known}{shorten(outcome, 200)}")
            return False
        explored.launches.append(launch)
        sent = f"{counted(launch.sequences, 'sequence')}, {counted(launch.requests, 'request')}"
        progress(f"  {sent}: {shorten(outcome, 200) if cause else 'passed'}")
        if verdict.expected:
            if (note := f"{launch.set_up}: {outcome}") not in explored.known_failures:
                explored.known_failures.append(note)
            return True
        for failure in verdict.causes if cause else ():
            if failure.signature in explored.failures:
                explored.failures[failure.signature].times += 1
            else:
                self._replay(launch, failure)
        return not (cause and cause.phase == "startup")

    def _replay(self, launch: ExploredServer, failure: Failure) -> None:
        """Saves all that was sent, and then as little of it as shows the failure again."""
        failures, suspects = self.explored.failures, launch.suspects(failure)
        name = f"{folder_name(self._case.file.stem)}_{len(failures) + 1}.yaml"
        found = failures[failure.signature] = FoundFailure(
            summary(failure),
            failure.signature,
            str(launch.set_up),
            self.explored.folder / name,
            launch.attempt.folder,
        )
        self._save(found, launch.keys, suspects[-1])
        for sent in suspects:
            if not self._has_time_for(launch.load_seconds * len(sent) / max(1, launch.sequences)):
                return
            progress(f"Replaying the last {counted(len(sent), 'sequence')} on a new server")
            attempt = self._runner.run(self._case_with(launch.keys, sent))
            verdict = attempt.verdict
            if verdict.outcome is Outcome.ERROR and not verdict.is_unchecked:
                self.explored.errors.append(f"{launch.set_up}: {headline(attempt)}")
                return
            if found.signature in verdict.signatures:
                found.replays, found.recording = True, attempt.folder
                self._save(found, launch.keys, sent)
                self._drop_steps(found, launch.keys, sent, attempt.seconds)
            for other in () if verdict.expected or not verdict.has_run else verdict.causes:
                if other.signature not in failures:
                    self._replay(ExploredServer(launch.set_up, launch.keys, sent, attempt), other)
            if found.replays:
                return
        found.replays = False

    def _drop_steps(
        self, found: FoundFailure, keys: Keys, sent: list[RequestSequence], seconds: float
    ) -> None:
        """Saves the failure again without each of the steps that it does not need."""
        loads, needed = [load for one in sent for load in one], 0
        for _ in range(_MOST_TRIES_WITHOUT_STEPS):
            groups = step_groups(loads)[needed:]
            if not groups or seconds > self._budget.seconds_left:
                return
            fewer = without_steps(loads, groups[:1])
            if valid_scenario(keys | {"load": fewer}, self._case.file.parent):
                progress(f"Replaying without {groups[0].label}")
                attempt = self._runner.run(self._case_with(keys, [fewer]))
                if found.signature in attempt.verdict.signatures:
                    loads, found.recording = fewer, attempt.folder
                    self._save(found, keys, [fewer])
                    continue
            needed += 1

    def _save(self, found: FoundFailure, keys: Keys, sent: list[RequestSequence]) -> None:
        scenario = self._case_with(keys, sent).scenario
        keys = with_absolute_paths(keys_of(scenario), self._case.file.parent)
        heading = [
            f"Found by exploring {self._case.id} with the seed {self._options.seed}:",
            found.error,
        ]
        write_atomically(
            found.file, as_yaml(without_masks(masker_for(scenario).value(keys)), heading)
        )
