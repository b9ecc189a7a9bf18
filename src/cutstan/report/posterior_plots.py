"""Plots of overlaid posterior densities, influence paths and the estimated bias of child draws."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cutstan.errors import CutstanError
from cutstan.execution.results import StageReport
from cutstan.fit.summary import format_status_line
from cutstan.report.figures import GREY, RED, create_panels, format_label, get_colour
from cutstan.report.saved_results import SavedResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from cutstan.fit.fit import CutFit
    from cutstan.fit.indexing import Names

_LINE_STYLES = ("-", "--", ":", "-.")
_MAX_BIAS_PANELS = 12
_MAX_PANELS = 60


def plot_comparison(comparison: Any, vars: "Names" = None) -> "Figure":
    """Overlays the densities of a comparison or a dict of fits. `vars` defaults to the parameters that differ most."""
    saved_result = SavedResult.from_result(comparison, vars)
    figure, axes = _create_result_panels(saved_result, len(saved_result.densities))
    handles = {}
    for panel, (label, curves) in zip(axes, saved_result.densities.items(), strict=True):
        for index, (name, (x, y)) in enumerate(curves.items()):
            style: dict[str, Any] = {"color": get_colour(index), "linestyle": _LINE_STYLES[index % len(_LINE_STYLES)]}
            handles[name] = panel.axvline(x[0], **style) if len(x) == 1 else panel.plot(x, y, **style)[0]
            panel.fill_between(x, y, color=get_colour(index), alpha=0.12, linewidth=0)
        panel.set(yticks=[], ylim=(0, None))
        panel.set_title(format_label(label), size=11)
        panel.spines["left"].set_visible(False)
        panel.locator_params(axis="x", nbins=5)
    labels = [f" {format_label(name, 48)}" for name in handles]  # a legend drops labels that start with an underscore
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_influence(sweep: Any, vars: "Names" = None) -> "Figure":
    """Plots each module's elpd, and the median and 90% interval of `vars`, against the influence."""
    saved_result = SavedResult.from_result(sweep, vars)
    figure, axes = _create_result_panels(saved_result, len(saved_result.scores) + len(saved_result.paths))
    for panel, (module, (influence, elpd, error)) in zip(axes, saved_result.scores.items(), strict=False):
        panel.errorbar(influence, elpd, error, color=get_colour(1), marker="o", markersize=3, elinewidth=0.7)
        best_index = int(np.argmax(np.nan_to_num(elpd, nan=-np.inf)))
        panel.plot(influence[best_index], elpd[best_index], "*", color=RED, markersize=11, zorder=3)
        panel.set_title(f"Score of {format_label(module)}", size=11)
        panel.set_ylabel("elpd ± se (★ best)", size=9)
    for panel, (label, (influence, low, median, high)) in zip(
        axes[len(saved_result.scores) :], saved_result.paths.items(), strict=True
    ):
        panel.fill_between(influence, low, high, color=get_colour(0), alpha=0.2, linewidth=0)
        panel.plot(influence, median, color=get_colour(0), marker="o", markersize=3)
        panel.set_title(format_label(label), size=11)
        panel.set_ylabel("median, 90% interval", size=9)
    figure.supxlabel("Influence: 0 is the cut, 1 is full Bayes", size=10)
    return figure


def _create_result_panels(saved_result: SavedResult, panel_count: int) -> tuple["Figure", list["Axes"]]:
    if panel_count > _MAX_PANELS:
        raise CutstanError(
            f"The plot needs {panel_count} panels, and the limit is {_MAX_PANELS}.",
            hint="Name fewer variables in vars.",
        )
    figure, axes = create_panels(panel_count, 4 if panel_count % 3 else 3)
    if saved_result.failures:
        figure.suptitle(format_status_line(saved_result.failures), color=RED, size=10)
    return figure, axes


def get_bias_reports(fit: "CutFit") -> dict[str, list[StageReport]]:
    """Returns the reports of the stages that have bias estimates, by module, with failed stages first."""
    reports_by_module: dict[str, list[StageReport]] = {}
    for report in sorted(fit.run.reports.values(), key=lambda report: not report["failures"]):
        if report.get("audits"):
            reports_by_module.setdefault(report["module"], []).append(report)
    return dict(list(reports_by_module.items())[:_MAX_BIAS_PANELS])


def _get_selected_cost(report: StageReport) -> tuple[float, float] | None:
    """Returns the proposals or inner transitions used per draw, and the bias bound at that cost."""
    if "proposals" in report:
        return report["proposals"], report["bias_bound"] or 0
    length, bias = report["inner_length"], report["audits"][-1]["bias"]
    return (length, bias[length - 1]) if 0 < length <= len(bias) else None


def plot_audit(fit: "CutFit") -> "Figure":
    """Plots each child's bias bound, in Monte Carlo standard errors, against the cost per draw."""
    reports_by_module = get_bias_reports(fit)
    if not reports_by_module:
        raise CutstanError("No module of this fit used an inner chain or rejection sampling, so no bias was estimated.")
    figure, axes = create_panels(len(reports_by_module))
    handles = {}
    for panel, (module, reports) in zip(axes, reports_by_module.items(), strict=True):
        for report in reports:
            final_estimate = report["audits"][-1]
            for estimate in report["audits"] if len(reports) == 1 else [final_estimate]:
                bias = np.array(estimate["bias"], float)
                name = (
                    "earlier estimate"
                    if estimate is not final_estimate
                    else "failed"
                    if report["failures"]
                    else "passed"
                )
                color = {"earlier estimate": GREY, "passed": get_colour(0), "failed": RED}[name]
                style: dict[str, Any] = {"color": color, "alpha": max(len(reports) ** -0.5, 0.2)}
                costs = estimate.get("proposals", np.arange(1, len(bias) + 1))
                (handles[name],) = panel.plot(costs, bias, marker=".", markersize=3, **style)
            if selected_point := _get_selected_cost(report):
                (handles["used"],) = panel.plot(*selected_point, "o", markersize=7, **style)
        handles["one MCSE"] = panel.axhline(1, color=GREY, linestyle=":")
        panel.set_yscale("symlog", linthresh=1, linscale=2)
        panel.set_ylim(0, 1.3 * max(panel.get_ylim()[1], 1))
        panel.set_yticks([tick for tick in (0, 0.5, 1, 10, 100, 1e3, 1e4, 1e6) if tick <= panel.get_ylim()[1]])
        panel.yaxis.set_major_formatter("{x:g}")
        is_rejection = "proposals" in reports[0]
        panel.locator_params(axis="x", integer=not is_rejection, min_n_ticks=1, nbins=6)
        panel.set_title(format_label(module) + (f" ({len(reports)} steps)" if len(reports) > 1 else ""), size=11)
        panel.set_xlabel("proposals per draw" if is_rejection else "inner transitions", size=9)
        panel.set_ylabel("bias bound / MCSE", size=9)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure
