"""The tasks that `import endorl` registers with Gymnasium, and their JAX counterparts."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import gymnasium as gym

from endorl.adapters.factory import JAX_TASK_FACTORIES, make_gymnax
from endorl.core.validation import apply_overrides
from endorl.envs.distractor_wrapper import Distracted
from endorl.envs.distractors import Distraction
from endorl.envs.robots import ROBOT_KEYWORDS, DistractedRobot
from endorl.envs.structured import StructuredEnv
from endorl.envs.toy import Mixing, ToyEnv

_DISTRACTION_FIELDS = [field.name for field in fields(Distraction)]
_EXO_REWARD = {"drifting": 32, "reward_std": 10.0}

# Id -> base environment and `Distraction` fields. Tasks in which actions can terminate an episode
# have no exogenous reward, since it would change the optimal policy.
DISTRACTED_TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "endorl/DistractedPendulum-v0": ("Pendulum-v1", _EXO_REWARD),
    "endorl/NonlinearPendulum-v0": ("Pendulum-v1", _EXO_REWARD | {"nonlinear": True}),
    "endorl/DashboardPendulum-v0": ("Pendulum-v1", _EXO_REWARD | {"lamps": 4, "echoes": 3}),
    "endorl/WindyPendulum-v0": ("Pendulum-v1", _EXO_REWARD | {"wind": 0.4}),
    "endorl/ForecastPendulum-v0": ("Pendulum-v1", _EXO_REWARD | {"wind": 0.4, "forecast": True}),
    "endorl/GatedPendulum-v0": ("Pendulum-v1", _EXO_REWARD | {"gate": 1.0}),
    "endorl/DistractedCartPole-v0": ("CartPole-v1", {"drifting": 24}),
    "endorl/DistractedAcrobot-v0": ("Acrobot-v1", {"drifting": 24}),
    "endorl/DistractedMountainCar-v0": ("MountainCar-v0", {"drifting": 24}),
    "endorl/DistractedLunarLander-v0": ("LunarLander-v3", {"drifting": 24}),
    "endorl/DistractedBipedalWalker-v0": ("BipedalWalker-v3", {"drifting": 24}),
}
TOY_TASKS: dict[str, Mixing] = {
    "endorl/ToyExoMDP-v0": "identity",
    "endorl/LinearToyExoMDP-v0": "linear",
    "endorl/NonlinearToyExoMDP-v0": "nonlinear",
}
STRUCTURED_TASKS: dict[str, dict[str, Any]] = {
    "endorl/Structured-v0": {},
    "endorl/Survival-v0": {"task": "survive"},
    "endorl/Crossing-v0": {"task": "cross", "relevant": 1, "actions": 1},
}
ROBOT_TASKS: dict[str, dict[str, Any]] = {
    **{f"endorl/Noisy{x}-v0": {"robot": x, "noise_fraction": 0.9} for x in ROBOT_KEYWORDS},
    **{f"endorl/Crowded{x}-v0": {"robot": x, "neighbours": 2} for x in ROBOT_KEYWORDS},
    "endorl/WindyHalfCheetah-v0": {"robot": "HalfCheetah", "noise_fraction": 0.9, "wind": 0.5},
}
# The other robots can fall, so an exogenous reward would change their optimal policy.
ROBOT_TASKS["endorl/CrowdedHalfCheetah-v0"]["neighbour_reward"] = 1.0


def _split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of `Distraction` in `keywords`, and the base environment's keywords."""
    settings = {name: keywords[name] for name in _DISTRACTION_FIELDS if name in keywords}
    return settings, {name: value for name, value in keywords.items() if name not in settings}


class _DistractedTaskFactory:
    """An entry point. It is a class because Gymnasium reads the render modes from `metadata`."""

    metadata = {"render_modes": ["human", "rgb_array"]}  # noqa: RUF012

    def __call__(self, plant: str, **keywords: Any) -> gym.Env:
        settings, base_keywords = _split_keywords(keywords)
        # Unwrapped, because the outer `gym.make` adds the time limit and its checks.
        # Looked up by spec, since `gym.make` would import a module:Id in a stored run's settings.
        return Distracted(gym.make(gym.spec(plant), **base_keywords).unwrapped, **settings)


make_task = _DistractedTaskFactory()


def make_hidden_cartpole(**keywords: Any) -> gym.Env:
    """Return CartPole without its velocities. `keywords`, such as `render_mode`, are CartPole's."""
    env = gym.make("CartPole-v1", **keywords).unwrapped
    full_space: Any = env.observation_space
    space = gym.spaces.Box(full_space.low[::2], full_space.high[::2])
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], space)


def _make_distracted_jax_env(task_id: str, keywords: Mapping[str, Any]) -> tuple[Any, ...]:
    base_id, defaults = DISTRACTED_TASKS[task_id]
    settings, base_keywords = _split_keywords(keywords)
    env, params = make_gymnax(base_id, base_keywords, _DISTRACTION_FIELDS)
    return env, params, apply_overrides(Distraction(**defaults), settings)


def _make_latent_jax_env(make_env: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    # Imported here because `import endorl` must not load JAX.
    from endorl.envs.latent_jax_env import LatentJaxEnv

    return LatentJaxEnv(make_env(**keywords))


def _register_latent_task(task_id: str, env_class: Any, settings: dict[str, Any]) -> None:
    entry_point = f"{env_class.__module__}:{env_class.__name__}"
    gym.register(task_id, entry_point, max_episode_steps=env_class.horizon, kwargs=settings)
    JAX_TASK_FACTORIES[task_id] = partial(_make_latent_jax_env, partial(env_class, **settings))


def _register_variant(task_id: str, factory_name: str, base_id: str, **keywords: Any) -> None:
    """Register a factory of this module, with the limits of the environment `base_id`."""
    base = gym.spec(base_id)
    limits: Any = {name: getattr(base, name) for name in ("max_episode_steps", "reward_threshold")}
    gym.register(task_id, f"{__name__}:{factory_name}", **limits, kwargs=keywords)


def register_tasks() -> None:
    """Register every task with Gymnasium, and its JAX counterpart with the gymnax backend."""
    for task_id, (base_id, distraction) in DISTRACTED_TASKS.items():
        _register_variant(task_id, "make_task", base_id, plant=base_id, **distraction)
        JAX_TASK_FACTORIES[task_id] = partial(_make_distracted_jax_env, task_id)
    for task_id, mixing in TOY_TASKS.items():
        _register_latent_task(task_id, ToyEnv, {"mixing": mixing})
    for task_id, settings in STRUCTURED_TASKS.items():
        _register_latent_task(task_id, StructuredEnv, settings)
    for task_id, settings in ROBOT_TASKS.items():
        _register_variant(task_id, DistractedRobot.__name__, f"{settings['robot']}-v5", **settings)
    _register_variant("endorl/HiddenCartPole-v0", "make_hidden_cartpole", "CartPole-v1")
