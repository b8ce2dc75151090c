"""Validating the fields of a manifest that record/format.py marks, so that damage shows early."""

from collections.abc import Sequence
from functools import cache
from types import GenericAlias
from typing import Any, NotRequired, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import BaseModel, Field, create_model

from harness.record.format import Manifest, Validation

_OF_A_LAUNCH = ("runtime", "mode", "model")  # these come with `target`


def check_manifest(manifest: Manifest) -> None:
    _model_of(Manifest, _OF_A_LAUNCH if "target" in manifest else ()).model_validate(manifest)


@cache
def _model_of(section: Any, also_required: tuple[str, ...] = ()) -> type[BaseModel]:
    """A pydantic model with only the marked fields of a TypedDict."""
    fields: dict[str, Any] = {}
    for name, hint in get_type_hints(section, include_extras=True).items():
        is_optional = get_origin(hint) is NotRequired
        match get_args(get_args(hint)[0] if is_optional else hint):
            case (inner, Validation(is_strict, least, most)):
                default = None if is_optional and name not in also_required else ...
                limits = Field(default, strict=is_strict or None, ge=least, le=most)
                fields[name] = (_type_for_pydantic(inner), limits)
    return create_model(section.__name__, **fields)


def _type_for_pydantic(hint: Any) -> Any:
    if get_origin(hint) is Sequence:
        return GenericAlias(list, _type_for_pydantic(get_args(hint)[0]))
    if is_typeddict(hint):
        return _model_of(hint) if _model_of(hint).model_fields else dict[str, Any]
    return hint
