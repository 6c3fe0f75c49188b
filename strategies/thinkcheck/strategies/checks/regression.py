"""The source of the regression test that `CheckFailed` prints."""

import ast
import inspect
import keyword
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from functools import partial
from pathlib import PurePath
from textwrap import indent
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from thinkcheck.common.secrets import SecretKind, classify_header
from thinkcheck.common.text import escape_text
from thinkcheck.strategies.source import LINE_WIDTH, format_literal, wrap_items

_CASE_TYPES = (
    *("ActionStep", "ConditionStep", "Conversation", "InterruptStep", "Lifecycle", "Mutation", "PromptStep"),
    *("ProxyCase", "Scenario", "Shape", "Step", "Stream"),
)
_MAX_CONTAINER_LENGTH = 500
_NamedFunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_FunctionNode = ast.Lambda | _NamedFunctionNode


class EnvironmentVariable(NamedTuple):
    """A placeholder for a credential, which the printed test reads from the variable `name`."""

    name: str


class CheckCall(NamedTuple):
    """A call of a `check_*` function. `options` are the keyword arguments that decide the result of one case."""

    check_name: str
    subject: object
    options: Mapping[str, Any]

    def format_test(self, case: object) -> str:
        """Return a test that repeats this call for `case`."""
        builder, case_source = _SourceBuilder(), format_literal(case)
        arguments = [builder.format_argument(self.subject, "code_under_test")]
        arguments += [f"{name}={builder.format_argument(value, name)}" for name, value in self.options.items()]
        # The code under test may have a variable named `case`.
        case_name = "failing_case" if "case" in builder.names else "case"
        call = wrap_items(f"{self.check_name}(", [*arguments, f"case={case_name}"], ")", LINE_WIDTH)
        # Imports are in the function, so that the test also runs in the module that defines the code under test.
        body = "\n".join([*builder.statements, f"{case_name} = {case_source}", call])
        type_names = [name for name in _CASE_TYPES if re.search(rf"\b{name}\(", case_source)]
        source = f"from thinkcheck.strategies import {', '.join([*type_names, self.check_name])}\n\n"
        source += f"def test_regression():\n{indent(body, '    ')}"
        return "\n".join(map(escape_text, source.split("\n")))


