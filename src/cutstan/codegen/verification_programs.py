"""Builds the programs that verify a partition of the joint density numerically."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes, find_reachable
from cutstan.codegen.column_layout import ColumnLayout
from cutstan.codegen.planner import ProgramWriter, StageSpec
from cutstan.codegen.preamble import add_preamble
from cutstan.codegen.program import bind_data, get_nodes_in_engine_order
from cutstan.graph import factorise
from cutstan.plan import Output, Stage, Variable
from cutstan.syntax.ast import Declaration, Program
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.types import unconstrained


@dataclass(frozen=True, eq=False)
class VerificationDensity:
    """A log density without constraints. Its coordinates are the `columns` of a test point, then its `weight_names`."""

    stage: Stage
    columns: Nodes
    weight_names: tuple[str, ...]
    shared_coordinates: (
        Nodes  # coordinates that a later module also needs, and that only the likelihood assigns to this one
    )


class VerificationPrograms:
    """The verification programs. A test point has a column per parameter node, then one per imputed data element."""

    def __init__(self, writer: ProgramWriter, external_modules: Collection[str]) -> None:
        self.writer, self.trace, self.external_modules = writer, writer.trace, external_modules
        self.first_parameter_node = self.trace.first_parameter_node
        table = ColumnLayout(self.trace)
        table.add_variable(Variable("", (len(self.trace.parameter_nodes),), 0))
        self.imputed_inputs = writer.add_imputed_data(table)
        self.prior_weight, self.likelihood_weight = (
            writer.get_unique_name("prior weight"),
            writer.get_unique_name("likelihood weight"),
        )
        self.has_all_data = all(
            declaration.name in (*self.trace.values, *self.imputed_inputs) for declaration in self.trace.program.data
        )
        self.constrained_nodes = np.concatenate(
            [
                NO_NODES,
                *(
                    self.trace.parameters[name].constrained_blocks.ravel()
                    for name in self.trace.constrained_block_nodes
                ),
            ]
        )
        self.specs = self._build_specs()

    def _build_specs(self) -> list[StageSpec]:
        """Returns the stages of the plain cut with each term once: a prior shared by two modules goes to the later."""
        writer, dependence = self.writer, self.writer.dependence
        factors = factorise(dependence.structure, prior_only=dependence.prior_only).factors
        nodes = [writer.get_block_nodes(factor.infers) for factor in factors]
        factor_by_node = self.trace.dataflow.make_labels()
        for factor_index, factor_nodes in enumerate(nodes):
            factor_by_node[factor_nodes] = factor_index
        last_factor_by_row = np.full(len(dependence.ownership.node), -1)
        np.maximum.at(last_factor_by_row, dependence.prior_rows, factor_by_node[dependence.prior_variates])
        specs, is_inferred = [], self.trace.dataflow.make_mask()
        for factor_index, (factor, factor_nodes) in enumerate(zip(factors, nodes, strict=True)):
            prior_rows = writer.slicer.find_prior_closure(factor_nodes, is_inferred)[1]
            rows_by_weight = {self.prior_weight: prior_rows[last_factor_by_row[prior_rows] == factor_index]}
            rows_by_weight[self.likelihood_weight] = (
                dependence.likelihood_rows[writer.step_indices[factor.name]] if factor.role == "module" else NO_NODES
            )
            if self.has_all_data or factor.name not in self.external_modules:
                program_slice = writer.slicer.compute_slice(factor_nodes, rows_by_weight)
                source_columns = np.where(
                    is_inferred[program_slice.given_nodes], program_slice.given_nodes - self.first_parameter_node, -1
                )
                specs.append(
                    StageSpec(factor.name, writer.get_declared_module(factor.name), program_slice, source_columns)
                )
            is_inferred[factor_nodes] = True
        return specs

    def _build_joint_stage(
        self, program: Program, data_names: Collection[str], outputs: tuple[Output, ...] = ()
    ) -> Stage:
        data, inputs = bind_data(self.trace, data_names, self.imputed_inputs)
        text, origins = format_stan_program(program)
        return Stage("the joint program", "the joint program", "sample", text, data, tuple(inputs), outputs, origins)

    def build_point_stage(self) -> Stage:
        """Returns a stage that maps unconstrained values to parameters that satisfy their constraints."""
        parameters = [parameter for parameter in self.trace.parameters.values() if parameter.is_sized]
        outputs = tuple(
            Output(
                parameter.name,
                np.arange(parameter.size),
                np.arange(parameter.size) + parameter.first_node - self.first_parameter_node,
            )
            for parameter in parameters
            if parameter.size
        )
        declarations = tuple(parameter.declaration for parameter in parameters)
        return self._build_joint_stage(
            *add_preamble(Program(self.writer.source.functions, parameters=declarations), self.trace), outputs
        )

    def build_joint_density(self) -> VerificationDensity:
        """Returns the joint density. If a module with external draws has no data, returns the sum of the others."""
        if not self.has_all_data:
            rows = np.concatenate(
                [NO_NODES, *(site_rows for spec in self.specs for site_rows in spec.program_slice.rows.values())]
            )
            program_slice = self.writer.slicer.compute_slice(NO_NODES, {"": rows})
            program_slice = replace(program_slice, free_nodes=program_slice.given_nodes, given_nodes=NO_NODES)
            return self._build_densities(
                [StageSpec("the joint program", "the joint program", program_slice, NO_NODES)]
            )[0]

        def remove_declaration_constraints(statement: Any) -> Any:
            return (
                replace(statement, type=unconstrained(statement.type)) if type(statement) is Declaration else statement
            )

        source = self.writer.source
        blocks = {
            name: tuple(map(remove_declaration_constraints, getattr(source, name)))
            for name in ("parameters", "transformed_parameters")
        }
        program, data_names = (
            replace(source, **blocks, generated_quantities=()),
            [declaration.name for declaration in source.data],
        )
        if self.trace.transformed_data.random_variables:
            program, data_names = add_preamble(replace(program, data=(), transformed_data=()), self.trace)
        coordinate_nodes = np.concatenate([NO_NODES, *map(get_nodes_in_engine_order, self.trace.parameters.values())])
        return VerificationDensity(
            self._build_joint_stage(program, data_names), coordinate_nodes - self.first_parameter_node, (), NO_NODES
        )

    def build_module_densities(self) -> list[VerificationDensity]:
        return self._build_densities(self.specs)

    def _build_densities(self, specs: list[StageSpec]) -> list[VerificationDensity]:
        densities = []
        for spec, program in zip(specs, self.writer.get_programs(specs, "check"), strict=True):
            coordinate_nodes = program.get_coordinate_nodes(spec.program_slice)
            stage = self.writer.build_stage(spec, program, self.imputed_inputs)
            densities.append(
                VerificationDensity(
                    stage,
                    coordinate_nodes - self.first_parameter_node,
                    tuple(program.weights),
                    self._find_shared_coordinates(spec, coordinate_nodes),
                )
            )
        return densities

    def _find_shared_coordinates(self, spec: StageSpec, coordinate_nodes: Nodes) -> Nodes:
        """Returns the indices in `coordinate_nodes` for `Density.shared_coordinates`."""
        dependence, ownership = self.writer.dependence, self.writer.dependence.ownership
        step = self.writer.step_indices.get(spec.name)
        if step is None or not (is_needed_later := dependence.last_step[coordinate_nodes] > step).any():
            return NO_NODES
        read_nodes = find_reachable(
            ownership.operand_graph, ownership.node[dependence.likelihood_rows[step]], ownership.is_parameter
        )
        # An empty category has zero gradient, but its element of a simplex still depends on the data.
        is_needed_later &= ~np.isin(coordinate_nodes, self.constrained_nodes)
        return np.flatnonzero(
            is_needed_later & np.isin(coordinate_nodes, read_nodes) & ~dependence.is_hyperparameter[coordinate_nodes]
        )
