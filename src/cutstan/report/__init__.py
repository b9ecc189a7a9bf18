"""Plots of plans, fits and comparisons, and the HTML report. Each `plot_` function returns a matplotlib Figure."""

from cutstan.report.graph_plots import plot_graph, plot_order
from cutstan.report.html import render_report
from cutstan.report.output_files import save_plots, write_report
from cutstan.report.posterior_plots import plot_audit, plot_comparison, plot_influence
from cutstan.report.saved_results import keep_findings, read_saved_results

__all__ = [
    "keep_findings",
    "plot_audit",
    "plot_comparison",
    "plot_graph",
    "plot_influence",
    "plot_order",
    "read_saved_results",
    "render_report",
    "save_plots",
    "write_report",
]
