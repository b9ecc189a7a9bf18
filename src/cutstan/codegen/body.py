"""Builds a stage's transformed parameters and model blocks: the user's statements, restricted to a slice template."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from cutstan.analysis.passes.split_terms import PLACEHOLDER, AccumulatorAdd, Term
from cutstan.analysis.passes.type_inference import INT, ONE, Scope, make_sum
from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes
from cutstan.analysis.tracing.sites import Site
from cutstan.codegen.auxiliary_data import AuxiliaryData
from cutstan.codegen.density import UnknownTypeError, build_row_count, build_target_increment, select_rows
from cutstan.codegen.slice_template import SliceTemplate, TermKey
from cutstan.codegen.slicing import ProgramSlice, Slicer, can_restrict, has_static_trip_count
from cutstan.errors import CutstanError
from cutstan.syntax.ast import (
    Assignment,
    Binary,
    Block,
    Body,
    Declaration,
    Expression,
    For,
    If,
    Increment,
    Index,
    Literal,
    Name,
    Range,
    Statement,
    Tilde,
    Unary,
    While,
)
from cutstan.syntax.printer import format_stan
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_assigned_roots, walk
from cutstan.syntax.types import unconstrained

# Negating a branch with no statements nests the rest of an `else if` chain, so a long chain keeps its empty branches.
MAX_NEGATED_BRANCHES = 20


class BodyWriter:
    """Rewrites the traced statements for `template`, declaring masks and index arrays in `auxiliary_data`.

    With `keep_constants`, densities are normalised. `is_shared` means that several stages run the program. With
    `pointwise_name`, each row is added to its observation's element of that vector instead of the target.
    """

    def __init__(
        self,
        slicer: Slicer,
        template: SliceTemplate,
        auxiliary_data: AuxiliaryData,
        *,
        keep_constants: bool,
        is_shared: bool,
        pointwise_name: str,
    ) -> None:
        self.ownership, self.template, self.auxiliary_data = slicer.ownership, template, auxiliary_data
        self.keep_constants, self.is_shared, self.pointwise_name = keep_constants, is_shared, pointwise_name
        self.program = program = slicer.trace.program
        self.scope = Scope(program)
        self.site_by_statement_id = {id(site.statement): site for site in slicer.sites}
        self.local_names = collect_assigned_names((program.transformed_parameters, program.model))
        self.counters: dict[Site, Name] = {}
        self.declaring_loops: dict[str, Site | None] = {}
        self.partly_assigned: set[str] = set()  # variables with elements that the stage never assigns

    def build_blocks(self) -> tuple[Body, Body]:
        """Returns the transformed parameters block and the model block."""
        transformed_parameters = self._rewrite_statements(self.program.transformed_parameters)
        model = self._rewrite_statements(self.program.model)
        used_names: set[str] = set()
        model = _remove_unused_declarations(model, used_names)
        used_names |= self.template.checked_variables
        transformed_parameters = tuple(
            replace(statement, type=unconstrained(statement.type))
            if type(statement) is Declaration and statement.name not in self.template.checked_variables
            else statement
            for statement in transformed_parameters
        )
        return _remove_unused_declarations(transformed_parameters, used_names), model

    def _rewrite_body(self, body: Body) -> Body:
        return _remove_unused_declarations(self._rewrite_statements(body), set())

    def _rewrite_statements(self, body: Body) -> Body:
        """Rewrites `body`. A source statement whose terms are all unchanged is restored to its original form."""
        statements: list[Statement] = []
        unchanged_terms: list[Term] = []  # consecutive unchanged terms that were split from one source statement
        for statement in body:
            self.scope.declare([statement])
            site = self.site_by_statement_id[id(statement)]
            replacements = tuple(self._rewrite_statement(statement, site))
            statements += replacements
            if isinstance(statement, Term) and statement.original_statement and self._is_unchanged(site):
                unchanged_terms = [
                    *(term for term in unchanged_terms if term.original_statement is statement.original_statement),
                    statement,
                ]
                original, term_count = statement.original_statement[0]
                if len(unchanged_terms) == term_count:
                    statements[-term_count:] = [original]
        return tuple(statements)

    def _is_unchanged(self, site: Site) -> bool:
        """Whether the term at `site` is kept with all of its rows, no guard and no weight."""
        term_keys = [term_key for term_key in self.template.term_keys if term_key[0] == site.index]
        modified_keys = self.template.guarded | self.template.split_terms
        return (
            term_keys == [(site.index, "")]
            and term_keys[0] not in modified_keys
            and not (self.keep_constants or self.pointwise_name)
        )

    def _rewrite_statement(self, statement: Statement, site: Site) -> Iterator[Statement]:
        """Yields the statements that replace `statement`: none if the template omits it."""
        is_kept = site.index in self.template.kept_sites
        if isinstance(statement, Tilde | Term):
            for term_key in self.template.term_keys:
                if term_key[0] == site.index:
                    yield self._rewrite_term(statement, site, term_key)
            return
        if isinstance(statement, Declaration):
            self.declaring_loops[statement.name] = site.loop
            if statement.value is None or (is_kept and not self._needs_guard(site)):
                yield statement
                return
            yield replace(statement, value=None)
            statement = Assignment(Name(statement.name), "=", statement.value, location=statement.location)
        if site.instances.size and (not is_kept or self._needs_guard(site)):
            self.partly_assigned |= collect_assigned_names(statement)
        if isinstance(statement, Assignment):
            self.partly_assigned.update(
                name for name in get_assigned_roots(statement.target) if self._skips_iterations(site, name)
            )
        if (
            is_kept
            and not isinstance(statement, AccumulatorAdd)
            and (rewritten := self._rewrite_compound(statement, site))
        ):
            if self._needs_guard(site):
                rewritten = self._add_guard(
                    rewritten, site, lambda program_slice: program_slice.instances.get(site.index, NO_NODES)
                )
            yield rewritten

    def _skips_iterations(self, site: Site, name: str) -> bool:
        """Whether a loop between the declaration of `name` and `site` omits iterations."""
        loop = site.loop
        while loop and loop is not self.declaring_loops.get(name):
            if loop.index in self.template.restricted_loops or loop.index in self.template.guarded:
                return True
            loop = loop.loop
        return False

    def _needs_guard(self, site: Site) -> bool:
        """Whether the statement at `site` must be wrapped in a test of an auxiliary flag.

        In a branch or range loop the nested statements have their own guards. It needs one only if its header or a size
        inside it reads a local variable, which may be unassigned.
        """
        statement = site.statement
        if site.index not in self.template.guarded or not has_static_trip_count(site.loop):
            return False
        if isinstance(statement, If | Block) or can_restrict(site):
            header_expressions = [getattr(statement, "condition", None), getattr(statement, "over", None)]
            sizes = [node.type for node in walk(statement) if type(node) is Declaration]
            return bool(collect_names([*header_expressions, *sizes]) & self.local_names)
        return True

    def _rewrite_compound(self, statement: Statement, site: Site) -> Statement | None:
        """Rewrites the bodies of a compound statement, or returns None if they become empty."""
        if not isinstance(statement, If | Block | For | While):
            return statement
        body = self._rewrite_body(statement.body)
        if isinstance(statement, If):
            if (else_body := self._rewrite_body(statement.otherwise)) and not body:
                if sum(type(node) is If for node in walk(else_body)) >= MAX_NEGATED_BRANCHES:
                    return replace(statement, body=(), otherwise=else_body)
                return replace(
                    statement, condition=_negate_condition(statement.condition), body=else_body, otherwise=()
                )
            return replace(statement, body=body, otherwise=else_body) if body else None
        if not body or isinstance(statement, Block):
            return replace(statement, body=body) if body else None
        if isinstance(statement, For) and site.index in self.template.restricted_loops:
            statement = self._restrict_loop(replace(statement, body=body), site)
            body = statement.body
        if counter := self.counters.get(site):
            body = (Assignment(counter, "+=", ONE), *body)
        loop = replace(statement, body=body)
        if site.loop or not self.counters:
            return loop
        # The outermost loop declares the iteration counters of its whole nest.
        counters = tuple(Declaration(INT, name.name, Literal("0")) for name in self.counters.values())
        self.counters = {}
        return Block((*counters, replace(loop, comments=())), comments=loop.comments)

    def _get_counter(self, site: Site) -> Name:
        """Returns the variable that counts the iterations of the loop around `site`, creating it on first use."""
        assert site.loop
        if not has_static_trip_count(site.loop):
            raise CutstanError(
                "This term is in different modules in different iterations of a loop that the data alone do not fix.",
                site.statement.location,
                "Give each module's data a loop of its own, or move the loop out of the branch that parameters decide.",
            )
        if site.loop not in self.counters:
            variable = getattr(site.loop.statement, "variable", "loop")
            self.counters[site.loop] = Name(self.auxiliary_data.names.make_unique(f"{variable}_turn"))
        return self.counters[site.loop]

    def _add_guard(self, statement: Statement, site: Site, get_instances: Callable[[ProgramSlice], Nodes]) -> Statement:
        """Wraps `statement` in an `if` that is true only for the instances that `get_instances` returns."""

        def compute_mask(program_slice: ProgramSlice) -> Any:
            active_iterations = site.instances[1][site.instances[0].searchsorted(get_instances(program_slice))]
            return np.isin(program_slice.get_enclosing_iterations(site), active_iterations)

        name_hint = f"use_line_{site.statement.location.line}" if site.statement.location else "use"
        if not site.loop:
            flag = self.auxiliary_data.add_integer(
                name_hint, "whether that line counts here", lambda program_slice: len(get_instances(program_slice))
            )
            return If(flag, (statement,), location=statement.location)
        mask = self.auxiliary_data.add_array(
            name_hint, "whether that line counts, on each turn of its loop", compute_mask
        )[0]
        return If(Index(mask, (self._get_counter(site),)), (statement,), location=statement.location)

    def _build_iteration_range(
        self, site: Site, name_hint: str, get_iterations: Callable[[ProgramSlice], Nodes]
    ) -> Range:
        """Returns the range of an auxiliary array that belongs to the current iteration of the loop around `site`.

        `get_iterations` returns the enclosing iteration of each entry of the array, in sorted order.
        """

        def compute_starts(program_slice: ProgramSlice) -> Any:
            iterations = get_iterations(program_slice)
            offsets = iterations.searchsorted(program_slice.get_enclosing_iterations(site))
            return np.concatenate([offsets, [len(iterations)]]) + 1

        starts, _ = self.auxiliary_data.add_array(
            f"{name_hint}_start", "where each turn's entries start", compute_starts
        )
        counter = self._get_counter(site)
        return Range(Index(starts, (counter,)), make_sum(Index(starts, (make_sum(counter, ONE),)), Literal("0"), -1))

    def _restrict_loop(self, loop: For, site: Site) -> For:
        """Makes `loop` iterate over an auxiliary array of the values that the slice needs."""

        def get_iteration_indices(program_slice: ProgramSlice) -> Nodes:
            return site.iterations[0].searchsorted(program_slice.iterations.get(site.index, NO_NODES))  # type: ignore[no-any-return]

        name_hint, comment = f"{loop.variable}_used", f"the values of {loop.variable} that count here"
        values = self.auxiliary_data.add_array(
            name_hint, comment, lambda program_slice: site.iterations[2][get_iteration_indices(program_slice)]
        )[0]
        if not site.loop:
            return replace(loop, over=values)

        def get_outer_iterations(program_slice: ProgramSlice) -> Any:
            loop_instances = site.iterations[1][get_iteration_indices(program_slice)]
            return site.instances[1][site.instances[0].searchsorted(loop_instances)]

        index_range = self._build_iteration_range(site, values.name, get_outer_iterations)
        return self._build_range_loop(replace(loop, over=values), index_range)

    def _build_range_loop(self, loop: For, index_range: Range) -> For:
        """Restricts a loop over an array to `index_range`. It indexes the array, because a slice would copy it."""
        assert isinstance(loop.over, Name)
        entry_index = Name(self.auxiliary_data.names.make_unique(f"{loop.variable}_entry"))
        declaration = Declaration(INT, loop.variable, Index(loop.over, (entry_index,)))
        return replace(loop, variable=entry_index.name, over=index_range, body=(declaration, *loop.body))

    def _rewrite_term(self, statement: Tilde | Term, site: Site, term_key: TermKey) -> Statement:
        """Returns the statement that adds the slice's rows of a term: all of them, or those in an auxiliary array."""
        ownership, auxiliary_data = self.ownership, self.auxiliary_data

        def get_rows(program_slice: ProgramSlice) -> Nodes:
            return program_slice.rows.get(term_key, NO_NODES)

        try:
            if self.pointwise_name:
                return self._build_pointwise_loop(statement, site, get_rows)
            if term_key not in self.template.split_terms:
                increment = self._build_increment(statement, site, term_key[1])
                if term_key in self.template.guarded:
                    return self._add_guard(
                        increment, site, lambda program_slice: np.unique(ownership.instance[get_rows(program_slice)])
                    )
                return increment
            variates = [node.name for node in walk(statement) if type(node) is Name and node != PLACEHOLDER]
            name_hint = f"{variates[0] if variates else 'term'}_rows"
            comment = "the rows of its statement that count here"
            row_indices = auxiliary_data.add_array(
                name_hint, comment, lambda program_slice: ownership.index[get_rows(program_slice)] + 1
            )[0]
            # stanli does not support a multi-index on an array of vectors.
            has_vector_array = any(
                operand_type.sizes and operand_type.array_sizes
                for operand_type in map(self.scope.of, _get_operands(statement))
                if operand_type
            )
            if not site.loop and not self.is_shared and not has_vector_array:
                self.scope.types[row_indices.name] = replace(INT, array_sizes=(Name(f"n_{row_indices.name}"),))
                return self._build_increment(select_rows(statement, row_indices, self.scope), site, term_key[1])
            row = self._make_row_variable()
            loop = For(
                row.name,
                row_indices,
                (self._build_increment(select_rows(statement, row, self.scope), site, term_key[1]),),
            )
            if not site.loop:
                return loop
            return self._build_range_loop(
                loop,
                self._build_iteration_range(
                    site, row_indices.name, lambda program_slice: ownership.iteration[get_rows(program_slice)]
                ),
            )
        except UnknownTypeError as error:
            raise CutstanError(
                f"This term must be taken row by row, but the shape of {format_stan(error.args[0])} is not known.",
                statement.location,
                "Assign that expression to a variable first.",
            ) from None

    def _make_row_variable(self) -> Name:
        row = Name(self.auxiliary_data.names.make_unique("i"))
        self.scope.types[row.name] = INT
        return row

    def _build_increment(self, statement: Tilde | Term, site: Site, weight: str) -> Statement:
        """Returns the statement that adds the term to the target, multiplied by the variable `weight` if named."""
        if isinstance(statement, Tilde):
            if not (weight or self.keep_constants):
                return statement
            if statement.truncation and (count := build_row_count(statement, self.scope)):
                row = self._make_row_variable()
                return For(
                    row.name,
                    Range(ONE, count),
                    (self._build_increment(select_rows(statement, row, self.scope), site, weight),),
                )
        value = self._build_term_value(statement, site, is_summed=bool(weight))
        return Increment(Binary("*", Name(weight), value) if weight else value, location=statement.location)

    def _build_term_value(self, statement: Tilde | Term, site: Site, is_summed: bool) -> Expression:
        """Returns the term's value, multiplied by its accumulator coefficient."""
        is_summed = is_summed or site.coefficient != 1
        value = build_target_increment(statement, self.scope, self.keep_constants, is_summed)
        return value if site.coefficient == 1 else Binary("*", Literal(repr(site.coefficient)), value)

    def _build_pointwise_loop(
        self, statement: Tilde | Term, site: Site, get_rows: Callable[[ProgramSlice], Nodes]
    ) -> Statement:
        """Returns a loop that adds each row of the term to its observation's pointwise log likelihood."""
        ownership = self.ownership

        def compute_observation_indices(program_slice: ProgramSlice) -> Any:
            all_observations = np.unique(ownership.observation[np.concatenate(list(program_slice.rows.values()))])
            return all_observations.searchsorted(ownership.observation[get_rows(program_slice)]) + 1

        observation_indices, entry_count = self.auxiliary_data.add_array(
            "observation", "the observation that each row scores", compute_observation_indices
        )
        entry_index = self._make_row_variable()
        if (site.rows[0] != site.rows[1]).any():
            row_indices, _ = self.auxiliary_data.add_array(
                "row_of", "each row's place", lambda program_slice: ownership.index[get_rows(program_slice)] + 1
            )
            self.scope.types[row_indices.name] = replace(INT, array_sizes=(entry_count,))
            statement = select_rows(statement, Index(row_indices, (entry_index,)), self.scope)
        index_range = (
            self._build_iteration_range(
                site, observation_indices.name, lambda program_slice: ownership.iteration[get_rows(program_slice)]
            )
            if site.loop
            else Range(ONE, entry_count)
        )
        target = Index(Name(self.pointwise_name), (Index(observation_indices, (entry_index,)),))
        increment = Assignment(target, "+=", self._build_term_value(statement, site, True), location=statement.location)
        return For(entry_index.name, index_range, (increment,))


def _remove_unused_declarations(body: Body, used_names: set[str]) -> Body:
    """Removes unused declarations from `body`, and adds the names in the remaining statements to `used_names`."""
    kept_statements = []
    for statement in reversed(body):
        if type(statement) is not Declaration or statement.name in used_names or statement.value is not None:
            kept_statements.append(statement)
            used_names |= collect_names(statement)
    return tuple(reversed(kept_statements))


def _get_operands(statement: Tilde | Term) -> tuple[Expression, ...]:
    if isinstance(statement, Tilde):
        return statement.variate, *statement.arguments
    return getattr(statement.summand.value, "arguments", ())


def _negate_condition(condition: Expression) -> Expression:
    match condition:
        case Unary("!", operand):
            return operand
        case Binary("==" | "!=" as operator, left, right):
            return Binary("!=" if operator == "==" else "==", left, right)
    return Unary("!", condition)
