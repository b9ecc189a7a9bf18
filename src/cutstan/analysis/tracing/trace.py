"""Abstractly interprets a program with known data and unknown parameters, and records elementwise dependence."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from cutstan.analysis.passes.type_inference import CORE_RANK, Scope, get_dimensions
from cutstan.analysis.tracing import data_validation
from cutstan.analysis.tracing.block_checks import check_generated_quantities, check_transformed_data
from cutstan.analysis.tracing.dataflow_graph import CONSTANT, NO_NODES, UNOBSERVED, DataflowGraph, Nodes
from cutstan.analysis.tracing.interpreter_state import Frame, get_traced_kind
from cutstan.analysis.tracing.nan_data import tag_nans
from cutstan.analysis.tracing.statements import StatementTracer
from cutstan.analysis.tracing.transformed_data import ProgramRunner, TransformedData
from cutstan.analysis.tracing.values import Array, EvaluationError, Opaque, Value, as_array, make_value, merge_nodes
from cutstan.errors import CutstanError
from cutstan.syntax.ast import Declaration, Expression, Literal, Program, Type
from cutstan.syntax.traversal import collect_assigned_names
from cutstan.syntax.types import unconstrained


@dataclass(frozen=True, eq=False)
class VariableNodes:
    """The graph nodes of a parameter or observed variable: one per element, in the order of Stan's CSV files."""

    name: str
    declaration: Declaration
    shape: tuple[int, ...]
    first_node: int
    is_sized: bool = True  # False if missing data leave the shape unknown; there is then one node

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nodes(self) -> Nodes:
        return np.arange(self.first_node, self.first_node + self.size).reshape(self.shape, order="F")

    @property
    def is_structured(self) -> bool:
        return self.declaration.type.kind not in CORE_RANK and self.is_sized

    @property
    def constrained_blocks(self) -> Nodes:
        """A row of nodes for each constrained block, such as a simplex or a correlation matrix."""
        rank = len(self.declaration.type.array_sizes)
        return self.nodes.reshape(prod(self.shape[:rank]), prod(self.shape[rank:]))


@dataclass(frozen=True)
class TraceInputs:
    """The input data. The `varying` variables change with each draw. Any may be missing unless `is_complete` is set."""

    data: Mapping[str, Any]
    varying: Collection[str] = ()
    is_complete: bool = True


