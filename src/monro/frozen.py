"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles up to six methods from source text at every import, which no .pyc file holds. For
monro's classes that would take a sixth of a small fit's process.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform, overload

ClassT = TypeVar("ClassT", bound=type)


def _create_init(class_fields: tuple[Field[Any], ...], has_post_init: bool) -> Callable[..., None]:
    names = tuple(f.name for f in class_fields)
    name_set = frozenset(names)
    defaults = {f.name: f.default for f in class_fields if f.default is not MISSING}
    factories = [(f.name, f.default_factory) for f in class_fields if f.default_factory is not MISSING]

    def initialise_fields(self: Any, /, *arguments: object, **keywords: object) -> None:
        values = defaults | keywords
        is_valid = name_set.issuperset(keywords)
        if arguments:
            values.update(zip(names, arguments))  # noqa: B905  # The keyword would double the time.
            is_valid &= len(arguments) <= len(names) and keywords.keys().isdisjoint(names[: len(arguments)])
        for name, create_default in factories:
            if name not in values:
                values[name] = create_default()
        if not is_valid or len(values) != len(names):
            received = f"{len(arguments)} positional arguments and the keywords {list(keywords)}"
            raise TypeError(f"{type(self).__name__} has the fields {list(names)}, but received {received}.")
        object.__setattr__(self, "__dict__", values)
        if has_post_init:
            self.__post_init__()

    return initialise_fields


def _create_comparisons(names: list[str]) -> dict[str, Callable[..., object]]:
    get_values: Callable[[object], object] = (
        attrgetter(*names) if len(names) > 1 else lambda self: tuple(getattr(self, name) for name in names)
    )

    def compare_fields(self: object, other: object) -> object:
        return get_values(self) == get_values(other) if type(other) is type(self) else NotImplemented

    return {"__eq__": compare_fields, "__hash__": lambda self: hash(get_values(self))}


def _format_fields(self: Any) -> str:
    items = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if f.repr)
    return f"{type(self).__qualname__}({', '.join(items)})"


def _reject_assignment(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"{type(self).__name__} is frozen, so {name!r} cannot be changed.")


@overload
def frozen_dataclass(cls: ClassT, /) -> ClassT: ...
@overload
def frozen_dataclass(*, eq: bool) -> Callable[[ClassT], ClassT]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen_dataclass(cls: Any = None, /, *, eq: bool = True) -> Any:
    """Act as `dataclass(frozen=True, eq=eq)`, with closures as methods. Every field must be a positional parameter.

    It is for internal classes. A public one needs `dataclass`, for its signature and for subclasses.
    """
    if cls is None:
        return partial(frozen_dataclass, eq=eq)
    cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise `dataclass` inspects the signature.
    class_fields = fields(dataclass(cls, init=False, repr=False, eq=False))
    if any(f.kw_only or not f.init or f.hash is not None for f in class_fields):
        raise TypeError(f"A field of {cls.__name__} has kw_only, init or hash, which need `dataclass`.")
    methods = {
        "__init__": _create_init(class_fields, hasattr(cls, "__post_init__")),
        "__repr__": _format_fields,
        "__setattr__": _reject_assignment,
        "__delattr__": _reject_assignment,
        **(_create_comparisons([f.name for f in class_fields if f.compare]) if eq else {}),
    }
    for name, method in methods.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return cls
