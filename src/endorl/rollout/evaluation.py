"""Policy evaluation on complete episodes."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from endorl.adapters.host_env import HostEnv, check_categories, check_finite
from endorl.core.escaping import format_html_table
from endorl.core.protocols import Env
from endorl.networks.exogenous_reward import ExogenousReward
from endorl.rollout.collect import Actor, compile_actor, reset_rollout, step_env
from endorl.rollout.info_statistics import EpisodeInfoRecorder


class Episode(NamedTuple):
    """One recorded episode, with a row per step."""

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    exogenous_reward: np.ndarray
    """The estimated part of `reward` that does not depend on the actions."""


@dataclass(frozen=True, eq=False)
class ReturnDecomposition:
    """One episode's return, as rewards.sum() = start_value + skill.sum() + luck.sum()."""

    observations: np.ndarray
    """A row of signals for each step."""
    actions: np.ndarray
    rewards: np.ndarray
    start_value: float
    """The expected return of the stochastic policy from the first observation."""
    skill: np.ndarray
    """The advantage of each action: its effect on the expected return."""
    luck: np.ndarray
    """The effect of each transition's random outcome on the expected return."""
    errors: dict[str, float]
    """For the start value and both totals, half the difference of two fits on disjoint episodes."""

    def to_json(self) -> dict[str, Any]:
        """Return every field except `observations`, in JSON types."""
        names = (x.name for x in fields(self) if x.name != "observations")
        return {name: np.asarray(getattr(self, name)).tolist() for name in names}


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of an evaluation, with one entry per episode in each field."""

    returns: np.ndarray
    net_returns: np.ndarray
    """The returns less the estimated exogenous reward."""
    clean_returns: np.ndarray | None
    """The returns less the true exogenous reward, which only endorl's own tasks report."""
    lengths: np.ndarray
    cut_short: np.ndarray
    """The episode had not ended after `max_steps`."""
    explanations: tuple[ReturnDecomposition, ...] | None = None
    successes: np.ndarray | None = None
    """`is_success` or `success` in the last step's `info`, and 0 where only other episodes have
    it. None if no episode has."""
    info: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    """By key of `info`: the value at the `last` step, and the `mean` over the steps that have one.
    An episode without a value has NaN, and a statistic without any value is omitted."""

    @property
    def success_rate(self) -> float | None:
        """The mean of `successes`, or None if the environment reports no success."""
        return None if self.successes is None else float(self.successes.mean())

    def _repr_html_(self) -> str:
        summary = self.to_json()
        names = [name.removeprefix("mean_") for name in summary if name.startswith("mean_")]
        rows = [[x, f"{summary[f'mean_{x}']:.6g}", f"{summary[f'std_{x}']:.4g}"] for x in names]
        if self.success_rate is not None:
            rows.append(["success rate", f"{self.success_rate:.1%}", ""])
        for key, statistics in summary["info"].items():
            for name, x in statistics.items():
                rows.append([f"{key} ({name})", f"{x['mean']:.6g}", f"{x['std']:.4g}"])
        return format_html_table([f"{len(self.returns)} episodes"], ["", "mean", "deviation"], rows)

    def to_json(self) -> dict[str, Any]:
        """Return the per-episode values with their means and standard deviations."""
        summary: dict[str, Any] = {"episodes": len(self.returns)}
        for name in ("return", "net_return", "clean_return", "length"):
            if (values := getattr(self, f"{name}s")) is not None:
                summary[f"mean_{name}"] = float(values.mean())
                summary[f"std_{name}"] = float(values.std())
                summary[f"{name}s"] = values.tolist()
        summary["cut_short"] = int(self.cut_short.sum())
        if self.successes is not None:
            summary |= {"success_rate": self.success_rate, "successes": self.successes.tolist()}
        summary["info"] = {
            key: {name: _summarize_values(values) for name, values in statistics.items()}
            for key, statistics in self.info.items()
        }
        if self.explanations is not None:
            summary["explanations"] = [episode.to_json() for episode in self.explanations]
        return summary


def _summarize_values(values: np.ndarray) -> dict[str, Any]:
    listed = [None if np.isnan(value) else value for value in values.tolist()]
    return {"mean": float(np.nanmean(values)), "std": float(np.nanstd(values)), "values": listed}


