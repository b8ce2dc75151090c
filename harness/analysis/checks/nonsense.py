"""The check for plain nonsense, which real weights do not give: one answer to all, or loops."""

from collections import defaultdict
from collections.abc import Iterator

from harness.analysis.checks.outputs import answers_in, is_simulated
from harness.analysis.checks.problem import Problem
from harness.analysis.checks.recorded_run import RecordedRun, answering_flags
from harness.core.kinds import Kind
from harness.core.logprobs import LOOP_TOKENS, has_nan, loop_in, steps_of
from harness.core.recording.format import Manifest, RequestEvent
from harness.core.recording.reader import Recording
from harness.core.text import shorten

_LEAST_PROMPTS = 3  # fewer can end alike by chance
_LEAST_REPEATS = 4


def has_real_outputs(run: RecordedRun) -> bool:
    return why_no_real_outputs(run.manifest) is None


def why_no_real_outputs(manifest: Manifest) -> str | None:
    if is_simulated(manifest):
        return "the GPUs are simulated"
    is_dummy = manifest.get("model", {}).get("dummy_weights")
    is_dummy = is_dummy or answering_flags(manifest).get("load-format") == "dummy"
    return "the weights are dummy" if is_dummy else None


def nonsense_problems(run: RecordedRun) -> Iterator[Problem]:
    """Finds an engine that ignores its prompts, or that gets stuck where the reference does not."""
    if not (run.scenario_keys.get("outputs") and has_real_outputs(run)):
        return
    expected = _by_engine(run, run.reference).get(0, {}) if run.reference else {}
    for engine, answers in _by_engine(run, run.recording).items():
        suspects = [*answers.values()]
        what = _ignores_prompts(suspects)
        if not what and expected:
            suspects = [a for p, a in answers.items() if _loop(a) and not _loop(expected.get(p, a))]
            # After a near-tie, a healthy answer can fall into a loop too.
            is_often = len(suspects) >= max(min(2, len(answers)), len(answers) / 4)
            what = "outputs repeat themselves, as the reference's do not" if is_often else None
        if what:
            first, where = suspects[0], f" on DP engine {engine}" if run.topology.dp > 1 else ""
            said = shorten(first.fields.get("text") or "", 60)
            message = f"{what}; in {len(suspects)} of {len(answers)} answers{where}, as in {said!r}"
            yield Problem(Kind.WRONG_OUTPUT, first.time, message)


def _by_engine(run: RecordedRun, recording: Recording) -> dict[int, dict[str, RequestEvent]]:
    """Returns each engine's last answer to each text."""
    prompts = run.scenario_keys["outputs"]["prompts"]
    found: dict[int, dict[str, RequestEvent]] = defaultdict(dict)
    for answer in answers_in(recording):
        if steps_of(answer) and not has_nan(answer):
            found[answer.fields["engine"] or 0][prompts[answer.fields["prompt"]]] = answer
    return found


def _ignores_prompts(answers: list[RequestEvent]) -> str | None:
    steps = [steps_of(answer) for answer in answers]
    tokens = {tuple(step["chosen"] for step in answer) for answer in steps}
    if len(answers) > 1 and len(tokens) == 1:
        # Healthy answers may well begin alike, but not with the very same numbers.
        (same,) = tokens
        is_stuck = len(same) >= _LEAST_REPEATS and len(set(same)) == 1
        if len(same) >= LOOP_TOKENS or is_stuck or all(answer == steps[0] for answer in steps):
            return "every prompt gets the same answer"
    tops = [[*step["top"].values()] for answer in steps for step in answer]
    if all(len(top) > 2 and len(set(top)) == 1 for top in tops):
        return "all tokens are equally likely"
    loops = {_loop(answer) for answer in answers}
    if len(answers) >= _LEAST_PROMPTS and len(loops) == 1 and all(loops):
        return "every answer ends by repeating the same tokens"
    return None


def _loop(answer: RequestEvent) -> frozenset[str]:
    return loop_in(steps_of(answer), answer.fields.get("text"))
