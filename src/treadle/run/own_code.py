"""A hash of the user's own code in a job, so that a run is not resumed under code that has been edited.

It covers the classes and functions that the job's parts are made of, those that they use in turn, and the numbers and
strings that they hold or name. Comments, layout and the rest of a script do not count, nor does where it lies.
Installed packages and treadle itself are left out: record.json has their versions.
"""

import ast
import dis
import functools
import inspect
import os
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from treadle.job import Job
from treadle.settings.run import Settings
from treadle.storage.fingerprints import digest

_LIBRARIES = ("treadle", "torch", "transformers", "transformers_modules")
"""These are never the user's own, even as checkouts of their source. The last holds code from the Hub."""
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_LONGEST_LIST = 1024
"""A longer one holds data, not parts."""


def with_code_fingerprint(job: Job) -> Job:
    """Call it before training starts, which changes the parts."""
    walk = _Walk()
    for part in (job.model, job.objective, job.stream, job.optimizer, list(job.evaluations)):
        walk.visit(part)
    return replace(job, fingerprints={"code": digest(walk.found), **job.fingerprints})


class _Walk:
    def __init__(self) -> None:
        self.found: list[object] = []
        self._seen: dict[int, object] = {}  # holding each keeps its id from being used again

    def visit(self, value: Any) -> None:
        if isinstance(value, int | float | str | Settings) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, dict):
            self._visit_all(list(value.values()))
        elif isinstance(value, list | tuple):
            self._visit_all(value)
        elif isinstance(value, functools.partial):
            self._visit_all([value.func, value.args, value.keywords])
        elif isinstance(value, MethodType):
            self._visit_all([value.__func__, value.__self__])
        elif isinstance(value, staticmethod | classmethod):
            self.visit(value.__func__)
        elif isinstance(value, property | functools.cached_property):
            self.visit(value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, FunctionType):
            self._visit_function(inspect.unwrap(value))
        elif isinstance(value, type):
            self._visit_class(value)
        elif not isinstance(value, ModuleType):
            self._visit_object(value)

    def _visit_all(self, values: Any) -> None:
        is_ids = len(values) > 16 and type(values[0]) is int and type(values[-1]) is int
        if len(values) <= _LONGEST_LIST and not is_ids:
            for value in values:
                self.visit(value)

    def _visit_object(self, value: object) -> None:
        kind = type(value)
        self.visit(kind)
        attributes = getattr(value, "__dict__", {})
        if _is_own(kind.__module__):
            for name, attribute in attributes.items():
                if not name.startswith("_") and name != "training":
                    self._note(name, attribute)
        may_hold_parts = isinstance(value, nn.Module) or kind.__module__.startswith("treadle.")
        if may_hold_parts or _is_own(kind.__module__):
            self._visit_all(list(attributes.values()))

    def _visit_class(self, kind: type) -> None:
        self._visit_all(kind.__bases__)
        if not _is_own(kind.__module__):
            return
        self.found.append([base.__name__ for base in kind.__bases__])
        for name, member in vars(kind).items():
            if not name.startswith("__"):
                self._note(name, member)
            if name not in ("__dict__", "__annotations__"):
                self.visit(member)

    def _visit_function(self, function: FunctionType) -> None:
        is_generated = function.__code__.co_filename == "<string>" and function.__module__ != "__main__"
        if not _is_own(function.__module__) or is_generated:  # such as a dataclass's __init__
            return
        self.found.append(_normal_form(function))
        instructions = list(_instructions(function.__code__))
        global_names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
        names = [each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        used = {name: function.__globals__[name] for name in global_names if name in function.__globals__}
        used |= _closure(function)
        for name, value in list(used.items()):
            if isinstance(value, ModuleType) and _is_own(value.__name__):  # as in layers.gate(x)
                used |= {f"{name}.{member}": vars(value)[member] for member in names if member in vars(value)}
        for name, value in used.items():
            self._note(name, value)
            if callable(value):
                self.visit(value)

    def _note(self, name: str, value: object) -> None:
        if _is_constant(value):
            self.found.append([name, value])


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return len(value) <= _LONGEST_LIST and all(map(_is_constant, value))
    if isinstance(value, str):
        return not os.path.exists(value)  # a path may change
    return isinstance(value, int | float)


@functools.cache
def _is_own(module_name: str | None) -> bool:
    if module_name is None or module_name in sys.builtin_module_names:
        return False
    package = module_name.partition(".")[0]
    if package in _LIBRARIES:
        return False
    if module_name == "__main__" or module_name not in sys.modules:  # a script, a notebook or runpy
        return True
    file = getattr(sys.modules[module_name], "__file__", None)
    if file is None:
        return False
    path = Path(file).resolve()
    return not (_is_installed(package, path) or path.is_relative_to(_STANDARD_LIBRARY))


def _is_installed(package: str, file: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(file.parts):
        return True
    # `pip install --target` puts a package anywhere, with its metadata beside it.
    for path in (file.with_suffix(""), *file.parents):
        if path.name == package and any(path.parent.glob(f"{package}-*.dist-info")):
            return True
    return False


def _normal_form(function: FunctionType) -> str:
    """Its source without comments and docstring. Unlike bytecode, that outlasts an upgrade of Python."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt
        return _bytecode(function.__code__)
    if function.__name__ == "<lambda>":  # the source is its whole line, with whatever else stands there
        return " ".join(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Lambda))
    definition = tree.body[0]
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
        del definition.body[0]
    return ast.unparse(tree)


def _bytecode(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_bytecode(constant))
        elif isinstance(constant, frozenset):  # its order differs from process to process
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    return digest(code.co_code.hex(), code.co_names, constants)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return values
