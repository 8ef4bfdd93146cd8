"""The settings of each command. This module must not import JAX, to keep `--help` fast."""

import json
import tomllib
from collections.abc import Iterable
from dataclasses import field, make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from endorl.adapters.action_repeat import EnvWrapperConfig
from endorl.adapters.factory import Backend, EnvSource, open_env
from endorl.advantages.config import EncoderConfig
from endorl.algorithms.auto_selection import select_algorithm
from endorl.algorithms.config import CmaesConfig, PpoConfig
from endorl.algorithms.registry import ALGORITHMS
from endorl.core.errors import UsageError, check_choice
from endorl.core.image_preprocessing import ImageConfig
from endorl.core.protocols import Env
from endorl.core.validation import BaseConfig, NonNegativeInt, PositiveInt, config_to_json
from endorl.datasets.table.config import TableConfig
from endorl.discovery.config import DiscoveryConfig
from endorl.offline.config import OfflineConfig
from endorl.world_model.config import AsrConfig, ModelConfig

PRESET_DIRECTORY = Path(__file__).parent / "presets"

REPRESENTATION_LEARNERS = {
    "auto": "signal_selection:SignalSelectionLearner",
    "all": "all_signals:AllSignalsLearner",
    "endogenous": "endogenous_encoder:EndogenousEncoderLearner",
    "asr": "world_model:WorldModelLearner",
    "log": "log_history:LogHistoryLearner",
}
"""The choices of `--state`, as `module:class` within `endorl.training.representation_learners`."""

if TYPE_CHECKING:
    AlgorithmName = str
    StateName = str

    class AlgorithmGroups(BaseConfig):
        """The groups that other modules read by name. A type checker cannot see the others."""

        ppo: PpoConfig = field(default_factory=PpoConfig)
        cmaes: CmaesConfig = field(default_factory=CmaesConfig)

else:
    AlgorithmName, StateName = Literal["auto", *ALGORITHMS], Literal[*REPRESENTATION_LEARNERS]
    AlgorithmGroups = make_dataclass(
        "AlgorithmGroups",
        [
            (name, x.config_class, field(default_factory=x.config_class))
            for name, x in ALGORITHMS.items()
        ],
        frozen=True,
        kw_only=True,
    )


class RunConfig(BaseConfig):
    """Settings of a command that creates environments."""

    steps: PositiveInt
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    """Random seed. Equal seeds give equal results."""
    backend: Backend = "gymnasium"
    """The library that provides the environment."""
    num_envs: PositiveInt = 8
    """Number of parallel environments."""
    subprocesses: bool = False
    """Step each parallel environment in its own process. It speeds up a slow simulator."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment's constructor."""
    names: tuple[str, ...] = ()
    """Names for the entries of a Box observation, in order."""
    action_masks: bool = True
    """Take only the actions that the environment's action mask allows, if it has one."""

    def open_env(self, source: EnvSource) -> Env:
        """Create the parallel environments of `source`. The caller must close them."""
        shared_names = "num_envs", "seed", "backend", "names", "subprocesses", "action_masks"
        options = {name: getattr(self, name) for name in shared_names} | self._get_env_options()
        return open_env(source, keywords=self.env_kwargs, **options)

    def _get_env_options(self) -> dict[str, Any]:
        """Return the environment options that a subclass adds."""
        return {}

    def to_json(self) -> dict[str, Any]:
        """Return the settings as they are stored in `config.json`.

        Raises:
            UsageError: If `env_kwargs` is not JSON-serializable.
        """
        try:
            return config_to_json(self)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"env_kwargs must be plain JSON, to be stored with the run ({error}). Pass a "
                "function that creates the environment instead."
            ) from error


class LogConfig(TableConfig):
    """Settings of a command that accepts a logged dataset."""

    max_rows: Annotated[int, Meta(ge=1_000)] | None = None
    """A longer log is subsampled to this many rows. By default, to about 2 GB of memory."""


