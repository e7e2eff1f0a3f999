"""Jinja's sandbox, which keeps a template from Python's internals, with a budget added.

Every operator, filter, call and look-up passes through this environment. The rest of the language
is rewritten, before it is compiled, to pass through a filter.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import islice
from types import GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.filters import make_attrgetter
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, generate_lorem_ipsum
from jinja2.visitor import NodeTransformer

from draftline.text import growth
from draftline.text.budget import ITEM, TEXT, Budget, check_size, exceeded

MAX_SOURCE = 1 << 18  # characters
MAX_NODES = 20_000
MAX_NAMES = 500  # compiling takes time for each variable at each branch

_ADMIT, _TICK = "<admit>", "<tick>"  # filters that no template can spell
_REMAINDER_TESTS = ("odd", "even", "divisibleby")
_JINJA_ARGUMENTS = ("_loop_vars", "_block_vars")  # which it adds to a call
_budget: ContextVar[Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    """Renders trees from `parse_bounded`, through `run`."""

    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(optimized=False, **options)  # Jinja's optimizer takes cubic time
        self.loader = jinja2.FunctionLoader(_refuse_to_load)
        offered = self.filters | dict(filters)
        self.filters = {
            name: _bounded(offered[name], bound) for name, bound in growth.FILTERS.items()
        }
        self.filters.update(_in_hand(self.filters["join"], self.filters["sum"]))
        self.filters.update({_ADMIT: _admit, _TICK: _tick})
        # These apply % to what they are given, which would format a string.
        self.tests.update({name: _numeric(self.tests[name]) for name in _REMAINDER_TESTS})
        self.globals.update(dict=_dict, lipsum=_lipsum, namespace=_namespace)

    def parse_bounded(self, source: str) -> nodes.Template:
        if len(source) > MAX_SOURCE:
            raise exceeded(f"{MAX_SOURCE:,} characters of source")
        tree = self.parse(source)
        if any(islice(tree.find_all(nodes.Node), MAX_NODES, None)):
            raise exceeded(f"{MAX_NODES:,} expressions and statements")
        named: Iterable[Any] = tree.find_all((nodes.Name, nodes.NSRef, nodes.Macro))
        if len({node.name for node in named}) > MAX_NAMES:
            raise exceeded(f"{MAX_NAMES} variables")
        _Meter().visit(tree)
        tree.set_environment(self)
        return tree

    def variables_read(self, tree: nodes.Template) -> set[str]:
        """As `meta.find_undeclared_variables`, which would run the optimizer."""
        tracker = meta.TrackingCodeGenerator(self)
        tracker.optimizer = None
        tracker.visit(tree)
        return tracker.undeclared_identifiers

    def run(self, template: jinja2.Template, variables: Mapping[str, Any]) -> str:
        token = _budget.set(budget := Budget())
        try:
            budget.size(variables)
            return template.render(variables)
        finally:
            _budget.reset(token)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output, and that of each macro and block."""
        kept, size = [], 0
        for piece in pieces:
            check_size(size := size + len(piece))
            kept.append(piece)
        text: str = _budget.get().admit("".join(kept))
        return text

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        growth.check_operator(budget, operator, left, right)
        return budget.admit(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        given = {key: value for key, value in kwargs.items() if key not in _JINJA_ARGUMENTS}
        check_size(sum(map(budget.size, (*args, *given.values()))))
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        if isinstance(text := getattr(method, "__self__", None), TEXT):
            args = tuple(_drawn(budget, each) for each in args)
            growth.check_method(budget, method.__name__, text, *args, **given)
        with budget.call():
            return budget.admit(super().call(context, function, *args, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        _budget.get().spend()
        return super().call_test(*args, **kwargs)

    def getitem(self, obj: Any, argument: Any) -> Any:
        value = super().getitem(obj, argument)
        if budget := _budget.get(None):  # there is none while constants are folded
            # A filter may copy what it looks up, and only a container has been measured for it.
            budget.spend(ITEM if isinstance(obj, dict | list | tuple) else budget.size(value))
        return value

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is _Namespace:  # first, for speed: loops read these the most
            return not attr.startswith("_")
        if isinstance(obj, TEXT):
            return attr in growth.STRING_METHODS
        if attr in ("fromkeys", "from_bytes", "to_bytes") and callable(value):
            return False
        return super().is_safe_attribute(obj, attr, value)


@jinja2.pass_context  # which also keeps Jinja from running a filter while it compiles
def _admit(context: Context, value: Any) -> Any:
    return _budget.get().admit(value)


@jinja2.pass_context
def _tick(context: Context, value: Any) -> Any:
    _budget.get().spend()
    return value


def _bounded(function: Callable[..., Any], bound: growth.Bound) -> Callable[..., Any]:
    @jinja2.pass_context
    def bounded(context: Context, value: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = _budget.get()
        check_size(sum(map(budget.size, (value, *args, *kwargs.values()))))
        check_size(bound(budget, value, *args, **kwargs))
        result = context.call(function, value, *args, **kwargs)
        if isinstance(result, GeneratorType):
            return iter(budget.collect(result))
        return budget.admit(result)

    return bounded


def _in_hand(join: Callable[..., Any], add: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """The filters that combine items, which must be drawn before they can be measured."""

    def items(context: Context, values: Iterable[Any], attribute: Any) -> list[Any]:
        return _budget.get().collect(map(make_attrgetter(context.environment, attribute), values))

    @jinja2.pass_context
    def joined(context: Context, values: Any, d: Any = "", attribute: Any = None) -> Any:
        return join(context, items(context, values, attribute), d)

    @jinja2.pass_context
    def added(context: Context, values: Any, attribute: Any = None, start: Any = 0) -> Any:
        return add(context, items(context, values, attribute), start=start)

    return {"join": joined, "sum": added}


def _numeric(test: Any) -> Callable[..., Any]:
    def guarded(value: Any, *args: Any, **kwargs: Any) -> Any:
        return not isinstance(value, TEXT) and test(value, *args, **kwargs)

    return guarded


def _drawn(budget: Budget, value: Any) -> Any:
    return budget.collect(value) if isinstance(value, Iterator) else value


def _dict(mapping: Any = (), /, **values: Any) -> dict[Any, Any]:
    budget, made = _budget.get(), {}
    for key, value in mapping.items() if isinstance(mapping, Mapping) else mapping:
        budget.spend(ITEM)  # keys can be chosen to collide
        made[key] = value
    return made | values


def _lipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> str:
    check_size(ITEM * n * (ITEM + abs(max)))
    return generate_lorem_ipsum(n, html, min, max)


def _refuse_to_load(name: str) -> NoReturn:
    raise ValueError("it may not load other templates")


class _Namespace(Namespace):
    """The one object that a template can change. It prints nothing of what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


def _namespace(mapping: Any = (), /, **values: Any) -> Namespace:
    budget = _budget.get()
    return _Namespace(budget.admit(_dict(mapping, **values)))


def _filtered(node: nodes.Node, name: str = _ADMIT) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Meter(NodeTransformer):
    """Rewrites whatever could use time or memory without the environment's knowledge."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.generic_visit(node)
        match node:
            case nodes.Output():
                node.nodes = [_filtered(each, "string") for each in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered(nodes.Const(None), _TICK)))
                node.test = node.test and _filtered(node.test, _TICK)
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes, lineno=node.lineno), "join")
            case nodes.Call() | nodes.Filter() | nodes.Test():
                node.dyn_args = node.dyn_args and _filtered(node.dyn_args, "list")
                return _filtered(node, _TICK) if isinstance(node, nodes.Test) else node
            case nodes.Compare():
                for operand in node.ops:
                    operand.expr = _filtered(operand.expr, _TICK)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node)
        return node
