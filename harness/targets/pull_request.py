"""`pr:N`: a pull request's diff from GitHub, and the commit whose build it is laid over."""

import http.client
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from functools import cache
from typing import Annotated, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from harness.core.errors import MachineError, UnavailableError, UsageError
from harness.core.target_spec import Spec, SpecForm, parse_spec
from harness.core.text import counted, duration, progress
from harness.scenario.settings import Settings
from harness.targets import wheels
from harness.targets.patch import Patch, checked_patch
from harness.targets.pins import Pins

_T = TypeVar("_T")
_TOKENS = ("GH_TOKEN", "GITHUB_TOKEN")


_FURTHEST_BACK = 20


class _Commit(BaseModel):
    """A commit, as GitHub's API gives it."""

    sha: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]


class _Branch(_Commit):
    """The branch that a pull request is to be merged into."""

    ref: str


class _Pull(BaseModel):
    """The fields that are needed of GitHub's answer for a pull request."""

    state: str
    base: _Branch
    head: _Commit


class _Comparison(BaseModel):
    """The fields that are needed of GitHub's comparison of two commits."""

    merge_base_commit: _Commit


@dataclass(frozen=True)
class PullRequest:
    """A pull request as a patch, and the built commit to apply it to."""

    base: Spec
    patch: Patch


def base_of(spec: str, device: str, settings: Settings) -> str | None:
    """Returns the `--vllm` value that a `pr:N` is applied to, or None for any other target."""
    parsed = parse_spec(spec, is_here=False)
    if parsed.form is not SpecForm.PULL_REQUEST:
        return None
    return str(pull_request(parsed, device, settings).base)


def pull_request(spec: Spec, device: str, settings: Settings) -> PullRequest:
    head = Pins(settings).agree(str(spec), lambda: _pull(address(), spec).head.sha)
    return _look_up(address(), spec, head, device, settings.wheel_index)


@cache  # a push must not part a run from its base
def _pull(_address: str, spec: Spec) -> _Pull:
    try:
        return get_json(f"pulls/{spec.value}", _Pull)
    except UnavailableError as error:
        raise UsageError(f"--vllm {spec}: there is no such pull request ({error})") from None


@cache
def _look_up(api: str, spec: Spec, head: str, device: str, wheel_index: str) -> PullRequest:
    pull = _pull(api, spec)
    # `base.sha` lags behind the branch, but the branch may come to contain a closed request.
    tip = quote(pull.base.ref) if pull.state == "open" else pull.base.sha
    # By its hash, a fork's commit is in vLLM's repository too, even once the fork is gone.
    start = get_json(f"compare/{tip}...{head}?per_page=1", _Comparison).merge_base_commit.sha
    diff = get(f"compare/{start}...{head}", "application/vnd.github.diff")
    patch = checked_patch(str(spec), f"{spec} ({start[:10]}..{head[:10]})", diff)
    return PullRequest(_nearest_build(spec, start, device, wheel_index), patch)


def _nearest_build(spec: Spec, start: str, device: str, wheel_index: str) -> Spec:
    """Returns the newest commit at or before `start` that has a wheel."""

    def is_built(commit: str) -> bool:
        index = wheels.index_of(Spec(SpecForm.COMMIT, commit), device, wheel_index)
        try:
            wheels.require_reachable(f"{index}/vllm/")
        except MachineError as error:  # with the index out of reach, an image may still do
            return not isinstance(error, UnavailableError)
        return True

    if is_built(start):
        return Spec(SpecForm.COMMIT, start)
    history = get_json(f"commits?sha={start}&per_page={_FURTHEST_BACK + 1}", list[_Commit])
    for distance, commit in enumerate(history[1:], 1):
        if is_built(commit.sha):
            progress(
                f"{spec} starts from {start[:10]}, which has no build, so it is laid over "
                f"{commit.sha[:10]}, {counted(distance, 'commit')} earlier"
            )
            return Spec(SpecForm.COMMIT, commit.sha)
    raise UnavailableError(
        f"{spec} starts from {start[:10]}, and neither that nor the {_FURTHEST_BACK} commits "
        f"before it have a build for {device}; save its diff, and give that to --patch"
    )


def address() -> str:
    """Returns the URL of vLLM's repository in GitHub's REST API."""
    chosen = os.environ.get("VLLM_HARNESS_GITHUB_API")
    return (chosen or "https://api.github.com/repos/vllm-project/vllm").rstrip("/")


def get_json(path: str, shape: type[_T]) -> _T:
    try:
        return TypeAdapter(shape).validate_json(get(path, "application/vnd.github+json"))
    except ValidationError:
        raise MachineError(f"{address()}/{path} does not answer as GitHub does") from None


def get(path: str, media: str) -> bytes:
    url = f"{address()}/{path}"
    variable = next((name for name in _TOKENS if os.environ.get(name, "").strip()), None)
    try:
        request = urllib.request.Request(url, headers={"Accept": media})
        if variable:
            token = "".join(os.environ[variable].split())
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=60) as response:
            return bytes(response.read())
    except urllib.error.HTTPError as error:
        with error:
            raise _refusal(error, url, variable) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MachineError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from error


def _refusal(error: urllib.error.HTTPError, url: str, variable: str | None) -> MachineError:
    after, reset = (error.headers.get(name, "") for name in ("retry-after", "x-ratelimit-reset"))
    is_spent = error.headers.get("x-ratelimit-remaining") == "0"
    is_limited = is_spent or after or error.code == 429 or b"rate limit" in error.read(4096)
    if error.code in (403, 429) and is_limited:
        wait = int(reset) - time.time() if is_spent and reset.isdigit() else 60
        wait = int(after) if after.isdigit() else max(1, wait)
        fix = "" if variable else ", or set GITHUB_TOKEN for a higher one"
        return MachineError(f"GitHub's rate limit is reached; try again in {duration(wait)}{fix}")
    if error.code == 401 and variable:
        return MachineError(f"GitHub does not accept the token in {variable}")
    if error.code == 404:
        return UnavailableError(f"GitHub has nothing at {url}")
    if error.code in (406, 422):
        return MachineError(f"GitHub finds {url} too large; check it out, and name that as --patch")
    return MachineError(f"GitHub answers {error.code} {error.reason} for {url}")
