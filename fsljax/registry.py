"""Named components, each with its config fields. Built-in components and plugins register in the same way."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from fsljax import plugins
from fsljax.errors import UserError
from fsljax.fields import Field, Fields

T = TypeVar("T")


class Entry(NamedTuple, Generic[T]):
    component: T
    fields: Fields
    plugin: str  # the module that registered it; empty for a built-in component


class Registry(Mapping[str, T]):
    """A mapping from names to components. Installed plugins are imported when a built-in one does not suffice."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.entries: dict[str, Entry[T]] = {}

    def register(self, name: str, component: T, fields: Mapping[str, Field] | None = None) -> None:
        """Add a component on behalf of the caller of `register_KIND`. It may replace a plugin's, as notebooks need."""
        module = inspect.currentframe().f_back.f_back.f_globals["__name__"]  # type: ignore[union-attr]
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise UserError(f"The name of a {self.kind} must consist of letters, digits, _ and -, not {name!r}.")
        if name in self.entries and not self.entries[name].plugin:
            raise UserError(f"{name!r} is a built-in {self.kind}. Register yours under another name.")
        for key, field in (fields or {}).items():
            if not isinstance(field, Field):
                raise UserError(f"fields[{key!r}] must be a fsljax.Field, such as Field({field!r}).")
        plugin = "" if module.startswith("fsljax.") else module
        self.entries[name] = Entry(component, dict(fields or {}), plugin)

    def get_entry(self, name: str) -> Entry[T]:
        if name not in self.entries:
            plugins.load_entry_points()
        return self.entries[name]

    def find_name(self, predicate: Callable[[T], bool]) -> str | None:
        """Return the name of the first loaded component that satisfies `predicate`."""
        return next((name for name, entry in self.entries.items() if predicate(entry.component)), None)

    def get_attributes(self, name: str, config: Any) -> dict[str, Any]:
        """Return the values in `config` of a component's fields, by the last part of their keys."""
        return {key.rpartition(".")[2]: config[key] for key in self.get_entry(name).fields}

    def __getitem__(self, name: str) -> T:
        return self.get_entry(name).component

    def __iter__(self) -> Iterator[str]:
        plugins.load_entry_points()
        return iter(list(self.entries))

    def __len__(self) -> int:
        plugins.load_entry_points()
        return len(self.entries)
