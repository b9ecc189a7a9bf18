"""A plan's two graphs: the model's DAG (Liu and Goudie, Figures 7 to 9) and its modules' order (Figures 5 and 6)."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from cutstan.fit.fit import CutFit
from cutstan.metadata import PlanSummary
from cutstan.report.figures import GREY, RED, TEXT_COLOUR, create_figure, format_label, get_colour
from cutstan.report.graph_layout import (
    LANE_GAP,
    Box,
    arrange_nodes,
    assign_levels,
    collapse_modules,
    estimate_text_width,
    format_node_label,
    route_edge,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TEXT_BACKGROUND = {
    "facecolor": "white",
    "edgecolor": "none",
    "pad": 0.8,
    "alpha": 0.85,
}  # for text that arrows may cross


def get_plan_summary(subject: Any) -> PlanSummary:
    """Returns the PlanSummary of a plan or a fit."""
    if isinstance(subject, PlanSummary):
        return subject
    if isinstance(subject, CutFit):
        return subject.metadata.plan_summary
    plan_summary: PlanSummary = subject.summarize_plan()
    return plan_summary


def plot_graph(subject: Any) -> "Figure":
    """Plots the DAG of a plan or a fit, with a frame around each module's variables and bars on the cut edges."""
    plan_summary = get_plan_summary(subject)
    display_names = collapse_modules([step.name for step in plan_summary.steps])
    observed_nodes = {node for step in plan_summary.steps for node in step.observes}
    step_by_node = {
        node: step for step in plan_summary.steps for node in (*step.observes, *step.infers) if node not in step.copies
    }
    edges = [
        (source, target)
        for target, parents in plan_summary.parents.items()
        for source in parents
        if source in step_by_node and target in step_by_node
    ]
    lane_by_node = {node: display_names[step.name] for node, step in step_by_node.items()}
    collapsed_nodes = {node for node, lane in lane_by_node.items() if lane != step_by_node[node].name}
    boxes, frames, box_name_by_node = arrange_nodes(lane_by_node, collapsed_nodes, observed_nodes, edges)

    arrows: dict[tuple[str, str], float | None] = {}  # the influence of a cut edge; None if it is not cut
    for source, target in edges:
        is_cut = (
            step_by_node[source] is not step_by_node[target]
            and source not in observed_nodes
            and bool(step_by_node[target].observes)
        )
        influence = step_by_node[source].influence.get(step_by_node[target].name, 0.0)
        if box_name_by_node[source] != box_name_by_node[target]:
            arrows[box_name_by_node[source], box_name_by_node[target]] = influence if is_cut and influence < 1 else None

    legend_text = "Boxes: data.  Ovals: parameters.  Red bars: feedback is cut."
    if any(arrows.values()):
        legend_text += "\nA red number: the influence of partial feedback."
    figure, axes = _create_canvas(frames.values(), legend_text)
    steps = {step.name: step for step in plan_summary.steps}
    for index, (lane, frame) in enumerate(frames.items()):
        if lane not in steps:
            continue
        color = get_colour(index) if steps[lane].observes else GREY
        _draw_box(axes, frame, 0.12, facecolor=(color, 0.08), edgecolor=color, linestyle="--", zorder=0)
        top = frame.y + frame.height / 2
        title = axes.text(frame.x, top + 0.06, format_label(lane), ha="center", va="bottom", weight="bold", size=10)
        title.set(color=color, bbox=_TEXT_BACKGROUND)
    for name, node in {name: node for node, name in box_name_by_node.items()}.items():
        box, color = boxes[name], GREY if node in collapsed_nodes else TEXT_COLOUR
        if node not in collapsed_nodes:
            is_data = node in observed_nodes
            _draw_box(
                axes,
                box,
                0.001 if is_data else 0.21,
                facecolor="#e4e4e4" if is_data else "white",
                edgecolor=TEXT_COLOUR,
            )
        axes.text(box.x, box.y, format_node_label(name), ha="center", va="center", color=color, size=10, zorder=4)
    for (source, target), cut_influence in arrows.items():
        points = route_edge(boxes[source], boxes[target], boxes.values())
        _draw_arrow(axes, points, TEXT_COLOUR)
        if cut_influence is not None and len(points) > 2:
            _draw_cut_marker(axes, points, frames[_find_lane(frames, boxes[source])], cut_influence)
    return figure


