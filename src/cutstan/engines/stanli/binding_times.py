"""Which values and which control flow of a program are known when stanli constructs its model.

stanli unrolls what it knows into a graph, and compiles the rest for a separate register machine. The two have different
faults, so a construct is verified for each separately. Where in doubt, this analysis calls a value varying.
"""

from collections.abc import Iterable
from typing import Any

from cutstan.engines.expression_types import HIGHER_ORDER_RESULTS, SCALARS, ExpressionTypes, get_kind
from cutstan.syntax.ast import (
    Assignment,
    Block,
    Body,
    Call,
    Declaration,
    Expression,
    For,
    Function,
    If,
    Index,
    Jump,
    Name,
    Program,
    Statement,
    Tilde,
    While,
)
from cutstan.syntax.traversal import find_used_functions, get_assigned_roots, has_return, map_children, walk

SHAPE_FUNCTIONS = ("size", "rows", "cols", "num_elements", "dims")


def get_children(node: Any) -> list[Any]:
    children: list[Any] = []

    def collect(child: Any) -> Any:
        children.append(child)
        return child

    map_children(node, collect)
    return children


def find_loop_exits(body: Body) -> Iterable[tuple[Jump, tuple[If, ...]]]:
    """The break and continue statements of the loop with this body, each with the branches around it."""
    for statement in body:
        if isinstance(statement, Jump) and statement.keyword != "return":
            yield statement, ()
        elif isinstance(statement, Block):
            yield from find_loop_exits(statement.body)
        elif isinstance(statement, If):
            for jump, branches in find_loop_exits(statement.body + statement.otherwise):
                yield jump, (statement, *branches)


