"""The part of a comparison, sweep or selection that the report displays, saved as JSON in a run directory."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cutstan._util.files import PathLike, create_directory, read_text, write_atomically
from cutstan.errors import CutstanError, Location
from cutstan.fit.indexing import select_columns
from cutstan.storage.layout import FINDINGS_DIRECTORY
from cutstan.storage.output_guard import OutputGuard

if TYPE_CHECKING:
    from cutstan.fit.fit import CutFit
    from cutstan.fit.indexing import Names

RESULT_KINDS = ("comparison", "sweep", "selection")
_DEFAULT_PANEL_COUNT = 6
MAX_ROWS = 200
_DENSITY_GRID_SIZE = 256


@dataclass(frozen=True)
class SavedResult:
    kind: str
    text: str
    failures: list[str]
    table: Mapping[str, list[Any]]
    densities: Mapping[str, Mapping[str, list[list[float]]]] = field(default_factory=dict)  # scalar -> fit -> x, y
    paths: Mapping[str, list[list[float]]] = field(default_factory=dict)  # scalar -> influence, 5%, 50%, 95%
    scores: Mapping[str, list[list[float]]] = field(default_factory=dict)  # module -> influence, elpd, se

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "text": self.text,
            "failures": self.failures,
            "table": self.table,
            "densities": self.densities,
            "paths": self.paths,
            "scores": self.scores,
        }

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "SavedResult":
        if values["kind"] not in RESULT_KINDS:
            raise ValueError(f"unknown kind {values['kind']!r}")
        return SavedResult(
            kind=values["kind"],
            text=str(values["text"]),
            failures=list(values["failures"]),
            table=dict(values["table"]),
            densities=dict(values["densities"]),
            paths=dict(values["paths"]),
            scores=dict(values["scores"]),
        )

    @staticmethod
    def from_result(result: Any, vars: "Names" = None) -> "SavedResult":
        """Extracts the report's data from `result`. `vars` defaults to the scalars that differ most between fits."""
        if isinstance(result, SavedResult):
            return result
        if isinstance(result, Mapping):
            failures = [f"{name}: {failure}" for name, fit in result.items() for failure in fit.failures]
            return SavedResult(
                "comparison",
                "",
                failures,
                {},
                densities=_estimate_densities(result, _select_largest_shifts(result, vars)),
            )
        kind = type(result).__name__.lower()
        frame = result.table.head(MAX_ROWS)
        frame = frame.reset_index(drop=not any(frame.index.names) and frame.index.dtype.kind == "i")
        table = {str(title): column.tolist() for title, column in frame.items()}
        common_fields = (result.format_text(), list(result.failures), table)
        if kind == "comparison":
            labels = _select_largest_shifts(result.fits, vars, set(result.table["variable"]))
            return SavedResult(kind, *common_fields, densities=_estimate_densities(result.fits, labels))
        if kind == "sweep":
            labels = _select_largest_shifts(result.fits, vars, set(result.path["variable"]))
            return SavedResult(
                kind, *common_fields, paths=_compute_paths(result.fits, labels), scores=_extract_scores(result.scores)
            )
        return SavedResult("selection", *common_fields)


def keep_findings(result: Any, run: PathLike) -> Path:
    """Saves a comparison, sweep or selection in a stored run, where `cutstan report` finds it."""
    saved_result, fits = (
        SavedResult.from_result(result),
        result if isinstance(result, Mapping) else getattr(result, "fits", {}),
    )
    path = _get_path(run, saved_result.kind)
    OutputGuard({path for fit in fits.values() for path in fit.metadata.input_paths}).check_not_input(path)
    create_directory(path.parent)
    try:
        with write_atomically(path) as temporary_path:  # replaces a symbolic link, never its target
            temporary_path.write_text(json.dumps(saved_result.to_json(), default=str), encoding="utf-8")
    except OSError as error:
        raise CutstanError(f"Cannot write the file: {error.strerror}.", Location(str(path))) from None
    return path


def read_saved_results(run: PathLike) -> list[SavedResult]:
    results = []
    for path in filter(Path.exists, (_get_path(run, kind) for kind in RESULT_KINDS)):
        try:
            results.append(SavedResult.from_json(json.loads(read_text(path, "file"))))
        except (KeyError, RecursionError, TypeError, ValueError):
            raise CutstanError("The file is damaged.", Location(str(path)), "Delete it, or create it again.") from None
    return results


