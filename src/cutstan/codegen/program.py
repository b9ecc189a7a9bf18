"""Builds the standalone Stan program for a slice template, and binds it to the data, inputs and outputs of a stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.analysis.passes.type_inference import REAL, Scope
from cutstan.analysis.tracing import data_validation
from cutstan.analysis.tracing.dataflow_graph import Nodes
from cutstan.analysis.tracing.trace import Trace, VariableNodes
from cutstan.codegen import partial_parameters
from cutstan.codegen.array_slices import ArraySlice, ArraySlices, to_slice_positions
from cutstan.codegen.auxiliary_data import AuxiliaryData
from cutstan.codegen.body import BodyWriter
from cutstan.codegen.density import build_target_increment
from cutstan.codegen.hoist import hoist_invariants
from cutstan.codegen.placeholders import make_local_placeholder, make_parameter_placeholder
from cutstan.codegen.preamble import add_preamble
from cutstan.codegen.slice_template import SliceTemplate, get_variable_nodes
from cutstan.codegen.slicing import ProgramSlice, Slicer
from cutstan.errors import CutstanError
from cutstan.plan import Input, Output, Stage
from cutstan.syntax.ast import (
    Argument,
    Assignment,
    Block,
    Body,
    Call,
    Declaration,
    Function,
    Increment,
    Index,
    Jump,
    Name,
    Program,
    Tilde,
    Type,
    UnsizedType,
)
from cutstan.syntax.ast import Literal as Number
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import collect_assigned_names, collect_names, get_defined_name, rewrite, walk
from cutstan.syntax.types import unconstrained

# sample: the program that is sampled. check: normalised densities, no constraints, and the weights as parameters.
# score: each observation's log density as a generated quantity.
Purpose = Literal["sample", "check", "score"]
POINTWISE_NAME_HINT = "log_lik"


@dataclass(frozen=True)
class InputColumns:
    """The draw table columns of a slice's given parameters, and the inputs for the imputed data."""

    given_columns: Nodes
    imputed_inputs: Mapping[str, Input]