class Trace:
    """The data-flow graph and the statement instances of one evaluation of the log density."""

    def __init__(
        self,
        program: Program,
        accumulators: frozenset[str],
        source: TraceInputs,
        observed_names: Collection[str],
        run_program: ProgramRunner,
    ) -> None:
        self.program, self.accumulators, self.source = program, accumulators, source
        self.scope, self.transformed_data = Scope(program), TransformedData(program)
        self._statement_tracer = StatementTracer(Scope(program), accumulators)
        self.dataflow = self._statement_tracer.dataflow
        # Later queries of the data use a separate graph, so that they add no nodes to this one.
        self.expressions = StatementTracer(Scope(program), frozenset()).expressions
        self.sites, self.densities = self._statement_tracer.sites, self._statement_tracer.state.densities
        self.values: dict[str, Any] = {}  # the validated data and the known transformed data
        self.observed: list[VariableNodes] = []
        self.parameters: dict[str, VariableNodes] = {}
        self.transform_edges: list[tuple[Nodes, Nodes]] = []  # (parameter element nodes, the nodes of their bounds)
        # The same without offsets and multipliers, which do not change the density.
        self.support_edges: list[tuple[Nodes, Nodes]] = []
        # Per parameter: the joined nodes of each element's lower and upper bounds, and the node of its size.
        self.bound_nodes: dict[str, tuple[Nodes, int]] = {}
        self.constrained_block_nodes: dict[str, Nodes] = {}  # per structured parameter, a node per constrained block
        # Per constrained transformed parameter, a node for all inputs of its constraint check.
        self.constraint_check_nodes: dict[str, int] = {}
        self._frame = Frame({})
        self.variables = self._frame.variables
        with np.errstate(all="ignore"):
            for declaration in program.data:
                self._load_data_variable(declaration, declaration.name in observed_names)
            self._has_all_data = all(
                declaration.name in self.values or declaration.name in source.varying for declaration in program.data
            )
            self._statement_tracer.state.rejects_uncertain_mismatch = self._has_all_data
            check_transformed_data(program, self.variables, self.dataflow.has_nan_data)
            self._trace_transformed_data(observed_names, run_program)
            self._declare_parameters()
            self._trace_density()

    def check_outputs(self, source_program: Program) -> None:
        """Checks the generated quantities. `source_program` is the program before its terms were split."""
        body = source_program.generated_quantities
        if collect_assigned_names(source_program.transformed_parameters) & self.accumulators:
            body = source_program.transformed_parameters + body  # the trace holds no values for accumulators
        with np.errstate(all="ignore"):
            check_generated_quantities(
                source_program, body, self.variables, self.dataflow.has_nan_data, self._has_all_data
            )

    def evaluate(self, expression: Expression) -> Any:
        """Evaluates `expression` on the data. Returns None if its value is unknown."""
        try:
            return get_known_numbers(self.expressions.compile(expression)(self.variables))
        except EvaluationError:
            return None

    def evaluate_shape(self, declared_type: Type) -> tuple[int, ...] | None:
        shape = tuple(map(self.evaluate, get_dimensions(declared_type)))
        return None if None in shape else tuple(max(int(size), 0) for size in shape)

    def _load_data_variable(self, declaration: Declaration, is_observed: bool) -> None:
        name, data, shape = declaration.name, self.source.data, self.evaluate_shape(declaration.type)
        if name in self.source.varying:
            pass
        elif name in data or (shape and 0 in shape):
            self.values[name] = data_validation.validate_variable(declaration, data.get(name, []), self.evaluate)
        elif self.source.is_complete:
            raise data_validation.make_missing_data_error(declaration, data)
        self.variables[name] = self._make_data_value(
            name, declaration, declaration.type, self.values.get(name), is_observed
        )

    def _make_data_value(
        self, name: str, declaration: Declaration, declared_type: Type, value: Any, is_observed: bool
    ) -> Value:
        if declared_type.slots and not declared_type.array_sizes:
            slots = enumerate(declared_type.slots, 1)
            return [
                self._make_data_value(
                    f"{name}.{slot_number}", declaration, slot_type, value and value[str(slot_number)], is_observed
                )
                for slot_number, slot_type in slots
            ]
        kind = unconstrained(declared_type).kind
        shape = None if kind not in CORE_RANK else self.evaluate_shape(declared_type) if value is None else value.shape
        nodes: Any = UNOBSERVED
        if is_observed:
            self.observed.append(self._add_variable_nodes(name, declaration, shape))
            nodes = self.observed[-1].nodes
        if kind.startswith("complex") and (complex_shape := self.evaluate_shape(declared_type)) is not None:
            return make_value(
                get_traced_kind(kind), np.full(complex_shape, np.nan), np.broadcast_to(nodes, complex_shape)
            )
        if shape is None:
            return Opaque(int(nodes))
        numbers = (
            np.broadcast_to(np.nan, shape)
            if value is None
            else tag_nans(self.dataflow, value.astype(float, copy=False))
        )
        return make_value(kind, numbers, np.broadcast_to(nodes, shape), is_exact=value is not None)

    def _add_variable_nodes(self, name: str, declaration: Declaration, shape: tuple[int, ...] | None) -> VariableNodes:
        first_node = self.dataflow.node_count
        self.dataflow.add_nodes(shape or ())
        return VariableNodes(name, declaration, shape or (), first_node, shape is not None)

    def _trace_transformed_data(self, observed_names: Collection[str], run_program: ProgramRunner) -> None:
        """Traces the transformed data block, and substitutes the values that an engine computed."""
        transformed_data, engine_values = self.transformed_data, {}
        traced_indices = transformed_data.find_statements_to_trace(observed_names)
        is_runnable = all(declaration.name in self.values for declaration in self.program.data)
        if is_runnable and transformed_data.needs_engine(traced_indices):
            engine_values = self._evaluate_with_engine(run_program)
        for index, statement in enumerate(transformed_data.body):
            if index in traced_indices or not transformed_data.writes[index] <= engine_values.keys():
                self._statement_tracer.compile_body((statement,), records_sites=False)(self._frame)
            elif isinstance(statement, Declaration):
                self.variables[statement.name] = self._statement_tracer.state.compile_allocation(statement.type)(
                    self._frame
                )
            for name in transformed_data.writes[index] & engine_values.keys():
                if transformed_data.last_write_index[name] == index:
                    old_value = as_array(self.variables[name])
                    kind, nodes = unconstrained(transformed_data.declarations[name].type).kind, old_value.nodes
                    self.variables[name] = make_value(
                        kind,
                        tag_nans(self.dataflow, engine_values[name]),
                        np.broadcast_to(nodes, engine_values[name].shape),
                        is_exact=True,
                    )
        for name, declaration in transformed_data.declarations.items():
            if (
                numbers := get_known_numbers(self.variables[name])
            ) is not None and not declaration.type.kind.startswith("complex"):
                is_int = declaration.type.kind == "int"
                self.values[name] = np.asarray(numbers, np.int64 if is_int else np.float64)
                if type(self.variables[name]) is Array:
                    self.variables[name].is_exact = True

    def _evaluate_with_engine(self, run_program: ProgramRunner) -> dict[str, Any]:
        """Returns the final values of the transformed data. Runs in rounds, as a size may depend on another value."""
        declarations, engine_values = self.transformed_data.declarations, dict[str, Any]()
        pending_names = {
            name for name, declaration in declarations.items() if unconstrained(declaration.type).kind in CORE_RANK
        }
        self.variables.update(dict.fromkeys(declarations, Opaque(CONSTANT)))
        while known_shapes := {
            name: shape
            for name in sorted(pending_names)
            if (shape := self.evaluate_shape(declarations[name].type)) is not None
        }:
            sizes = {name: tuple(Literal(str(size)) for size in shape) for name, shape in known_shapes.items()}
            program, copy_names = self.transformed_data.build_evaluation_program(known_shapes, sizes)
            flat_values = run_program(
                program, self.values, {copy_names[name]: prod(shape) for name, shape in known_shapes.items()}
            )
            for name, shape in known_shapes.items():
                engine_values[name] = np.reshape(flat_values[copy_names[name]], shape, order="F")
                kind = unconstrained(declarations[name].type).kind
                self.variables[name] = make_value(
                    kind, engine_values[name], np.broadcast_to(CONSTANT, shape), is_exact=True
                )
            pending_names -= known_shapes.keys()
        return engine_values

    def _declare_parameters(self) -> None:
        shapes = [self.evaluate_shape(declaration.type) for declaration in self.program.parameters]
        self.first_parameter_node = self.dataflow.node_count
        for declaration, shape in zip(self.program.parameters, shapes, strict=True):
            self.parameters[declaration.name] = self._add_variable_nodes(declaration.name, declaration, shape)
        self.parameter_nodes = np.arange(self.first_parameter_node, self.dataflow.node_count)
        for name, variable in self.parameters.items():
            declared_type = variable.declaration.type
            self.variables[name] = _make_parameter_value(self.dataflow, variable)
            if variable.is_structured:
                self.constrained_block_nodes[name] = self.dataflow.merge_last_axis(variable.constrained_blocks)
            bound_nodes, affine_nodes = (
                [self._trace_bound_elements(variable, bound) for bound in bounds if bound]
                for bounds in (
                    (declared_type.lower, declared_type.upper),
                    (declared_type.offset, declared_type.multiplier),
                )
            )
            self.transform_edges += [(variable.nodes.ravel("F"), nodes) for nodes in bound_nodes + affine_nodes]
            self.support_edges += [(variable.nodes.ravel("F"), nodes) for nodes in bound_nodes]
            if bound_nodes:
                sizes = [
                    self._evaluate_in_declaration(variable.declaration, size) for size in get_dimensions(declared_type)
                ]
                self.bound_nodes[name] = (
                    self.dataflow.join_elementwise((variable.size,), bound_nodes),
                    merge_nodes(self.dataflow, sizes),
                )

    def _trace_bound_elements(self, variable: VariableNodes, bound: Expression) -> Nodes:
        value = self._evaluate_in_declaration(variable.declaration, bound)
        has_same_shape = type(value) is Array and value.shape == variable.shape
        if type(value) is Array and variable.is_sized and variable.size and not has_same_shape:
            sizes = f"size {list(variable.shape)}, but a bound has {list(value.shape)}"
            cause = f"With these data, {variable.name} has {sizes}."
            raise CutstanError(cause, variable.declaration.location)
        return np.broadcast_to(
            value.nodes if has_same_shape else merge_nodes(self.dataflow, value), variable.shape
        ).ravel("F")

    def _evaluate_in_declaration(self, declaration: Declaration, expression: Expression) -> Value:
        try:
            return self._statement_tracer.expressions.compile(expression)(self.variables)
        except EvaluationError as error:
            raise CutstanError(f"With these data, {error}.", declaration.location) from None

    def _trace_density(self) -> None:
        frame, program = self._frame, self.program
        self.root_node = frame.control = frame.iteration_node = self.dataflow.add_node()
        self._statement_tracer.compile_body(program.transformed_parameters, records_sites=True)(frame)
        for statement in program.transformed_parameters:
            if (
                isinstance(statement, Declaration)
                and statement.name not in self.accumulators
                and _is_constrained(statement.type)
            ):
                bounds = [
                    self._evaluate_in_declaration(statement, bound)
                    for bound in filter(None, (statement.type.lower, statement.type.upper))
                ]
                self.constraint_check_nodes[statement.name] = merge_nodes(
                    self.dataflow, [self.variables[statement.name], *bounds]
                )
        self._statement_tracer.compile_body(program.model, records_sites=True)(frame)
        self._statement_tracer.target_rows.accumulator_graph.propagate_coefficients(self.dataflow)
        for site in self.sites:
            site.freeze()

    def get_observed_nodes(self) -> Nodes:
        return np.concatenate(
            [
                NO_NODES,
                *(np.arange(variable.first_node, variable.first_node + variable.size) for variable in self.observed),
            ]
        )


