"""Compares a cut with full Bayes and plug-in, and measures the feedback effect of each module."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cutstan.errors import CutstanError
from cutstan.explore.candidates import CutSources, build_full_bayes_cut, read_named_cuts, replace_influence
from cutstan.explore.fit_cache import FitCache
from cutstan.explore.results import (
    ExplorationResult,
    collect_failures,
    format_frame,
    select_variables,
    summarize_marginals,
)
from cutstan.fit.fit import CutFit
from cutstan.fit.indexing import Names, select_columns
from cutstan.fit.summary import join_with_and
from cutstan.model import CutModel

SHIFT_THRESHOLD = 0.25  # in standard deviations of the reference fit
SD_RATIO_THRESHOLD = 1.25
_MAX_DISPLAY_ROWS = 10
_FEEDBACK_COLUMNS = ["module", "variable", "shift", "shift_mcse"]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(ExplorationResult):
    """The marginal posteriors of several fits, relative to the fit named `reference`.

    In `table`, `shift` is the difference in means and `sd_ratio` the sd, both divided by the reference sd. `pulls`
    holds the feedback effects: the shifts when a single module feeds back. `findings` describes both in sentences.
    """

    reference: str
    table: pd.DataFrame
    pulls: pd.DataFrame
    findings: tuple[str, ...]

    def get_json_fields(self) -> dict[str, Any]:
        return super().get_json_fields() | {
            "reference": self.reference,
            "table": self.table,
            "pulls": self.pulls,
            "findings": self.findings,
        }

    def format_paragraphs(self) -> list[str]:
        other_rows = self.table[self.table["cut"] != self.reference]
        distance = other_rows["shift"] ** 2 + (other_rows["sd_ratio"].where(other_rows["sd"] > 0, 1) - 1) ** 2
        top_variables = distance.groupby(other_rows["variable"], sort=False).max().nlargest(_MAX_DISPLAY_ROWS).index
        display_rows = pd.concat(self.table[self.table["variable"] == variable] for variable in top_variables)
        display_rows = display_rows[["variable", "cut", "mean", "sd", "shift", "sd_ratio"]]
        scalar_count = self.table["variable"].nunique()
        heading = (
            f"The {len(top_variables)} of {scalar_count:,} scalars that differ most. "
            if scalar_count > len(top_variables)
            else ""
        )
        return [
            f"{heading}Shifts are in standard deviations of {self.reference}.",
            format_frame(display_rows, {"shift": 2, "sd_ratio": 2}),
            "\n".join(self.findings),
        ]


def compare(
    model: CutModel, data: Any = None, cuts: CutSources | None = None, *, vars: Names = None, **sampling: Any
) -> Comparison:
    """Compares the model's cut with full Bayes and plug-in, or with `cuts` if given.

    `sampling` holds keyword arguments of `CutModel.sample`.
    """
    other_cuts = None if cuts is None else read_named_cuts(cuts)
    if other_cuts == {}:
        raise CutstanError("There is no cut to compare with: cuts is empty.")
    with FitCache.open(model, data, sampling) as fit_cache:
        reference = "listed cut" if other_cuts and "cut" in other_cuts else "cut"
        fits = {reference: fit_cache.fit_cut(fit_cache.declared.cut)}
        variables = select_variables(fits[reference], vars)
        notes: list[str] = []
        feedback_fits: dict[str, CutFit] = {}
        if other_cuts is None:
            fits["full Bayes"] = fit_cache.fit_cut(build_full_bayes_cut(fit_cache.declared))
            try:
                fits["plug-in"] = fit_cache.fit_plug_in()
            except CutstanError as error:
                notes.append(f"There is no plug-in fit. {error.cause}")
            feedback_fits = _fit_with_feedback(fit_cache, fits["full Bayes"], notes)
        else:
            fits |= {name: fit_cache.fit_cut(cut) for name, cut in other_cuts.items()}
    reference_marginals = summarize_marginals(fits[reference], variables)
    if not (reference_marginals["sd"] > 0).any():
        raise CutstanError("Every variable in vars is constant under the cut, so shifts are undefined.")
    table = _tabulate_shifts(fits, reference_marginals, variables, "cut")
    feedback_effects = (
        _tabulate_shifts(feedback_fits, reference_marginals, variables, "module")[_FEEDBACK_COLUMNS]
        if feedback_fits
        else pd.DataFrame(columns=_FEEDBACK_COLUMNS)
    )
    findings = [
        *_describe_feedback(feedback_effects, fits[reference]),
        *_describe_fits(table[table["cut"] != reference], reference),
    ]
    additional_fits = {module: fit for module, fit in feedback_fits.items() if fit is not fits["full Bayes"]}
    return Comparison(
        reference,
        table,
        feedback_effects,
        tuple(findings),
        fits=fits,
        notes=tuple(notes),
        failures=collect_failures(fits) + collect_failures(additional_fits, "feedback from {}"),
        seed=fit_cache.settings.seed,
    ).warn_if_failed()


def _fit_with_feedback(fit_cache: FitCache, full_bayes_fit: CutFit, notes: list[str]) -> dict[str, CutFit]:
    """Returns, for each child module with influence below 1, the fit in which only its influence is raised to 1."""
    cut, children = fit_cache.declared.cut, fit_cache.get_child_modules()
    cut_modules = [module for module in cut.modules if module.name in children and module.influence < 1]
    if len(cut_modules) == 1 and not cut.prior_only and not cut.decisions:
        return {cut_modules[0].name: full_bayes_fit}  # influence 1 throughout is full Bayes
    fits = {}
    for module in cut_modules:
        try:
            if module.each:
                raise CutstanError("Every step would have to be fitted along with all the later ones.")
            fits[module.name] = fit_cache.fit_cut(replace_influence(cut, [module.name], 1.0))
        except CutstanError as error:
            notes.append(f"The feedback effect of {module.name} alone was not measured. {error.cause}")
    return fits


def _tabulate_shifts(
    fits: Mapping[str, CutFit], reference_marginals: pd.DataFrame, variables: list[str], key_column: str
) -> pd.DataFrame:
    reference_sd = reference_marginals["sd"].where(reference_marginals["sd"] > 0)
    frames = {}
    for name, fit in fits.items():
        frame = summarize_marginals(fit, variables)
        frame["sd"] = frame["sd"].mask(frame["sd"] <= 1e-12 * frame["mean"].abs(), 0.0)  # a constant's rounding error
        frames[name] = frame.assign(
            shift=(frame["mean"] - reference_marginals["mean"]) / reference_sd,
            shift_mcse=np.hypot(frame["mcse"].fillna(0), reference_marginals["mcse"]) / reference_sd,
            sd_ratio=frame["sd"] / reference_sd,
        )
    return pd.concat(frames, names=[key_column]).drop(columns="mcse").reset_index()


def _select_significant_shifts(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows whose shift exceeds SHIFT_THRESHOLD and four times its MCSE, largest first."""
    abs_shift = rows["shift"].abs()
    return rows[(abs_shift > SHIFT_THRESHOLD) & (abs_shift > 4 * rows["shift_mcse"])].sort_values(
        "shift", key=abs, ascending=False
    )


