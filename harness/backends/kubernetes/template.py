"""The user's pod template, which says all that is particular to their cluster."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from harness.backends.kubernetes.kubectl import Object
from harness.core.errors import UsageError
from harness.core.recording.secrets import secrets_in, without_tokens
from harness.core.text import read_text

CONTAINER = "vllm"

_MOST_VALUES = 20_000  # aliases can make a small file endless
_STARTED_BY_US = "the harness starts vLLM itself"
_NOT_IN_THE_CONTAINER = {
    "image": "--vllm names it",
    **dict.fromkeys(("command", "args"), _STARTED_BY_US),
    **dict.fromkeys(("livenessProbe", "readinessProbe", "startupProbe"), _STARTED_BY_US),
}
_NOT_IN_THE_POD = {
    "restartPolicy": "a pod that has ended is an error",
    "activeDeadlineSeconds": "the Job has the deadline",
}
_OF_ONE_POD = ("emptyDir", "ephemeral", "hostPath")
_ROOTS_CACHE = "/root/.cache/huggingface/hub"


class _Part(BaseModel):
    """Has the fields that the harness reads or adds to. The API server checks the others."""

    model_config = ConfigDict(extra="allow", strict=True)


class _Named(_Part):
    name: str


class _Variable(_Named):
    value: str = ""


class _Mount(_Named):
    mountPath: str
    subPath: str = ""


class _Resources(_Part):
    requests: dict[str, str | int | float] = {}
    limits: dict[str, str | int | float] = {}


class _Capabilities(_Part):
    add: list[str] = []


class _Security(_Part):
    capabilities: _Capabilities = _Capabilities()


class _Container(_Part):
    name: str = CONTAINER
    env: list[_Variable] = []
    volumeMounts: list[_Mount] = []
    resources: _Resources = _Resources()
    securityContext: _Security = _Security()


class _Spec(_Part):
    containers: list[_Container] = []
    initContainers: list[_Container] = []
    volumes: list[_Named] = []
    tolerations: list[_Part] = []
    affinity: dict[str, dict[str, Any]] = {}


class _Metadata(_Part):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Template(_Part):
    model_config = ConfigDict(extra="forbid")

    apiVersion: str = "v1"
    kind: Annotated[str, Field(pattern="^Pod$")] = "Pod"
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()


def read_template(file: Path | None, gpu_resource: str) -> Object:
    """Returns a pod's `metadata` and `spec`, whose first container is vLLM's."""
    try:
        document = (
            YAML(typ="safe").load(read_text(file, "pod template", 1)) if file else {"spec": {}}
        )
        _require_small(document)
        template = _Template.model_validate(json.loads(json.dumps(document, default=str)))
        return _checked(template.model_dump(exclude_unset=True), gpu_resource)
    except ValidationError as error:
        first = error.errors()[0]
        if len(first["loc"]) < 2:
            raise UsageError(f"{file}: a pod template is a Pod's `metadata` and `spec`") from None
        raise UsageError(f"{file}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except YAMLError as error:
        # Without the line's text, which could hold a secret.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        cause = str(getattr(error, "problem", None) or "a character is not allowed")
        cause = without_tokens(cause.partition(" with value ")[0])
        raise UsageError(f"{file}:{line}: not valid YAML: {cause}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from None


def _require_small(document: object) -> None:
    values = [document]
    for value in values:
        if len(values) > _MOST_VALUES:
            raise ValueError(f"a pod template has at most {_MOST_VALUES:,} values")
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value


def _checked(template: Object, gpu_resource: str) -> Object:
    metadata, spec = template.get("metadata", {}), template.get("spec", {})
    containers = spec.get("containers") or [{}]
    named = [one for one in containers if one.get("name", CONTAINER) == CONTAINER]
    if not named and len(containers) > 1:
        raise ValueError(f"of several containers, the one for vLLM must be named {CONTAINER}")
    own = (named or containers)[0]
    for part, refused in ((own, _NOT_IN_THE_CONTAINER), (spec, _NOT_IN_THE_POD)):
        for key in refused.keys() & part.keys():
            raise ValueError(f"remove `{key}`, since {refused[key]}")
    if any(gpu_resource in own.get("resources", {}).get(key, {}) for key in ("requests", "limits")):
        raise ValueError(f"remove `{gpu_resource}`, since the scenario decides a pod's GPUs")
    for container in (*containers, *spec.get("initContainers", ())):
        for variable in container.get("env", ()):
            if secrets_in({variable["name"]: variable.get("value", "")}):
                cause = "is a secret, and would stand in the pod's spec"
                raise ValueError(f"{variable['name']} {cause}; use valueFrom.secretKeyRef")
    others = [one for one in containers if one is not own]
    return {
        "metadata": {key: metadata.get(key, {}) for key in ("labels", "annotations")},
        "spec": spec | {"containers": [own | {"name": CONTAINER}, *others]},
    }


def variables_of(template: Object) -> Object:
    """Returns the `env` and `envFrom` of vLLM's container, which only refer to any secret."""
    container = template["spec"]["containers"][0]
    return {key: container[key] for key in ("env", "envFrom") if container.get(key)}


def mount_with(template: Object, path: str) -> Object | None:
    """Returns the innermost of the template's mounts that holds this path."""
    mounts: list[Object] = template["spec"]["containers"][0].get("volumeMounts", [])
    holding = [one for one in mounts if PurePosixPath(path).is_relative_to(one["mountPath"])]
    return max(holding, key=lambda one: len(one["mountPath"]), default=None)


def shares_hub_cache(template: Object) -> bool:
    """Whether a model that one pod fetches is there for the pods of any other machine."""
    env = {
        one["name"]: one.get("value") for one in template["spec"]["containers"][0].get("env", ())
    }
    home = env.get("HF_HOME")
    mount = mount_with(
        template, env.get("HF_HUB_CACHE") or (f"{home}/hub" if home else _ROOTS_CACHE)
    )
    return any(
        mount and volume["name"] == mount["name"] and volume.keys().isdisjoint(_OF_ONE_POD)
        for volume in template["spec"].get("volumes", ())
    )
