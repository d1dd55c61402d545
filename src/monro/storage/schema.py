"""Explicit stored names, so that renaming a class or an attribute never changes a file format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from typing import Any, Generic, TypeAlias, TypeVar

from monro.frozen import frozen_dataclass

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

# The values of a decoded JSON object have no static type until a constructor has validated them.
JsonObject: TypeAlias = dict[str, Any]


def map_fields(*unchanged: str, **renamed: str) -> dict[str, str]:
    """Return a stored key -> attribute mapping: `unchanged` keys name their attribute, `renamed` is key=attribute."""
    return {key: key for key in unchanged} | renamed


@frozen_dataclass
class Schema(Generic[T_co]):
    """The stored form of one class.

    Attributes
    ----------
    cls
        The class. Its constructor takes the attributes of `fields` as keywords.
    tag
        The name under which the class is stored.
    fields
        Stored key -> attribute name, in stored order.
    version
        The format version that `extract_fields` writes.
    migrations
        Version n -> function that converts the stored fields of version n to version n + 1.
    """

    cls: type[T_co]
    tag: str
    fields: Mapping[str, str]
    version: int = 1
    migrations: Mapping[int, Callable[[JsonObject], JsonObject]] = field(default_factory=dict)

    def extract_fields(self, instance: object) -> JsonObject:
        """Return the attributes of `instance` under their stored keys."""
        return {key: getattr(instance, attribute) for key, attribute in self.fields.items()}

    def build_instance(self, stored: Mapping[str, object], version: int | None = None) -> T_co:
        """Return an instance from `stored` fields of format `version` (default: current).

        Raises KeyError for a stored key that the schema does not have.
        """
        migrated = dict(stored)
        for source_version in range(self.version if version is None else version, self.version):
            migrated = self.migrations[source_version](migrated)
        return self.cls(**{self.fields[key]: value for key, value in migrated.items()})


class SchemaRegistry(Generic[T]):
    """The closed set of classes that a file may contain. Loading constructs no other class."""

    def __init__(self, schemas: Iterable[Schema[T]]) -> None:
        self.by_tag = {schema.tag: schema for schema in schemas}
        self.by_class = {schema.cls: schema for schema in self.by_tag.values()}
