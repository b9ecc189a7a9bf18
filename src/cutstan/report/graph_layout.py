"""Node layout and edge routing for a small DAG. A lane is the column of one module. Lengths are in inches."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from textwrap import wrap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cutstan.cut import strip_step_index
from cutstan.report.figures import format_label

MAX_MODULES = 12
LANE_GAP = 0.55
_ROW_HEIGHT, _NODE_GAP = 1.1, 0.22
_LEADING_STEP_COUNT = 3
_MAX_UNGROUPED_NODES, _MAX_BOXES_PER_ROW = 3, 6


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float = 0.42

    def contains(self, points: NDArray[np.float64], margin: float) -> NDArray[np.bool_]:
        half_extent = np.array([self.width, self.height]) / 2 + margin
        return np.asarray((np.abs(points - (self.x, self.y)) < half_extent).all(axis=-1))


def format_node_label(name: str) -> str:
    return "\n".join(map(format_label, name.split("\n")))


def estimate_text_width(name: str) -> float:
    return max(0.085 * max(map(len, format_node_label(name).split("\n"))) + 0.26, 0.42)


def collapse_modules(modules: Sequence[str]) -> dict[str, str]:
    """Maps each module to its display name: its own name, or the label of a collapsed range of modules.

    The middle steps of an `each` module are collapsed, and then the middle modules if more than MAX_MODULES remain.
    """
    display_names = {name: name for name in modules}
    for _, group in groupby(modules, strip_step_index):
        if len(collapsed_modules := list(group)[_LEADING_STEP_COUNT:-1]) > 1:
            display_names |= dict.fromkeys(collapsed_modules, f"{collapsed_modules[0]}\nto\n{collapsed_modules[-1]}")
    overflow = set(list(dict.fromkeys(display_names.values()))[MAX_MODULES - 3 : -2])
    if len(overflow) > 1:
        collapsed_modules = [name for name in modules if display_names[name] in overflow]
        display_names |= dict.fromkeys(collapsed_modules, f"{collapsed_modules[0]}\nto\n{collapsed_modules[-1]}")
    return display_names


def assign_levels(
    nodes: Collection[str], edges: Iterable[tuple[str, str]], min_levels: Mapping[str, int]
) -> dict[str, int]:
    """Assigns levels that increase along each edge. The nodes of a cycle share one level."""
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_nodes_from(nodes)
    graph.add_edges_from((source, target) for source, target in edges if source in nodes and target in nodes)
    components = nx.condensation(graph)
    level_by_component: dict[int, int] = {}
    for component in nx.topological_sort(components):
        lower_bounds = (min_levels.get(node, 0) for node in components.nodes[component]["members"])
        level_by_component[component] = max(
            *lower_bounds,
            0,
            *(level_by_component[predecessor] + 1 for predecessor in components.predecessors(component)),
        )
    return {node: level_by_component[components.graph["mapping"][node]] for node in nodes}


def arrange_nodes(
    lane_by_node: Mapping[str, str],
    collapsed_nodes: Collection[str],
    observed_nodes: Collection[str],
    edges: Sequence[tuple[str, str]],
) -> tuple[dict[str, Box], dict[str, Box], dict[str, str]]:
    """Lays out the lanes side by side, with observed nodes at the bottom.

    Returns the boxes by name, the frames by lane, and each node's box name. The `collapsed_nodes` of a lane share one
    box, as do nodes with the same neighbours in a row of more than _MAX_UNGROUPED_NODES.
    """
    index_by_lane = {lane: i for i, lane in enumerate(dict.fromkeys(lane_by_node.values()))}
    box_name_by_node = {node: lane_by_node[node] for node in collapsed_nodes}
    neighbours: dict[str, set[str]] = {node: set() for node in lane_by_node}
    for source, target in edges:
        neighbours[source].add(target)
        neighbours[target].add(source)
    rows: dict[str, dict[int, list[str]]] = {}
    for lane, lane_index in index_by_lane.items():
        nodes = dict.fromkeys(
            node for node in lane_by_node if lane_by_node[node] == lane and node not in collapsed_nodes
        )
        level_by_node = assign_levels(
            nodes,
            ((target, source) for source, target in edges),
            {node: int(node not in observed_nodes) for node in nodes},
        )
        mean_lane = {
            node: fmean([lane_index, *(index_by_lane[lane_by_node[neighbour]] for neighbour in neighbours[node])])
            for node in nodes
        }
        rows[lane] = {} if nodes else {0: [lane]}
        for level in sorted(set(level_by_node.values())):
            row = sorted((node for node in nodes if level_by_node[node] == level), key=mean_lane.__getitem__)
            groups = _group_nodes(row, {node: (node in observed_nodes, frozenset(neighbours[node])) for node in row})
            rows[lane][level] = [_format_group(group) for group in groups]
            box_name_by_node |= {
                node: name for name, group in zip(rows[lane][level], groups, strict=True) for node in group
            }
    return *_position_boxes(rows), box_name_by_node


def _group_nodes(row: Sequence[str], signature: Mapping[str, object]) -> list[list[str]]:
    nodes_by_signature: dict[object, list[str]] = {}
    for node in row:
        nodes_by_signature.setdefault(signature[node] if len(row) > _MAX_UNGROUPED_NODES else node, []).append(node)
    groups = list(nodes_by_signature.values())
    if len(groups) > _MAX_BOXES_PER_ROW:
        groups[_MAX_BOXES_PER_ROW - 1 :] = [[node for group in groups[_MAX_BOXES_PER_ROW - 1 :] for node in group]]
    return groups


def _format_group(nodes: Sequence[str]) -> str:
    if len(nodes) == 1:
        return nodes[0]
    return "\n".join(wrap(", ".join(nodes), 24, max_lines=3, placeholder=" …", break_long_words=False))


def _position_boxes(rows: Mapping[str, Mapping[int, Sequence[str]]]) -> tuple[dict[str, Box], dict[str, Box]]:
    top = max(level for lane in rows.values() for level in lane) * _ROW_HEIGHT
    boxes, frames, left = {}, {}, 0.0
    for lane, rows_by_level in rows.items():
        widths = {
            level: sum(estimate_text_width(node) + _NODE_GAP for node in row) - _NODE_GAP
            for level, row in rows_by_level.items()
        }
        width = max(max(widths.values()) + 2 * _NODE_GAP, estimate_text_width(lane))
        frames[lane] = Box(left + width / 2, top / 2, width, top + 0.95)
        for level, row in rows_by_level.items():
            x = left + (width - widths[level]) / 2
            for node in row:
                y = top / 2 if node == lane and "\n" in lane else level * _ROW_HEIGHT
                boxes[node] = Box(
                    x + estimate_text_width(node) / 2, y, estimate_text_width(node), 0.42 + 0.15 * node.count("\n")
                )
                x += estimate_text_width(node) + _NODE_GAP
        left += width + LANE_GAP
    return boxes, frames


def route_edge(start: Box, end: Box, obstacles: Iterable[Box]) -> NDArray[np.float64]:
    """Returns points on the least curved arc from `start` to `end` among those that overlap `obstacles` least."""
    start_point, end_point = np.array(start[:2]), np.array(end[:2])
    normal = np.array([start_point[1] - end_point[1], end_point[0] - start_point[0]]) / np.hypot(
        *(end_point - start_point)
    )
    normal *= 1 if normal[1] >= 0 else -1
    fraction = np.linspace(0, 1, 120)[:, None]
    arc_heights = np.array([0, 0.2, -0.2, 0.4, -0.4, 0.6, -0.6])[:, None, None]
    arcs = start_point + fraction * (end_point - start_point) + 4 * fraction * (1 - fraction) * arc_heights * normal
    overlap_counts = sum(
        (box.contains(arcs, 0.07).sum(axis=1) for box in obstacles if box not in (start, end)), np.zeros(len(arcs))
    )
    arc = arcs[np.argmin(overlap_counts)]
    return np.asarray(arc[~start.contains(arc, 0.01) & ~end.contains(arc, 0.03)])
