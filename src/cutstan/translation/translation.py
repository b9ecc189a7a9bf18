"""A joint program partitioned by a cut: its modules, their order, and the Plan that samples them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cutstan._util.caching import cached_property
from cutstan.analysis.attribution.observations import find_observed_variables
from cutstan.analysis.tracing.dataflow_graph import propagate_label_range
from cutstan.analysis.tracing.values import Array, as_array
from cutstan.codegen.log_likelihood import add_log_likelihood_stage, get_observation_nodes
from cutstan.codegen.planner import GENERATED_STAGE_NAME, IMPUTED_STAGE_NAME, Planner, PlanRequest
from cutstan.codegen.verification_programs import VerificationPrograms
from cutstan.cut import Cut
from cutstan.engines import Engines
from cutstan.engines.interruption import call_interruptibly
from cutstan.errors import CutstanError, suggest_name
from cutstan.graph import factorise
from cutstan.metadata import PlanSummary
from cutstan.plan import Plan, Variable
from cutstan.translation import description
from cutstan.translation.html import render_plan
from cutstan.translation.joint_program import Analysis, JointProgram
from cutstan.translation.print_statements import run_print_statements
from cutstan.translation.verification import Verifier

_MAX_VERIFICATION_DRAWS = 200


class Translation:
    """A partitioned program. Its string form shows the modules, their order and the factorisation.

    `external_variables` maps each module with external draws to the variables in them. `held_out` maps a module to the
    indices of the observations to omit from its likelihood.
    """

    def __init__(
        self,
        joint_program: JointProgram,
        cut: Cut,
        analysis: Analysis,
        external_variables: Mapping[str, Collection[str]] | None = None,
        held_out: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self.name, self.source, self.cut, self._analysis = joint_program.name, joint_program.source, cut, analysis
        self.writer, self.dependence, self.trace = analysis.writer, analysis.writer.dependence, analysis.writer.trace
        self.structure, self.observed = self.dependence.structure, find_observed_variables(cut, joint_program.program)
        data_names = [declaration.name for declaration in joint_program.program.data]
        self.data = {name: self.trace.values[name] for name in data_names if name in self.trace.values}
        self._original_program, self._has_all_data = joint_program.original_program, len(self.data) == len(data_names)
        self.has_data = self.trace.source.is_complete or bool(external_variables)
        influence_by_module = {module.name: module.influence for module in cut.modules}
        influence = {
            step: influence_by_module[self.writer.get_declared_module(step)] for step in self.writer.step_indices
        }
        try:
            self.factorisation = factorise(
                self.structure, prior_only=self.dependence.prior_only, influence=influence, decisions=cut.decisions
            )
        except CutstanError as error:
            raise CutstanError(error.cause, error.location or cut.locate("[parameter"), error.hint) from None
        external_variables_by_step = {
            step: names for name, names in (external_variables or {}).items() for step in self._get_step_names(name)
        }
        held_out_nodes = {
            name: get_observation_nodes(self.writer, name)[list(rows)] for name, rows in (held_out or {}).items()
        }
        self._request = PlanRequest(external_variables_by_step, held_out_nodes, self.has_data)

    def _get_step_names(self, module: str) -> list[str]:
        names = [factor.name for factor in self.factorisation.factors]
        if step_names := [name for name in names if module in (name, self.writer.get_declared_module(name))]:
            return step_names
        raise CutstanError(
            f"There is no module {module}.", hint=suggest_name(module, map(self.writer.get_declared_module, names))
        )

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.writer, self.factorisation, self._request)

    @cached_property
    def plan(self) -> Plan:
        return self._planner.build_plan()

    @cached_property
    def inferred_in(self) -> list[str]:
        """Per column, the module that infers it; for a transformed parameter, the last module that it depends on."""
        trace, factors = self.trace, self.factorisation.factors
        index_by_name = {factor.name: index for index, factor in enumerate(factors)}
        producers = trace.dataflow.make_labels()
        for block, name in self.factorisation.reporting_factors.items():
            producers[self.dependence.blocks[block]] = index_by_name[name]
        parameter_producers = producers[trace.parameter_nodes]
        _, last_producers = propagate_label_range(
            self.dependence.ownership.consumer_graph, trace.parameter_nodes, parameter_producers, parameter_producers
        )
        names, column_modules = [factor.name for factor in factors] + [GENERATED_STAGE_NAME], list[str]()
        for variable in self.plan.variables:
            value = trace.variables.get(variable.name)
            if variable.role == "parameter":
                indices = producers[trace.parameters[variable.name].nodes.ravel("F")]
                column_modules += [names[index] for index in indices.tolist()]
            elif variable.role == "transformed" and type(value) in (tuple, Array) and not variable.component_labels:
                indices = last_producers[as_array(value).nodes.ravel("F")]
                # A constant element has no producer, so it takes the last producer of its variable.
                indices = np.where(indices < 0, indices.max(initial=-1), indices)
                column_modules += [names[index] for index in indices.tolist()]
            else:
                column_modules += [
                    IMPUTED_STAGE_NAME if variable.role == "data" else variable.module or GENERATED_STAGE_NAME
                ] * variable.size
        return column_modules

    def get_observation_labels(self, module: str) -> list[str]:
        """Returns a label for each observation of `module`: the first data element in the variate of its density."""
        self._get_step_names(module)  # validates the name
        nodes, labels = get_observation_nodes(self.writer, module), []
        for variable in self.trace.observed:
            if len(
                variable_nodes := nodes[(nodes >= variable.first_node) & (nodes < variable.first_node + variable.size)]
            ):
                element_labels = Variable(variable.name, variable.shape, 0).get_labels()
                labels += [element_labels[offset] for offset in variable_nodes - variable.first_node]
        return labels

    def build_log_likelihood_plan(self, module: str) -> Plan:
        """Returns the plan with one more variable, `log_lik__`: the log density of each observation of `module`."""
        self._get_step_names(module)  # validates the name
        return add_log_likelihood_stage(self._planner, self.plan, module)

    def verify(self, engines: Engines | None = None, imputed: Any = ()) -> bool:
        """Checks at random points that the modules' log densities sum to the joint one. Returns False if inconclusive.

        `imputed` is one draw of the imputed data.
        """
        key = tuple(self._request.external_variables)
        if key not in self._analysis.verified_keys:
            if not call_interruptibly(lambda: self._verify_at_random_points(engines or Engines(), imputed)):
                return False
            self._analysis.verified_keys.add(key)
        return True

    def _verify_at_random_points(self, engines: Engines, imputed: Any) -> bool:
        if self._has_all_data:
            run_print_statements(self._original_program, self.data, engines)
        verifier = self._create_verifier(engines, imputed)
        return verifier.verify(verifier.generate_random_points(), is_final_attempt=False)

    def verify_draws(self, read_rows: Callable[[int], Any], engines: Engines | None = None) -> None:
        """Runs the checks that need draws. `read_rows(count)` returns up to `count` rows of the plan's table."""
        is_verified = tuple(self._request.external_variables) in self._analysis.verified_keys
        placeholder_stages = self._planner.stages_with_placeholders
        if placeholder_stages or not is_verified:
            imputed_columns = [imputed_input.columns for imputed_input in self._planner.imputed_inputs.values()]
            draws = read_rows(_MAX_VERIFICATION_DRAWS)[:, np.concatenate([self._planner.columns, *imputed_columns])]
            verifier = self._create_verifier(engines, ())
            if not is_verified:
                call_interruptibly(lambda: verifier.verify(iter(draws[::5]), is_final_attempt=True))
            call_interruptibly(lambda: verifier.check_support_boundaries(draws, placeholder_stages))

    def _create_verifier(self, engines: Engines | None, imputed: Any) -> Verifier:
        return Verifier(
            VerificationPrograms(self.writer, self._request.external_variables),
            engines or Engines(),
            imputed,
            self.cut.decisions,
        )

    def explain(self, name: str) -> str:
        """Explains why the parameter or element `name` belongs to its module."""
        return description.format_explanation(self.writer, self.factorisation, self.cut, name)

    def summarize_plan(self) -> PlanSummary:
        return description.summarize_plan(self.writer, self.factorisation, self.has_data)

    def __str__(self) -> str:
        return description.format_plan(self.writer, self.factorisation, self.has_data)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return render_plan(self.summarize_plan())