def _format_shifts(rows: pd.DataFrame) -> str:
    top_shifts = zip(rows["variable"][:3], rows["shift"], strict=False)
    phrases = [f"{variable} {'up' if shift > 0 else 'down'} by {abs(shift):.2g} sd" for variable, shift in top_shifts]
    if len(rows) > 3:
        phrases.append(f"{len(rows) - 3:,} more by over {SHIFT_THRESHOLD} sd")
    return join_with_and(phrases)


def _format_shift_bound(rows: pd.DataFrame) -> str:
    return f"by more than {max(SHIFT_THRESHOLD, 4 * rows['shift_mcse'].max()):.2g} sd"


def _describe_feedback(feedback_effects: pd.DataFrame, fit: CutFit) -> Iterator[str]:
    labels, columns = select_columns(fit.metadata)
    module_by_label = {label: fit.metadata.inferred_in[column] for label, column in zip(labels, columns, strict=True)}
    repeated_modules = {module.name for module in fit.metadata.cut.modules if module.each}
    for module, rows in feedback_effects.groupby("module", sort=False):
        shifts = _select_significant_shifts(rows)
        is_in_module = (shifts["variable"].map(module_by_label) == module) & (module not in repeated_modules)
        if shifts.empty:
            yield f"The data of {module} shift no mean {_format_shift_bound(rows)} when they feed back."
        elif is_in_module.all():
            yield f"When the data of {module} feed back, only its own parameters shift: {_format_shifts(shifts)}."
        else:
            in_module_text = (
                f" Its own parameters also shift: {_format_shifts(shifts[is_in_module])}." if is_in_module.any() else ""
            )
            upstream_text = _format_shifts(shifts[~is_in_module])
            yield f"When they feed back, the data of {module} pull {upstream_text}.{in_module_text}"


def _describe_fits(table: pd.DataFrame, reference: str) -> Iterator[str]:
    for name, rows in table.groupby("cut", sort=False):
        shifts = _select_significant_shifts(rows)
        shifts_text = f"no mean {_format_shift_bound(rows)}" if shifts.empty else _format_shifts(shifts)
        text = f"Relative to {reference}, {name} shifts {shifts_text}."
        ratios = rows[rows["sd_ratio"] > 0].set_index("variable")["sd_ratio"]
        fold_change = ratios.where(ratios > 1, 1 / ratios)
        if fold_change.max() > SD_RATIO_THRESHOLD:
            variable = str(fold_change.idxmax())
            text += f" It makes the sd of {variable} {ratios[variable]:.2g} times as large."
        yield text