@dataclass(frozen=True)
class Evaluator:
    """Runs evaluation episodes in batches.

    Each parallel environment runs one episode per batch, so that short episodes are not
    overrepresented.
    """

    env: Env
    actor: Actor
    exogenous_reward: ExogenousReward
    max_steps: int
    info_keys: tuple[str, ...] = ()

    def evaluate(
        self,
        episode_count: int,
        recorded: list[Episode] | None = None,
        sample_noise: Callable | None = None,
    ) -> Evaluation:
        """Run `episode_count` episodes.

        Args:
            episode_count: The number of episodes.
            recorded: A list to append the episodes to, if any.
            sample_noise: Returns the policy's noise for a batch shape. With None, the actions are
                deterministic.

        Returns:
            The returns and the length of each episode.
        """
        batches = [
            self._run_batch(episode_count - finished_count, sample_noise, recorded)
            for finished_count in range(0, episode_count, self.env.num_envs)
        ]
        rows = np.concatenate(batches, axis=1)
        returns, net_returns, clean_returns, lengths, cut_short, successes = rows[:6]
        clean = None if np.isnan(clean_returns).any() else clean_returns
        info: dict[str, dict[str, np.ndarray]] = {}
        for (name, key), row in zip(
            product(("last", "mean"), self.info_keys), rows[6:], strict=True
        ):
            if not np.isnan(row).all():
                info.setdefault(key, {})[name] = row
        return Evaluation(
            returns,
            net_returns,
            clean,
            lengths.astype(int),
            cut_short.astype(bool),
            successes=None if np.isnan(successes).all() else np.nan_to_num(successes),
            info=info,
        )

    def sample_episodes(self, min_steps: int, sample_noise: Callable) -> list[Episode]:
        """Return at least two complete episodes of sampled actions.

        Args:
            min_steps: The minimum total length of the episodes.
            sample_noise: Returns the policy's noise for a batch shape.
        """
        episodes: list[Episode] = []
        step_count = 0
        while step_count < min_steps or len(episodes) < 2:
            self._run_batch(self.env.num_envs, sample_noise, episodes)
            step_count += sum(len(episode.obs) for episode in episodes[-self.env.num_envs :])
        return episodes

    def _run_batch(
        self, max_episodes: int, sample_noise: Callable | None, recorded: list[Episode] | None
    ) -> np.ndarray:
        """Run one episode in each of the first `max_episodes` environments.

        Returns:
            A column per episode. The rows are the return, the net return, the clean return, the
            length, whether the episode was unfinished after `max_steps`, and then those of
            `EpisodeInfoRecorder.compute_rows`.
        """
        env, num_envs = self.env, self.env.num_envs
        act, state = compile_actor(self.actor), reset_rollout(env, self.actor.representation)
        zero_noise = np.zeros((num_envs, self.actor.policy.noise_size), np.float32)
        is_active, rows = np.arange(num_envs) < max_episodes, []
        returns, lengths = np.zeros((3, num_envs)), np.zeros(num_envs, int)
        info_recorder = EpisodeInfoRecorder(self.info_keys, num_envs)
        for step_count in range(1, self.max_steps + 1):
            obs = np.asarray(state.obs)
            noise = sample_noise((num_envs,)) if sample_noise else zero_noise
            state, step = step_env(env, act, state, noise)
            reward, next_obs = np.asarray(step.reward), np.asarray(step.next_obs)
            check_finite(env.observations.names, next_obs, reward, np.full(num_envs, step_count))
            if env.is_jittable:
                check_categories(env, next_obs)
            clean_reward = reward * np.nan if step.clean_reward is None else step.clean_reward
            exogenous_reward = self.exogenous_reward(obs, next_obs)
            returns += np.where(is_active, [reward, reward - exogenous_reward, clean_reward], 0)
            lengths += is_active
            if recorded is not None:
                rows.append((obs, np.asarray(state.action), reward, exogenous_reward))
            has_ended = np.asarray(step.terminated | step.truncated)
            if isinstance(env, HostEnv):
                is_last = is_active & (has_ended | (step_count == self.max_steps))
                info_recorder.record_step(env.infos, is_active, is_last)
            is_active &= ~has_ended
            if not is_active.any():
                break
        if recorded is not None:
            columns = [np.array(column) for column in zip(*rows, strict=True)]
            for index, length in enumerate(lengths[:max_episodes]):
                recorded.append(Episode(*(column[:length, index].copy() for column in columns)))
        return np.vstack([returns, lengths, is_active, info_recorder.compute_rows()])[
            :, :max_episodes
        ]
