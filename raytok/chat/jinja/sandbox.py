"""Jinja's immutable sandbox, with shortcuts for the values that JSON has.

The sandbox decides anew, at every `message.role` and `text.strip()`, whether that is safe, and half
of a render goes on it. A shortcut is taken only for an exact built-in type, and only where the
sandbox would give the same result; everything else goes the long way.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from raytok.chat.jinja.budget import AMPLIFIERS, Accounting, Budget, fixed_size

_DICT_ATTRIBUTES = frozenset(dir(dict))


def _allowed_methods() -> dict[type, frozenset[str]]:
    """Those that the sandbox itself hands out as they are. It wraps `str.format`."""
    ask = ImmutableSandboxedEnvironment().getattr
    samples: tuple[Any, ...] = "", {}, []
    return {
        type(sample): frozenset(n for n in dir(sample) if type(ask(sample, n)) is BuiltinMethodType)
        for sample in samples
    }


_METHODS = _allowed_methods()
_JSON_TYPES = frozenset({str, int, float, bool, type(None), list, dict})
_TESTS = {
    "string": ("isinstance(", ", str)"),
    "defined": ("(not isinstance(", ", Undefined))"),
}
"""The commonest of Jinja's tests, as the Python that goes before and after their subject."""
_LOOP_COUNTERS = frozenset({"index", "index0", "revindex", "revindex0", "first", "last", "length"})


class PlainNamespace(Namespace):
    """Its values are ordinary attributes. As in transformers, none may be private."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class Generator(CodeGenerator):
    """Looks up a key, a loop's counter or a string's method, and makes a test, with no call."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        super().visit_Template(Accounting().visit(node).set_environment(self.environment), frame)

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        if size := sum(filter(None, map(fixed_size, node.nodes))):
            self.writeline(f"context.written += {size}")
        super().visit_Output(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _DICT_ATTRIBUTES:  # a method comes before a key
            super().visit_Getattr(node, frame)
        elif node.attr in _LOOP_COUNTERS and getattr(node.node, "name", None) == "loop":
            self._attribute(node, "LoopContext", frame)
        elif node.attr in _METHODS[str]:
            self._attribute(node, "str", frame)
        else:
            self._look_up(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            self._look_up(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Test(node, frame)
            return
        before, after = _TESTS[node.name]
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def _attribute(self, node: nodes.Getattr, kind: str, frame: Frame) -> None:
        self.write(f"(held.{node.attr} if type(held := ")
        self.visit(node.node, frame)
        self.write(f") is {kind} else environment.getattr(held, {node.attr!r}))")

    def _look_up(self, holder: nodes.Expr, key: str, otherwise: str, frame: Frame) -> None:
        self.write(f"(held[{key!r}] if type(held := ")
        self.visit(holder, frame)
        self.write(f") is dict and {key!r} in held else held.__dict__[{key!r}] if ")
        self.write(f"type(held) is environment.namespace and {key!r} in held.__dict__ ")
        if key not in _DICT_ATTRIBUTES:
            self.write(f"else undefined(None, held, {key!r}) if type(held) is dict ")
        self.write(f"else environment.{otherwise}(held, {key!r}))")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = Generator
    context_class = Budget
    namespace = PlainNamespace
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator != "%" or type(left) is not int:
            context.operate(operator, left, right)
        return self.binop_table[operator](left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES and attribute not in obj:
            return self.undefined(None, obj, attribute)
        if kind is PlainNamespace or kind is LoopContext:
            if attribute[:1] != "_" and type(value := getattr(obj, attribute, self)) in _JSON_TYPES:
                return value
        elif attribute in _METHODS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in AMPLIFIERS:
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            arguments = (list(*arguments),) if name == "join" else arguments
            given = (*arguments, owner) if name == "join" else (owner, *arguments)
            context.pay_for(name, *given, *(v for k, v in keywords.items() if k[0] != "_"))
        is_method = type(function) is BuiltinMethodType and type(function.__self__) in _METHODS
        if is_method or function is PlainNamespace:
            keywords.pop("_loop_vars", None)  # Jinja's own
            keywords.pop("_block_vars", None)
            return function(*arguments, **keywords)
        return super().call(context, function, *arguments, **keywords)
