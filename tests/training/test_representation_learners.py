"""The extension point for representations: one class and one registry entry."""

from dataclasses import replace

import numpy as np
import pytest
from probe_envs import SignMatchingEnv, assert_same_run, train_small_agent

from endorl.config import REPRESENTATION_LEARNERS, TrainConfig
from endorl.training.representation_learners import all_signals
from endorl.training.representation_learners.base import RepresentationLearner, load_learner_class


class RewardCovarianceLearner(RepresentationLearner):
    """Selects the signal with the largest covariance with the reward, and stores its index."""

    def fit(self, state, log):
        covariances = sum(np.einsum("te,tes->s", x.reward, x.obs[:-1]) for x in state.explored)
        index = int(np.abs(covariances).argmax())
        gains = np.float32(np.arange(len(covariances)) == index)
        agent_state = self._trainer.builder.create_agent_state(gains, np.random.default_rng(0))
        names = state.relevance.observations.names
        relevance = state.relevance.apply_overrides(
            keep=(), drop=(*names[:index], *names[index + 1 :])
        )
        return replace(
            state,
            agent_state=agent_state,
            relevance=relevance,
            learner_state=index,
            last_fit_step=state.counters.step,
        )

    def finish_iteration(self, state, previous, log):
        if state.last_fit_step:
            log.metrics["signal_index"] = state.learner_state
        return state

    def snapshot(self, version):
        return {}, {"signal_index": version.learner_state}

    def restore(self, arrays, fields):
        return fields["signal_index"], None


def test_a_registered_learner_trains_and_resumes_with_its_own_state(monkeypatch, tmp_path):
    monkeypatch.setattr(
        all_signals, "RewardCovarianceLearner", RewardCovarianceLearner, raising=False
    )
    monkeypatch.setitem(REPRESENTATION_LEARNERS, "auto", "all_signals:RewardCovarianceLearner")
    agent = train_small_agent(SignMatchingEnv, out=tmp_path / "uninterrupted")
    assert agent.signals == ["obs[1]"]
    train_small_agent(
        SignMatchingEnv, out=tmp_path / "resumed", callback=lambda x, _: "signal_index" not in x
    )
    train_small_agent(SignMatchingEnv, out=tmp_path / "resumed", resume=True)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("settings", "uses_world_model", "expected"),
    [
        ({}, False, "SignalSelectionLearner"),
        ({}, True, "WorldModelLearner"),
        ({"signals": "run"}, False, "AllSignalsLearner"),
        ({"signals": "run", "state": "endogenous"}, False, "EndogenousEncoderLearner"),
        ({"state": "all"}, False, "AllSignalsLearner"),
    ],
)
def test_settings_select_the_learner(settings, uses_world_model, expected):
    config = TrainConfig(**settings)
    learner_class = load_learner_class(config, uses_world_model=uses_world_model)
    assert learner_class.__name__ == expected
