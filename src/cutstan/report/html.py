"""Renders the report: one self-contained HTML file with no scripts and no external resources."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from html import escape
from typing import TYPE_CHECKING, Any

from cutstan._util.tables import render_table
from cutstan.fit import summary
from cutstan.fit.fit import CutFit
from cutstan.fit.html import render_status
from cutstan.report.figures import render_image
from cutstan.report.graph_plots import plot_graph, plot_order
from cutstan.report.methods_text import write_methods_text
from cutstan.report.posterior_plots import get_bias_reports, plot_audit, plot_comparison, plot_influence
from cutstan.report.saved_results import MAX_ROWS, SavedResult
from cutstan.translation.html import render_formula, render_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DOCTYPE = "<!doctype html>"
_MAX_SUMMARY_ROWS = 200
_MAX_MODULE_ROWS = 12
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLESHEET = """
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: white; max-width: 62em; margin: 2em auto;
       padding: 0 1em }
h1 { margin-bottom: 0.2em; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ddd; margin-top: 1.8em }
.status { background: #f6f6f6 }
.wide { overflow: auto; max-height: 44em; margin: 1em 0 }
table { border-collapse: collapse; font-size: 0.82em; font-variant-numeric: tabular-nums }
th, td { padding: 0.2em 0.55em; border-bottom: 1px solid #e8e8e8 }
th { white-space: nowrap; position: sticky; top: 0; background: white; border-bottom: 1px solid #888 }
pre { background: #f6f6f6; padding: 0.8em; overflow-x: auto; font-size: 0.85em }
figure { margin: 1.2em 0; text-align: center; break-inside: avoid }
img { max-width: 100% }
figcaption, .note { color: #555; font-size: 0.88em }
summary { cursor: pointer }
@media print { .wide { max-height: none } }
"""
_CAPTIONS = {
    "graph": "The model. Each dashed frame is a module, around the data it observes and the parameters it infers.",
    "order": "The order of the modules. A child is refitted for each draw of its parents.",
    "audit": "The estimated bias of the child draws. It should be well below one Monte Carlo standard error.",
    "comparison": "The parameters that differ most. A vertical line is a value that is plugged in.",
    "influence": "The path from the cut to full Bayes. A higher score means better predictions of that module's data.",
}
FIGURE_NAMES = tuple(_CAPTIONS)
_HEADINGS = {"comparison": "Does the cut matter?", "sweep": "From cut to full Bayes", "selection": "Which cut?"}


def create_figures(subject: Any) -> dict[str, "Figure"]:
    """Creates every plot of a plan, a fit, a comparison or a sweep, by name."""
    if isinstance(subject, CutFit) or hasattr(subject, "factorisation"):
        figures = {"graph": plot_graph(subject), "order": plot_order(subject)}
        return figures | (
            {"audit": plot_audit(subject)} if isinstance(subject, CutFit) and get_bias_reports(subject) else {}
        )
    saved_result = SavedResult.from_result(subject)
    if saved_result.densities:
        return {"comparison": plot_comparison(saved_result)}
    return {"influence": plot_influence(saved_result)} if saved_result.paths or saved_result.scores else {}


def render_report(fit: CutFit, findings: Iterable[Any] = ()) -> str:
    """Renders the report on `fit` and on `findings`, its comparisons, sweeps and selections."""
    title = escape(f"Cut posterior of {fit.metadata.name}")
    body = "\n".join(_render_sections(fit, [SavedResult.from_result(result) for result in findings]))
    return (
        f'{DOCTYPE}\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n<link rel="icon" href="data:,">\n'
        f"<title>{title}</title>\n<style>{_STYLESHEET}</style>\n</head>\n"
        f"<body>\n<h1>{title}</h1>\n{body}\n</body>\n</html>\n"
    )


def _render_sections(fit: CutFit, saved_results: list[SavedResult]) -> Iterator[str]:
    metadata, plan_summary, figures = fit.metadata, fit.metadata.plan_summary, create_figures(fit)
    yield render_status(fit.failures)
    if failed_kinds := [result.kind for result in saved_results if result.failures]:
        kinds_text = " and the ".join(failed_kinds)
        yield f"<p><strong>Some fits of the {kinds_text} below failed their diagnostics.</strong></p>"
    yield f'<p class="note">{escape(summary.format_run_size(fit.run))}</p>'

    yield "<h2>Graph</h2>"
    yield from (_render_figure(name, figures[name]) for name in ("graph", "order"))
    yield "<h2>Factorisation</h2>"
    yield render_formula(plan_summary)
    yield _wrap_scrollable(render_steps(plan_summary, _MAX_MODULE_ROWS))
    yield from (f"<p>Note: {escape(note)}</p>" for note in plan_summary.notes)
    yield _render_listing("The plan in full", plan_summary.text)

    yield "<h2>Programs</h2>"
    yield _render_listing(f"The joint program, {metadata.name}", metadata.source)
    yield _render_listing("The cut", metadata.cut.to_toml())
    yield from (_render_listing(f"The program for {stage}", program) for stage, program in metadata.programs.items())

    yield "<h2>Summary</h2>"
    rows, note = summary.summarize_first_scalars(fit.run, fit.metadata, _MAX_SUMMARY_ROWS)
    yield f'{_wrap_scrollable(render_table(rows))}<p class="note">{note}</p>'
    yield "<h2>Diagnostics</h2>"
    yield _wrap_scrollable(render_table(summary.tabulate_diagnostics(fit.run)))
    if "audit" in figures:
        yield _render_figure("audit", figures["audit"])

    for saved_result in saved_results:
        yield from _render_saved_result(saved_result)

    paragraph, references = write_methods_text(fit)
    yield f"<h2>Methods</h2><p>{escape(paragraph)}</p>"
    yield f'<ul class="note">{"".join(f"<li>{escape(reference)}</li>" for reference in references)}</ul>'


def _render_saved_result(saved_result: SavedResult) -> Iterator[str]:
    """Renders the sentences of `saved_result`, then its plot, then its tables."""
    yield f"<h2>{_HEADINGS[saved_result.kind]}</h2>"
    if saved_result.failures:
        yield render_status(saved_result.failures)
    paragraphs = saved_result.text.split("\n\n")
    # A table is recognised by the padding of its columns, and a single line before it is its caption.
    table_indices = {index for index, paragraph in enumerate(paragraphs) if "  " in paragraph}
    table_indices |= {index - 1 for index in table_indices if index and "\n" not in paragraphs[index - 1]}
    sentences = (
        line
        for index, paragraph in enumerate(paragraphs)
        if index not in table_indices
        for line in paragraph.splitlines()
    )
    yield from (f"<p>{escape(line)}</p>" for line in sentences)
    yield from (_render_figure(name, figure) for name, figure in create_figures(saved_result).items())
    if table_indices:
        yield "<pre>{}</pre>".format(escape("\n\n".join(paragraphs[index] for index in sorted(table_indices))))
    if saved_result.table:
        table = _wrap_scrollable(render_table(saved_result.table))
        yield f"<details><summary>The {saved_result.kind}'s table, up to {MAX_ROWS} rows</summary>{table}</details>"


def _render_figure(name: str, figure: "Figure") -> str:
    data_url = f"data:image/svg+xml;base64,{b64encode(render_image(figure, 'svg')).decode()}"
    caption = escape(_CAPTIONS[name])
    return f'<figure id="{name}"><img src="{data_url}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'


def _render_listing(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary><pre>{escape(text)}</pre></details>"


def _wrap_scrollable(table: str) -> str:
    return f'<div class="wide">{table}</div>'