def _get_path(run_directory: PathLike, kind: str) -> Path:
    return Path(os.path.expanduser(run_directory), FINDINGS_DIRECTORY, f"{kind}.json")


def _select_largest_shifts(
    fits: Mapping[Any, "CutFit"], vars: "Names", allowed_labels: Collection[str] | None = None
) -> list[str]:
    """Returns the labels of `vars`, or by default of the scalars whose mean or sd differs most from the first fit.

    Scalars are selected round-robin over the variables, so that one large variable does not fill every panel.
    """
    reference_fit, *other_fits = fits.values()
    if vars is not None:
        return select_columns(reference_fit.metadata, vars)[0]
    ranked_labels = []
    for variable in reference_fit.metadata.variables:
        is_parameter = variable.role == "parameter"
        if not (
            labels := [
                label
                for label in variable.get_labels()
                if (is_parameter if allowed_labels is None else label in allowed_labels)
            ]
        ):
            continue
        reference_draws, distance = reference_fit.draws(labels, concat_chains=True), np.zeros(len(labels))
        with np.errstate(all="ignore"):
            for values in (fit.draws(labels, concat_chains=True) for fit in other_fits):
                shift, sd_difference = (
                    values.mean(axis=0) - reference_draws.mean(axis=0),
                    values.std(axis=0) - reference_draws.std(axis=0),
                )
                distance = np.fmax(distance, np.hypot(shift, sd_difference) / reference_draws.std(axis=0))
        ranked_labels += [
            (rank, -distance[i], labels[i]) for rank, i in enumerate(np.argsort(-distance)[:_DEFAULT_PANEL_COUNT])
        ]
    return [label for *_, label in sorted(sorted(ranked_labels)[:_DEFAULT_PANEL_COUNT], key=lambda item: item[1])]


def _estimate_densities(fits: Mapping[str, "CutFit"], labels: list[str]) -> dict[str, dict[str, list[list[float]]]]:
    return {
        label: {str(name): _estimate_density(fit.draws(label, concat_chains=True)[:, 0]) for name, fit in fits.items()}
        for label in labels
    }


def _estimate_density(draws: NDArray[np.float64]) -> list[list[float]]:
    """Returns x and y of a Gaussian kernel density estimate, or a single point if `draws` is constant.

    The histogram is reflected at both ends, since the parameter may be bounded.
    """
    values = draws[np.isfinite(draws)]
    if not values.size:
        return [[], []]
    lower, first_quartile, third_quartile, upper = np.percentile(values, [0.1, 25, 75, 99.9])
    if upper - lower <= 1e-9 * abs(upper):
        return [[float(lower)], [0.0]]
    if third_quartile > first_quartile:  # clips heavy tails, which would compress the bulk
        lower, upper = (
            max(lower, first_quartile - 6 * (third_quartile - first_quartile)),
            min(upper, third_quartile + 6 * (third_quartile - first_quartile)),
        )
    counts, edges = np.histogram(values, _DENSITY_GRID_SIZE, (lower, upper))
    bin_width = edges[1] - edges[0]
    bandwidth = (
        1.2 * min(values.std(), (third_quartile - first_quartile) / 1.34 or np.inf) * values.size**-0.2
    )  # near Silverman's rule
    kernel = np.exp(-0.5 * (np.arange(-_DENSITY_GRID_SIZE, _DENSITY_GRID_SIZE + 1) * bin_width / bandwidth) ** 2)
    smoothed_counts = np.convolve(np.pad(counts, _DENSITY_GRID_SIZE, "symmetric"), kernel / kernel.sum(), "valid")
    return [(edges[:-1] + bin_width / 2).tolist(), (smoothed_counts / (values.size * bin_width)).tolist()]


def _compute_paths(fits: Mapping[float, "CutFit"], labels: list[str]) -> dict[str, list[list[float]]]:
    def compute_quantiles(fit: "CutFit", label: str) -> list[float]:
        return [float(quantile) for quantile in np.percentile(fit.draws(label, concat_chains=True), [5, 50, 95])]

    return {
        label: np.transpose(
            [[influence, *compute_quantiles(fits[influence], label)] for influence in sorted(fits)]
        ).tolist()
        for label in labels
    }


def _extract_scores(scores: Any) -> dict[str, list[list[float]]]:
    if scores is None:
        return {}
    return {
        str(module): rows.sort_values("influence")[["influence", "elpd", "se"]].to_numpy(float).T.tolist()
        for module, rows in scores.groupby("module", sort=False)
    }