class LogDiscoveryConfig(LogConfig):
    """Settings of a command that selects the signals of a log."""

    max_delay: Annotated[int, Meta(ge=1, le=512)] = 32
    """In a log with gaps, a drop needs sequences that can show an effect delayed this many rows."""
    randomized: bool = False
    """The log's actions were randomized, so they have no unobserved confounder."""


class SourceConfig(LogConfig, RunConfig):
    """Settings of a command that analyses a logged dataset or an environment."""

    save_dataset: str | None = None
    """Also save the collected transitions as a Minari dataset, with this id or directory."""


class FitConfig(SourceConfig):
    """Settings of `fit`."""

    steps: PositiveInt = 25_000
    """Environment steps of random actions to fit to. A log ignores it."""
    model: ModelConfig = field(default_factory=ModelConfig)
    image: ImageConfig = field(default_factory=ImageConfig)

    def _get_env_options(self) -> dict[str, Any]:
        return {"image": self.image}


class SelectionConfig(DiscoveryConfig, RunConfig):
    """Settings of a command that selects signals."""

    keep: tuple[str, ...] = ()
    """Signals known to be relevant. Their causes are kept too."""
    drop: tuple[str, ...] = ()
    """Signals known to be irrelevant."""

    def _get_env_options(self) -> dict[str, Any]:
        return {"drop": self.drop}


class DiscoverConfig(LogDiscoveryConfig, SourceConfig, SelectionConfig):
    """Settings of `discover`."""

    steps: PositiveInt = 200_000
    """Maximum number of environment steps. Collection stops once the verdicts are conclusive. A
    log ignores it."""
    policy: str | None = None
    """Directory of a training run whose agent explores, with added noise. By default, PPO trains
    the exploration policy."""


