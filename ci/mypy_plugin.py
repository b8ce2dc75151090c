"""Makes mypy reject `fields.get("key")` if the TypedDict has no such key.

mypy allows it, and a misspelt key would read as a field that is absent, which can be a pass.
"""

from collections.abc import Callable
from functools import partial

from mypy.nodes import StrExpr
from mypy.plugin import MethodContext, Plugin
from mypy.plugins.default import DefaultPlugin
from mypy.types import Type, TypedDictType

Hook = Callable[[MethodContext], Type]


class KnownKeys(Plugin):
    def get_method_hook(self, fullname: str) -> Hook | None:
        if fullname == "typing.Mapping.get":
            return partial(_check_key, DefaultPlugin(self.options).get_method_hook(fullname))
        return None


def _check_key(default: Hook | None, call: MethodContext) -> Type:
    match call.type, call.args:
        case TypedDictType(items=known), [[StrExpr(value=key)], *_] if key not in known:
            call.api.fail(f'This TypedDict has no key "{key}"', call.context)
    return default(call) if default else call.default_return_type


def plugin(_version: str) -> type[Plugin]:
    return KnownKeys
