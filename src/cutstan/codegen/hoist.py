"""Hoists computations that depend only on data and upstream values into transformed data, which runs once per draw.

A variable is varying if it depends on the stage's parameters, and invariant otherwise.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from cutstan.analysis.passes.inline import has_effects
from cutstan.analysis.passes.simplify import NameGenerator, filter_statements
from cutstan.analysis.passes.type_inference import ONE, UNKNOWN_SIZE, Scope, is_scalar, make_sum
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
from cutstan.syntax.traversal import collect_assigned_names, collect_names, map_children, walk
from cutstan.syntax.types import unconstrained

Compound = If | Block | For | While


def hoist_invariants(program: Program, names: NameGenerator, upstream_names: Collection[str]) -> Program:
    """Hoists whole statements, then expressions. `upstream` names the data that change with each draw."""
    varying_names = _find_dependents(
        program.transformed_parameters + program.model, (declaration.name for declaration in program.parameters)
    )
    return _ExpressionHoister(
        _move_statements(program, varying_names), names, varying_names, upstream_names
    ).rewrite_program()


def _has_side_effects(tree: Any) -> bool:
    """Whether `tree` changes the target or has another side effect, and so cannot move to transformed data."""
    return any(
        type(node) in (Tilde, Increment, CallStatement)
        or (type(node) is Call and (has_effects(node.name) or node.name.endswith(("_lupdf", "_lupmf"))))
        for node in walk(tree)
    )


def _has_jump(tree: Any) -> bool:
    return any(type(node) is Jump for node in walk(tree))


def _collect_header_names(statement: Statement) -> set[str]:
    """Returns the names in the condition of a branch or the range of a loop."""
    return collect_names([getattr(statement, "condition", None), getattr(statement, "over", None)])


def _find_dependents(body: Body, names: Iterable[str]) -> set[str]:
    """Returns `names`, and every variable of `body` with a data or control dependence on them."""
    dependents, previous_count = set(names), -1

    def visit(statements: Body, is_control_dependent: bool) -> None:
        for statement in statements:
            if isinstance(statement, Compound):
                is_body_dependent = is_control_dependent or bool(
                    (collect_names(statement) if _has_jump(statement) else _collect_header_names(statement))
                    & dependents
                )
                if is_body_dependent and isinstance(statement, For):
                    dependents.add(statement.variable)
                visit(statement.body + getattr(statement, "otherwise", ()), is_body_dependent)
            elif is_control_dependent or collect_names(statement) & dependents or _has_side_effects(statement):
                dependents.update(collect_assigned_names(statement))

    while previous_count != len(dependents):
        previous_count = len(dependents)
        visit(body, False)
    return dependents


def _move_statements(program: Program, varying_names: set[str]) -> Program:
    """Moves invariant top-level statements to transformed data.

    A variable moves with all of its assignments, provided that the remaining statements read only its final value.
    """
    body = program.transformed_parameters + program.model
    declaration_counts = Counter(
        getattr(child, "variable", None) or child.name for child in walk(body) if type(child) in (Declaration, For)
    )
    top_level_names = {statement.name for statement in body if isinstance(statement, Declaration)}
    writes = [collect_assigned_names(statement) & top_level_names for statement in body]
    reads = [collect_names(statement) & top_level_names for statement in body]
    is_invariant = [
        bool(writes[index]) and not (collect_names(statement) & varying_names or _has_side_effects(statement))
        for index, statement in enumerate(body)
    ]
    unmovable_names = {name for name in top_level_names if name in varying_names or declaration_counts[name] > 1}
    previous_count, is_moved = -1, is_invariant
    while previous_count != len(unmovable_names):
        previous_count, earlier_reads = len(unmovable_names), set[str]()
        is_moved = [
            is_invariant[index] and not (writes[index] | reads[index]) & unmovable_names for index in range(len(body))
        ]
        for index in range(len(body)):
            unmovable_names |= writes[index] & earlier_reads if is_moved[index] else writes[index]
            earlier_reads |= set() if is_moved[index] else reads[index]
    model_start = len(program.transformed_parameters)
    return replace(
        program,
        transformed_data=program.transformed_data
        + tuple(statement for index, statement in enumerate(body) if is_moved[index]),
        transformed_parameters=tuple(
            statement for index, statement in enumerate(body[:model_start]) if not is_moved[index]
        ),
        model=tuple(statement for index, statement in enumerate(body) if index >= model_start and not is_moved[index]),
    )


class _ExpressionHoister:
    """Replaces invariant expressions by variables of transformed data.

    An expression that reads local variables is stored by a precomputation: a copy of the density with only its
    invariant statements. Inside loops, the stored variable is an array with one entry per iteration.
    """

    def __init__(
        self, program: Program, names: NameGenerator, varying_names: set[str], upstream_names: Collection[str]
    ) -> None:
        self.source, self.names, self.varying_names, self.scope = program, names, varying_names, Scope(program)
        self.data_names = {
            statement.name
            for statement in program.data + program.transformed_data
            if isinstance(statement, Declaration)
        }
        self.upstream_names = _find_dependents(
            program.transformed_data + program.transformed_parameters + program.model, upstream_names
        )
        self.declarations: list[Statement] = []
        self.hoisted_variables: dict[Expression, Name] = {}
        self.statement_stack: list[Statement] = []  # the enclosing statements, then the current one
        self.pending_assignments: list[Statement] = []  # precomputed assignments for the current statement

    def rewrite_program(self) -> Program:
        (transformed_parameters, transformed_precomputation), (model, model_precomputation) = (
            self._rewrite_body(self.source.transformed_parameters),
            self._rewrite_body(self.source.model),
        )
        hoisted_statements, stored_names = tuple(self.declarations), collect_assigned_names(self.declarations)
        if collect_assigned_names(transformed_precomputation + model_precomputation) & stored_names:
            hoisted_statements += _remove_dead_statements(
                (Block(transformed_precomputation + model_precomputation),), stored_names
            )
            output_names = {
                statement.name for statement in transformed_parameters if isinstance(statement, Declaration)
            }
            blocks: Any = _remove_dead_statements(
                (Block(transformed_parameters), Block(model)), output_names | self.varying_names
            )
            transformed_parameters, model = (block.body for block in blocks)
        transformed_data = self.source.transformed_data + hoisted_statements
        return replace(
            self.source, transformed_data=transformed_data, transformed_parameters=transformed_parameters, model=model
        )

    def _rewrite_body(self, body: Body) -> tuple[Body, Body]:
        """Returns `body` with invariant expressions replaced, and the precomputation of those expressions."""
        kept_statements: list[Statement] = []
        precomputation: list[Statement] = []
        for statement in body:
            self.scope.declare([statement])
            self.statement_stack.append(statement)
            changed_fields: dict[str, Any] = {}
            if not isinstance(statement, Compound):
                self.pending_assignments = []
                for field in ("value", "arguments"):
                    if (original := getattr(statement, field, None)) is not None:
                        changed_fields[field] = self._rewrite_expression(original, self._get_assigned_type(statement))
                kept_statements.append(replace(statement, **changed_fields))
                precomputation += [*self.pending_assignments, *filter(self._is_invariant, kept_statements[-1:])]
            elif isinstance(statement, While) or _has_jump(statement) or not self._is_invariant(statement):
                kept_statements.append(statement)
                precomputation += filter_statements(Block((statement,)), self._is_invariant).body
            else:
                rewritten_bodies = {
                    field_name: self._rewrite_body(vars(statement)[field_name])
                    for field_name in ("body", "otherwise")
                    if field_name in vars(statement)
                }
                for pair_index, statements in enumerate((kept_statements, precomputation)):
                    changed_fields = {field: body_pair[pair_index] for field, body_pair in rewritten_bodies.items()}
                    statements.append(replace(statement, **changed_fields))
            self.statement_stack.pop()
        return tuple(kept_statements), tuple(precomputation)

    def _get_assigned_type(self, statement: Statement) -> Type | None:
        """Returns the type of the variable that `statement` initialises or assigns with `=`, if any."""
        if isinstance(statement, Declaration):
            return unconstrained(statement.type)
        is_simple_assignment = isinstance(statement, Assignment) and statement.operator == "="
        return self.scope.of(statement.target) if isinstance(statement, Assignment) and is_simple_assignment else None

    def _is_invariant(self, statement: Statement) -> bool:
        if isinstance(statement, Compound):
            return not _collect_header_names(statement) & self.varying_names
        return not (
            _has_side_effects(statement)
            or (collect_names(statement) | collect_assigned_names(statement)) & self.varying_names
        )

    def _rewrite_expression(self, node: Any, declared_type: Type | None = None) -> Any:
        if isinstance(node, Conditional | Range) or getattr(node, "operator", "") in ("&&", "||"):
            return node  # an operand may be invalid when it is not evaluated
        is_computation = isinstance(node, Binary | Unary) or (
            isinstance(node, Call) and not node.name.startswith("rep_")
        )
        if (
            is_computation
            and not (collect_names(node) & self.varying_names or _has_side_effects(node))
            and (stored := self._store_expression(node, declared_type))
        ):
            return stored
        return map_children(node, self._rewrite_expression)

    def _store_expression(self, node: Expression, declared_type: Type | None) -> Expression | None:
        """Stores `node` in transformed data and returns a reference. None if that is invalid or saves nothing."""
        value_type, read_names, statement = self.scope.of(node), collect_names(node), self.statement_stack[-1]
        value_type = declared_type if value_type is None or UNKNOWN_SIZE in walk(value_type) else value_type
        # stanli holds a stored value as a parameter, which cannot be an integer.
        if (
            value_type is None
            or value_type.kind not in ("real", "vector", "row_vector", "matrix")
            or UNKNOWN_SIZE in walk(value_type)
        ):
            return None
        called_names = [
            child.name
            for child in walk(node)
            if type(child) is Call and child.name not in builtin_tables.SIZE_FUNCTIONS
        ]
        if (
            not collect_names(value_type) <= self.data_names
            or not read_names
            or (is_scalar(value_type) and not called_names)
        ):
            return None
        if len(self.statement_stack) == 1 and read_names <= self.data_names | self.scope.functions.keys():
            if node not in self.hoisted_variables:
                self.hoisted_variables[node] = self._declare_variable(value_type, node)
            return self.hoisted_variables[node]
        is_expensive = any(
            name not in builtin_tables.ELEMENTWISE and name not in builtin_tables.REDUCTIONS for name in called_names
        )
        is_expensive |= len(value_type.sizes) > 0 and not any(
            isinstance(enclosing, For) for enclosing in self.statement_stack
        )
        if not (is_expensive and read_names & self.upstream_names) or (trip_counts := self._get_trip_counts()) is None:
            return None
        name = self._declare_variable(
            replace(value_type, array_sizes=(*trip_counts.values(), *value_type.array_sizes)), None
        )
        reference = Index(name, tuple(trip_counts)) if trip_counts else name
        self.pending_assignments.append(Assignment(reference, "=", node, location=statement.location))
        return reference

    def _get_trip_counts(self) -> dict[Expression, Expression] | None:
        """Maps each enclosing loop's 1-based iteration index to its trip count. None unless data give all counts."""
        trip_counts: dict[Expression, Expression] = {}
        for loop in self.statement_stack:
            match loop:
                case For(variable, Range(low, high)) if low and high and _collect_header_names(loop) <= self.data_names:
                    trip_count = Call("max", (make_sum(Binary("-", high, low), ONE), Literal("0")))
                    iteration_index = make_sum(Binary("-", Name(variable), low), ONE)
                    trip_counts |= {Name(variable): high} if low == ONE else {iteration_index: trip_count}
                case For():
                    return None
        return trip_counts

    def _declare_variable(self, declared_type: Type, value: Expression | None) -> Name:
        statement = self.statement_stack[-1]
        base_name = min(collect_assigned_names(statement), default="") or next(
            child.name for child in walk(statement) if type(child) is Name
        )
        name = self.names.make_unique(f"{base_name}_fixed")
        self.declarations.append(Declaration(declared_type, name, value, location=statement.location))
        return Name(name)


def _remove_dead_statements(blocks: Body, names: set[str]) -> Body:
    """Removes the statements of `blocks` that neither the target nor the variables `names` depend on."""
    live_names, previous_count = set(names), -1

    def is_live(statement: Statement) -> bool:
        return (
            _has_jump(statement) or _has_side_effects(statement) or bool(collect_assigned_names(statement) & live_names)
        )

    kept_statements = blocks
    while previous_count != len(live_names):
        previous_count = len(live_names)
        kept_statements = filter_statements(blocks, is_live)
        live_names |= collect_names(kept_statements)
    return kept_statements
