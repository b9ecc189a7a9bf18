"""Builds the stage that computes a module's pointwise log likelihood, for cross-validation."""

from dataclasses import replace

import numpy as np

from cutstan.analysis.tracing.dataflow_graph import NO_NODES, Nodes
from cutstan.analysis.tracing.statements import is_rejection
from cutstan.codegen.planner import Planner, ProgramWriter, StageSpec, validate_explicit_terms
from cutstan.plan import Output, Plan, Variable

LOG_LIKELIHOOD_NAME = "log_lik__"


def _get_step_indices(writer: ProgramWriter, module: str) -> list[int]:
    return [
        step_index
        for name, step_index in writer.step_indices.items()
        if module in (name, writer.get_declared_module(name))
    ]


def _get_likelihood_rows(writer: ProgramWriter, module: str) -> Nodes:
    """Returns the sorted likelihood rows of `module`, excluding rejections."""
    ownership, steps = writer.dependence.ownership, _get_step_indices(writer, module)
    rows = np.concatenate([NO_NODES, *(writer.dependence.likelihood_rows[step] for step in steps)])
    rejection_sites = [site.index for site in writer.trace.sites if is_rejection(site.statement)]
    return np.sort(rows[~np.isin(ownership.site[rows], rejection_sites)])


def get_observation_nodes(writer: ProgramWriter, module: str) -> Nodes:
    """Returns one node per observation of `module`: the first data element of the rows that share a variate."""
    return np.unique(writer.dependence.ownership.observation[_get_likelihood_rows(writer, module)])


def add_log_likelihood_stage(planner: Planner, plan: Plan, module: str) -> Plan:
    """Returns `plan` with a final stage that writes the log likelihood of each observation of `module`."""
    writer, observation_count = planner.writer, len(get_observation_nodes(planner.writer, module))
    validate_explicit_terms(writer, _get_step_indices(writer, module))
    program_slice = writer.slicer.compute_slice(NO_NODES, {"": _get_likelihood_rows(writer, module)})
    spec = StageSpec(
        f"scores of {module}",
        f"scores of {module}",
        program_slice,
        planner.columns[program_slice.given_nodes - planner.first_parameter],
    )
    (program,) = writer.get_programs([spec], "score")
    output = Output(
        program.pointwise_name, np.arange(observation_count), plan.column_count + np.arange(observation_count)
    )
    stage = replace(writer.build_stage(spec, program, planner.imputed_inputs), kind="generate", outputs=(output,))
    return Plan(
        (*plan.variables, Variable(LOG_LIKELIHOOD_NAME, (observation_count,), plan.column_count, "generated")),
        (*plan.stages, stage),
    )
