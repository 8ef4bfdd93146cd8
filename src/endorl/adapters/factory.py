"""Creation of an `Env` from an id, a factory or another library's environment object."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass, replace
from functools import partial
from inspect import signature
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from endorl.adapters import vizdoom
from endorl.adapters.normalizers import check_normalizers
from endorl.adapters.options import EnvOptions
from endorl.adapters.sync_vector_env import SyncVectorEnv
from endorl.adapters.vector_adapters import (
    EnvPoolAdapter,
    GymnasiumVectorAdapter,
    StableBaselinesAdapter,
    check_synchronous,
    is_envpool,
)
from endorl.core.errors import (
    UsageError,
    check_choice,
    import_extra,
    make_missing_extra_error,
    suggest_closest_name,
    wrap_simulator_errors,
)
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Env

Backend = Literal["gymnasium", "envpool", "gymnax"]
# An id, a factory, a Gymnasium Env or VectorEnv, a VecEnv, or a gymnax environment, alone or in
# a tuple with its parameters and optionally a Distraction.
EnvSource = Any

JAX_TASK_FACTORIES: dict[str, Callable[[Mapping[str, Any]], EnvSource]] = {}
"""For the gymnax backend: task id -> function of `env_kwargs`. `endorl.envs.registry` fills it."""


def open_env(
    source: EnvSource,
    *,
    num_envs: int,
    seed: int,
    backend: Backend = "gymnasium",
    keywords: Mapping[str, Any] | None = None,
    scoring: bool = False,
    subprocesses: bool = False,
    **option_fields: Any,
) -> Env:
    """Create a batched `Env`. Closing it never closes an environment object passed as `source`.

    Args:
        source: An id, a factory or an environment object.
        num_envs: Number of parallel environments, unless `source` determines it.
        seed: The run's seed.
        backend: The library that creates the environment, if `source` is an id.
        keywords: The `env_kwargs` setting, if `source` is an id.
        scoring: Create the environment for evaluation, with other seeds than in training.
        subprocesses: Run each environment in a subprocess.
        **option_fields: Further fields of `EnvOptions`.

    Raises:
        UsageError: `source` is unknown, unsupported or incompatible with an option.
        SimulatorError: The environment's constructor raised an exception.
    """
    # Parallel environments take consecutive seeds, so runs with adjacent seeds would otherwise
    # share episodes.
    seed = int(np.random.default_rng([seed, scoring]).integers(2**30))
    options = EnvOptions(seed=seed, scoring=scoring, **option_fields)
    if subprocesses and (backend != "gymnasium" or not _is_id_or_factory(source)):
        raise UsageError(
            "subprocesses=True requires the gymnasium backend, and an id or a factory; got "
            f"backend='{backend}' and a {type(source).__name__}."
        )
    open_factory: Callable[..., Env] = _open_from_factory
    if subprocesses:
        # Imported here to keep loky out of the start-up time.
        from endorl.adapters.subprocess_env import SubprocessVectorEnv

        # The module of a module:Id registers its id itself.
        is_module_id = isinstance(source, str) and ":" in source
        open_factory = partial(SubprocessVectorEnv, copies_registry=not is_module_id)
    if isinstance(source, str):
        keywords = keywords or {}
        factories = {
            "gymnasium": partial(make_gymnasium, source, **keywords),
            "envpool": partial(_make_envpool, source, keywords, num_envs, seed),
            "gymnax": partial(_make_jax_env, source, keywords),
        }
        return open_factory(factories[backend], num_envs, options)
    if keywords:
        raise UsageError(f"env_kwargs={dict(keywords)} requires an environment id, not an object.")
    if backend != "gymnasium" and not _is_gymnax(source):
        raise UsageError(f"backend='{backend}' requires an environment id, not an object.")
    if _is_id_or_factory(source):
        return open_factory(source, num_envs, options)
    _check_supported(source, options)
    return _create_adapter(source, num_envs, options, owns_env=False)


def _is_id_or_factory(source: EnvSource) -> bool:
    return isinstance(source, str) or (callable(source) and not isinstance(source, gym.Env))


def can_open_twice(source: EnvSource) -> bool:
    """Return whether two environments that `open_env` creates from `source` are independent."""
    return _is_id_or_factory(source) or _is_gymnax(source)


def _check_supported(source: Any, options: EnvOptions) -> None:
    check_synchronous(source)
    # Evaluation stores nothing, and an agent from an earlier release may need its normaliser.
    if not options.scoring:
        check_normalizers(source)


def apply_stored_layout(env: Env, stored: ObservationLayout, source: str) -> None:
    """Make `env` use the signal order and origin of `stored`.

    Raises:
        UsageError: The layouts have different signals. The message names `source`.
    """
    stored.check_compatible(env.observations, source)
    env.observations = stored


def make_gymnasium(env_id: str, **keywords: Any) -> gym.Env:
    """Call `gym.make`, with ViZDoom support.

    Raises:
        UsageError: `env_id` is not registered, or a dependency of it is not installed.
    """
    is_vizdoom = env_id.rpartition(":")[2].startswith(vizdoom.ID_PREFIX)
    if is_vizdoom:
        vizdoom.register_vizdoom_envs()
        keywords = vizdoom.resolve_config_path(keywords)
    try:
        env = gym.make(env_id, disable_env_checker=True, **keywords)
    except gym.error.DependencyNotInstalled as error:
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                raise make_missing_extra_error(env_id, extra) from error
        raise UsageError(f"Cannot make the environment '{env_id}': {error}") from error
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = "" if "Did you mean" in str(error) else suggest_closest_name(env_id, gym.registry)
        raise UsageError(
            f"Cannot make the environment '{env_id}': {error}{hint} For a custom environment, "
            "write module:Id, where importing the module registers the id."
        ) from error
    return vizdoom.VizdoomCleanupWrapper(vizdoom.truncate_at_timeout(env)) if is_vizdoom else env


def _open_from_factory(factory: Callable[[], Any], num_envs: int, options: EnvOptions) -> Env:
    with ExitStack() as on_failure:

        def create_env() -> Any:
            with wrap_simulator_errors(lambda error: f"Making the environment failed: {error!r}"):
                env = factory()
            if hasattr(env, "close"):
                on_failure.callback(env.close)
            return env

        source = create_env()
        _check_supported(source, options)
        if isinstance(source, gym.Env) and not isinstance(source, gym.vector.VectorEnv):
            envs = [source, *(create_env() for _ in range(num_envs - 1))]
            adapter: Env = SyncVectorEnv(envs, options, owns_env=True)
        else:
            adapter = _create_adapter(source, num_envs, options, owns_env=True)
        on_failure.pop_all()
    return adapter


def _is_gymnax(source: Any) -> bool:
    return hasattr(source[0] if isinstance(source, tuple) and source else source, "step_env")


def _create_adapter(source: Any, num_envs: int, options: EnvOptions, *, owns_env: bool) -> Env:
    if is_envpool(source) and options.control.requires_individual_stepping:
        return EnvPoolAdapter(source, options, owns_env=owns_env)
    if isinstance(source, gym.vector.VectorEnv):
        return GymnasiumVectorAdapter(source, options, owns_env=owns_env)
    if isinstance(source, gym.Env):
        return SyncVectorEnv([source], options, owns_env=owns_env)
    if hasattr(source, "step_wait"):
        return StableBaselinesAdapter(source, options, owns_env=owns_env)
    if _is_gymnax(source):
        from endorl.adapters.gymnax_adapter import GymnaxAdapter

        arguments = source if isinstance(source, tuple) else (source, source.default_params)
        return GymnaxAdapter(*arguments, num_envs=num_envs, options=options)
    raise UsageError(
        f"A {type(source).__name__} is not an environment. Pass a Gymnasium id, Env or "
        "VectorEnv, a factory function, a Stable-Baselines3 VecEnv or a gymnax environment."
    )


def _check_registered(env_id: str, registered_ids: list[str], backend: str) -> None:
    if env_id not in registered_ids:
        raise UsageError(
            f"The {backend} backend has no environment '{env_id}'."
            f"{suggest_closest_name(env_id, registered_ids)} "
            "Gymnasium's ids require --backend gymnasium."
        )


def _make_envpool(env_id: str, keywords: Mapping[str, Any], num_envs: int, seed: int) -> EnvSource:
    envpool = import_extra("envpool", extra="envpool", feature="The envpool backend")
    _check_registered(env_id, envpool.list_all_envs(), "envpool")
    # EnvPool declares float32 spaces with float64 bounds, which the user cannot change.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered", module="gymnasium")
        pool = envpool.make_gymnasium(env_id, num_envs=num_envs, seed=seed, **keywords)
        # The pool creates and caches each space on first access.
        _ = pool.observation_space, pool.action_space
    return pool


def _make_jax_env(env_id: str, keywords: Mapping[str, Any]) -> EnvSource:
    if env_id in JAX_TASK_FACTORIES:
        return JAX_TASK_FACTORIES[env_id](keywords)
    return make_gymnax(env_id, keywords)


def make_gymnax(
    env_id: str, keywords: Mapping[str, Any], other_names: Sequence[str] = ()
) -> tuple[Any, Any]:
    """Return a gymnax environment and its parameters.

    Args:
        env_id: A gymnax id.
        keywords: Each is passed to the constructor if that accepts it, or else set in `EnvParams`.
        other_names: Keywords that the caller handles, to suggest in an error message.

    Raises:
        UsageError: `env_id` or a keyword is unknown.
    """
    gymnax = import_extra("gymnax", extra="gymnax", feature="The gymnax backend")
    _check_registered(env_id, list(gymnax.registered_envs), "gymnax")
    try:
        return gymnax.make(env_id, **keywords)
    except TypeError as error:
        if "unexpected keyword" not in str(error) and "takes no arguments" not in str(error):
            raise
    env, params = gymnax.make(env_id)
    argument_names = list(signature(type(env)).parameters)
    param_names = [field.name for field in fields(params)] if is_dataclass(params) else []
    for name in keywords:
        check_choice("env_kwargs key", name, [*argument_names, *param_names, *other_names])
    if arguments := {name: keywords[name] for name in keywords if name in argument_names}:
        env, params = gymnax.make(env_id, **arguments)
    # Imported here because this module must load without JAX.
    from jax.numpy import asarray

    changes = {
        name: asarray(value) if isinstance(value, list) else value
        for name, value in keywords.items()
        if name not in arguments
    }
    return env, replace(params, **changes)
