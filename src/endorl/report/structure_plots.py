"""Plots of a world model's structural matrices, and of its graph with the ASRs marked."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import FancyArrowPatch, Patch

from endorl.core.escaping import escape_control_characters
from endorl.report.figures import create_figure, render_png
from endorl.world_model.world_model import WorldModel

# Node types 0 to 2 are the latent blocks: decision-relevant, exogenous reward and irrelevant.
IRRELEVANT_NODE, ACTION_NODE, REWARD_NODE = 2, 3, 4
NODE_COLOURS = ("#ff9d3c", "#c9b3e6", "#e2e2e2", "#8fc1e8", "#ffffff")
LEGEND_LABELS = ("ASR", "ASR that only adds to the reward", "other coordinate", "action")
MAX_LABEL_LENGTH = 14


def plot_structure(model: WorldModel) -> bytes:
    """Return a PNG of the structural matrices of `model`, beside the graph of one transition."""
    graph = model.graph
    states = [f"s{index}" for index in range(model.vae.latent_size)]
    actions = [escape_control_characters(name)[:MAX_LABEL_LENGTH] for name in model.action_names]
    to_state = np.vstack([graph.state_to_state, graph.action_to_state])
    adjacency = np.column_stack([to_state, np.r_[graph.state_to_reward, graph.action_to_reward]])
    node_types = np.concatenate([model.block_labels, np.full(len(actions), ACTION_NODE)])
    panel_inches = max(5.5, 0.2 * len(adjacency))
    figure, (left, right) = create_figure(2 * panel_inches + 0.5, panel_inches + 0.7, 1, 2)
    is_observed = np.pad(graph.state_to_observation, (0, len(actions)))
    colour_indices = np.column_stack([adjacency, is_observed]) * (1 + node_types[:, None])
    _plot_matrices(left, colour_indices, states, actions)
    _plot_graph(right, adjacency, states + actions, node_types)
    handles = [Patch(fc=NODE_COLOURS[x], label=LEGEND_LABELS[x]) for x in np.unique(node_types)]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    figure.suptitle(model.summary_line)
    return render_png(figure)


def _plot_matrices(axes: Axes, entries: np.ndarray, states: list[str], actions: list[str]) -> None:
    """Draw `entries`, which are 0 for no edge, and otherwise 1 plus the cause's node type."""
    cmap = ListedColormap(["white", *NODE_COLOURS[:2], "#999999", NODE_COLOURS[ACTION_NODE]])
    axes.pcolormesh(entries, cmap=cmap, vmin=0, vmax=4, edgecolors="#eeeeee", linewidth=0.5)
    effects, causes = [*states, "reward", "observation"], states + actions
    axes.set_xticks(np.arange(len(effects)) + 0.5, effects, rotation=90)
    axes.set_yticks(np.arange(len(causes)) + 0.5, causes, parse_math=False)
    axes.axhline(len(states), color="black")
    for column in (len(states), len(states) + 1):
        axes.axvline(column, color="black")
    axes.invert_yaxis()
    axes.set(title="The five structural matrices", xlabel="effect", ylabel="cause", aspect="equal")


def _plot_graph(axes: Axes, adjacency: np.ndarray, causes: list[str], types: np.ndarray) -> None:
    angles = np.pi / 2 - 2 * np.pi * np.arange(1, len(causes) + 2) / (len(causes) + 1)
    positions = list(zip(np.cos(angles), np.sin(angles), strict=True))
    types, patches = np.append(types, REWARD_NODE), []
    for (x, y), name, node_type in zip(positions, [*causes, "reward"], types, strict=True):
        box = {"boxstyle": "round,pad=0.4", "facecolor": NODE_COLOURS[node_type]}
        text = axes.text(x, y, name, ha="center", va="center", parse_math=False, bbox=box)
        patches.append(text.get_bbox_patch())
    effects = [*range(adjacency.shape[1] - 1), len(causes)]
    for cause, column in np.argwhere(adjacency):
        if cause != (effect := effects[column]):
            arrow = FancyArrowPatch(
                positions[cause],
                positions[effect],
                arrowstyle="-|>",
                connectionstyle="arc3,rad=0.1",
                patchA=patches[cause],
                patchB=patches[effect],
                mutation_scale=12 if adjacency.sum() < 80 else 5,
                color="#bbbbbb" if types[effect] == IRRELEVANT_NODE else "black",
                zorder=4,
                linewidth=min(1, 40 / adjacency.sum()),
            )
            axes.add_patch(arrow)
    title = "One step of the graph, without loops"
    axes.set(title=title, xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect="equal")
    axes.axis("off")
