"""Makes targets that run on stanli."""

import re
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from cutstan.engines import _native
from cutstan.engines.marshalling import format_title, make_io_mapping, make_native_arrays
from cutstan.engines.stanc import check_program
from cutstan.engines.stanli.cost_model import get_fast_parameter_limit, may_reduce_regression
from cutstan.engines.stanli.error_location import ErrorLocator
from cutstan.engines.stanli.variants import FixedInputVariants, Variant, Variants, get_variants
from cutstan.plan import Stage


def make_target(stage: Stage, get_dimension: Callable[[Stage], int], optimizes: bool) -> _native.Target:
    """Raises _native.UnsupportedProgramError if stanli cannot run the stage, or is not verified to."""
    if optimizes and stage.kind != "generate" and (expanded := make_expanded_target(stage)):
        return expanded
    lifted = make_lifted_target(stage, optimizes)
    if lifted is None:
        return make_direct_target(stage, get_dimension, optimizes)
    if not _is_worth_lifting(stage, lifted):
        with suppress(_native.UnsupportedProgramError):
            return make_direct_target(stage, lambda _: lifted.dimension, optimizes)
    return lifted


def make_lifted_target(stage: Stage, optimizes: bool = False) -> _native.FixedInputTarget | None:
    """None if the inputs have to be data."""
    return _make_fixed_input_target(stage, _get_variants(stage).lifted, optimizes)[0]


def make_expanded_target(stage: Stage) -> _native.FixedInputTarget | None:
    """None unless the child is a normal regression that stanli reduces, once the upstream values are written in."""
    input_count = _count_inputs(stage)
    if not input_count or not may_reduce_regression(stage.data.values(), input_count + 1):
        return None
    target, is_fast = _make_fixed_input_target(stage, _get_variants(stage).expanded, optimizes=True)
    return target if is_fast else None


def make_direct_target(
    stage: Stage, get_dimension: Callable[[Stage], int], optimizes: bool = False
) -> _native.PerDrawTarget:
    """With inputs, each draw makes another graph. Checking each would cost more than it gains, so none is optimized."""
    variants = _get_variants(stage)
    if not variants.direct.is_usable:
        check_program(stage.program, stage.origins)
        raise _make_unverified_error(stage, variants.direct)
    source = _make_source(stage, variants.direct, optimizes and not stage.inputs)
    dimension = get_dimension(stage) if stage.inputs else 0
    try:
        target = _native.make_stanli_target(source, make_io_mapping(stage, variants.data), dimension)
    except _native.ProgramError as error:
        if variants.direct.has_varying_control and re.search("out of (range|bounds)", error.cause):
            raise _native.UnsupportedProgramError(error.cause) from None  # it may lie in a branch that never runs
        raise
    if stage.inputs:
        _probe_support(target, stage)
    return target


def _get_variants(stage: Stage) -> Variants:
    inputs, outputs = (frozenset(variable.name for variable in side) for side in (stage.inputs, stage.outputs))
    return get_variants(stage.program, inputs, outputs)


def _count_inputs(stage: Stage) -> int:
    return sum(np.size(stage_input.template) for stage_input in stage.inputs)


def _make_unverified_error(stage: Stage, variant: Variant) -> _native.UnsupportedProgramError:
    if not variant.unverified:
        return _native.UnsupportedProgramError(f"{format_title(stage)}, stanli cannot run the rewritten program.")
    (form, context), location = next(iter(variant.unverified.items()))
    construct = str(form) if form.arguments else f"this {form.name}"
    if "unknown" in form.arguments:
        construct = "tuples, complex values or this function"
    cause = f"{format_title(stage)}, stanli is not verified to compute {construct} correctly in {context.describe()}."
    return _native.UnsupportedProgramError(cause, location and stage.origins.get(location.line))


def _make_source(stage: Stage, variant: Variant, optimizes: bool, may_be_fast: bool = True) -> _native.StanliSource:
    members = b"".join(array.to_json_member() for array in make_native_arrays(variant.data, stage.data))
    may_be_fast &= stage.kind != "generate"
    fast_limit = get_fast_parameter_limit(map(stage.data.get, variant.data)) if may_be_fast else 0
    # A comparison at some points says nothing of the branches that they do not take.
    check = _native.OptimizerCheck(
        not variant.has_varying_control, fast_limit, variant.writes_derived, bool(variant.fixed_parameters)
    )
    return _native.StanliSource(
        format_title(stage),
        variant.mir,
        members,
        variant.writes_derived,
        variant.draws_randomly,
        check if optimizes else None,
        ErrorLocator(variant.program, stage.origins).add_location if stage.origins else None,
    )


def _is_worth_lifting(stage: Stage, lifted: _native.FixedInputTarget) -> bool:
    variants = _get_variants(stage).lifted
    if variants is None or lifted.dimension == 0:  # no gradient is ever taken
        return True
    data_count = sum(map(np.size, stage.data.values())) + _count_inputs(stage)
    return variants.costs.prefers_fixed_inputs(lifted.fixed_size, data_count)


def _make_fixed_input_target(
    stage: Stage, variants: FixedInputVariants | None, optimizes: bool
) -> tuple[_native.FixedInputTarget | None, bool]:
    """The target, and whether it runs in the fast mode."""
    if variants is None:
        return None, False

    def make_program(variant: Variant, source: _native.StanliSource) -> _native.FixedInputProgram:
        ranks = [(parameter.name, len(parameter.type.array_sizes)) for parameter in variant.fixed_parameters]
        return _native.FixedInputProgram(source, ranks)

    density, prelude = variants.density, variants.prelude
    source = _make_source(stage, density, optimizes)
    try:
        target = _native.FixedInputTarget(
            make_program(density, source),
            make_program(prelude, _make_source(stage, prelude, optimizes, may_be_fast=False)) if prelude else None,
            make_io_mapping(stage, _get_variants(stage).data),
        )
    except (_native.UnsupportedProgramError, _native.ProgramError):  # the direct variant will tell which it is
        return None, False
    return target, source.is_fast


def _probe_support(target: _native.Target, stage: Stage) -> None:
    """Constructs the program on trial inputs, so that stanli's limits show while CmdStan can still take over."""
    size, model = target.input_size, target.borrow()
    templates = [np.ravel(stage_input.template, order="F")[stage_input.positions] for stage_input in stage.inputs]
    for inputs in (np.concatenate(templates), np.ones(size), np.arange(1, size + 1) / (size + 1), np.zeros(size)):
        try:
            if np.isfinite(inputs).all() and model.bind(inputs):
                return
        except _native.ProgramError:
            continue  # the trial inputs may be invalid; real draws will tell