class BindingTimes:
    """For a program in which no two variables share a name. A function's arguments join those of all its calls."""

    def __init__(self, program: Program, types: ExpressionTypes) -> None:
        self._types = types
        self.varying = {parameter.name for parameter in program.parameters}
        self.active = set(self.varying)  # reals computed from a parameter, not just selected by one
        self.conditional: set[str] = set()  # assigned under varying control that does not enclose the declaration
        self.initialized: set[str] = set()  # assigned a known value outside any such control
        self._flows: list[tuple[str, Expression]] = []  # a variable or a function, and a value that it gets
        self._depths: dict[str, int] = {}  # the number of varying constructs around each declaration
        self._varying_results: set[int] = set()
        self._active_results: set[int] = set()
        self._cache: dict[int, tuple[Expression, bool, bool]] = {}
        self._function: Function | None = None

        body = program.transformed_parameters + program.model + program.generated_quantities
        functions = find_used_functions((program.parameters, body), program.functions)
        previous_count = -1
        while previous_count != (fact_count := self._count_dataflow_facts()):
            previous_count = fact_count
            self._cache.clear()
            self.initialized.clear()
            self._flows.clear()
            self._function = None
            self._visit_body(program.parameters + body, 0)
            for self._function in functions:
                self._visit_body(self._function.body or (), 0)

        self.replaceable = self._find_replaceable()

    def _find_replaceable(self) -> set[str]:
        """The real variables whose known value varying control may replace, and all that is computed from them."""
        names = {name for name in self.conditional & self.initialized if self._types.variables[name] != "int"}
        flows = [
            (name, {node.name for node in walk(value) if type(node) in (Name, Call)})
            for name, value in self._flows
            if names
        ]
        while added := {name for name, sources in flows if sources & names} - names:
            names |= added
        return names

    def _count_dataflow_facts(self) -> int:
        names = len(self.varying) + len(self.active) + len(self.conditional)
        return names + len(self._varying_results) + len(self._active_results)

    def is_varying(self, expression: Any) -> bool:
        return expression is not None and self._classify(expression)[0]

    def is_active(self, expression: Expression) -> bool:
        return self._classify(expression)[1]

    def has_varying_control(self, statement: Statement) -> bool:
        """Whether the statements within this one may run a number of times that is unknown at construction."""
        if isinstance(statement, If):
            return self.is_varying(statement.condition)
        if not isinstance(statement, For):
            return isinstance(statement, While)
        branches = (branch for _, enclosing in find_loop_exits(statement.body) for branch in enclosing)
        return (
            self.is_varying(statement.over)
            or any(self.is_varying(branch.condition) for branch in branches)
            or self.has_varying_return(statement.body)
        )

    def has_varying_return(self, body: Body) -> bool:
        return any(
            has_return(node) and (type(node) is While or self.is_varying(getattr(node, "condition", None)))
            for node in walk(body)
            if type(node) in (If, While)
        )

    def _classify(self, node: Any) -> tuple[bool, bool]:
        """Whether an expression is varying, and whether it is active."""
        if type(node) is Name:
            return node.name in self.varying, node.name in self.active
        if id(node) not in self._cache:
            children = [self._classify(child) for child in get_children(node)]
            is_varying, is_active = any(child[0] for child in children), any(child[1] for child in children)
            if type(node) is Call:
                is_varying, is_active = self._classify_call(node, is_varying, is_active)
            self._cache[id(node)] = node, is_varying, is_active and get_kind(self._types.get_type(node)) != "int"
        return self._cache[id(node)][1:]

    def _classify_call(self, call: Call, is_varying: bool, is_active: bool) -> tuple[bool, bool]:
        if function := self._types.find_function(call):
            for formal, actual in zip(function.arguments, call.arguments, strict=True):
                self._record(formal.name, *self._classify(actual))
                self._flows.append((formal.name, actual))
            return id(function) in self._varying_results, id(function) in self._active_results
        if call.name in HIGHER_ORDER_RESULTS and isinstance(callback := call.arguments[0], Name):
            for function in self._types.functions.get(callback.name, ()):
                for formal in function.arguments:
                    is_real = get_kind(self._types.variables[formal.name]) != "int"
                    self._record(formal.name, is_real, is_real and not formal.data_only)
        if call.name in SHAPE_FUNCTIONS:
            return False, False
        return is_varying or call.name.endswith("_rng"), is_active

    def _record(self, name: str, is_varying: bool, is_active: bool) -> None:
        if is_varying:
            self.varying.add(name)
        if is_active:
            self.active.add(name)

    def _visit_body(self, body: Body, depth: int) -> None:
        for statement in body:
            self._visit_statement(statement, depth)
            depth += self._function is not None and self.has_varying_return((statement,))

    def _visit_statement(self, statement: Statement, depth: int) -> None:
        for child in get_children(statement):
            if not isinstance(child, Statement):
                self._classify(child)
        match statement:
            case Declaration(_, name, value):
                self._depths[name] = depth
                if value is not None:
                    self._assign(name, value, depth)
            case Assignment(target, _, value):
                for name in get_assigned_roots(target):
                    self._assign(name, value, depth)
                    # stanli may keep a real container that is filled by element in its graph, known or not.
                    if isinstance(target, Index):
                        is_real = get_kind(self._types.variables[name]) != "int"
                        self._record(name, is_real or self.is_varying(target), False)
            case Tilde():
                self._classify(self._types.make_density_call(statement))
            case Jump("return", value) if value is not None:
                self._flows.append((self._function.name if self._function else "", value))
                if depth or self.is_varying(value):
                    self._varying_results.add(id(self._function))
                if self.is_active(value):
                    self._active_results.add(id(self._function))
            case Block(body) | If(body=body) | While(body=body) | For(body=body):
                if isinstance(statement, For) and self.is_varying(statement.over):
                    self._record(statement.variable, True, self._types.variables[statement.variable] not in SCALARS)
                depth += self.has_varying_control(statement)
                self._visit_body(body, depth)
                self._visit_body(getattr(statement, "otherwise", ()), depth)

    def _assign(self, name: str, value: Expression, depth: int) -> None:
        self._record(name, *self._classify(value))
        self._flows.append((name, value))
        if depth > self._depths.get(name, 0):
            self.conditional.add(name)
            self.varying.add(name)
        elif not self.is_active(value):
            self.initialized.add(name)
