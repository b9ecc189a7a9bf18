"""Renders a plan as HTML, for Jupyter and for the report. All user-provided text is escaped."""

from html import escape

from cutstan._util.tables import MAX_NOTEBOOK_ROWS, render_table
from cutstan.metadata import PlanSummary


def render_plan(plan_summary: PlanSummary) -> str:
    return (
        f"<div>{render_steps(plan_summary, MAX_NOTEBOOK_ROWS)}{render_formula(plan_summary)}"
        f"<details><summary>The plan in full</summary><pre>{escape(plan_summary.text)}</pre></details></div>"
    )


def render_formula(plan_summary: PlanSummary) -> str:
    return f'<pre class="formula" style="white-space: pre-wrap">{escape(plan_summary.formula)}</pre>'


def render_steps(plan_summary: PlanSummary, limit: int) -> str:
    steps = plan_summary.steps[:limit]
    columns = {
        "Module": [step.name for step in steps],
        "Observes": [", ".join(step.observes) for step in steps],
        "Infers": [", ".join(step.infers) for step in steps],
        "Given": [", ".join(step.given) for step in steps],
    }
    if any(step.influence for step in steps):
        influence_labels = (
            [f"{module} at {influence:g}" for module, influence in step.influence.items()] for step in steps
        )
        columns["Influenced by"] = [", ".join(labels) for labels in influence_labels]
    omitted_count = len(plan_summary.steps) - len(steps)
    return render_table(columns) + (f"<p>{omitted_count} more modules are not shown.</p>" if omitted_count else "")
