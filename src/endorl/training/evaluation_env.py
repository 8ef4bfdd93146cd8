"""The environment in which an agent is evaluated, during training or after it."""

from contextlib import ExitStack
from dataclasses import replace

import gymnasium as gym

from endorl.adapters.action_repeat import EnvWrapperConfig
from endorl.adapters.factory import EnvSource, apply_stored_layout, open_env
from endorl.config import EvaluateConfig, TrainConfig
from endorl.core.actions import ActionLayout
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Env
from endorl.offline.table_interface import TableInterface
from endorl.offline.table_wrapper import wrap_source
from endorl.rollout.info_statistics import check_info_available


def inherit_env_settings(
    config: EvaluateConfig, source: EnvSource, trained: TrainConfig, *, has_images: bool
) -> EvaluateConfig:
    """Return `config` with the backend and `env_kwargs` that `trained` gave to `source`."""
    backend = trained.backend
    # EnvPool renders images differently, so it substitutes for Gymnasium in training only.
    if backend == "envpool" and has_images and source in gym.registry:
        backend = "gymnasium"
    env_kwargs = trained.env_kwargs | config.env_kwargs
    return replace(config, backend=config.backend or backend, env_kwargs=env_kwargs)


def open_evaluation_env(
    source: EnvSource,
    config: EvaluateConfig,
    trained: TrainConfig,
    layouts: tuple[ObservationLayout, ActionLayout],
    num_envs: int,
    interface: TableInterface | None,
) -> Env:
    """Create parallel environments with unseen seeds. The caller must close them.

    Args:
        source: An id, a factory or an environment object.
        config: The settings of the evaluation.
        trained: The settings that the agent is trained with.
        layouts: The agent's observation and action layouts.
        num_envs: Number of environments, unless `source` determines it.
        interface: The columns of the table that the agent was trained on, if it was.

    Raises:
        UsageError: The environment is unknown, or its spaces are not the agent's.
    """
    observations, actions = layouts
    names, keywords = config.names or trained.names, config.env_kwargs
    if interface is not None:
        source = wrap_source(source, interface, names, keywords)
        names, keywords = observations.names, {}
    env = open_env(
        source,
        num_envs=num_envs,
        seed=config.seed,
        backend=config.backend or "gymnasium",
        keywords=keywords,
        scoring=True,
        subprocesses=config.subprocesses,
        image=observations.image_config,
        control=EnvWrapperConfig(reach=actions.reach),
        distraction=config.distraction,
        drop=trained.drop,
        names=names,
        action_masks=trained.action_masks,
    )
    with ExitStack() as on_failure:
        on_failure.callback(env.close)
        apply_stored_layout(env, observations, "The agent")
        actions.check_compatible(env.actions)
        check_info_available(env, config.info_keys)
        on_failure.pop_all()
    return env
