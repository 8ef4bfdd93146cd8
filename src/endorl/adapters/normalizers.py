"""Detection of wrappers that normalise with running statistics, which no run can store."""

import warnings
from collections.abc import Iterator
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from endorl.core.errors import UsageError


def check_normalizers(env: Any) -> None:
    """Reject a running observation normaliser in `env`, and warn of a running reward normaliser.

    A normaliser whose statistics are frozen is a fixed transformation, like any other wrapper.

    Args:
        env: A Gymnasium `Env` or `VectorEnv`, or a Stable-Baselines3 `VecEnv`.

    Raises:
        UsageError: A wrapper updates the statistics that it normalises observations with.
    """
    normalizers = dict(_find_normalizers(env))
    if name := normalizers.get("observation"):
        raise UsageError(
            f"The environment is wrapped in {name}, whose running observation statistics are not "
            "saved with a run, so a loaded result would receive differently scaled inputs. Remove "
            "the wrapper: endorl normalises observations itself and saves the statistics."
        )
    if name := normalizers.get("reward"):
        warnings.warn(
            f"The environment is wrapped in {name}, which rescales rewards by running statistics. "
            "Logged returns and the exogenous reward are in its changing units. Remove the "
            "wrapper: endorl scales rewards itself.",
            stacklevel=2,
        )


def _find_normalizers(env: Any) -> Iterator[tuple[str, str]]:
    """Yield "observation" or "reward", and the wrapper's name, for each running normaliser."""
    # Instance attributes only, since wrappers forward other lookups to the wrapped environment.
    attributes, name = getattr(env, "__dict__", {}), type(env).__name__
    if "ret_rms" in attributes and attributes.get("training"):  # Stable-Baselines3's VecNormalize
        if attributes.get("norm_obs"):
            yield "observation", name
        if attributes.get("norm_reward"):
            yield "reward", name
    elif attributes.get("_update_running_mean"):  # Gymnasium's, single and vector
        yield ("observation" if "obs_rms" in attributes else "reward"), name
    yield from _find_subprocess_normalizers(env)
    children = attributes.get("envs")
    for child in children if isinstance(children, list | tuple) else ():
        yield from _find_normalizers(child)
    for key in ("env", "venv"):
        if key in attributes and attributes[key] is not env:
            yield from _find_normalizers(attributes[key])


def _find_subprocess_normalizers(env: Any) -> Iterator[tuple[str, str]]:
    if isinstance(env, AsyncVectorEnv):
        call_method: Any = env.call
    elif any(base.__name__ == "SubprocVecEnv" for base in type(env).__mro__):
        call_method = env.env_method
    else:
        return
    for target, statistics in {"observation": "obs_rms", "reward": "return_rms"}.items():
        # A missing attribute would terminate the subprocess, so test for each one first.
        names = statistics, "update_running_mean"
        has_normalizer = all(all(call_method("has_wrapper_attr", name)) for name in names)
        if has_normalizer and any(env.get_attr("update_running_mean")):
            yield target, f"Normalize{target.title()}"
