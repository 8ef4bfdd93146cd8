"""Layout of the causal graph from actions to reward, in columns by distance from the reward.

Signals with no path to an outcome share a node. A dense graph is pruned to each signal's strongest
edge on a shortest path.
"""

from collections.abc import Sequence
from typing import NamedTuple

from endorl.discovery.result import Link, Signal
from endorl.report.formatting import format_names

OUTCOMES = ("the reward", "termination")
NODE_WIDTH, NODE_HEIGHT = 148, 26
COLUMN_SPACING, ROW_SPACING, LANE_SPACING = 200, 34, 7
MAX_DEPTH = 5
MAX_LABEL_LENGTH = 19
MAX_UNPRUNED_EDGES = 30


class SvgNode(NamedTuple):
    """A labelled rectangle, positioned by its top left corner."""

    label: str
    tooltip: str
    css_class: str
    x: float
    y: float


class SvgEdge(NamedTuple):
    """An arrow, as SVG path data."""

    path: str
    stroke_width: float
    is_solid: bool
    tooltip: str
    source: int
    """This and `target` are indices of nodes."""
    target: int


class GraphLayout(NamedTuple):
    """The nodes, edges and size of the drawing. `is_pruned` is set if edges were omitted."""

    nodes: list[SvgNode]
    edges: list[SvgEdge]
    width: int
    height: int
    is_pruned: bool


def compute_layout(
    signals: Sequence[Signal], links: Sequence[Link], action_names: Sequence[str] = ()
) -> GraphLayout | None:
    """Lay out the graph.

    Args:
        signals: The verdict on each signal.
        links: The edges between actions, signals and outcomes.
        action_names: Actions to show even if they have no edge.

    Returns:
        The layout, or None if no retained signal has a path to an outcome.
    """
    verdicts = {signal.name: signal.verdict for signal in signals}
    actions = [*action_names, *(x.source for x in links if x.source not in verdicts)]
    links = [x for x in links if "drop" not in (verdicts.get(x.source), verdicts.get(x.target))]
    links = sorted(links, key=lambda link: (not link.established, -link.effect))
    depths, path_links = _find_shortest_paths([link for link in links if link.source in verdicts])
    if not path_links:
        return None
    links = [x for x in links if x.target in depths and (x.source in depths or x.source in actions)]
    last_column = min(max(depths.values()), MAX_DEPTH) + 1
    column_index = {name: last_column - min(depth, MAX_DEPTH) for name, depth in depths.items()}
    column_index |= dict.fromkeys(actions, 0)
    visible = [x for x in links if column_index[x.target] >= column_index[x.source] - 1]
    if len(visible) > MAX_UNPRUNED_EDGES:
        action_links = {link.target: link for link in reversed(links) if link.source in actions}
        visible = [*path_links.values(), *(x for x in action_links.values() if x.established)]
    is_pruned = len(visible) < len(links)
    columns: list[list[tuple[str, str, str]]] = [[] for _ in range(last_column + 1)]
    for name, index in column_index.items():
        if index < last_column or any(link.target == name for link in visible):
            css_class = verdicts.get(name, "outcome" if index else "action")
            columns[index].append((name, name, css_class))
    unconnected = [signal for signal in signals if signal.name not in depths]
    for (description, css_class, target), names in _group_unconnected(unconnected).items():
        label = f"{len(names)} {description}"
        columns[last_column - 1 if target else 0].append((label, format_names(names), css_class))
        if any(name == target for name, _, _ in columns[last_column]):
            visible.append(Link(label, target, 0.0, True))
    # An edge that skips a column is routed above the nodes, in one lane per source.
    lane_sources = dict.fromkeys(
        link.source
        for link in visible
        if column_index[link.target] > column_index.get(link.source, last_column) + 1
    )
    lanes = {name: 4 + LANE_SPACING * index for index, name in enumerate(lane_sources)}
    top = 6 + LANE_SPACING * len(lanes)
    nodes = {}
    for index, column in enumerate(columns):
        for row, (name, tooltip, css_class) in enumerate(column):
            x, y = 2 + COLUMN_SPACING * index, top + ROW_SPACING * row
            nodes[name] = SvgNode(_truncate_label(name), tooltip, css_class, x, y)
    edges = [
        _route_edge(link, nodes, lanes, _get_port(link, visible, nodes))
        for link in reversed(visible)
    ]
    width = COLUMN_SPACING * last_column + NODE_WIDTH + 4
    height = top + ROW_SPACING * max(map(len, columns))
    return GraphLayout([*nodes.values()], edges, width, height, is_pruned)