class _SourceBuilder:
    """Converts values to expressions, and collects the statements that those expressions depend on."""

    def __init__(self) -> None:
        self.statements: list[str] = []
        self.names: dict[str, object] = {}

    def format_argument(self, value: object, name: str) -> str:
        """Like `format_value`, but return `...` if that raises. Inspecting the user's objects runs their code."""
        statements, names = self.statements.copy(), self.names.copy()
        try:
            return self.format_value(value, name)
        except Exception:
            self.statements, self.names = statements, names
            return "..."

    def format_value(self, value: Any, name: str) -> str:
        """Return an expression for `value`. If it needs a variable, `name` is preferred for that variable."""
        match value:
            case EnvironmentVariable():
                self._bind_name("os", sys.modules["os"])
                return f"os.environ[{format_literal(value.name)}]"
            case None | bool() | int() | float() | str() | bytes() if type(value).__module__ == "builtins":
                return format_literal(value)
            case PurePath():
                return f"{self._bind_name('pathlib', sys.modules['pathlib'])}.Path({format_literal(str(value))})"
            case date():
                self._bind_name("datetime", sys.modules["datetime"])
                return repr(value)
        if isinstance(value, FunctionType | type) and value.__name__.isidentifier():
            name = value.__name__
        if not isinstance(value, ModuleType | tuple) and (location := _find_global(value)):
            return self._bind_name(self._choose_name(location[1], value), value)
        return self._construct_value(value, name) or self._bind_name(self._choose_name(name, value), value)

    def _construct_value(self, value: Any, name: str) -> str | None:
        match value:
            case dict() if type(value) is dict:
                return f"{{{', '.join(self._format_entry(key, item, name) for key, item in value.items())}}}"
            case list() | tuple() | set() | frozenset() if type(value).__module__ == "builtins":
                items = [self.format_value(item, name) for item in value]
                if isinstance(value, tuple):
                    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
                source = f"[{', '.join(items)}]"
                return source if isinstance(value, list) else f"{type(value).__name__}({source})"
            case partial():
                arguments = [self.format_value(item, "argument") for item in (value.func, *value.args)]
                arguments += [f"{key}={self._format_variable(item, key)}" for key, item in value.keywords.items()]
                return f"{self._bind_name('partial', partial)}({', '.join(arguments)})"
            case MethodType():
                return f"{self.format_value(value.__self__, 'instance')}.{value.__name__}"
            case FunctionType() if owner := _find_owner_class(value, self.names.values()):
                return f"{self.format_value(owner, owner.__name__)}.{value.__name__}"
            case FunctionType() if value.__name__ == "<lambda>" and (node := _find_function_node(value.__code__)):
                return self._format_function(value, node)
        return None

    def _format_variable(self, value: object, name: str) -> str:
        """Like `format_value`, but hide a string that `name` marks as a credential."""
        if isinstance(value, str) and _is_secret_name(name):
            value = EnvironmentVariable(name.upper())
        return self.format_value(value, name)

    def _format_entry(self, key: object, value: object, name: str) -> str:
        if isinstance(key, str) and isinstance(value, str) and _is_secret_name(key):
            value = EnvironmentVariable(re.sub(r"\W", "_", key).upper())
        return f"{self.format_value(key, name)}: {self.format_value(value, name)}"

    def _choose_name(self, name: str, value: object) -> str:
        while self.names.get(name, value) is not value:
            name += "_"
        return name

    def _bind_name(self, name: str, value: Any) -> str:
        """Add the statement that gives `name` the value `value`, and return `name`."""
        if name not in self.names or self.names[name] is not value:
            self.names[name] = value
            if statement := self._format_binding(name, value):
                self.statements.append(statement)
        return name

    def _format_binding(self, name: str, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
        is_scalar = value is None or type(value) in (bool, int, float, str, bytes)
        if not is_scalar and (location := _find_global(value)):
            return _format_import(*location, name)
        function = inspect.unwrap(value)
        is_named_function = isinstance(function, FunctionType) and function.__code__.co_name != "<lambda>"
        if is_named_function and isinstance(node := _find_function_node(function.__code__), _NamedFunctionNode):
            definition = self._format_function(function, node)
            return definition if node.name == name else f"{definition}\n{name} = {node.name}"
        if isinstance(value, type) and (class_node := _find_class_node(value)):
            definition = self._format_class(value, class_node)
            return definition if class_node.name == name else f"{definition}\n{name} = {class_node.name}"
        type_name = type(value).__name__
        if is_scalar or isinstance(value, PurePath | date):
            return f"{name} = {self._format_variable(value, name)}"
        if type(value) in (list, dict, set) and len(repr(value)) > _MAX_CONTAINER_LENGTH:
            # It is most likely a store or a log that the search has filled.
            return f"{name} = {type_name}()  # Add any items that the original had before the check."
        if expression := self._construct_value(value, name):
            return f"{name} = {expression}"
        if _find_global(type(value)) and _has_default_constructor(type(value)):
            constructor = self.format_value(type(value), type_name)
            return f"{name} = {constructor}()  # Add any arguments that the original had."
        return f"{name} = ...  # Replace with your {type_name}."

    def _format_function(self, function: FunctionType, node: _FunctionNode) -> str:
        """Return the source of a lambda or a nested function, and bind the outer names that it uses."""
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # The expression of a default was evaluated in a scope that no longer exists.
        positional = [*node.args.posonlyargs, *node.args.args]
        optional = positional[len(positional) - len(node.args.defaults) :]
        defaults = zip(optional, function.__defaults__ or (), strict=False)
        node.args.defaults = [self._parse_expression(value, parameter.arg) for parameter, value in defaults]
        node.args.kw_defaults = [
            default and self._parse_expression((function.__kwdefaults__ or {})[parameter.arg], parameter.arg)
            for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        ]
        decorators = [child for decorator in getattr(node, "decorator_list", ()) for child in ast.walk(decorator)]
        global_names = {*_list_global_names(code), *(child.id for child in decorators if isinstance(child, ast.Name))}
        for name in dict.fromkeys(child.id for child in ast.walk(node) if isinstance(child, ast.Name)):
            if name in cells:
                self._bind_name(name, cells[name].cell_contents)
            elif name in global_names and name in namespace:
                self._bind_global(name, namespace)
        return ast.unparse(node)

    def _format_class(self, cls: type, node: ast.ClassDef) -> str:
        """Return the source of a class that a function defined, and bind the outer names that it uses."""
        bases = [base for base in cls.__bases__ if base is not object]
        node.bases, namespace = [], vars(sys.modules[cls.__module__])
        members = [inspect.unwrap(getattr(member, "fget", member)) for member in vars(cls).values()]
        cells = {
            name: cell
            for member in members
            if isinstance(member, FunctionType)
            for name, cell in zip(member.__code__.co_freevars, member.__closure__ or (), strict=True)
        }
        for name in dict.fromkeys(child.id for child in ast.walk(node) if isinstance(child, ast.Name)):
            if name in cells:
                self._bind_name(name, cells[name].cell_contents)
            elif name in namespace:
                self._bind_global(name, namespace)
        node.bases = [self._parse_expression(base, base.__name__) for base in bases]
        return ast.unparse(node)

    def _parse_expression(self, value: object, name: str) -> ast.expr:
        return ast.parse(self._format_variable(value, name), mode="eval").body

    def _bind_global(self, name: str, namespace: Mapping[str, Any]) -> None:
        value = namespace[name]
        if isinstance(value, ModuleType):
            self._bind_name(name, value)
        elif name not in self.names:
            self.names[name] = value
            self.statements += filter(None, [_format_import(namespace.get("__name__", ""), name, name)])


def _is_secret_name(name: str) -> bool:
    """A variable named `key` is usually a dictionary key."""
    return name != "key" and classify_header(name) is SecretKind.CREDENTIAL


def _format_import(module_name: str, attribute: str, name: str) -> str | None:
    """Return None if the module cannot be imported, as a script cannot. The test must then be pasted into it."""
    is_valid = all(part.isidentifier() and not keyword.iskeyword(part) for part in module_name.split("."))
    if is_valid and module_name != "__main__" and module_name in sys.modules:
        return f"from {module_name} import {attribute}" + ("" if attribute == name else f" as {name}")
    return None if attribute == name else f"{name} = {attribute}"


def _find_global(value: object) -> tuple[str, str] | None:
    """Return the module and name of a global that is `value`, in its defining module or in one on the call stack."""
    defining_module = sys.modules.get(str(getattr(value, "__module__", "")))
    namespaces = [vars(defining_module)] if defining_module else []
    frame = inspect.currentframe()
    while frame:
        if not str(frame.f_globals.get("__name__")).startswith(("thinkcheck.", "_pytest.", "pluggy.", "click.")):
            namespaces.append(frame.f_globals)
        frame = frame.f_back
    for namespace in namespaces:
        names = [name for name, item in namespace.items() if item is value and not name.startswith(("__", "@"))]
        if names:
            defined_name = getattr(value, "__name__", None)
            return str(namespace.get("__name__")), defined_name if defined_name in names else names[0]
    return None


def _find_owner_class(function: FunctionType, bound_values: Iterable[object]) -> type | None:
    """Return the class of which `function` is a method, if it is at module level or in `bound_values`."""
    global_owner = getattr(sys.modules.get(function.__module__), function.__qualname__.rpartition(".")[0], None)
    classes = [owner for owner in (global_owner, *bound_values) if isinstance(owner, type)]
    return next((owner for owner in classes if getattr(owner, function.__name__, None) is function), None)


def _list_source_nodes(definition: CodeType | type) -> list[ast.AST]:
    """Return all nodes of the file that contains `definition`, or none if its source is unavailable."""
    try:
        return list(ast.walk(ast.parse("".join(inspect.findsource(definition)[0]))))
    except OSError, SyntaxError, TypeError:
        return []


def _get_first_line(node: _FunctionNode | ast.ClassDef) -> int:
    return min(item.lineno for item in [node, *getattr(node, "decorator_list", ())])


def _find_class_node(cls: type) -> ast.ClassDef | None:
    nodes = (node for node in _list_source_nodes(cls) if isinstance(node, ast.ClassDef))
    return next((node for node in nodes if _get_first_line(node) == vars(cls).get("__firstlineno__")), None)


def _find_function_node(code: CodeType) -> _FunctionNode | None:
    """Return the innermost function in the source file that contains all instructions of `code`."""
    # Instructions that the compiler adds have no position, or one of zero width.
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and (line, column) != (end_line, end_column) and column is not None
    ]
    candidates = [
        node
        for node in _list_source_nodes(code)
        if isinstance(node, _FunctionNode)
        and getattr(node, "name", "<lambda>") == code.co_name
        and _get_first_line(node) == code.co_firstlineno
        and (not isinstance(node, ast.Lambda) or all(_contains_span(node.body, *span) for span in spans))
    ]
    return candidates[-1] if candidates else None


def _contains_span(node: ast.expr, start: Any, end: Any) -> bool:
    return bool((node.lineno, node.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset))


def _list_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_global_names(constant)


def _has_default_constructor(cls: type) -> bool:
    try:
        inspect.signature(cls).bind()
    except TypeError, ValueError:
        return False
    return True