class StageProgram:
    """The Stan program for `template`. `is_shared` means that several stages run it with different data."""

    def __init__(
        self, slicer: Slicer, template: SliceTemplate, purpose: Purpose, is_shared: bool, header: tuple[str, ...]
    ):
        self.trace = trace = slicer.trace
        self.template, self.purpose = template, purpose
        self.auxiliary_data = AuxiliaryData(NameGenerator(trace.program))
        self.weights = sorted({weight for _, weight in template.term_keys if weight})
        self.auxiliary_data.names.used_names.update(self.weights)
        self.pointwise_name = self.auxiliary_data.names.make_unique(POINTWISE_NAME_HINT) if purpose == "score" else ""
        writer = BodyWriter(
            slicer,
            template,
            self.auxiliary_data,
            keep_constants=purpose != "sample",
            is_shared=is_shared,
            pointwise_name=self.pointwise_name,
        )
        blocks = writer.build_blocks()
        self.array_slices = ArraySlices(
            trace, self.auxiliary_data, blocks, self._get_sliceable_sizes(blocks) if is_shared else {}
        )
        transformed_parameters, model = rewrite(
            self.array_slices.shift_indices(blocks), lambda node: _add_placeholder(node, writer.partly_assigned)
        )
        # Target increments are illegal in transformed parameters, and scoring moves all statements to one block.
        if any(type(node) in (Tilde, Increment) for node in walk(transformed_parameters)) or self.pointwise_name:
            transformed_parameters, model = (), _convert_to_locals(transformed_parameters) + model
        self.given_names: dict[str, str] = {}  # parameter -> the data variable that holds its given elements
        program = self._declare_parameters(
            Program(
                trace.program.functions, transformed_parameters=transformed_parameters, model=model, comments=header
            )
        )
        if purpose != "sample":
            program = _normalise_densities(program)
        if self.pointwise_name:
            program = self._move_to_generated_quantities(program, slicer)
        precomputed = trace.values.keys() & trace.transformed_data.declarations.keys() if is_shared else set()
        program, self.data_names = add_preamble(
            replace(program, data=(*self.auxiliary_data.declarations, *program.data)),
            trace,
            precomputed,
            self.array_slices.narrow_type,
        )
        if not self.pointwise_name:
            program = hoist_invariants(
                program, self.auxiliary_data.names, [*self.given_names.values(), *trace.source.varying]
            )
        self.has_unassigned_locals = bool(writer.partly_assigned & collect_assigned_names(blocks)) and not is_shared
        self.text, self.origins = format_stan_program(program)
        self.placeholders = {
            name: make_parameter_placeholder(trace, trace.parameters[name]) for name in self.given_names
        }

    def _move_to_generated_quantities(self, program: Program, slicer: Slicer) -> Program:
        """Moves the model block to generated quantities, after a zeroed vector for the pointwise log likelihood."""

        def count_observations(program_slice: ProgramSlice) -> int:
            return len(np.unique(slicer.ownership.observation[np.concatenate(list(program_slice.rows.values()))]))

        count = self.auxiliary_data.add_integer("n_scores", "", count_observations)
        declaration = Declaration(
            Type("vector", (count,)), self.pointwise_name, Call("rep_vector", (Number("0"), count))
        )
        return replace(program, model=(), generated_quantities=(declaration, Block(program.model)))

    def _get_sliceable_sizes(self, blocks: tuple[Body, Body]) -> dict[str, int]:
        """Returns the size of the first axis of each variable that is a candidate for an array slice."""
        trace = self.trace
        shapes: dict[str, Any] = {
            name: value.shape for name, value in trace.values.items() if isinstance(value, np.ndarray)
        }
        shapes |= {
            name: parameter.shape
            for name, parameter in trace.parameters.items()
            if name not in self.template.whole_parameters
            and (parameter.declaration.type.array_sizes or not parameter.is_structured)
        }
        declared_names = [node.name for node in walk(blocks) if type(node) is Declaration]
        for statement in blocks[0] + blocks[1]:
            if (
                type(statement) is Declaration
                and declared_names.count(statement.name) == 1
                and collect_names(statement.type) <= trace.values.keys()
            ):
                shapes[statement.name] = trace.evaluate_shape(statement.type)
        program = trace.program
        size_names = collect_names(
            [
                declaration.type
                for declaration in walk((program.data, program.transformed_data, program.parameters))
                if type(declaration) is Declaration
            ]
        )
        size_names |= (
            set()
            if trace.transformed_data.declarations.keys() <= trace.values.keys()
            else collect_names(program.transformed_data)
        )
        return {name: shape[0] for name, shape in shapes.items() if shape and shape[0] > 1 and name not in size_names}

    def _declare_parameters(self, program: Program) -> Program:
        """Declares each parameter as sampled, as data from upstream, or as a reconstruction from both."""
        template, auxiliary_data, trace = self.template, self.auxiliary_data, self.trace
        scope, reconstruction = Scope(trace.program), partial_parameters.Reconstruction()
        declarations: list[Declaration] = []
        bound_substitutions: dict[str, Any] = {}
        for name, parameter in trace.parameters.items():
            declared_type = (
                parameter.declaration.type if self.purpose == "sample" else unconstrained(parameter.declaration.type)
            )
            declared_type = rewrite(
                declared_type, lambda node: bound_substitutions.get(node.name, node) if type(node) is Name else node
            )
            if name in template.whole_parameters:
                reconstruction.parameters.append(replace(parameter.declaration, type=declared_type))
            elif name in template.partial_parameters:
                self.given_names[name] = auxiliary_data.names.make_unique(f"{name}_given")
                offset = (
                    self.array_slices.slice_variables[name][0] if name in self.array_slices.slice_variables else None
                )
                if parameter.is_structured and self.purpose == "sample":
                    parameter_reconstruction = partial_parameters.reconstruct_by_item(
                        parameter, auxiliary_data, offset, name in template.conditioned_parameters
                    )
                else:
                    parameter_reconstruction = partial_parameters.reconstruct_by_element(
                        parameter, declared_type, auxiliary_data, scope, offset
                    )
                base_type = self.array_slices.narrow_type(name, unconstrained(declared_type))
                declarations.append(
                    Declaration(base_type, name, Name(self.given_names[name]), location=parameter.declaration.location)
                )
                bound_substitutions[name] = self._build_bound_substitution(parameter, parameter_reconstruction, scope)
                reconstruction.parameters += parameter_reconstruction.parameters
                reconstruction.statements += parameter_reconstruction.statements
                reconstruction.functions += parameter_reconstruction.functions
        weights = [Declaration(REAL, name, remark="// the power on a likelihood") for name in self.weights]
        used_names = collect_names((program, tuple(reconstruction.parameters)))
        self.given_names |= {
            name: name
            for name in trace.parameters
            if name in used_names - template.whole_parameters - template.partial_parameters
        }
        data = [
            Declaration(
                self.array_slices.narrow_type(name, unconstrained(parameter.declaration.type)),
                self.given_names[name],
                location=parameter.declaration.location,
                remark="// from upstream",
            )
            for name, parameter in trace.parameters.items()
            if name in self.given_names
        ]
        return replace(
            program,
            functions=program.functions + tuple(reconstruction.functions),
            data=(*(weights if self.purpose == "sample" else ()), *data),
            parameters=(*reconstruction.parameters, *(weights if self.purpose == "check" else ())),
            transformed_parameters=(*declarations, *reconstruction.statements, *program.transformed_parameters),
        )

    def _build_bound_substitution(
        self, parameter: VariableNodes, reconstruction: partial_parameters.Reconstruction, scope: Scope
    ) -> Any:
        """Returns the expression that replaces a partly sampled `parameter` in the bounds of other parameters.

        Bounds are evaluated before the reconstruction, so they call a generated function that merges the elements.
        """
        dependent_parameters = [
            other for other in self.trace.parameters.values() if parameter.name in collect_names(other.declaration.type)
        ]
        sampled_names = self.template.whole_parameters | self.template.partial_parameters
        if self.purpose != "sample" or not any(dependent.name in sampled_names for dependent in dependent_parameters):
            return Name(parameter.name)
        assignment, base_type = reconstruction.statements[0], unconstrained(parameter.declaration.type)
        if not isinstance(assignment, Assignment):
            raise CutstanError(
                f"A bound reads {parameter.name}, which is divided between modules and is not a plain vector or array.",
                dependent_parameters[0].declaration.location,
                f"Declare a parameter for each module's part of {parameter.name}.",
            )
        assert isinstance(assignment.target, Index)
        unsized_type = UnsizedType(base_type.kind, len(base_type.array_sizes))
        size = (Call("size", (Name("given"),)),)
        body = (
            Declaration(
                replace(base_type, array_sizes=size) if base_type.array_sizes else replace(base_type, sizes=size),
                "whole",
                Name("given"),
            ),
            Assignment(Index(Name("whole"), (Name("at"),)), "=", Name("sampled")),
            Jump("return", Name("whole")),
        )
        arguments = (
            Argument(unsized_type, "given"),
            Argument(UnsizedType("int", 1), "at"),
            Argument(unsized_type, "sampled"),
        )
        function = Function(
            unsized_type, self.auxiliary_data.names.make_unique(f"whole_{parameter.name}"), arguments, body
        )
        reconstruction.functions.append(function)
        scope.functions[function.name] = [function]
        call_arguments = (Name(self.given_names[parameter.name]), assignment.target.indices[0], assignment.value)
        return Call(function.name, call_arguments)  # type: ignore[arg-type]

    def bind_slice(
        self, program_slice: ProgramSlice, columns: InputColumns
    ) -> tuple[dict[str, Any], tuple[Input, ...], Mapping[str, ArraySlice]]:
        """Returns the fixed data, the inputs and the array slices of the stage for `program_slice`."""
        parameters, data = self.trace.parameters, self.auxiliary_data.compute_values(program_slice)
        free_indices = {}  # an array slice must also cover the elements that the stage samples
        for name in self.template.partial_parameters & self.array_slices.slice_variables.keys():
            parameter = parameters[name]
            free_positions = get_variable_nodes(parameter, program_slice.free_nodes) - parameter.first_node
            free_indices[name] = (free_positions % parameter.shape[0] + 1).tolist()
        array_slices = self.array_slices.compute_slices(data, free_indices)
        fixed_data, inputs = bind_data(self.trace, self.data_names, columns.imputed_inputs)
        for name, value in fixed_data.items():
            array_slice = array_slices.get(name)
            data[name] = value[array_slice[0] : sum(array_slice)] if array_slice else value
        for name, data_name in self.given_names.items():
            parameter, array_slice = parameters[name], array_slices.get(name)
            shape = (array_slice[1], *parameter.shape[1:]) if array_slice else parameter.shape
            placeholder_values = np.full(shape, self.placeholders[name], float)
            start, end = program_slice.given_nodes.searchsorted(
                (parameter.first_node, parameter.first_node + parameter.size)
            )
            positions = program_slice.given_nodes[start:end] - parameter.first_node
            source_columns = columns.given_columns[start:end]
            is_known = source_columns >= 0
            if array_slice:
                row_indices = positions % parameter.shape[0]
                is_known &= (row_indices >= array_slice[0]) & (row_indices < sum(array_slice))
            if is_known.any():
                positions = to_slice_positions(
                    array_slice, parameter.shape[0] if array_slice else 0, positions[is_known]
                )
                inputs.append(Input(data_name, placeholder_values, positions, source_columns[is_known]))
            else:
                data[data_name] = placeholder_values
        return data, tuple(inputs), array_slices

    def has_placeholders(self, program_slice: ProgramSlice, stage: Stage) -> bool:
        """Whether `stage` may compute with placeholder values."""
        unfilled_counts = {
            stage_input.name: stage_input.template.size - len(stage_input.positions) for stage_input in stage.inputs
        }
        return self.has_unassigned_locals or any(
            unfilled_counts.get(data_name, np.size(stage.data.get(data_name, 0)))
            > len(get_variable_nodes(self.trace.parameters[name], program_slice.free_nodes))
            for name, data_name in self.given_names.items()
        )

    def build_outputs(self, nodes: Nodes, columns: Nodes, array_slices: Mapping[str, ArraySlice]) -> tuple[Output, ...]:
        outputs = []
        for name, parameter in self.trace.parameters.items():
            start, end = nodes.searchsorted((parameter.first_node, parameter.first_node + parameter.size))
            if start < end:
                array_slice = array_slices.get(name)
                positions = to_slice_positions(
                    array_slice, parameter.shape[0] if array_slice else 0, nodes[start:end] - parameter.first_node
                )
                outputs.append(Output(name, positions, columns[start:end]))
        return tuple(outputs)

    def get_coordinate_nodes(self, program_slice: ProgramSlice) -> Nodes:
        """For a `check` program, returns the parameter node of each unconstrained coordinate before the weights."""
        node_groups = [
            get_nodes_in_engine_order(parameter)
            if name in self.template.whole_parameters
            else get_variable_nodes(parameter, program_slice.free_nodes)
            for name, parameter in self.trace.parameters.items()
        ]
        return np.concatenate([np.empty(0, np.int64), *node_groups])