def _find_shortest_paths(links: list[Link]) -> tuple[dict[str, int], dict[str, Link]]:
    """Return each signal's distance from an outcome, and its strongest link on a shortest path.

    The breadth-first search follows established links first. `links` is sorted strongest first.
    """
    depths, path_links = dict.fromkeys(OUTCOMES, 0), {}
    for candidates in ([link for link in links if link.established], links):
        while frontier := [x for x in candidates if x.target in depths and x.source not in depths]:
            order = {name: index for index, name in enumerate(depths)}
            strongest = {link.source: link for link in reversed(frontier)}
            for link in sorted(strongest.values(), key=lambda x: (order[x.target], -x.effect)):
                depths[link.source], path_links[link.source] = depths[link.target] + 1, link
    return depths, path_links


def _group_unconnected(signals: Sequence[Signal]) -> dict[tuple[str, str, str], list[str]]:
    """Group signal names by the description, CSS class and edge target of their shared node."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for signal in signals:
        if signal.verdict != "drop":
            key = f"{'unsure' if signal.verdict == 'unsure' else 'kept'}, no link", "unsure", ""
        elif signal.predicts_return:
            key = "only add to it", "drop", OUTCOMES[0]
        else:
            key = "lead nowhere", "drop", ""
        groups.setdefault(key, []).append(signal.name)
    return groups


def _truncate_label(name: str) -> str:
    half = MAX_LABEL_LENGTH // 2
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[:half]}…{name[-half:]}"


def _format_bezier(x: float, y: float, end_x: float, end_y: float) -> str:
    return f"C{(x + end_x) / 2},{y} {(x + end_x) / 2},{end_y} {end_x},{end_y}"


def _get_port(link: Link, links: list[Link], nodes: dict[str, SvgNode]) -> float:
    """Return the arrow's height on its target, so that arrows arrive apart and do not cross."""
    incoming = [x for x in links if x.target == link.target]
    # Arrows from further left come down from their lanes, and so arrive at the top.
    incoming.sort(key=lambda x: (nodes[x.source].x, nodes[x.source].y))
    return round(NODE_HEIGHT * (incoming.index(link) + 1) / (len(incoming) + 1), 1)


def _route_edge(
    link: Link, nodes: dict[str, SvgNode], lanes: dict[str, int], port: float
) -> SvgEdge:
    source, target = nodes[link.source], nodes[link.target]
    x, y, end_y = source.x + NODE_WIDTH, source.y + NODE_HEIGHT / 2, target.y + port
    gap = COLUMN_SPACING - NODE_WIDTH
    if target.x < source.x:
        curve = _format_bezier(source.x, y + 7, target.x + NODE_WIDTH, target.y + NODE_HEIGHT - 5)
        path = f"M{source.x},{y + 7} {curve}"
    elif target.x == source.x:
        control_x, y = source.x - gap / 2, source.y + NODE_HEIGHT - 2
        path = f"M{source.x},{y} C{control_x},{y} {control_x},{end_y} {source.x},{end_y}"
    elif target.x == source.x + COLUMN_SPACING:
        path = f"M{x},{y} {_format_bezier(x, y, target.x, end_y)}"
    else:
        lane_y, lane_end = lanes[link.source], target.x - gap
        path = f"M{x},{y} {_format_bezier(x, y, x + gap, lane_y)} H{lane_end} "
        path += _format_bezier(lane_end, lane_y, target.x, end_y)
    tooltip = f"{link.source} → {link.target}" + (f": {link.effect:g}" if link.effect else "")
    stroke_width, names = round(0.8 + 1.4 * min(link.effect, 1), 1), list(nodes)
    indices = names.index(link.source), names.index(link.target)
    return SvgEdge(path, stroke_width, link.established, tooltip, *indices)