class TrainConfig(LogDiscoveryConfig, AlgorithmGroups, SelectionConfig):
    """Settings of `train`."""

    steps: PositiveInt = 100_000
    """Total budget of environment steps, including discovery. A log ignores it."""
    state: StateName = "auto"
    """The state representation. auto selects the relevant signals, or is asr for images; all uses
    the whole observation; endogenous learns an encoder of signals that mix endogenous and exogenous
    variables; asr learns a recurrent state with a world model; log is the state of an agent that
    was trained on a log, which init_from inherits."""
    algo: AlgorithmName = "auto"
    """The RL algorithm. auto chooses by the spaces, the backend and the budget, unless a setting of
    one algorithm, such as ppo.gamma, selects that one."""
    advantage: Literal["gae", "dae"] = "gae"
    """PPO's advantage estimator."""
    signals: str | None = None
    """Directory of an earlier discovery or run, whose verdicts replace exploration."""
    init_from: str | None = None
    """Directory of a training run whose agent, learner and verdicts this run starts from, with no
    random exploration. The environment may differ, but not its spaces."""
    eval_every: PositiveInt | None = None
    """Evaluate after every this many steps and at the end, and keep the best agent in DIR/best."""
    eval_episodes: Annotated[int, Meta(ge=1, le=1_024)] = 10
    """Episodes of each such evaluation. Each runs in its own copy of the environment."""
    info_keys: tuple[str, ...] = ()
    """Keys of numbers in the environment's info to log: the mean over steps, and the last value of
    each episode."""
    explore_steps: PositiveInt = 4_096
    """Random steps before the first verdicts or fit; at most half the budget. auto takes more if
    signals with inconclusive verdicts explain most of the reward."""
    recheck: bool = True
    """Keep testing the dropped signals on the policy's transitions, and revise the verdicts."""
    select: bool = True
    """Remove dropped signals from the agent's input."""
    subtract: bool = True
    """Subtract the estimated exogenous reward, where that is sound."""
    motion: bool | None = None
    """Add feature differences and traces of recent actions to the policy's input. By default, only
    with images."""
    distraction: tuple[str, ...] = ()
    """Visual distractors to add to images: colours, background, shapes, border, bars or noise."""
    image: ImageConfig = field(default_factory=ImageConfig)
    control: EnvWrapperConfig = field(default_factory=EnvWrapperConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    offline: OfflineConfig = field(default_factory=OfflineConfig)
    asr: AsrConfig = field(default_factory=AsrConfig)
    model: ModelConfig = field(default_factory=ModelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.signals is not None and self.state == "all":
            raise UsageError(
                f"--signals {self.signals} selects signals, but --state all uses all of them. "
                "Choose one."
            )
        if self.signals is not None and self.init_from is not None:
            raise UsageError(
                f"--signals {self.signals} and --init-from {self.init_from} both supply the "
                "verdicts. Choose one."
            )

    def resolve_algorithm(self, env: Env) -> TrainConfig:
        """Return these settings, with `algo="auto"` replaced by the choice for `env`."""
        if self.algo != "auto":
            return self
        configured = [
            x for x, spec in ALGORITHMS.items() if getattr(self, x) != spec.config_class()
        ]
        if self.advantage == "dae":
            configured.append("ppo")
        return replace(self, algo=select_algorithm(env, self.steps, configured))

    @property
    def algorithm_config(self) -> Any:
        """The selected algorithm's hyperparameters, an instance of its registered config class."""
        return getattr(self, self.algo)

    def _get_env_options(self) -> dict[str, Any]:
        has_preprocessing = bool(self.image.crop or self.image.hide or self.image.shrink)
        image = self.image if has_preprocessing or self.state in ("auto", "asr") else None
        options = {"image": image, "control": self.control, "distraction": self.distraction}
        return super()._get_env_options() | options


class EvaluateConfig(BaseConfig):
    """Settings of `evaluate`."""

    episodes: PositiveInt = 20
    """Number of evaluation episodes."""
    seed: NonNegativeInt = 0
    """Random seed. The episodes differ from those of training with the same seed."""
    max_steps: PositiveInt = 10_000
    """Episode length at which an unfinished episode is truncated."""
    deterministic: bool = True
    """Take the policy's most likely action. Otherwise actions are sampled, with the seed."""
    info_keys: tuple[str, ...] = ()
    """Keys of numbers in the environment's info to report: each episode's last value, and its mean
    over the episode. The success rate, from is_success or success, needs no key."""
    subprocesses: bool = False
    """Step each parallel environment in its own process. It speeds up a slow simulator."""
    backend: Backend | None = None
    """By default the one used in training, or Gymnasium for another environment or for images."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment's constructor. They override those used in training."""
    names: tuple[str, ...] = ()
    """Names for the entries of a Box observation. By default, those used in training."""
    distraction: tuple[str, ...] = ()
    """Visual distractors to add to images: colours, background, shapes, border, bars or noise."""
    explain: bool = False
    """Decompose each return into its initial value, skill and luck."""
    explain_steps: PositiveInt = 100_000
    """Additional steps, with stochastic actions, to which the decomposition is fitted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.explain and not self.deterministic:
            raise UsageError("explain=True requires deterministic=True; got deterministic=False.")


def infer_algorithm(setting_names: Iterable[str]) -> str:
    """Return the one algorithm that has a group among the dotted `setting_names`, or "auto"."""
    named = {name.partition(".")[0] for name in setting_names} & ALGORITHMS.keys()
    return named.pop() if len(named) == 1 else "auto"


def read_preset(name: str | None) -> dict[str, Any]:
    """Return the settings of the preset `name`, or no settings if it is None.

    Raises:
        UsageError: If there is no such preset.
    """
    if name is None:
        return {}
    check_choice("preset", name, sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml")))
    return read_settings(PRESET_DIRECTORY / f"{name}.toml")


def read_settings(path: Path) -> dict[str, Any]:
    """Return the settings in a TOML or JSON file, which may be a run's `config.json`.

    Raises:
        UsageError: If the file cannot be read, or does not contain a mapping.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        settings = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} as UTF-8 TOML or JSON: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(
            f"{path} must contain a table of settings; got a {type(settings).__name__}."
        )
    return settings.get("settings", {}) if "format_version" in settings else settings
