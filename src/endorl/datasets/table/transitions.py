"""Convert other layouts of transitions to rows of an observation, its action and its reward."""

from dataclasses import replace

import numpy as np

from endorl.core.errors import UsageError
from endorl.datasets.dataset import OfflineDataset
from endorl.datasets.table.parsed_table import ParsedTable


def resolve_next_columns(table: ParsedTable) -> None:
    """Keep `table.next_columns` if every signal has one, and otherwise read them as signals.

    Raises:
        UsageError: If most but not all signals have one, since they may then be forecasts.
    """
    signals = table.list_signals()
    pairs = {x: signal for x, signal in table.next_columns.items() if {x, signal} <= {*signals}}
    example = next(iter(pairs), None)
    unpaired = [name for name in signals if name not in pairs and name not in pairs.values()]
    if unpaired and len(pairs) > len(unpaired):
        raise UsageError(
            f"Columns such as '{example}' seem to hold each row's next observation, but "
            f"'{unpaired[0]}' has no such column. Add one, or --ignore the unpaired columns. If "
            "the next values are known before the action, as forecasts are, add --no-pair-next."
        )
    if pairs and unpaired:
        table.warnings.append(
            f"'{example}' is read as a signal that is known before its row's action. If it is the "
            "next observation, --ignore it."
        )
    table.next_columns = {} if unpaired else pairs
    if table.next_columns and table.config.post_step:
        raise UsageError(f"--post-step contradicts the column '{example}'.")
    for name in table.next_columns:
        table.update_schema(name, role="next")


def align_post_step(dataset: OfflineDataset) -> OfflineDataset:
    """Return `dataset`, whose observations followed their rows' actions, in the standard layout."""
    is_last = dataset.last
    action = np.where(is_last[:, None], np.nan, np.roll(dataset.action, -1, axis=0))
    reward = np.where(is_last, np.nan, np.roll(dataset.reward, -1))
    terminated = ~is_last & np.roll(dataset.terminated, -1)
    return replace(dataset, action=action, reward=reward, terminated=terminated)


def chain_transitions(
    dataset: OfflineDataset, next_obs: np.ndarray, done: np.ndarray
) -> OfflineDataset:
    """Join transitions into sequences, each of which ends with its final observation.

    Args:
        dataset: One transition in each row, in any order.
        next_obs: Each row's next observation, encoded as `dataset.obs` is.
        done: Where a row is flagged as the last of its episode.
    """
    successors, is_reordered = _find_successors(dataset, next_obs, done)
    order, is_head = _traverse_chains(successors)
    is_tail = np.append(is_head[1:], True)
    # The last row of each chain is repeated, to hold its final observation.
    rows = np.repeat(np.arange(len(order)), 1 + is_tail)
    is_final_obs = np.diff(rows, prepend=-1) == 0
    first = is_head[rows] & ~is_final_obs
    chained = dataset.take_rows(order[rows])
    chained.obs[is_final_obs] = next_obs[order[is_tail]]
    chained.action[is_final_obs] = chained.reward[is_final_obs] = np.nan
    chained.terminated[is_final_obs] = False
    if chained.is_coded is not None:
        chained.is_coded[is_final_obs] = False
    # After shuffling, nothing shows whether a chain starts where its episode did.
    assert chained.after_gap is not None
    after_gap = first if is_reordered else first & chained.after_gap
    return replace(chained, first=first, after_gap=after_gap)


def _find_successors(
    dataset: OfflineDataset, next_obs: np.ndarray, done: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return each row's successor or -1, and whether they differ from the table's order."""
    row_count = len(next_obs)
    stacked = np.nan_to_num(np.vstack([dataset.obs, next_obs]), nan=np.inf) + np.float32(0)
    keys = np.ascontiguousarray(stacked).view(f"V{stacked.itemsize * stacked.shape[1]}").ravel()
    _, all_state_ids = np.unique(keys, return_inverse=True)
    state_ids, next_state_ids = np.split(all_state_ids, 2)
    is_adjacent = (next_state_ids == np.roll(state_ids, -1)) & ~dataset.last & ~done
    # A state that occurs twice could join transitions of different episodes.
    state_count = all_state_ids.max() + 1
    is_unique = np.bincount(state_ids, minlength=state_count) == 1
    is_unique &= np.bincount(next_state_ids[~done], minlength=state_count) == 1
    is_matched = is_unique[next_state_ids] & ~done
    if 2 * is_adjacent.sum() >= max(is_matched.sum(), 1):
        return np.where(is_adjacent, np.arange(1, row_count + 1), -1), False
    row_of_state = np.zeros(state_count, int)
    row_of_state[state_ids] = np.arange(row_count)
    return np.where(is_matched, row_of_state[next_state_ids], -1), True


def _traverse_chains(successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in chain order, and a mask of those that start a chain."""
    has_predecessor = np.isin(np.arange(len(successors)), successors)
    links, is_visited = successors.tolist(), bytearray(len(successors))
    order: list[int] = []
    is_head = np.zeros(len(successors), bool)
    # Rows with a predecessor come last, and start a chain only if they form a cycle.
    for row in np.argsort(has_predecessor, kind="stable").tolist():
        if not is_visited[row]:
            is_head[len(order)] = True
        while row >= 0 and not is_visited[row]:
            is_visited[row] = True
            order.append(row)
            row = links[row]
    return np.array(order), is_head
