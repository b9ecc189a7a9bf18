"""Splits every increment of the target, direct or through a variable, into one statement per density term."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from cutstan.analysis.passes.inline import can_inline, has_effects, inline_call
from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.analysis.passes.type_inference import INT, REAL, Scope, get_dimensions, is_scalar
from cutstan.syntax import builtin_tables
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Body,
    Call,
    CallStatement,
    Conditional,
    Declaration,
    Expression,
    For,
    If,
    Increment,
    Index,
    Literal,
    Name,
    Program,
    Statement,
    Tilde,
    Unary,
    While,
)
from cutstan.syntax.traversal import collect_names, get_assigned_roots, get_defined_name, rewrite, walk

PLACEHOLDER = Name("_")


@dataclass(frozen=True)
class Summand:
    """`linear_form` with PLACEHOLDER replaced by `value`, or by the sum of its elements if `is_summed` is set."""

    value: Expression
    linear_form: Expression = PLACEHOLDER
    is_summed: bool = False

    @property
    def is_negative(self) -> bool:
        return sum(type(node) is Unary and node.operator == "-" for node in walk(self.linear_form)) % 2 == 1


def substitute_placeholder(form: Expression, value: Expression) -> Expression:
    """Returns `form` with `value` substituted for PLACEHOLDER."""
    return rewrite(form, lambda node: value if node == PLACEHOLDER else node)


@dataclass(frozen=True)
class Term(Statement):
    """Adds `summand` to the target, or to the accumulator element `sink`. It has a row per element of its value.

    The terms of one statement share a `group`; those of one inlined function share a negative one. `original_statement`
    holds the original statement and its term count. It is a list so that tree traversals skip it.
    """

    summand: Summand
    group: int
    sink: Expression | None = None
    original_statement: list[tuple[Statement, int]] = field(default_factory=list, compare=False)
    is_transform_jacobian: bool = False


@dataclass(frozen=True)
class AccumulatorAdd(Statement):
    """Adds accumulators to the target or to `sink`, which is first reset to zero unless `keeps_sink` is set."""

    summands: tuple[Summand, ...]
    sink: Expression | None = None
    keeps_sink: bool = True


@dataclass(frozen=True)
class _InlinedBlock(Block):
    """The body of an inlined function, all of whose terms are in `group`."""

    group: int = 0


def split_density_terms(
    program: Program, inlined_functions: Collection[str], non_accumulators: Collection[str]
) -> tuple[Program, frozenset[str]]:
    """Returns the program with a Term or a Tilde for each density term, and the names of its accumulators.

    An accumulator is a variable, not in `non_accumulators`, that only sums terms which are then added to the target.
    `inlined_functions` are inlined where a call is a term; `_lp` functions are inlined wherever possible.
    """
    density_blocks = (Block(program.transformed_parameters), Block(program.model))
    splitter = _TermSplitter(program, inlined_functions)
    density_blocks = splitter.split_body(density_blocks)  # type: ignore[assignment]
    # Inlining a function can introduce more accumulators.
    while new_accumulators := splitter.find_new_accumulators(density_blocks, non_accumulators):
        splitter.accumulators |= new_accumulators
        density_blocks = splitter.split_body(density_blocks)  # type: ignore[assignment]
    # Sites are keyed by statement identity, and inlining can duplicate a statement.
    transformed_parameters, model = rewrite(density_blocks, _copy_statement)
    return replace(program, transformed_parameters=transformed_parameters.body, model=model.body), frozenset(
        splitter.accumulators
    )


def _copy_statement(node: Any) -> Any:
    if type(node) is _InlinedBlock:
        return Block(node.body, location=node.location)
    return replace(node) if isinstance(node, Statement) else node


def _is_zero(value: Expression | None) -> bool:
    match value:
        case Literal(text):
            return not text.strip("0.")
        case Call(name, arguments):
            return name.startswith("zeros_") or (name.startswith("rep_") and _is_zero(arguments[0]))
    return value is None


class _TermSplitter:
    def __init__(self, program: Program, inlined_functions: Collection[str]) -> None:
        self.scope, self.name_generator, self.inlined_functions = (
            Scope(program),
            NameGenerator(program),
            inlined_functions,
        )
        self.data_names = {
            statement.name
            for statement in program.data + program.transformed_data
            if isinstance(statement, Declaration)
        }
        self.accumulators: set[str] = set()
        self.group_count = 0

    def split_body(self, body: Body, group: int = 0) -> Body:
        return tuple(new_statement for statement in body for new_statement in self.split_statement(statement, group))

    def split_statement(self, statement: Statement, group: int) -> Body:
        self.scope.declare([statement])
        match statement:
            case If():
                then_branch, else_branch = (
                    self.split_body(statement.body, group),
                    self.split_body(statement.otherwise, group),
                )
                return (replace(statement, body=then_branch, otherwise=else_branch),)
            case _InlinedBlock():
                return (replace(statement, body=self.split_body(statement.body, statement.group)),)
            case Block() | For() | While():
                return (replace(statement, body=self.split_body(statement.body, group)),)
            case Term():
                return (statement,) if self._is_fully_split(statement) else self._resplit_term(statement)
            case AccumulatorAdd():
                return (statement,)
        if inlined_statements := self._inline_effect_call(statement):
            return self.split_body(inlined_statements, group)
        match statement:
            case Increment(value):
                return self._split_increment(Summand(value), None, statement, group)
            case Tilde(variate, family, arguments, None) if (
                self.scope.get_density_name(family) in self.inlined_functions
            ):
                call = Call(self.scope.get_density_name(family), (variate, *arguments))
                return self._split_increment(Summand(call), None, statement, group)
            case Declaration(_, name, value) if name in self.accumulators and value is not None:
                assignment = Assignment(Name(name), "=", value, location=statement.location)
                return self.split_body((replace(statement, value=None), assignment), group)
            case Assignment(target, operator, value) if get_assigned_roots(target)[0] in self.accumulators:
                summand = Summand(value, Unary("-", PLACEHOLDER) if operator == "-=" else PLACEHOLDER)
                return self._split_increment(summand, target, statement, group, keeps_sink=operator != "=")
        return (statement,)

    def _is_fully_split(self, term: Term) -> bool:
        return not collect_names(term.summand.value) & self.accumulators

    def _resplit_term(self, term: Term) -> Body:
        return self._split_increment(term.summand, term.sink, term, term.group)

    def _split_increment(
        self, total: Summand, sink: Expression | None, source_statement: Statement, group: int, keeps_sink: bool = True
    ) -> Body:
        self.group_count += 1
        summands = [] if _is_zero(total.value) else list(self._split_summand(total))
        accumulator_summands = tuple(
            summand for summand in summands if collect_names(summand.value) & self.accumulators
        )
        statements: list[Statement] = (
            [AccumulatorAdd(accumulator_summands, sink, keeps_sink, location=source_statement.location)]
            if accumulator_summands or not keeps_sink
            else []
        )
        original_statement: list[tuple[Statement, int]] = []
        is_jacobian = isinstance(source_statement, Increment | Term) and source_statement.is_transform_jacobian
        for summand in summands:
            if summand not in accumulator_summands:
                term = Term(
                    summand,
                    group or self.group_count,
                    sink,
                    original_statement,
                    is_jacobian,
                    location=source_statement.location,
                )
                statements.extend(self._inline_term(term))
        if type(source_statement) is Increment and all(type(new_statement) is Term for new_statement in statements):
            original_statement.append((replace(source_statement, total="target"), len(statements)))
        return tuple(statements)

    def _inline_term(self, term: Term) -> Body:
        call = term.summand.value
        if not (
            isinstance(call, Call)
            and get_defined_name(call.name) in self.inlined_functions
            and not term.summand.is_summed
        ):
            return (term,)
        function = self.scope.resolve_overload(call)
        if function is None or not can_inline(function, self.scope):
            return (term,)

        def rewrite_return(value: Expression, return_statement: Statement) -> Body:
            increment = substitute_placeholder(term.summand.linear_form, value)
            if term.sink:
                return (Assignment(term.sink, "+=", increment, location=return_statement.location),)
            return (Increment(increment, location=return_statement.location),)

        body = inline_call(call, function, rewrite_return, self.scope, self.name_generator)
        self.group_count += 1
        group = min(term.group, 0) or -self.group_count
        return (_InlinedBlock(self.split_body(body, group), group=group, location=term.location),)

    def _split_summand(self, total: Summand) -> Iterator[Summand]:
        """Yields the summands of `total`, distributing signs, weights and conditions over sums."""
        value, form = total.value, total.linear_form
        value_type = self.scope.of(value)

        def split_operand(subexpression: Expression, inner_form: Expression = PLACEHOLDER) -> Iterator[Summand]:
            return self._split_summand(Summand(subexpression, substitute_placeholder(form, inner_form)))

        if total.is_summed or not is_scalar(value_type):
            rank = len(get_dimensions(value_type)) if value_type else 0
            if value_type and rank > 1 and not collect_names(value) & self.accumulators:
                value = Call("to_vector" if rank == 2 and not value_type.array_sizes else "to_array_1d", (value,))
                value = value if value_type.kind == "real" or not value_type.array_sizes else total.value
            yield Summand(value, form, is_summed=total.is_summed or value_type is not None)
            return
        match value if value_type != INT else None:
            case Binary("+" | "-" as operator, left, right):
                yield from split_operand(left)
                yield from split_operand(right, PLACEHOLDER if operator == "+" else Unary("-", PLACEHOLDER))
            case Unary("-" | "+" as operator, operand):
                yield from split_operand(operand, Unary(operator, PLACEHOLDER))
            case Binary("*" | "/" as operator, left, right) if self._can_distribute_weight(left, right):
                yield from split_operand(left, Binary(operator, PLACEHOLDER, right))
            case Binary("*", left, right) if self._can_distribute_weight(right, left):
                yield from split_operand(right, Binary("*", left, PLACEHOLDER))
            case Conditional(condition, then_branch, else_branch) if self._contains_density_terms(value):
                zero = Literal("0")
                for subexpression, inner_form in (
                    (then_branch, Conditional(condition, PLACEHOLDER, zero)),
                    (else_branch, Conditional(condition, zero, PLACEHOLDER)),
                ):
                    yield from () if _is_zero(subexpression) else split_operand(subexpression, inner_form)
            case Call("sum", (container,)):
                yield from self._split_summand(Summand(container, form, is_summed=True))
            case Call("dot_self", (container,)):
                yield Summand(Call("square", (container,)), form, is_summed=True)
            case Call("squared_distance", (left, right)) if (left_type := self.scope.of(left)) and left_type.sizes:
                difference = Binary("-", Call("to_vector", (left,)), Call("to_vector", (right,)))
                yield Summand(Call("square", (difference,)), form, is_summed=True)
            case Call("dot_product", (left, right)):
                yield Summand(
                    Binary(".*", Call("to_vector", (left,)), Call("to_vector", (right,))), form, is_summed=True
                )
            case _:
                yield total

    def _can_distribute_weight(self, expression: Expression, weight: Expression) -> bool:
        """Returns whether to split `expression` and apply `weight` to each of its summands."""
        if (
            self.scope.of(expression) != REAL
            or not is_scalar(self.scope.of(weight))
            or self._contains_density_terms(weight)
        ):
            return False
        return self._contains_density_terms(expression) or collect_names(weight) <= self.data_names

    def _contains_density_terms(self, expression: Expression) -> bool:
        return not collect_names(expression) <= self.data_names and any(
            type(node) is Call
            and (builtin_tables.get_density_family(node.name) or node.name in ("sum", "dot_self", "dot_product"))
            for node in walk(expression)
        )

    def _inline_effect_call(self, statement: Statement) -> Body:
        """Returns `statement` with its first `_lp` call inlined, or an empty body if no call can be inlined."""
        for call in walk(statement):
            if type(call) is Call and has_effects(call.name):
                function = self.scope.resolve_overload(call)
                if function is None or not can_inline(function, self.scope):
                    return ()
                prologue: Body = ()
                epilogue: Body = ()
                result: Expression = PLACEHOLDER
                if isinstance(statement, Declaration) and statement.value is call:
                    prologue, result = (replace(statement, value=None),), Name(statement.name)
                elif isinstance(statement, Assignment) and statement.value is call and statement.operator == "=":
                    result = statement.target
                elif not (isinstance(statement, CallStatement) and statement.call is call):
                    if function.returns.kind != "real" or function.returns.array_rank or _is_lazy(statement):
                        return ()
                    result = Name(self.name_generator.make_unique(call.name.rpartition("_")[0] + "_value"))
                    prologue = (Declaration(REAL, result.name, location=statement.location),)
                    epilogue = (_replace_once(statement, call, result),)

                def rewrite_return(value: Expression, return_statement: Statement, result: Expression = result) -> Body:
                    return (Assignment(result, "=", value, location=return_statement.location),)

                body = inline_call(call, function, rewrite_return, self.scope, self.name_generator)
                return (*prologue, Block(body, location=statement.location, comments=statement.comments), *epilogue)
        return ()

    def find_new_accumulators(self, density_blocks: Body, non_accumulators: Collection[str]) -> set[str]:
        """Returns the variables assigned elementwise and read only as summands of the target or of each other."""
        statements = [node for node in walk(density_blocks) if isinstance(node, Statement)]
        candidates = {
            item.name
            for item in statements
            if type(item) is Declaration and item.type.kind in ("real", "vector", "matrix")
        }
        candidates -= {*non_accumulators, *self.accumulators}
        transfers: list[tuple[str | None, set[str]]] = []
        for statement in statements:
            self.scope.declare([statement])
            sink, summands, other_reads = self._decompose_statement(statement)
            name = get_assigned_roots(sink)[0] if sink else None
            if name in candidates and summands is None:
                candidates.remove(name)
            read_names = {
                get_assigned_roots(item.value)[0]
                for item in summands or ()
                if isinstance(item.value, Name | Index) and get_assigned_roots(item.value)
            }
            non_summand_reads: list[Any] = [item.linear_form for item in summands or ()]
            non_summand_reads += [
                item.value.indices if type(item.value) is Index and get_assigned_roots(item.value) else item.value
                for item in summands or ()
                if type(item.value) is not Name
            ]
            candidates -= collect_names([*other_reads, *non_summand_reads])
            transfers.append((None if name in self.accumulators else name, read_names))
        # A variable that is added to a non-accumulator is not an accumulator either.
        while (
            disqualified := {
                source for sink, sources in transfers if sink and sink not in candidates for source in sources
            }
            & candidates
        ):
            candidates -= disqualified
        return candidates & {source for _, sources in transfers for source in sources}

    def _decompose_statement(self, statement: Statement) -> tuple[Expression | None, list[Summand] | None, list[Any]]:
        """Returns the assignment target, the summands added to it (None if it is not a sum), and the other reads."""
        sink: Expression
        other_reads: list[Any]
        match statement:
            case Term():
                return None, [statement.summand], [statement.sink]
            case Declaration(declared_type, name, value):
                sink, operator, other_reads = Name(name), "=", [declared_type]
            case Assignment(sink, operator, value):
                other_reads = [node.indices for node in walk(sink) if type(node) is Index]
            case Tilde() | CallStatement():
                return None, [], [statement]
            case _:
                return None, [], [getattr(statement, "condition", None), getattr(statement, "over", None)]
        if operator == "=" and _is_zero(value):
            return sink, [], [*other_reads, value]
        if value and operator in ("=", "+=", "-=") and self.scope.of(sink) == REAL:
            return sink, list(self._split_summand(Summand(value))), other_reads
        return sink, None, [*other_reads, value]


def _is_lazy(statement: Statement) -> bool:
    """Returns whether `statement` contains a conditionally evaluated expression."""
    return any(hasattr(node, "condition") or getattr(node, "operator", "") in ("&&", "||") for node in walk(statement))


def _replace_once(statement: Statement, call: Call, result: Expression) -> Statement:
    pending_replacements = [result]
    return rewrite(
        statement, lambda node: pending_replacements.pop() if node is call and pending_replacements else node
    )
