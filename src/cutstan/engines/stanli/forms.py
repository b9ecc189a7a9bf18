"""Lists the signatures and statement forms that a program uses, each with the context in which stanli evaluates it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from cutstan.analysis.passes.type_inference import CORE_RANK
from cutstan.engines.expression_types import (
    HIGHER_ORDER_RESULTS,
    SCALARS,
    UNKNOWN,
    ExpressionTypes,
    format_type,
    get_array_rank,
    get_kind,
    resolve_builtin,
)
from cutstan.engines.form_table import Form
from cutstan.engines.rewrites import has_call
from cutstan.engines.stanli.binding_times import SHAPE_FUNCTIONS, BindingTimes, find_loop_exits, get_children
from cutstan.errors import Location
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Collection,
    Conditional,
    Declaration,
    Expression,
    For,
    Function,
    If,
    Increment,
    Index,
    Jump,
    Literal,
    Name,
    Program,
    Range,
    Statement,
    Tilde,
    Type,
    Unary,
    While,
)
from cutstan.syntax.precedence import BOUND_NAMES
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_assigned_roots, walk
from cutstan.syntax.types import unconstrained


class Context(StrEnum):
    """Each is a separate evaluator within stanli. The values are the codes in the table of verified forms."""

    DATA = "D"
    DENSITY = "M"
    DENSITY_BRANCH = "m"
    OUTPUT = "G"
    OUTPUT_BRANCH = "g"
    CALLBACK = "C"

    @property
    def branch(self) -> "Context":
        """The context of what runs under varying control within this one."""
        return Context(self.lower()) if self in "MG" else self

    def describe(self) -> str:
        block = {"D": "transformed data", "M": "the log density", "G": "generated quantities or transformed parameters"}
        condition = ", under control flow that depends on a parameter or a random number" if self.islower() else ""
        return block.get(self.upper(), "a function that is passed to a solver") + condition


VARYING = " with varying integers"  # the suffix of a form's name where an integer operand is unknown at construction
UNNORMALIZED_SUFFIXES = ("_lupdf", "_lupmf")


class Position(NamedTuple):
    """Where the collector is."""

    context: Context
    location: Location | None = None
    role: str = ""  # of the enclosing expression, if that is not an ordinary operand: "a condition", "an index"
    loop: For | While | None = None
    calls: tuple[Function, ...] = ()


def get_index_form(name: str, base: str, kinds: Sequence[str]) -> Form:
    """A kind is `i`, `array`, `:`, `a:`, `:b` or `a:b`. Past two axes, the last three are all `range`."""
    axis_count = get_array_rank(base) + CORE_RANK.get(get_kind(base), 0)
    if axis_count > 2:
        kinds = ["range" if kind in ("a:", ":b", "a:b") else kind for kind in kinds]
    return Form(name, (base, *kinds))


def get_constraint_form(name: str, declared: Type, has_container_bound: bool, has_varying_bound: bool) -> Form:
    bounds = "+".join(bound for bound in BOUND_NAMES if getattr(declared, bound) is not None) or "none"
    bound_kind = ("varying " if has_varying_bound else "") + ("container" if has_container_bound else "scalar")
    return Form(name, (declared.kind + "[]" * len(declared.array_sizes), bounds, bound_kind))


def _get_category(value_type: str) -> str:
    if value_type in (*SCALARS, "void"):
        return value_type
    return "integer array" if get_kind(value_type) == "int" else "real container"


def _get_function_kind(name: str) -> str:
    return next((suffix for suffix in ("_lp", "_rng", "_jacobian") if name.endswith(suffix)), "pure")


class FormCollector:
    """`forms` has the first location of each form. No two variables of the program may share a name."""

    def __init__(self, program: Program) -> None:
        self.types = ExpressionTypes(program)
        self.times = BindingTimes(program, self.types)
        self.forms: dict[tuple[Form, Context], Location | None] = {}
        self._terms: dict[int, Call] = {}  # holding the call keeps its id from being reused
        self._assigned_integers: set[tuple[str, str]] = set()
        self._visited: set[tuple[int, Context]] = set()
        self._data = collect_assigned_names(program.data + program.transformed_data)
        self._parameters = collect_assigned_names(program.parameters)
        self._visit_body(program.data + program.transformed_data, Position(Context.DATA))
        for context, last in (Context.DENSITY, program.model), (Context.OUTPUT, program.generated_quantities):
            self._visit_body(program.parameters + program.transformed_parameters + last, Position(context))

    @property
    def has_varying_control(self) -> bool:
        return any(context.islower() for _, context in self.forms)

    def _add(self, form: Form | str, position: Position) -> None:
        """A string is a statement form. Varying control is an estimate, so a form under it must also work outside."""
        form = Form(form) if isinstance(form, str) else form
        self.forms.setdefault((form, position.context), position.location)
        if position.context.islower():
            self.forms.setdefault((form, Context(position.context.upper())), position.location)

    def _add_operation(self, form: Form, operands: Sequence[Any], position: Position) -> None:
        self._add(form, position)
        if any(self._is_varying(node, position) and get_kind(self.types.get_type(node)) == "int" for node in operands):
            self._add(form._replace(name=form.name + VARYING), position)

    def _add_signature(self, form: Form, arguments: Sequence[Expression], position: Position) -> None:
        pairs = zip(arguments, form.arguments, strict=True)
        self._add_operation(form, [argument for argument, formal in pairs if get_kind(formal) == "int"], position)
        self._add_promotions(arguments, form.arguments, position)

    def _add_promotions(self, actual: Sequence[Expression], expected: Sequence[str], position: Position) -> None:
        for expression, expected_type in zip(actual, expected, strict=True):
            if (actual_type := self.types.get_type(expression)) != expected_type:
                self._add_operation(Form("promotion", (actual_type,)), [expression], position)

    def _is_varying(self, expression: Any, position: Position) -> bool:
        return position.context is not Context.DATA and self.times.is_varying(expression)

    def _describe_time(self, expression: Any, position: Position) -> str:
        return "varying" if self._is_varying(expression, position) else "constant"

    def _visit_body(self, body: Body, position: Position) -> None:
        for statement in body:
            self._visit_statement(statement, position._replace(location=statement.location or position.location))
            if position.calls and self.times.has_varying_return((statement,)):
                position = position._replace(context=position.context.branch)

    def _visit_statement(self, statement: Statement, position: Position) -> None:
        match statement:
            case Declaration():
                self._visit_declaration(statement, position)
            case Assignment():
                self._visit_assignment(statement, position)
            case Tilde(truncation=None):
                call = self.types.make_density_call(statement)
                self._mark_terms(call)
                self._visit_call(call, position)
            case Increment(value, "target") if position.context not in "Gg":
                self._add(Form("target +=", (self.types.get_type(value),)), position)
                self._mark_terms(value)
                self._visit_expression(value, position)
            case Increment(value, "target"):
                self._add("target += outside the log density", position)
                self._visit_expression(value, position)
            case CallStatement(Call("print" | "reject" | "fatal_error" as name, arguments)):
                self._add(f"{'print' if name == 'print' else 'reject'} statement", position)
                for argument in arguments:
                    if self.types.get_type(argument) != UNKNOWN:
                        self._visit_expression(argument, position)
            case CallStatement(call):
                self._visit_call(call, position)
            case Jump("return", value):
                self._visit_return(statement, position)
                if value is not None:
                    self._mark_terms(value)
                    self._visit_expression(value, position)
            case Jump():
                pass  # described with its loop
            case Block(body):
                self._visit_body(body, position)
            case If(condition, body, otherwise):
                self._add(f"if on a {self._describe_time(condition, position)} condition", position)
                inner = self._visit_condition(condition, position)
                self._visit_body(body, inner)
                self._visit_body(otherwise, inner)
            case For(over=Range()) | While():
                self._visit_loop(statement, position)
            case _:
                self._add(f"{type(statement).__name__} statement", position)

    def _mark_terms(self, total: Expression) -> None:
        """Records the calls of which `total` is a sum with constant weights."""
        match total:
            case Call():
                self._terms[id(total)] = total
            case Binary("+" | "-", left, right):
                self._mark_terms(left)
                self._mark_terms(right)
            case Binary("*", weight, term) if not self.times.is_varying(weight):
                self._mark_terms(term)

    def _visit_declaration(self, declaration: Declaration, position: Position) -> None:
        declared, value_type = declaration.type, format_type(declaration.type)
        self._add(Form("declaration", (value_type,)), position)
        for size in declared.array_sizes + declared.sizes:
            if self._is_varying(size, position):
                self._add("declaration with a varying size", position)
            self._visit_expression(size, position._replace(role="an index"))  # stanli folds both as integers
        bounds = [bound for name in BOUND_NAMES if (bound := getattr(declared, name)) is not None]
        for bound in bounds:
            self._visit_expression(bound, position)
        if declared != unconstrained(declared):
            name = "parameter" if declaration.name in self._parameters else "constraint"
            is_container = any(self.types.get_type(bound) not in SCALARS for bound in bounds)
            is_varying = any(self._is_varying(bound, position) for bound in bounds)
            self._add(get_constraint_form(name, declared, is_container, is_varying), position)
        if declaration.value is not None:
            self._add_promotions([declaration.value], [value_type], position)
            self._visit_expression(declaration.value, position)

    def _visit_assignment(self, assignment: Assignment, position: Position) -> None:
        target, value = assignment.target, assignment.value
        while isinstance(target, Index) and isinstance(target.base, Index) and self._is_element(target.base):
            target = Index(target.base.base, target.base.indices + target.indices)
        target_type = self.types.get_type(target)
        if assignment.operator == "+=" and position.calls:
            self._mark_terms(value)
        if assignment.operator != "=":
            self._add(f"compound assignment to a {_get_category(target_type)}", position)
            value = Binary(assignment.operator[:-1], target, value)
        if isinstance(target, Index) and isinstance(target.base, Name):
            self._visit_indices("indexed assignment", target, position)
        elif not isinstance(target, Name):
            self._add("assignment to a tuple or a nested slice", position)
        if target_type not in SCALARS and collect_names(assignment.value) & set(get_assigned_roots(target)):
            part = "a part of a container" if isinstance(target, Index) else "a container"
            self._add(f"assignment to {part} that reads that container", position)
        if position.context is not Context.DATA and self.times.conditional & set(get_assigned_roots(target)):
            self._add(
                f"assignment to a conditional {_get_category(self.types.variables[get_assigned_roots(target)[0]])}",
                position,
            )
        if isinstance(target, Name) and target_type == "int" and position.context is not Context.DATA:
            is_repeated = position.loop or (target.name, position.context.upper()) in self._assigned_integers
            is_known = not position.context.islower() and not self.times.is_varying(value)
            if target.name in self.times.conditional and is_repeated and is_known:
                self._add("reset of a conditional integer to a known value", position)
            self._assigned_integers.add((target.name, position.context.upper()))
        self._add_promotions([value], [target_type], position)
        self._visit_expression(value, position)

    def _is_element(self, node: Index) -> bool:
        return all(self._get_index_kind(index) == "i" for index in node.indices)

    def _visit_condition(self, condition: Expression, position: Position) -> Position:
        """Gives the position of what the condition controls."""
        self._visit_expression(condition, position._replace(role="a condition"))
        self._check_real_condition(condition, position)
        return position._replace(context=position.context.branch) if self._is_varying(condition, position) else position

    def _check_real_condition(self, condition: Expression, position: Position) -> None:
        for node in walk(condition) if position.context is not Context.DATA else ():
            is_real = isinstance(node, Binary | Unary | Call) and self.types.get_type(node) == "real"
            if is_real and not self.times.is_active(node) and collect_names(node) & self.times.conditional:
                self._add("condition on a real function of a conditional integer", position)

    def _visit_loop(self, loop: For | While, position: Position) -> None:
        is_varying = position.context is not Context.DATA and self.times.has_varying_control(loop)
        inner = position._replace(context=position.context.branch if is_varying else position.context, loop=loop)
        if isinstance(loop, While):
            kind = "while loop"
            self._visit_expression(loop.condition, inner._replace(role="a while condition"))
            self._check_real_condition(loop.condition, inner)
        else:
            kind = f"for loop with {self._describe_time(loop.over, position)} bounds"
            for bound in get_children(loop.over):
                self._visit_expression(bound, inner._replace(role="a loop bound"))
            if collect_names(loop.over) & collect_assigned_names(loop.body):
                self._add("for loop that assigns a variable of its bounds", position)
        self._add(kind, position)
        keywords = set()
        for jump, branches in find_loop_exits(loop.body):
            time = self._describe_time(tuple(branch.condition for branch in branches), position)
            self._add(f"{time} {jump.keyword} in a {kind}", position)
            keywords.add(jump.keyword)
        if len(keywords) > 1:
            self._add(f"break and continue in one {kind}", inner)
        self._visit_body(loop.body, inner)

    def _visit_return(self, statement: Jump, position: Position) -> None:
        function = position.calls[-1]
        if position.loop:
            qualifier = "from a while loop" if isinstance(position.loop, While) else "from a for loop"
        elif any(statement is last for last in _find_last_statements(function.body or ())):
            qualifier = "at the end" if function.body and statement is function.body[-1] else "at the end of a branch"
        else:
            qualifier = "before the end"
        result_type = format_type(function.returns)
        self._add(f"return of a {_get_category(result_type)} {qualifier}", position)
        if statement.value is not None:
            self._add_promotions([statement.value], [result_type], position)

    def _visit_expression(self, node: Expression, position: Position) -> None:
        match node:
            case Literal() if self.types.get_type(node) != UNKNOWN:
                pass
            case Name(name):
                self._visit_name(name, position)
            case Binary("&&" | "||", left, right):
                self._add_operation(self.types.resolve_operator(node)[0], (left, right), position)
                inner = self._visit_condition(left, position)
                self._visit_expression(right, inner._replace(role="the right operand of && or ||"))
            case Unary() | Binary():
                form, operands = self.types.resolve_operator(node)[0], get_children(node)
                self._add_signature(form, operands, position)
                for operand in operands:
                    self._visit_expression(operand, position)
            case Conditional(condition, then, otherwise):
                result_type = self.types.get_type(node)
                self._add_operation(Form("conditional", (result_type,)), [condition], position)
                self._add_promotions((then, otherwise), [result_type] * 2, position)
                inner = self._visit_condition(condition, position)._replace(role="an arm of ?:")
                self._visit_expression(then, inner)
                self._visit_expression(otherwise, inner)
            case Index(Call("dims") as call):
                self._visit_indices("index", node, position)
                self._visit_call(call, position)
            case Call(name):
                if name == "dims":  # its length is wrong for an empty array
                    self._add("use of the whole result of dims", position)
                self._visit_call(node, position)
            case Index(base):
                self._visit_indices("index", node, position)
                if not isinstance(base, Name):
                    self._add(f"index of {'an index' if isinstance(base, Index) else 'an expression'}", position)
                self._visit_expression(base, position)
            case Collection("{" | "[" as bracket, items) if items:
                result_type = self.types.get_type(node)
                item_type = result_type[:-2] if bracket == "{" else "row_vector" if result_type == "matrix" else "real"
                self._add_operation(Form("literal", (result_type,)), items, position)
                self._add_promotions(items, [item_type] * len(items), position)
                for item in items:
                    self._visit_expression(item, position)
            case _:
                self._add("tuple, complex or empty value", position)

    def _visit_name(self, name: str, position: Position) -> None:
        """stanli may take a value that it knew before a varying construct for the value within or after it."""
        if position.context is Context.DATA:
            return
        if name in self.times.replaceable and position.role not in ("", "an arm of ?:"):
            self._add("test of a value that varying control may replace", position)
        if name not in self.times.conditional:
            return
        traits = [
            *(["initialized"] if name in self.times.initialized else []),
            *(["differentiable"] if name in self.times.active else []),
            _get_category(self.types.variables[name]),
        ]
        role = position.role if position.role and position.role != "an arm of ?:" else "an expression"
        self._add(f"read of a conditional {' '.join(traits)} in {role}", position)

    def _get_index_kind(self, index: Expression | Range) -> str:
        if isinstance(index, Range):
            return f"{'' if index.low is None else 'a'}:{'' if index.high is None else 'b'}"
        return "i" if self.types.get_type(index) == "int" else "array"

    def _visit_indices(self, name: str, node: Index, position: Position) -> None:
        kinds = [self._get_index_kind(index) for index in node.indices]
        operands = [index for index in node.indices if not isinstance(index, Range)]
        self._add_operation(get_index_form(name, self.types.get_type(node.base), kinds), operands, position)
        for index in node.indices:
            if isinstance(index, Range) and self._is_varying(index, position):
                self._add("slice with varying bounds", position)
            for part in get_children(index) if isinstance(index, Range) else [index]:
                self._visit_expression(part, position._replace(role="an index"))

    def _visit_call(self, call: Call, position: Position) -> None:
        arguments, function = call.arguments, self.types.find_function(call)
        if function:
            self._visit_user_call(call, function, position)
        elif call.name in HIGHER_ORDER_RESULTS:
            self._visit_higher_order_call(call, position)
            arguments = arguments[1:]
        else:
            form = resolve_builtin(call.name, self.types.get_types(arguments))[0]
            self._add_signature(form, arguments, position)
            if call.name.endswith("_rng") and position.role:
                self._add(f"random number in {position.role}", position)
            if call.name.endswith(UNNORMALIZED_SUFFIXES):
                self._visit_unnormalized_call(call, position)
            if call.name in SHAPE_FUNCTIONS and type(arguments[0]) is Name:
                return
        for argument in arguments:
            self._visit_expression(argument, position)

    def _visit_unnormalized_call(self, call: Call, position: Position) -> None:
        """Which constants are dropped matters unless the term is always added, unchanged, to the target."""
        qualifier = " in a function" if position.calls else ""
        # stanli folds a density of constants to zero, even where its function is called as a normalized one.
        is_in_density = position.calls and not position.calls[-1].name.endswith("_lp")
        is_folded = is_in_density and not any(map(self.times.is_active, call.arguments))
        if id(call) not in self._terms or is_folded:
            self._add(f"unnormalized density in an expression{qualifier}", position)
        elif qualifier:
            self._add(f"unnormalized density{qualifier}", position)
        if position.context.islower():
            levels = tuple(map(self._get_autodiff_level, call.arguments))
            self.forms.setdefault(
                (Form(f"dropped constants of {call.name}", levels), position.context), position.location
            )

    def _get_autodiff_level(self, argument: Expression) -> str:
        if self.times.is_active(argument):
            return "parameter"
        reals = {name for name in collect_names(argument) if get_kind(self.types.variables.get(name, UNKNOWN)) != "int"}
        return "data" if reals <= self._data or get_kind(self.types.get_type(argument)) == "int" else "local"

    def _visit_user_call(self, call: Call, function: Function, position: Position) -> None:
        kind, formal_types = _get_function_kind(function.name), [format_type(a.type) for a in function.arguments]
        role = f" in {position.role}" if position.role else ""
        self._add(f"call of a {kind} function{role}", position)
        if function.name in self.times.replaceable and position.role:
            self._add("test of a value that varying control may replace", position)
        self._add(f"call of a function that returns a {_get_category(format_type(function.returns))}", position)
        if position.role and any(type(node) in (For, While) for node in walk(function.body)):
            self._add(f"call of a function with a loop{role}", position)
        if len(self.types.functions[function.name]) > 1:
            self._add("call of an overloaded function", position)
        for argument, formal_type in zip(call.arguments, formal_types, strict=True):
            # stanc's inliner repeats a container argument at each use, and drops an argument that is not used.
            if has_call(argument, "_lp") or (formal_type not in SCALARS and has_call(argument, "_rng")):
                self._add("argument with a side effect", position)
            self._add(Form("declaration", (formal_type,)), position)
        self._add_promotions(call.arguments, formal_types, position)
        self._visit_function(function, position)

    def _visit_function(self, function: Function, position: Position) -> None:
        if any(function is caller for caller in position.calls):
            self._add("recursive call", position)
        elif (id(function), position.context) not in self._visited:
            self._visited.add((id(function), position.context))
            inner = Position(position.context, position.location, calls=(*position.calls, function))
            self._visit_body(function.body or (), inner)

    def _visit_higher_order_call(self, call: Call, position: Position) -> None:
        self._add(Form("solver", (call.name,)), position)
        for argument in call.arguments[1:]:
            traits = self.types.get_type(argument), self._describe_time(argument, position)
            self._add(Form("solver argument", traits), position)
        callback = call.arguments[0]
        overloads = self.types.functions.get(callback.name, []) if isinstance(callback, Name) else []
        if len(overloads) != 1:
            self._add("overloaded function passed to a solver", position)
        # stanli evaluates map_rect's function in place, and may interpret a solver's as it does transformed data.
        contexts = [position.context] if call.name == "map_rect" else [Context.CALLBACK, Context.DATA]
        for function in overloads:
            for context in contexts:
                self._visit_function(function, position._replace(context=context))


def _find_last_statements(body: Body) -> list[Statement]:
    """The statements after which the body ends."""
    if body and isinstance(last := body[-1], Block | If):
        return _find_last_statements(last.body) + _find_last_statements(getattr(last, "otherwise", ()))
    return list(body[-1:])
