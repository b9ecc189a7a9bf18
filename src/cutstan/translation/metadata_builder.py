"""Builds the ModelMetadata of a Translation, for fits, reports and stored runs."""

from pathlib import Path

from cutstan.metadata import ModelMetadata
from cutstan.translation.translation import Translation


def build_metadata(translation: Translation, input_paths: tuple[Path, ...]) -> ModelMetadata:
    first_stage_by_program: dict[str, str] = {}
    for stage in translation.plan.stages:
        if stage.program:
            first_stage_by_program.setdefault(stage.program, stage.name)
    return ModelMetadata(
        name=translation.name,
        source=translation.source,
        cut=translation.cut,
        data=translation.data,
        observed=tuple(translation.observed),
        variables=translation.plan.variables,
        inferred_in=tuple(translation.inferred_in),
        programs={stage: program for program, stage in first_stage_by_program.items()},
        summarize_plan=translation.summarize_plan,
        input_paths=input_paths,
    )
