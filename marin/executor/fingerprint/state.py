"""An object's state, by one general protocol: what `copy` and `pickle` would need to make the object again.

`values` describes the common types by their content, which is steadier from one release of Python to the next. This
module supplies whatever such a description leaves out, and all there is to any other object.
"""

import ast
import collections
import copyreg
import datetime
import dis
import functools
import gc
import inspect
import os
import random
import sys
import threading
import types
import typing
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from marin.executor.config.annotations import fields_of, is_record
from marin.executor.config.encoding import constructed_attributes
from marin.executor.fingerprint.modules import is_native, is_user_class, sources_with
from marin.executor.fingerprint.syntax import chain_of
from marin.executor.fingerprint.touches import altered_attributes, altered_values, reads_outside, run_of, words

SCALARS = (type(None), bool, int, float, complex, str, bytes)

# Attributes that say where an object came from, and not how it behaves.
_BOOKKEEPING = frozenset(
    {"__annotations__", "__dict__", "__doc__", "__module__", "__name__", "__orig_class__", "__qualname__"}
    | {"__pydantic_fields_set__", "__signature__", "__type_params__", "__weakref__"}
)
# Built-in types whose instances hold nothing but attributes.
_ONLY_ATTRIBUTES = (object, types.SimpleNamespace, threading.local, typing.Generic)


def state_of(value: Any) -> Any:
    """All that makes an object what it is, as further objects. Raises if the object cannot tell."""
    if callable(value) and (isinstance(value, types.FunctionType) or hasattr(value, "__wrapped__")):
        return [maker_of(value), getattr(getattr(value, "__code__", None), "co_qualname", None), held_by(value)]
    kind = type(value)
    # A library's own instance, such as the generator behind `random.random`, counts by name like its functions.
    home = {} if is_user_class(kind) else getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if name := next((name for name, member in home.items() if member is value), None):
        return [kind, name]
    try:
        with warnings.catch_warnings(action="ignore"):
            reduced = copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(4))(value)
    except Exception:
        if native_base(kind):
            raise
        return [kind, attributes_of(value)]
    return (
        [kind, reduced]
        if isinstance(reduced, str)
        else [kind, *reduced[1:3], *(list(each or ()) for each in reduced[3:5]), reduced[0]]
    )


def rewinder(value: Any) -> Callable[[], None] | None:
    """For a random generator of the user's, a function that puts it back into the state that it has now."""
    if isinstance(value, random.Random):
        is_users = not isinstance(value, random.SystemRandom) and value is not vars(random)["_inst"]
        return functools.partial(value.setstate, value.getstate()) if is_users else None
    if type(value).__module__ == "numpy.random._generator":
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if (
        type(value).__module__ == "numpy.random.mtrand"
        and value is not vars(sys.modules[type(value).__module__])["_rand"]
    ):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    return None


def held_by(function: Any) -> list:
    """The values that a library's function or wrapper has been given."""
    held = [getattr(function, "__wrapped__", None)]
    if isinstance(registry := getattr(function, "registry", None), Mapping):  # of `functools.singledispatch`
        held.append(dict(registry))
    if not isinstance(function, types.FunctionType):
        return held if native_base(type(function)) else [*held, *attributes_of(function).values()]
    if maker_of(function) in sys.stdlib_module_names:  # these differ between Python versions, and hold no settings
        return held
    if "<locals>" in function.__code__.co_qualname:
        held += [function.__defaults__, function.__kwdefaults__]
    return held + [cell_value(cell) for cell in function.__closure__ or ()]


def cached_results(function: Any) -> list:
    """What a `functools.cache` holds. It shows that only to the garbage collector."""
    if not isinstance(function, functools._lru_cache_wrapper) or not function.cache_info().currsize:
        return []
    held = [each for each in gc.get_referents(function) if not isinstance(each, type)]
    # An unbounded cache starts with its table, and a bounded one with each of its keys and results.
    return held[: 2 * function.cache_info().currsize if function.cache_info().maxsize else 1]


def inner_state(value: Any) -> list:
    """What is left out of an object's description on purpose: its cached properties, a library mapping's workings."""
    kind, attributes = type(value), getattr(value, "__dict__", {})
    if not is_user_class(kind):
        return list(attributes.values()) if isinstance(value, Mapping) and value is not os.environ else []
    return [attributes[name] for name in attributes if isinstance(getattr(kind, name, None), functools.cached_property)]


def is_result_altered(function: Any) -> bool:
    """Whether the user's code changes what a function returns, which makes a cached one a place to keep settings."""
    name = function.__name__
    return any(name in altered_values(ast.walk(source.tree)) for source in sources_with(name))


