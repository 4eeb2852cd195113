"""Running a chat template, which is a program that may come from anywhere.

Jinja's sandbox keeps it from files and from Python. This module also bounds its work and the size of what it makes.
Work is counted in operations and not in seconds, so a template that passes on one machine passes on all.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, cast

import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from treadle.errors import InputError
from treadle.settings import limits

_CHARACTERS_PER_OPERATION = 256
"""Making a long text counts as several operations."""
_MOST_BITS = 2**12
_SIZED = (str, list, tuple, dict, range)
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "to_bytes"}
_FORMATTING = {"format", "format_map"}
_GROWING = _PADDING | _FORMATTING | {"replace", "join"}


class Budget:
    """What one rendering may still spend. It grows with the conversation, which is measured only if need be."""

    def __init__(self, variables: object = None) -> None:
        self.unmeasured = variables
        self.operations = 0
        self.most_operations = limits.TEMPLATE_OPERATIONS
        self.most_characters = limits.TEMPLATE_OUTPUT

    def spend(self, size: int = 0) -> None:
        """For one operation, whose result has this many characters or items."""
        self.operations += 1 + size // _CHARACTERS_PER_OPERATION
        if self.operations > self.most_operations or size > self.most_characters:
            self._grow_or_refuse(size)

    def _grow_or_refuse(self, size: int) -> None:
        if self.unmeasured is not None:
            characters = len(repr(self.unmeasured))
            self.unmeasured = None
            self.most_operations += limits.TEMPLATE_OPERATIONS_PER_CHARACTER * characters
            self.most_characters += limits.TEMPLATE_OUTPUT_PER_CHARACTER * characters
        if size > self.most_characters:
            raise jinja2.TemplateError(f"it writes more than the limit of {self.most_characters:,} characters")
        if self.operations > self.most_operations:
            raise jinja2.TemplateError(f"it does not end within the limit of {self.most_operations:,} operations")


_budget: ContextVar[Budget] = ContextVar("budget")


class Program:
    """A compiled template. `name` begins the messages about it, and `now` is what its strftime_now formats."""

    def __init__(self, source: str, name: str, now: datetime) -> None:
        if len(source) > limits.MOST_TEMPLATE_CHARACTERS:
            raise InputError(
                f"{name} has {len(source):,} characters, and the limit is {limits.MOST_TEMPLATE_CHARACTERS:,}. "
                "Check that it is a template."
            )
        self._source = source
        self._environment = _Environment(now)
        try:
            tree = _Counting().visit(self._environment.parse(source))
            with _spending(Budget()):  # Jinja works out constants while it compiles
                self._template = self._environment.from_string(tree.set_environment(self._environment))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{name}, line {error.lineno}: {error.message} Mend it.") from error
        except (RecursionError, SyntaxError, MemoryError):  # the three ways in which Python's own limits show
            raise InputError(f"{name} has brackets or blocks that are nested too deeply. Simplify it.") from None
        except ValueError as error:  # such as a number of thousands of digits
            raise InputError(f"{name} cannot be read: {error}. Mend it.") from error

    def variables_read(self) -> set[str]:
        with _spending(Budget()):
            return jinja2.meta.find_undeclared_variables(self._environment.parse(self._source))

    def render(self, variables: Mapping[str, Any]) -> str:
        with _spending(Budget(variables)):
            return self._template.render(variables)


@contextmanager
def _spending(budget: Budget) -> Iterator[None]:
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks replies for other trainers. It changes no text, and targets are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Counting(NodeTransformer):
    """Jinja has no hook for loops or for ~, so their values are passed through filters that count."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(cast(nodes.Expr, node.iter), "_counted_loop")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(node, "_counted")


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, now: datetime) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _to_json  # Jinja's own escapes HTML
        self.filters = {name: _counting_filter(name, function) for name, function in self.filters.items()}
        self.filters |= {"_counted_loop": _counted_loop, "_counted": _counted}
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _refuse, "strftime_now": now.strftime}

    def concat(self, pieces: Iterable[str]) -> str:
        """Jinja joins all output with this, that of macros and blocks too."""
        budget = _budget.get()
        kept = []
        size = 0
        for piece in pieces:
            kept.append(piece)
            size += len(piece)
            if size > budget.most_characters:
                budget.spend(size)
        budget.spend(size)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # by far the most common, and it can only double a value
            return _counted(left + right)
        if operator == "%":
            _check_growth("format", (left, right))
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise jinja2.TemplateError(f"it computes a number of more than {_MOST_BITS:,} bits")
        elif isinstance(right, int):  # a text or a list is repeated
            _budget.get().spend(_size(left) * abs(right))
        elif isinstance(left, int):
            _budget.get().spend(abs(left) * _size(right))
        return self.binop_table[operator](left, right)

    def call(__self, __context: Context, __function: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(__function, "__name__", "")
        if name in _GROWING:
            method = getattr(__function, "__wrapped__", __function)  # the sandbox wraps str.format
            _check_growth(name, (getattr(method, "__self__", None), *args, *kwargs.values()))
        return _counted(super().call(__context, __function, *args, **kwargs))


def _counting_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # which keeps the mark that tells Jinja what to pass first
    def counting(*args: Any, **kwargs: Any) -> Any:
        if name in _GROWING:
            values = args[1:] if hasattr(function, "jinja_pass_arg") else args
            _check_growth(name, (*values, *kwargs.values()))
        return _counted(function(*args, **kwargs))

    return counting


def _check_growth(name: str, values: tuple[Any, ...]) -> None:
    """A few functions can fill the memory in one call, so they pay before they run. The first value is the subject."""
    subject, *arguments = values
    size = 0
    if name in _PADDING:
        size = max((value for value in arguments if isinstance(value, int)), default=0)
    elif name in _FORMATTING and isinstance(subject, str):
        size = max(map(int, re.findall(r"(?:%|\{[^{}:]*:)[^\s\d]{0,3}(\d{1,20})", subject)), default=0)
    elif name == "replace" and len(arguments) > 1:
        old, new = map(str, arguments[:2])
        size = str(subject).count(old) * len(new)
    elif name == "join" and arguments:
        size = _size(subject) * _size(arguments[0])  # the items and the separator, in either order
    _budget.get().spend(size)


def _size(value: Any) -> int:
    return len(value) if isinstance(value, _SIZED) else 0


def _counted(value: Any) -> Any:
    _budget.get().spend(_size(value))
    return value


@jinja2.pass_context  # or Jinja would run it only once, while compiling, for a loop over a constant
def _counted_loop(context: Context, items: Any) -> Any:
    """A loop pays for all its iterations at the start, so an iterator is first made into a list."""
    if isinstance(items, Iterator):
        items = list(items)
    budget = _budget.get()
    budget.operations += len(items) if hasattr(items, "__len__") else 0
    budget.spend()
    return items


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