def get_known_numbers(value: Value) -> Any:
    """Returns the numeric value of `value`, or None if any element is unknown."""
    if type(value) is Array:
        return value.numbers if value.is_known else None
    return value[0] if type(value) is tuple else None


def _is_constrained(declared_type: Type) -> bool:
    return bool(declared_type.lower or declared_type.upper) or unconstrained(declared_type).kind != declared_type.kind


def _make_parameter_value(dataflow: DataflowGraph, variable: VariableNodes) -> Value:
    """Returns a parameter's traced value. The structural zeros and ones of a matrix type are known constants."""
    declared_type = variable.declaration.type
    if not variable.is_sized:
        return Opaque(variable.first_node)
    numbers, nodes = np.full(variable.shape, np.nan), variable.nodes
    if declared_type.kind in ("cov_matrix", "corr_matrix"):
        nodes = dataflow.join_elementwise(variable.shape, [nodes, nodes.swapaxes(-1, -2)])
    if declared_type.kind.startswith("cholesky"):
        numbers[..., np.tri(variable.shape[-2], variable.shape[-1]) == 0] = 0
    if declared_type.kind == "corr_matrix":
        numbers[..., np.eye(variable.shape[-1], dtype=bool)] = 1
    if declared_type.kind == "cholesky_factor_corr":
        numbers[..., :1, :1] = 1
    kind = unconstrained(declared_type).kind
    return make_value(kind, numbers, np.where(np.isnan(numbers), nodes, CONSTANT))