def maker_of(function: Any) -> str:
    """The package in which a function was written, whatever name it has taken on."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that the enclosing function has not assigned yet
        return None


def native_base(kind: type) -> type | None:
    """The nearest base that is written in C and so keeps state outside the attributes, as `dict` and `Random` do."""
    return next((base for base in kind.__mro__ if is_native(base) and base not in _ONLY_ATTRIBUTES), None)


def attributes_of(instance: Any, owners: Collection[type] | None = None) -> dict[str, Any]:
    """An object's attributes, sorted and without cached properties.

    `owners` limits the classes whose slots are read.
    """
    kind: type = type(instance)
    slots = [name for base in (kind.__mro__ if owners is None else owners) for name in _slots_of(base)]
    found = {
        name: getattr(instance, name, None)
        for name in sorted({*getattr(instance, "__dict__", ()), *slots} - _BOOKKEEPING)
        if not isinstance(getattr(kind, name, None), functools.cached_property) or not is_only_derived(kind, name)
    }
    # A special attribute is state if it holds something that no other does, as pydantic's extra fields do.
    shown = {id(value) for name, value in found.items() if not name.startswith("__")}
    return {
        name: value
        for name, value in found.items()
        if not name.startswith("__") or not (id(value) in shown or is_blank(value))
    }


@functools.lru_cache(maxsize=1024)
def _slots_of(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if inspect.ismemberdescriptor(member)]


def is_blank(value: Any) -> bool:
    return value is None or type(value) is object or (type(value) in (dict, list, tuple, set, frozenset) and not value)


def beyond_content(value: Any) -> dict[str, Any]:
    """What a container, a string or a path holds besides its content: a subclass's attributes, a deque's limit."""
    kind = type(value)
    if kind in (dict, list, tuple, set, frozenset):
        return {}
    own = [base for base in kind.__mro__ if is_user_class(base)]
    extra = {
        name: held
        for name, held in attributes_of(value, own).items()
        if (not _stores_content(value, held) if own else _is_setting(kind, name, held))
    }
    if isinstance(value, collections.deque) and value.maxlen is not None:
        extra["maxlen"] = value.maxlen
    return extra


def _is_setting(kind: Any, name: str, held: Any) -> bool:
    """Whether an attribute of a library's container was given to it, and is not part of how it works."""
    if kind in (collections.OrderedDict, collections.Counter):  # they have none of their own
        return True
    parameters = inspect.signature(kind.__init__).parameters
    is_default = name in parameters and held is parameters[name].default
    return type(held) in SCALARS and not name.startswith("_") and not is_default


def _stores_content(container: Any, held: Any) -> bool:
    """Whether an attribute is just where a container keeps its items, as `UserDict.data` is."""
    if type(held) not in (dict, list, tuple, set, frozenset) or not isinstance(container, Collection):
        return False
    if isinstance(container, Mapping):
        return (
            isinstance(held, dict)
            and list(held) == list(container)
            and all(held[key] is container[key] for key in held)
        )
    return not isinstance(held, dict) and list(map(id, held)) == list(map(id, container))


def beyond_encoding(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """What reaches a step with a value in its config, although the config's encoding does not show it.

    The second part is what a dataclass's own code has derived from its fields, which that code accounts for.
    """
    if not is_record(value):
        # A date's encoding has its offset, which does not tell when the clocks change.
        zone = value.tzinfo if isinstance(value, datetime.datetime | datetime.time) else None
        more = {
            "default_factory": getattr(value, "default_factory", None),
            "time zone": getattr(zone, "key", None) or getattr(zone, "zone", None),  # of zoneinfo, or of pytz
        }
        return beyond_content(value) | {name: held for name, held in more.items() if held}, {}
    kind: type = type(value)
    declared = {field.name for field in fields_of(kind)} | {name for name, _ in constructed_attributes(value)}
    extra = {name: held for name, held in attributes_of(value).items() if name not in declared}
    if native_base(kind) not in (None, tuple):
        extra["content"] = state_of(value)
    derived = {name: extra.pop(name) for name in sorted(_derived_names(kind) & extra.keys())}
    return extra, derived


@functools.lru_cache(maxsize=1024)
def is_only_derived(kind: type, attribute: str) -> bool:
    """Whether a class works an attribute out by itself: no other code sets it, and no argument or file goes into it."""
    class_names = {base.__name__ for base in kind.__mro__}
    for source in sources_with(attribute):
        members = (member for name in class_names for each in source.classes.get(name, ()) for member in each.body)
        methods = [each for each in members if isinstance(each, ast.FunctionDef)]
        inside = {owner for method in methods for owner, _ in altered_attributes(method)}
        for method in (each for each in methods if attribute in {name for _, name in altered_attributes(each)}):
            arguments = [node for node in ast.walk(method.args) if isinstance(node, ast.arg)]
            if len(arguments) > 1 or reads_outside(words(ast.walk(method))) or _switches(method, attribute):
                return False
        on_import = [node for statement in source.script_body for node in run_of(statement).nodes]
        if attribute in altered_values(on_import):
            return False
        owners = (owner for owner, name in altered_attributes(source.tree) if name == attribute)
        if any(owner not in inside and chain_of(owner) != ("self",) for owner in owners):
            return False
    return True


def _switches(method: ast.FunctionDef, attribute: str) -> bool:
    """Whether a method such as `def strict(self): self.level = 2` leaves a trace of having been called."""
    assignments = (node for node in ast.walk(method) if isinstance(node, ast.Assign))
    values = (each.value for each in assignments if getattr(each.targets[0], "attr", None) == attribute)
    is_set = any(isinstance(value, ast.Constant) and value.value is not None for value in values)
    return is_set and not method.name.startswith("_")


@functools.lru_cache(maxsize=1024)
def _derived_names(kind: type) -> set[str]:
    """The attributes that a class works out from its fields, in `__post_init__` or another method with no argument."""
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    names = set()
    for function in (getattr(member, "fget", member) for member in members):
        if isinstance(function, types.FunctionType) and len(inspect.signature(function).parameters) == 1:
            code = function.__code__
            names |= {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
            if {"setattr", "__setattr__", "__dict__"} & set(code.co_names):
                names |= {constant for constant in code.co_consts if isinstance(constant, str)}
    return names
