"""The steps that a recording shows, and the failed requests that their modes allow."""

import math
from dataclasses import dataclass

from harness.analysis.checks.recorded_run import RecordedRun
from harness.core.compat.markers import REJECTED_WHILE_PAUSED
from harness.core.compat.versions import Feature, has
from harness.core.recording.format import EventKind, RequestEvent, StepFields, StepPlace
from harness.scenario.steps import ServerState, Step, step_from


@dataclass
class TakenStep:
    """A step that was begun. Times are infinite for what never came."""

    step: Step
    place: StepPlace
    state: ServerState  # that it should lead to
    began: float
    end: StepFields | None
    back: "TakenStep | None" = None  # the step that ends its pause or sleep

    @property
    def answered(self) -> float:
        return self.began + self.end["seconds"] if self.end else math.inf

    @property
    def has_worked(self) -> bool:
        return self.end is not None and "error" not in self.end

    @property
    def until(self) -> float:
        """The time at which the server was asked to go on after it."""
        return self.back.began if self.back else math.inf

    def meets(self, request: RequestEvent) -> bool:
        return sent_at(request) < self.answered and request.time >= self.began

    def has_aborted(self, request: RequestEvent) -> bool:
        fields = request.fields
        is_abort = fields["finish_reason"] == "abort" and fields["stage"] == "load"
        is_sound = not (fields["error"] or fields.get("stream_flaw"))
        return is_abort and is_sound and self.step.aborts_requests and self.meets(request)

    def rejects(self, version: str) -> bool:
        return self.step.rejects_requests and has(version, Feature.PAUSE_REJECTS)

    def has_rejected(self, request: RequestEvent, version: str) -> bool:
        fields = request.fields
        if not (REJECTED_WHILE_PAUSED.search(fields["error"] or "") and self.rejects(version)):
            return False
        is_new = fields["first_token_seconds"] is None
        return is_new and sent_at(request) < self.until and request.time >= self.began


def taken_steps(run: RecordedRun) -> list[TakenStep]:
    ends = {event.fields["number"]: event.fields for event in run.recording.all(EventKind.STEP)}
    taken: list[TakenStep] = []
    state, stopping = ServerState(), None
    for event in run.recording.all(EventKind.STEP_BEGAN):
        step, end = step_from(event.fields["step"]), ends.get(event.fields["number"])
        state = state.after(step)
        taken.append(TakenStep(step, event.fields, state, end["began"] if end else event.time, end))
        if step.stops_generation:
            stopping = taken[-1]
        elif stopping and state.is_serving:
            stopping.back, stopping = taken[-1], None
    return taken


def is_allowed_to_fail(request: RequestEvent, taken: list[TakenStep], version: str) -> bool:
    return any(one.has_aborted(request) or one.has_rejected(request, version) for one in taken)


def hang_in_steps(run: RecordedRun, gave_up: float, otherwise: str) -> str:
    """Words a stall so that it names the step which it came in, or after."""
    if not (taken := taken_steps(run)):
        return otherwise
    last = taken[-1]
    if not last.end:
        return f"the step {last.step.name} did not return in {gave_up - last.began:.0f} s"
    done = {event.fields["pattern"] for event in run.recording.all(EventKind.PATTERN_DONE)}
    is_near = last.place["pattern"] not in done
    return f"{otherwise}, after the step {last.step.name}" if is_near else otherwise


def sent_at(request: RequestEvent) -> float:
    return request.time - request.fields["seconds"]