def plot_order(subject: Any) -> "Figure":
    """Plots the partial order of the modules of a plan or a fit, and labels each edge with the shared variables."""
    plan_summary = get_plan_summary(subject)
    display_names = collapse_modules([step.name for step in plan_summary.steps if step.observes])
    edges = {(display_names[edge.parent], display_names[edge.child]): edge for edge in plan_summary.edges}
    edges = {pair: edge for pair, edge in edges.items() if pair[0] != pair[1]}
    edge_labels = {
        pair: format_label(", ".join(edge.shares), 22) if pair[0] == edge.parent else "" for pair, edge in edges.items()
    }
    level_by_module = assign_levels(dict.fromkeys(display_names.values()), edges, {})
    boxes: dict[str, Box] = {}
    left = 0.0
    for level in sorted(set(level_by_module.values())):
        column = [name for name in level_by_module if level_by_module[name] == level]
        width = max(map(estimate_text_width, column)) + 0.15
        for row, name in enumerate(column):
            y = 0.95 * ((len(column) - 1) / 2 - row)
            boxes[name] = Box(left + width / 2, y, estimate_text_width(name) + 0.15, 0.55)
        left += (
            width
            + 0.25
            + max(
                (estimate_text_width(text) for (source, _), text in edge_labels.items() if source in column),
                default=0.3,
            )
        )

    legend_text = (
        "From parent to child, with shared variables.\nSolid: the graph fixes the order.  Dashed: the cut file."
    )
    figure, axes = _create_canvas(
        boxes.values(), legend_text if edges else "The modules share nothing, so they are unordered."
    )
    color_by_lane = {name: get_colour(index) for index, name in enumerate(_list_lanes(plan_summary))}
    for name, box in boxes.items():
        if name in display_names:
            _draw_box(
                axes,
                box,
                0.27,
                facecolor=(color_by_lane.get(name, GREY), 0.15),
                edgecolor=color_by_lane.get(name, GREY),
            )
        axes.text(
            box.x,
            box.y,
            format_node_label(name),
            ha="center",
            va="center",
            color=TEXT_COLOUR if name in display_names else GREY,
            size=10,
        )
    for (source, target), edge in edges.items():
        points = route_edge(boxes[source], boxes[target], boxes.values())
        _draw_arrow(axes, points, TEXT_COLOUR, "-" if edge.is_fixed else "--")
        x, y = points[len(points) * 9 // 20]
        axes.text(
            x,
            y + 0.05,
            edge_labels[source, target],
            ha="center",
            va="bottom",
            size=8.5,
            color="#555555",
            bbox=_TEXT_BACKGROUND,
        )
    return figure


def _list_lanes(plan_summary: PlanSummary) -> list[str]:
    display_names = collapse_modules([step.name for step in plan_summary.steps])
    return list(dict.fromkeys(display_names[step.name] for step in plan_summary.steps if step.observes or step.infers))


def _find_lane(frames: Mapping[str, Box], box: Box) -> str:
    return min(frames, key=lambda lane: abs(frames[lane].x - box.x) - frames[lane].width / 2)


def _create_canvas(boxes: Iterable[Box], legend_text: str) -> tuple["Figure", "Axes"]:
    """Creates axes, in inches, that enclose `boxes`, with `legend_text` below them."""
    x, y, width, height = np.array(list(boxes)).T
    left, right = (x - width / 2).min() - 0.2, (x + width / 2).max() + 0.2
    bottom, top = (y - height / 2).min() - 0.9, (y + height / 2).max() + 0.45
    padding = max(4.6 - (right - left), 0) / 2
    figure = create_figure(right - left + 2 * padding, top - bottom)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left - padding, right + padding), ylim=(bottom, top))
    axes.set_axis_off()
    axes.text((left + right) / 2, bottom + 0.32, legend_text, ha="center", va="center", size=8.5, color="#555555")
    return figure, axes


def _draw_box(axes: "Axes", box: Box, rounding: float, zorder: int = 3, **style: Any) -> None:
    from matplotlib.patches import FancyBboxPatch

    corner = (box.x - box.width / 2, box.y - box.height / 2)
    box_style = f"round,pad=0,rounding_size={rounding}"
    axes.add_patch(FancyBboxPatch(corner, box.width, box.height, boxstyle=box_style, zorder=zorder, **style))


def _draw_arrow(axes: "Axes", points: Any, color: str, style: str = "-") -> None:
    if len(points) < 3:
        return
    direction = _compute_direction(points, len(points) - 2)
    base, normal_offset = points[-1] - 0.11 * direction, 0.04 * direction[::-1] * (1, -1)
    shaft = [*(point for point in points if np.hypot(*(point - points[-1])) > 0.11), base]
    axes.plot(*np.transpose(shaft), color=color, linestyle=style, linewidth=1, zorder=2)
    axes.fill(
        *np.transpose([points[-1], base + normal_offset, base - normal_offset]), color=color, linewidth=0, zorder=2
    )


def _draw_cut_marker(axes: "Axes", points: Any, frame: Box, influence: float) -> None:
    """Marks a cut edge just outside its source `frame`: with two bars, or with `influence` if it is nonzero."""
    distance_from_frame = np.abs(points[1:-1, 0] - frame.x) - frame.width / 2
    index = 1 + int(np.argmin(np.abs(distance_from_frame - LANE_GAP / 2)))
    if influence:
        label_style = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": RED}
        x, y = points[index]
        axes.text(x, y, f"{influence:g}", ha="center", va="center", size=8, color=RED, bbox=label_style, zorder=6)
        return
    direction = _compute_direction(points, index)
    normal_offset = 0.1 * direction[::-1] * (1, -1)
    for centre in (points[index] - 0.03 * direction, points[index] + 0.03 * direction):
        axes.plot(*np.transpose([centre - normal_offset, centre + normal_offset]), color=RED, linewidth=2, zorder=5)


def _compute_direction(points: Any, index: int) -> Any:
    tangent = points[index + 1] - points[index - 1]
    return tangent / np.hypot(*tangent)
