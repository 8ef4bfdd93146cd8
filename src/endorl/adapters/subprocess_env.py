"""Gymnasium environments that step in parallel, each in a subprocess that does not import JAX."""

import os
import pickle
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
import numpy as np
import psutil
from loky.backend import get_context

from endorl.adapters.host_env import StepResult
from endorl.adapters.normalizers import check_normalizers
from endorl.adapters.options import EnvOptions
from endorl.adapters.sync_vector_env import SyncVectorEnv
from endorl.core.errors import SimulatorError, UsageError
from endorl.core.processes import bind_to_parent

CLOSE_TIMEOUT_SECONDS = 5.0
POLL_SECONDS = 0.5


class _Failure(NamedTuple):
    """An exception in a worker. The exception object itself may not be picklable."""

    description: str
    traceback: str
    is_usage_error: bool


class _Worker:
    """The methods that an `EnvProxy` calls in its subprocess."""

    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack

    def create_env(self, payload: bytes, specs: dict[str, bytes]) -> tuple[Any, ...]:
        """Create the environment, and return its spaces before wrapping and any warnings."""
        factory, options = pickle.loads(payload)
        for env_id in specs.keys() - gym.registry.keys():
            # An unrelated id whose module cannot be imported here must not fail the run.
            with suppress(Exception):
                gym.registry[env_id] = pickle.loads(specs[env_id])
        with warnings.catch_warnings(record=True) as caught:
            env = factory()
            if not isinstance(env, gym.Env):
                raise UsageError(
                    "subprocesses=True requires a factory of a Gymnasium Env; got a "
                    f"{type(env).__name__}."
                )
            self._exit_stack.callback(env.close)
            if not options.scoring:
                check_normalizers(env)
        self._env = options.wrap(env)
        return env.observation_space, env.action_space, [str(x.message) for x in caught]

    def reset(self, seed: int | None, options: Any) -> Any:
        # An environment that is not wrapped may have no `options` parameter.
        return self._env.reset(seed=seed, **({} if options is None else {"options": options}))

    def step(self, action: Any) -> Any:
        return self._env.step(action)

    def has_attribute(self, name: str) -> bool:
        return self._env.has_wrapper_attr(name)

    def get_attribute(self, name: str) -> tuple[bool, Any]:
        """Return whether the attribute is callable, and its value if it is not."""
        value = self._env.get_wrapper_attr(name)
        return (True, None) if callable(value) else (False, value)

    def call_attribute(self, name: str, arguments: tuple, keywords: dict[str, Any]) -> Any:
        return self._env.get_wrapper_attr(name)(*arguments, **keywords)


def _serve_requests(connection: Connection, parent_pid: int) -> None:
    """Answer requests until the parent closes `connection`, and then close the environment."""
    bind_to_parent(parent_pid)
    if hasattr(os, "setsid"):
        # After a SIGTERM to its process group, the parent must still finish the iteration.
        os.setsid()
    with ExitStack() as stack, suppress(EOFError, ConnectionError):
        worker = _Worker(stack)
        while True:
            method_name, arguments = connection.recv()
            try:
                response = cloudpickle.dumps(getattr(worker, method_name)(*arguments))
            except Exception as error:
                is_usage_error = isinstance(error, UsageError)
                description = str(error) if is_usage_error else repr(error)
                failure = _Failure(description, traceback.format_exc(), is_usage_error)
                response = pickle.dumps(failure)
            connection.send_bytes(response)