def get_nodes_in_engine_order(parameter: VariableNodes) -> Nodes:
    """Returns the nodes of `parameter` in Stan's unconstrained order: arrays row-major, matrices column-major."""
    is_matrix = len(unconstrained(parameter.declaration.type).sizes) == 2 and parameter.is_sized
    return (parameter.nodes.swapaxes(-1, -2) if is_matrix else parameter.nodes).ravel()


def bind_data(
    trace: Trace, names: Collection[str], imputed_inputs: Mapping[str, Input]
) -> tuple[dict[str, Any], list[Input]]:
    """Returns the values of the `names` that are fixed data, and the inputs of those that are imputed."""
    values = {name: trace.values[name] for name in names if name in trace.values}
    return values, [imputed_inputs[name] for name in names if name in imputed_inputs]


def require_data(trace: Trace, names: Collection[str]) -> None:
    """Raises if a data variable among `names` is neither given nor imputed."""
    for declaration in trace.program.data:
        if declaration.name in names and declaration.name not in (*trace.values, *trace.source.varying):
            raise data_validation.make_missing_data_error(declaration, trace.source.data)


def _convert_to_locals(body: Body) -> Body:
    return tuple(
        replace(statement, type=unconstrained(statement.type)) if type(statement) is Declaration else statement
        for statement in body
    )


def _add_placeholder(node: Any, partly_assigned: Collection[str]) -> Any:
    if type(node) is Declaration and node.value is None and node.name in partly_assigned:
        return replace(node, value=make_local_placeholder(unconstrained(node.type)))
    return node


def _normalise_densities(program: Program) -> Program:
    """Makes every density keep its constants, because which terms are constant differs between stages."""
    scope = Scope(program)

    def normalise_node(node: Any) -> Any:
        if type(node) is Tilde and not node.truncation:
            return Increment(build_target_increment(node, scope, keep_constants=True), location=node.location)
        return replace(node, name=get_defined_name(node.name)) if type(node) in (Call, Name) else node

    return rewrite(program, normalise_node)
