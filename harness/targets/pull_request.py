"""`pr:N`: a pull request's diff, and the commit whose build it is laid over."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated
from urllib.parse import quote

from pydantic import BaseModel, Field

from harness.errors import MachineError, UnavailableError, UsageError
from harness.settings import Settings
from harness.target_spec import Form, Spec, parse_spec
from harness.targets import github, wheels
from harness.targets.patch import Patch, checked_patch
from harness.text import counted, progress

_FURTHEST_BACK = 20


class _Commit(BaseModel):
    sha: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]


class _Branch(_Commit):
    ref: str


class _Pull(BaseModel):
    state: str
    base: _Branch
    head: _Commit


class _Comparison(BaseModel):
    merge_base_commit: _Commit


@dataclass(frozen=True)
class PullRequest:
    base: Spec
    patch: Patch


def base_of(spec: str, device: str, settings: Settings) -> str | None:
    """The `--vllm` value of what a `pr:N` is laid over, and None for any other target."""
    parsed = parse_spec(spec)
    if parsed.form is not Form.PULL_REQUEST:
        return None
    return str(pull_request(parsed, device, settings).base)


def pull_request(spec: Spec, device: str, settings: Settings) -> PullRequest:
    return _look_up(github.address(), spec, device, settings.wheel_index)


@cache  # a push must not part a run from its base
def _look_up(_address: str, spec: Spec, device: str, wheel_index: str) -> PullRequest:
    try:
        pull = github.get_json(f"pulls/{spec.value}", _Pull)
    except UnavailableError as error:
        raise UsageError(f"--vllm {spec}: there is no such pull request ({error})") from None
    # `base.sha` lags behind the branch, but the branch may come to contain a closed request.
    tip = quote(pull.base.ref) if pull.state == "open" else pull.base.sha
    # By its hash, a fork's commit is in vLLM's repository too, even once the fork is gone.
    head = pull.head.sha
    start = github.get_json(f"compare/{tip}...{head}?per_page=1", _Comparison).merge_base_commit.sha
    diff = github.get(f"compare/{start}...{head}", "application/vnd.github.diff")
    patch = checked_patch(str(spec), f"{spec} ({start[:10]}..{head[:10]})", diff)
    return PullRequest(_nearest_build(spec, start, device, wheel_index), patch)


def _nearest_build(spec: Spec, start: str, device: str, wheel_index: str) -> Spec:
    def is_built(commit: str) -> bool:
        index = wheels.index_of(Spec(Form.COMMIT, commit), device, wheel_index)
        try:
            wheels.require_reachable(f"{index}/vllm/")
        except MachineError as error:  # with the index out of reach, an image may still do
            return not isinstance(error, UnavailableError)
        return True

    if is_built(start):
        return Spec(Form.COMMIT, start)
    history = github.get_json(f"commits?sha={start}&per_page={_FURTHEST_BACK + 1}", list[_Commit])
    for distance, commit in enumerate(history[1:], 1):
        if is_built(commit.sha):
            progress(
                f"{spec} starts from {start[:10]}, which has no build, so it is laid over "
                f"{commit.sha[:10]}, {counted(distance, 'commit')} earlier"
            )
            return Spec(Form.COMMIT, commit.sha)
    raise UnavailableError(
        f"{spec} starts from {start[:10]}, and neither that nor the {_FURTHEST_BACK} commits "
        f"before it have a build for {device}; save its diff, and give that to --patch"
    )
