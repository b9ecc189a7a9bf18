"""Converts the factors of a cut distribution to the stages of a Plan."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cutstan._util.caching import cached_property
from cutstan.analysis.attribution.dependence import Dependence
from cutstan.analysis.passes.inline import has_effects
from cutstan.analysis.passes.simplify import NameGenerator
from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes, find_reachable
from cutstan.codegen.column_layout import ColumnLayout
from cutstan.codegen.preamble import add_preamble
from cutstan.codegen.program import InputColumns, Purpose, StageProgram, bind_data, require_data
from cutstan.codegen.slice_template import SliceTemplate, build_template, find_whole_parameters, get_variable_nodes
from cutstan.codegen.slicing import ProgramSlice, Slicer
from cutstan.errors import CutstanError
from cutstan.graph import Factor, Factorisation
from cutstan.plan import Input, Output, Plan, Stage, Variable
from cutstan.syntax.ast import Call, Declaration, Program
from cutstan.syntax.printer import format_stan_program
from cutstan.syntax.traversal import collect_names, walk
from cutstan.syntax.types import unconstrained

GENERATED_STAGE_NAME, IMPUTED_STAGE_NAME = "generated quantities", "imputed data"


@dataclass(frozen=True)
class PlanRequest:
    """The options of a plan that are not part of the cut."""

    external_variables: Mapping[str, Collection[str]] = field(
        default_factory=dict
    )  # module -> variables in its external draws
    held_out: Mapping[str, Nodes] = field(default_factory=dict)  # declared module -> held-out data nodes
    needs_data: bool = True


@dataclass(frozen=True, eq=False)
class StageSpec:
    """The specification of a stage, before its program is generated."""

    name: str
    module: str
    program_slice: ProgramSlice
    source_columns: Nodes  # the column of each given parameter, or -1
    weights: Mapping[str, float] = field(default_factory=dict)
    outputs: tuple[Nodes, Nodes] = (NO_NODES, NO_NODES)  # parameters, and their columns
    header: tuple[str, ...] = ()


def format_comment(text: str) -> str:
    """Returns `text` as a line comment, replacing the characters that could end it or start a directive."""
    return "// " + re.sub(r"[^ -~]|[#\\]", "_", text)


class ProgramWriter:
    """Generates and caches the programs for one analysis. `source` is the program before its terms were split."""

    def __init__(self, dependence: Dependence, source: Program) -> None:
        self.dependence, self.source, self.trace = dependence, source, dependence.trace
        self.slicer = Slicer(dependence)
        self.step_indices = {step.name: index for index, step in enumerate(dependence.ownership.steps)}
        self.programs: dict[tuple[SliceTemplate, Purpose, bool, tuple[str, ...]], StageProgram] = {}
        self.names = NameGenerator(self.trace.program)
        self.name_by_hint: dict[str, str] = {}

    def get_declared_module(self, name: str) -> str:
        """Returns the module of the cut file that contains the step `name`, or `name` if it is not a step."""
        return (
            self.dependence.ownership.steps[self.step_indices[name]].module.name if name in self.step_indices else name
        )

    def get_unique_name(self, name_hint: str) -> str:
        """Returns the Stan identifier for `name_hint`. It is unused by the program, and the same on every call."""
        if name_hint not in self.name_by_hint:
            self.name_by_hint[name_hint] = self.names.make_unique(re.sub(r"[^A-Za-z0-9]+", "_", name_hint).strip("_"))
        return self.name_by_hint[name_hint]

    def get_block_nodes(self, blocks: Collection[str]) -> Nodes:
        return np.sort(np.concatenate([NO_NODES, *(self.dependence.blocks[block] for block in blocks)]))

    @cached_property
    def constraint_dependencies(self) -> dict[str, tuple[Nodes, int]]:
        """Maps each constrained transformed parameter to the parameter nodes and the last step whose data it reads."""
        ownership, dependencies = self.dependence.ownership, {}
        for name, node in self.trace.constraint_check_nodes.items():
            nodes = find_reachable(ownership.operand_graph, np.array([node]), self.dependence.block_indices >= 0)
            dependencies[name] = nodes[ownership.is_parameter[nodes]], int(ownership.observer[nodes].max(initial=-1))
        return dependencies

    def get_programs(
        self, specs: Sequence[StageSpec], purpose: Purpose, masked_sites: Collection[int] = ()
    ) -> list[StageProgram]:
        """Returns the program of each of `specs`.

        The steps of an `each` module share a program if they sample the same set of whole parameters.
        """
        groups: dict[Any, list[StageSpec]] = {}
        keys = [(spec.module, find_whole_parameters(self.slicer, spec.program_slice)) for spec in specs]
        for key, spec in zip(keys, specs, strict=True):
            groups.setdefault(key, []).append(spec)
        program_by_key = {}
        for key, group in groups.items():
            template = build_template(self.slicer, [spec.program_slice for spec in group], masked_sites)
            cache_key = template, purpose, len(group) > 1, group[0].header
            if cache_key not in self.programs:
                self.programs[cache_key] = StageProgram(self.slicer, *cache_key)
            program_by_key[key] = self.programs[cache_key]
        return [program_by_key[key] for key in keys]

    def build_stage(self, spec: StageSpec, program: StageProgram, imputed_inputs: Mapping[str, Input]) -> Stage:
        data, inputs, array_slices = program.bind_slice(
            spec.program_slice, InputColumns(spec.source_columns, imputed_inputs)
        )
        if program.purpose == "sample":
            data |= {name: np.float64(spec.weights.get(name, 0)) for name in program.weights}
        outputs = program.build_outputs(*spec.outputs, array_slices)
        return Stage(spec.name, spec.module, "sample", program.text, data, inputs, outputs, program.origins)

    def add_imputed_data(self, table: ColumnLayout) -> dict[str, Input]:
        """Adds the imputed data to `table`, and returns their inputs by name."""
        inputs = {}
        for declaration in self.trace.program.data:
            if declaration.name in self.trace.source.varying:
                columns = table.add_declaration(declaration, "data")
                template = np.zeros(table.variables[-1].shape, np.int64 if declaration.type.kind == "int" else float)
                inputs[declaration.name] = Input(declaration.name, template, np.arange(len(columns)), columns)
        return inputs

    @cached_property
    def generated_program(self) -> tuple[Program, list[str], str, Any]:
        """The program that computes transformed parameters and generated quantities from a joint draw.

        The tuple holds its tree, the names of the user's data in it, its text and its line origins.
        """
        source = self.source
        blocks = replace(source, data=(), transformed_data=(), parameters=(), model=())
        used_names = collect_names(replace(blocks, functions=()))
        parameter_declarations = tuple(
            replace(declaration, type=unconstrained(declaration.type), remark="// from upstream")
            for declaration in source.parameters
            if declaration.name in used_names
        )
        header = format_comment("Evaluates the transformed parameters and generated quantities on one stitched draw.")
        program, data_names = add_preamble(replace(blocks, data=parameter_declarations, comments=(header,)), self.trace)
        return program, data_names, *format_stan_program(program)


def validate_explicit_terms(writer: ProgramWriter, steps: Sequence[int]) -> None:
    """Raises unless the likelihoods of `steps` are explicit target terms, as tempering and scoring require."""
    dependence, ownership = writer.dependence, writer.dependence.ownership
    for node in dependence.censoring_links[0][np.isin(ownership.observer[dependence.censoring_links[1]], steps)][:1]:
        declaration = dependence.find_parameter(node).declaration
        raise CutstanError(
            f"{declaration.name} stands for observations, so their likelihood can be neither tempered nor scored.",
            declaration.location,
            "Integrate it out, with the distribution's _lcdf or _lccdf.",
        )
    for site_index in np.unique(ownership.site[np.concatenate([dependence.likelihood_rows[step] for step in steps])]):
        statement = writer.trace.sites[site_index].statement
        if any(type(node) is Call and has_effects(node.name) for node in walk(statement)):
            raise CutstanError(
                "This adds to a likelihood inside a function that is recursive or returns from a loop, so that "
                "likelihood can be neither tempered nor scored.",
                statement.location,
                "Make the function return its log density, and add that to target.",
            )


class Planner:
    """Builds a Plan in one pass over the factors. `columns` has the reported column of each parameter node."""

    def __init__(self, writer: ProgramWriter, factorisation: Factorisation, request: PlanRequest) -> None:
        self.writer, self.factorisation, self.request = writer, factorisation, request
        self.dependence, self.trace, self.ownership = writer.dependence, writer.trace, writer.dependence.ownership
        self.table, self.first_parameter = ColumnLayout(self.trace), self.trace.first_parameter_node
        self.derived_declarations = [
            (statement, role)
            for block, role in (
                (writer.source.transformed_parameters, "transformed"),
                (writer.source.generated_quantities, "generated"),
            )
            for statement in block
            if isinstance(statement, Declaration)
        ]
        self.columns = np.full(len(self.trace.parameter_nodes), -1)
        for name, parameter in self.trace.parameters.items():
            if not self._is_omitted(name):
                self.columns[parameter.first_node - self.first_parameter :][: parameter.size] = self.table.add_variable(
                    Variable(name, parameter.shape, 0)
                )
        self.derived_columns = [
            self.table.add_declaration(declaration, role) for declaration, role in self.derived_declarations
        ]
        self.imputed_inputs = writer.add_imputed_data(self.table)
        self.default_columns = np.full(len(self.columns), -1)  # each node's default source column
        self.is_inferred = self.trace.dataflow.make_mask()
        self.stages_with_placeholders: set[str] = set()
        self.copy_columns: dict[tuple[str, str], Nodes] = {}

    def _is_omitted(self, name: str) -> bool:
        """Whether the parameter `name` is absent from the external draws that produce it, and never read later."""
        if not self.request.external_variables:
            return False
        node_variables, reporting_factors = (
            self.dependence.structure.node_variables,
            self.factorisation.reporting_factors,
        )
        producers = {producer for node, producer in reporting_factors.items() if node_variables[node] == name}
        is_read = name in collect_names(self.writer.generated_program[0]) or any(
            node_variables[node] == name
            for factor in self.factorisation.factors
            if factor.name not in self.request.external_variables
            for node in factor.given
        )
        return (
            bool(producers)
            and not is_read
            and all(
                name not in self.request.external_variables.get(producer_name, (name,)) for producer_name in producers
            )
        )

    def _get_block_columns(self, block: str, producer: str) -> Nodes:
        """Returns the columns of `block` as inferred by `producer`: the reported ones, or an auxiliary copy's."""
        nodes = self.dependence.blocks[block]
        if self.factorisation.reporting_factors[block] == producer:
            return self.columns[nodes - self.first_parameter]
        parameter = self.trace.parameters[self.dependence.structure.node_variables[block]]
        if (parameter.name, producer) not in self.copy_columns:
            name = self.writer.get_unique_name(f"{parameter.name} tilde {producer}")
            self.copy_columns[parameter.name, producer] = self.table.add_variable(
                Variable(name, parameter.shape, 0, "copy", module=producer)
            )
        return self.copy_columns[parameter.name, producer][nodes - parameter.first_node]

    def _get_likelihood_rows(self, module: str) -> Nodes:
        """Returns the likelihood rows of `module` that are not held out."""
        rows = self.dependence.likelihood_rows[self.writer.step_indices[module]]
        held_out = self.request.held_out.get(self.writer.get_declared_module(module))
        return rows if held_out is None else rows[~np.isin(self.ownership.observation[rows], held_out)]

    def _iterate_specs(self) -> Iterator[StageSpec | Stage]:
        """Yields, in order, a spec for each factor to sample and a stage for each factor with external draws."""
        writer, pending_checks = self.writer, dict(self.writer.constraint_dependencies)
        for factor in self.factorisation.factors:
            nodes = np.concatenate([NO_NODES, *(self.dependence.blocks[block] for block in factor.infers)])
            columns = np.concatenate(
                [NO_NODES, *(self._get_block_columns(block, factor.name) for block in factor.infers)]
            )
            nodes, columns = np.sort(nodes), columns[np.argsort(nodes)]
            if factor.name in self.request.external_variables:
                yield Stage(
                    factor.name, factor.name, "supplied", "", {}, (), self._build_external_outputs(nodes, columns)
                )
            elif len(nodes):
                yield self._build_spec(factor, nodes, columns, pending_checks)
            elif factor.role == "module":
                self._pop_ready_checks(pending_checks, writer.step_indices[factor.name], NO_NODES)
            self.is_inferred[nodes] = True
            is_default_source = (columns == self.columns[nodes - self.first_parameter]) | (
                self.default_columns[nodes - self.first_parameter] < 0
            )
            self.default_columns[nodes[is_default_source] - self.first_parameter] = columns[is_default_source]

    def _build_external_outputs(self, nodes: Nodes, columns: Nodes) -> tuple[Output, ...]:
        nodes, columns = nodes[columns >= 0], columns[columns >= 0]
        return tuple(
            Output(name, variable_nodes - parameter.first_node, columns[nodes.searchsorted(variable_nodes)])
            for name, parameter in self.trace.parameters.items()
            if len(variable_nodes := get_variable_nodes(parameter, nodes))
        )

    def _pop_ready_checks(self, pending_checks: dict[str, tuple[Nodes, int]], step: int, nodes: Nodes) -> list[str]:
        """Pops from `pending_checks` the constraints whose inputs are known once `step` has inferred `nodes`."""
        ready_names = [
            name
            for name, (read_nodes, last_step) in pending_checks.items()
            if last_step <= step
            and (self.is_inferred[read_nodes[-1:]] | np.isin(read_nodes[-1:], nodes)).all()
            and (self.is_inferred[read_nodes] | np.isin(read_nodes, nodes)).all()
        ]
        for name in ready_names:
            del pending_checks[name]
        return ready_names

    def _build_spec(
        self, factor: Factor, nodes: Nodes, columns: Nodes, pending_checks: dict[str, tuple[Nodes, int]]
    ) -> StageSpec:
        """Slices the program for `factor`, which writes the parameter `nodes` to `columns`."""
        writer, is_closed = self.writer, self.is_inferred
        informing_nodes = writer.get_block_nodes(factor.informing)
        seeds = np.concatenate([nodes, writer.get_block_nodes(factor.auxiliary), informing_nodes])
        # The prior closure stops at inferred nodes, except for those that this factor infers again.
        was_closed = is_closed[seeds]
        is_closed[seeds] = False
        closure_nodes, prior_rows = writer.slicer.find_prior_closure(seeds, is_closed)
        free_nodes = np.setdiff1d(closure_nodes[~is_closed[closure_nodes]], informing_nodes, assume_unique=True)
        is_closed[seeds] = was_closed
        row_groups, weights = {"": [prior_rows]}, {}
        for module, power in factor.powers.items():
            name = "" if power == 1 else writer.get_unique_name(f"influence {writer.get_declared_module(module)}")
            row_groups.setdefault(name, []).append(self._get_likelihood_rows(module))
            weights[name] = power
            if name:
                validate_explicit_terms(writer, [writer.step_indices[module]])
        declared_module, step = writer.get_declared_module(factor.name), writer.step_indices.get(factor.name, -1)
        ready_names = self._pop_ready_checks(pending_checks, step, nodes)
        rows_by_weight = {name: np.concatenate(rows) for name, rows in row_groups.items()}
        checked_variables = ready_names if declared_module == factor.name else ()
        program_slice = writer.slicer.compute_slice(free_nodes, rows_by_weight, checked_variables, [closure_nodes])
        source_columns = self._find_source_columns(factor, program_slice.given_nodes)
        header = self._format_header(factor, declared_module)
        return StageSpec(factor.name, declared_module, program_slice, source_columns, weights, (nodes, columns), header)

    def _find_source_columns(self, factor: Factor, given_nodes: Nodes) -> Nodes:
        """Returns the column from which `factor` reads each of `given_nodes`, or -1 if it is not yet inferred."""
        source_columns = self.default_columns[given_nodes - self.first_parameter]
        for block, producer in factor.given.items() if self.copy_columns else ():
            block_nodes = self.dependence.blocks[block]
            is_read = np.isin(block_nodes, given_nodes)
            source_columns[given_nodes.searchsorted(block_nodes[is_read])] = self._get_block_columns(block, producer)[
                is_read
            ]
        return source_columns

    def _format_header(self, factor: Factor, declared_module: str) -> tuple[str, ...]:
        """Returns the comment lines at the top of the program for `factor`."""
        node_variables = self.dependence.structure.node_variables
        inferred_names = ", ".join(dict.fromkeys(node_variables[block] for block in factor.infers))
        given_names = ", ".join(dict.fromkeys(node_variables[block] for block in factor.given))
        if declared_module != factor.name:
            return (format_comment(f"One step of module {declared_module}. It infers its part of {inferred_names}."),)
        titles = {
            "module": f"Module {declared_module}",
            "prior": "The prior_only parameters",
            "rest": "What no data inform",
        }
        lines = [f"{titles[factor.role]}. It infers {inferred_names}."]
        if given_names:
            lines.append(f"It is given one upstream draw of {given_names}.")
        return tuple(map(format_comment, lines))

    def build_plan(self) -> Plan:
        writer, specs_and_stages = self.writer, list(self._iterate_specs())
        specs = [spec for spec in specs_and_stages if isinstance(spec, StageSpec)]
        held_out_rows = [
            self.dependence.likelihood_rows[step_index]
            for name, step_index in writer.step_indices.items()
            if writer.get_declared_module(name) in self.request.held_out
        ]
        masked_sites = np.unique(self.ownership.site[np.concatenate([NO_NODES, *held_out_rows])]).tolist()
        programs = dict(zip(map(id, specs), writer.get_programs(specs, "sample", masked_sites), strict=True))
        if self.request.needs_data:
            for program in set(programs.values()):
                require_data(self.trace, program.data_names)
        stages = [
            spec if isinstance(spec, Stage) else writer.build_stage(spec, programs[id(spec)], self.imputed_inputs)
            for spec in specs_and_stages
        ]
        self.stages_with_placeholders = {
            stage.name
            for spec, stage in zip(specs_and_stages, stages, strict=True)
            if isinstance(spec, StageSpec) and programs[id(spec)].has_placeholders(spec.program_slice, stage)
        }
        if self.imputed_inputs:
            outputs = tuple(
                Output(imputed_input.name, imputed_input.positions, imputed_input.columns)
                for imputed_input in self.imputed_inputs.values()
            )
            stages.insert(0, Stage(IMPUTED_STAGE_NAME, IMPUTED_STAGE_NAME, "supplied", "", {}, (), outputs))
        if any(len(columns) for columns in self.derived_columns):
            stages.append(self._build_generated_stage())
        return Plan(tuple(self.table.variables), tuple(stages))

    def _build_generated_stage(self) -> Stage:
        program, data_names, text, origins = self.writer.generated_program
        if self.request.needs_data:
            require_data(self.trace, data_names)
        data, inputs = bind_data(self.trace, data_names, self.imputed_inputs)
        for declaration in program.data:
            if parameter := self.trace.parameters.get(declaration.name):
                columns = self.columns[parameter.first_node - self.first_parameter :][: parameter.size]
                if parameter.size:
                    inputs.append(Input(parameter.name, np.zeros(parameter.shape), np.arange(parameter.size), columns))
                else:
                    data[parameter.name] = np.zeros(parameter.shape)
        outputs = tuple(
            Output(declaration.name, np.arange(len(columns)), columns)
            for (declaration, _), columns in zip(self.derived_declarations, self.derived_columns, strict=True)
            if len(columns)
        )
        name = GENERATED_STAGE_NAME + "_" * (GENERATED_STAGE_NAME in self.writer.step_indices)
        return Stage(name, name, "generate", text, data, tuple(inputs), outputs, origins)