class EnvProxy(gym.Env):
    """Forwards calls to an environment in a new subprocess.

    Args:
        index: The environment's index, for error messages.
    """

    def __init__(self, index: int) -> None:
        # Loky starts a new interpreter that does not import the main module.
        context = get_context("loky")
        self._connection, worker_connection = context.Pipe()
        with closing(worker_connection):
            arguments = worker_connection, os.getpid()
            self._process = context.Process(target=_serve_requests, args=arguments)
            self._process.start()
        self._name = f"The subprocess of environment {index} (pid {self._process.pid})"
        self._submitted_method: str | None = None
        self._early_responses: dict[str, Any] = {}

    def submit_call(self, method_name: str, *arguments: Any) -> None:
        """Start a method of the worker. The next `call_worker` for it returns the result."""
        if self._submitted_method is not None:
            self._early_responses[self._submitted_method] = self._receive_response()
        # `_receive_response` reports a worker that has exited.
        with suppress(ConnectionError):
            self._connection.send((method_name, arguments))
        self._submitted_method = method_name

    def call_worker(self, method_name: str, *arguments: Any) -> Any:
        """Return the result of a method of the worker, which may have been submitted already.

        Raises:
            SimulatorError: The method raised an exception, or the subprocess exited.
            UsageError: The method raised one.
        """
        if method_name in self._early_responses:
            return self._early_responses.pop(method_name)
        if self._submitted_method != method_name:
            self.submit_call(method_name, *arguments)
        return self._receive_response()

    def _receive_response(self) -> Any:
        self._submitted_method = None
        try:
            # A child of the worker may keep the pipe open after the worker has exited.
            while not self._connection.poll(POLL_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            response = pickle.loads(self._connection.recv_bytes())
        except EOFError, OSError:
            self._process.join(POLL_SECONDS)
            code = self._process.exitcode or 0
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise SimulatorError(
                f"{self._name} {cause}. The simulator may have crashed or run out of memory. Any "
                "checkpoint is intact; continue with --resume."
            ) from None
        if not isinstance(response, _Failure):
            return response
        if response.is_usage_error:
            raise UsageError(response.description)
        error = SimulatorError(f"{self._name} raised {response.description}")
        error.add_note(response.traceback)
        raise error

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.call_worker("reset", seed, options)

    def step(self, action: Any) -> Any:
        return self.call_worker("step", action)

    def has_wrapper_attr(self, name: str) -> bool:
        return self.call_worker("has_attribute", name)

    def get_wrapper_attr(self, name: str) -> Any:
        if not self.has_wrapper_attr(name):
            raise AttributeError(f"The environment has no attribute '{name}'.")
        is_callable, value = self.call_worker("get_attribute", name)
        return partial(self._call_attribute, name) if is_callable else value

    def _call_attribute(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.call_worker("call_attribute", name, arguments, keywords)

    def close(self) -> None:
        """Make the worker close its environment and exit, without waiting for it."""
        self._connection.close()

    def join_process(self, deadline: float) -> None:
        """Wait for the subprocess until the `time.monotonic` value `deadline`, then kill it."""
        self._process.join(max(0, deadline - time.monotonic()))
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(self._process.pid).kill()
            self._process.join()


class SubprocessVectorEnv(SyncVectorEnv):
    """A `SyncVectorEnv` that submits every environment's step before it reads any result.

    Args:
        factory: Creates one environment. It is pickled by value, so it may be a lambda.
        num_envs: Number of subprocesses.
        options: Its wrappers are applied in the subprocesses.
        copies_registry: Register the ids of this process in the subprocesses.

    Raises:
        UsageError: `factory` cannot be pickled, or its result is not supported.
        SimulatorError: `factory` raised an exception, or a subprocess exited.
    """

    def __init__(
        self, factory: Callable, num_envs: int, options: EnvOptions, *, copies_registry: bool
    ) -> None:
        try:
            payload = cloudpickle.dumps((factory, options))
        except Exception as error:
            raise UsageError(
                f"subprocesses=True requires a factory and env_kwargs that can be pickled; got "
                f"{error!r}. Create such objects inside the factory."
            ) from error
        specs = _pickle_registry() if copies_registry else {}
        self._proxies: list[EnvProxy] = []
        with ExitStack() as on_failure:
            on_failure.callback(_close_proxies, self._proxies)
            self._proxies.extend(map(EnvProxy, range(num_envs)))
            for proxy in self._proxies:
                proxy.submit_call("create_env", payload, specs)
            for proxy in self._proxies:
                *spaces, messages = proxy.call_worker("create_env")
                proxy.observation_space, proxy.action_space = spaces
            for message in messages:
                warnings.warn(message, stacklevel=2)
            super().__init__(list(self._proxies), options, owns_env=True)
            on_failure.pop_all()

    def _wrap_env(self, env: gym.Env) -> gym.Env:
        return env

    def _call_step(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except SimulatorError as error:
            error.args = (f"The environment failed at step {self.steps.max()}. {error}",)
            raise

    def _reset_envs(self) -> np.ndarray:
        # The detection of action masks may have started the first episode.
        start = int(self._first_reset is not None and self._episode_counts[0] == 0)
        for env_index, proxy in enumerate(self._proxies[start:], start):
            proxy.submit_call("reset", self._get_next_seed(env_index), None)
        return super()._reset_envs()

    def _step_envs(self, actions: np.ndarray) -> StepResult:
        for env_index, action in enumerate(self._unbatch_actions(actions)):
            if self.ended[env_index]:
                self._proxies[env_index].submit_call("reset", self._get_next_seed(env_index), None)
            else:
                self._proxies[env_index].submit_call("step", action)
        return super()._step_envs(actions)

    def close(self) -> None:
        _close_proxies(self._proxies)


def _close_proxies(proxies: Sequence[EnvProxy]) -> None:
    deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
    for proxy in proxies:
        proxy.close()
    for proxy in proxies:
        proxy.join_process(deadline)


def _pickle_registry() -> dict[str, bytes]:
    """Return each registered spec that can be pickled, by id."""
    specs = {}
    for env_id, spec in gym.registry.items():
        with suppress(Exception):
            specs[env_id] = cloudpickle.dumps(spec)
    return specs
