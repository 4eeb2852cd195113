"""The account of a record's fields. A parser takes those that it uses, and what is left is named to the user."""

from collections.abc import Container, Iterator
from typing import Any

from treadle.data.read.decoding import Malformed
from treadle.data.read.names import Columns, Naming, folded
from treadle.data.read.values import Fields, holds_something


class Account:
    """One object of a record: the record itself, a message, a tool call."""

    __slots__ = ("columns", "found", "inner", "naming", "prefix", "remarks", "rest")

    def __init__(self, values: Fields, naming: Naming, columns: Columns, prefix: str = "") -> None:
        self.rest = dict(values)
        """By column, what has not been taken."""
        self.found = columns.find(tuple(values))
        self.columns = columns
        self.naming = naming
        self.prefix = prefix
        self.inner: list[Account] = []
        self.remarks: list[str] = []
        """What the user should know about how the record was read."""

    def __contains__(self, field: str) -> bool:
        return field in self.found

    def column(self, field: str) -> str:
        """The field's name in the file."""
        return self.found[field][0]

    def peek(self, field: str) -> Any:
        """The field's value, which stays in the account. None if it is absent or taken."""
        return self.rest.get(self.found[field][0]) if field in self.found else None

    def take(self, field: str) -> Any:
        """The field's value under its preferred name. Under its other names it stays in the account."""
        columns = self.found.get(field)
        if columns is None:
            return None
        if len(columns) > 1 and folded(columns[0]) == folded(columns[1]):
            raise Malformed(f"two fields are named {columns[0].strip()!r} and {columns[1].strip()!r}. Rename one")
        return self.rest.pop(columns[0], None)

    def left(self, field: str) -> Fields:
        """By column, what the field still holds under any of its names."""
        if field not in self.found:
            return {}
        return {column: self.rest[column] for column in self.found[field] if holds_something(self.rest.get(column))}

    def take_all(self, field: str) -> Fields:
        """The same, taken."""
        values = self.left(field)
        for column in values:
            del self.rest[column]
        return values

    def refuse(self, field: str, reason: str) -> None:
        """For a field that would change what is trained, and cannot be used."""
        for column in self.left(field):
            raise self.refusal(column, reason)

    def refusal(self, column: str, reason: str) -> Malformed:
        name = self.prefix + column
        return Malformed(f"{name!r} {reason}. To do without that field, give --columns ignore={column.strip()}")

    def within(self, name: str, values: Fields, columns: Columns | None = None) -> "Account":
        """Opens the account of an object that was taken from the column `name`."""
        if None in values.values():
            values = {key: value for key, value in values.items() if value is not None}
        account = Account(values, self.naming, columns or self.naming.inner, f"{self.prefix}{name}.")
        self.inner.append(account)
        return account

    def unused(self, known: Container[str]) -> Iterator[str]:
        """The name of each field that holds something and was not taken, such as messages.rating, unless `known`."""
        for column, value in self.rest.items():
            if self.prefix + column not in known and holds_something(value):
                yield self.prefix + column
        for account in self.inner:
            if account.rest or account.inner:
                yield from account.unused(known)
