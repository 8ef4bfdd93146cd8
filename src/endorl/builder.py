"""Build an agent's algorithm, networks and representation from a `TrainConfig`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from endorl.advantages.encoder_training import EncoderLearner
from endorl.algorithms.ppo import Ppo
from endorl.algorithms.registry import ALGORITHMS, check_action_space
from endorl.config import TrainConfig
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Algorithm, Encoder, PyTree, Representation
from endorl.maths.distributions import create_distribution
from endorl.networks.controller import ControllerNetwork
from endorl.networks.conv import ConvFactory
from endorl.networks.image_autoencoder import CONV_CHANNELS, PATCH_SIZES
from endorl.networks.mlp import MlpFactory, NetworkFactory, sample_key
from endorl.representations.history_features import HistoryEncoder
from endorl.representations.signal_selection import SelectedSignals
from endorl.representations.temporal_features import ActionEncoder, TemporalFeatures

AnyEncoder = Encoder | None


class AgentState(NamedTuple):
    """The parts of an agent's representation, and the state of its algorithm."""

    selection: SelectedSignals
    encoder: AnyEncoder
    algorithm_state: PyTree
    action_encoder: ActionEncoder | None = None
    """Encodes actions for the temporal features, or None if there are none."""

    @property
    def representation(self) -> Representation:
        """The representation whose features the policy reads."""
        if self.encoder is None:
            return self.add_temporal_features(self.selection)
        return self.add_temporal_features(self.encoder.build_representation(self.selection))

    def add_temporal_features(self, base: Representation) -> Representation:
        """Return the representation `base`, with temporal features added if there are any."""
        return base if self.action_encoder is None else TemporalFeatures(base, self.action_encoder)


@dataclass(frozen=True, kw_only=True)
class AgentBuilder:
    """Creates an `AgentState`, with the same structure for a new run and for a loaded one."""

    category_counts: tuple[int, ...]
    algorithm: Algorithm
    encoder_learner: EncoderLearner | None
    """Trains the endogenous encoder, if there is one."""
    pools_moments: bool
    """Whether all signals share one normalization, as a convolutional network requires."""
    has_custom_network: bool
    """Whether the user supplied the network factory."""
    uses_world_model: bool
    """Whether the representation is a world model's latent state."""
    has_images: bool
    action_encoder: ActionEncoder | None
    controller_method: str | None
    """For an agent that was trained on a log, its `OfflineConfig.method`."""

    @staticmethod
    def from_config(
        config: TrainConfig,
        observations: ObservationLayout,
        actions: ActionLayout,
        network_factory: NetworkFactory | None,
    ) -> AgentBuilder:
        """Create the builder for `config` and an environment's layouts.

        Args:
            config: The run's settings.
            observations: The environment's observation layout.
            actions: Its action layout.
            network_factory: The user's networks, or None for the default ones.

        Raises:
            UsageError: If the settings conflict with each other or with `actions`.
        """
        has_images = bool(observations.images)
        uses_world_model = config.state == "asr" or (config.state == "auto" and has_images)
        if observations.mask_size:
            _check_mask_support(config, uses_world_model=uses_world_model)
        asr = config.asr
        if (asr.imagined or asr.view != "asr" or not asr.frozen) and not uses_world_model:
            raise UsageError(
                "Non-default values of asr.imagined, asr.view and asr.frozen need --state asr; "
                f"got --state {config.state}."
            )
        supports_motion = uses_world_model or (config.state == "all" and not config.ppo.channels)
        if config.motion and not supports_motion:
            raise UsageError(
                "motion needs --state asr, or --state all without ppo.channels; "
                f"got --state {config.state} and ppo.channels={config.ppo.channels}."
            )
        default_motion = has_images and supports_motion and not observations.mask_size
        uses_motion = default_motion if config.motion is None else config.motion
        default_factory = _select_network_factory(config, observations, uses_motion=uses_motion)
        encoder_learner = EncoderLearner(
            config=config.encoder,
            distribution=create_distribution(actions),
            gamma=config.ppo.gamma,
            lam=config.ppo.lam,
            value_hidden_sizes=config.ppo.hidden,
        )
        return AgentBuilder(
            category_counts=observations.levels,
            algorithm=_build_algorithm(
                config, actions, network_factory or default_factory, observations.mask_size > 0
            ),
            encoder_learner=encoder_learner if config.state == "endogenous" else None,
            pools_moments=isinstance(default_factory, ConvFactory),
            has_custom_network=network_factory is not None,
            uses_world_model=uses_world_model,
            has_images=has_images,
            action_encoder=ActionEncoder(actions.levels) if uses_motion else None,
            controller_method=config.offline.method if config.state == "log" else None,
        )

    def create_agent_state(
        self, gains: np.ndarray, rng: np.random.Generator, latent: AnyEncoder = None
    ) -> AgentState:
        """Create an untrained agent.

        Args:
            gains: The factor of each signal, which is zero for a dropped one.
            rng: Source of the initial weights.
            latent: The world model's representation, or None before its first fit. For an agent
                that was trained on a log, its `HistoryEncoder`, which overrides `gains`.
        """
        if isinstance(latent, HistoryEncoder):
            return self._create_controller_state(latent, rng)
        is_placeholder = self.uses_world_model and latent is None
        if is_placeholder and self.has_images:
            # The first fit replaces this agent, so it gets one input instead of one for each pixel.
            gains = gains * (np.cumsum(gains > 0) == 1)
        selection = SelectedSignals.from_gains(
            self.category_counts, gains, pooled=self.pools_moments
        )
        encoder = (
            latent
            if self.encoder_learner is None
            else self.encoder_learner.init(selection.size, rng)
        )
        action_encoder = None if is_placeholder else self.action_encoder
        feature_count = AgentState(selection, encoder, None, action_encoder).representation.size
        algorithm_state = self.algorithm.init(feature_count, rng)
        return AgentState(selection, encoder, algorithm_state, action_encoder)

    def _create_controller_state(
        self, encoder: HistoryEncoder, rng: np.random.Generator
    ) -> AgentState:
        gains = np.isin(np.arange(len(self.category_counts)), encoder.signals.signal)
        selection = SelectedSignals.from_gains(self.category_counts, gains)
        network = ControllerNetwork.create_untrained(
            encoder.size,
            encoder.action_category_counts,
            str(self.controller_method),
            sample_key(rng),
        )
        assert isinstance(self.algorithm, Ppo)
        return AgentState(
            selection, encoder, self.algorithm.init_with_policy(network, encoder.size, rng)
        )


def _check_mask_support(config: TrainConfig, *, uses_world_model: bool) -> None:
    """Raise `UsageError` unless the features end with the action mask, as `Categorical` needs."""
    if uses_world_model or config.state == "endogenous" or config.motion or config.ppo.channels:
        raise UsageError(
            "Action masks require --state all, or --state auto without images, and neither motion "
            f"nor ppo.channels; got --state {config.state}, motion={config.motion} and "
            f"ppo.channels={config.ppo.channels}. To ignore the masks, pass --no-action-masks."
        )


def _select_network_factory(
    config: TrainConfig, observations: ObservationLayout, *, uses_motion: bool
) -> NetworkFactory:
    """Return a convolutional factory for a grid or for exactly one whole image, else an MLP's."""
    hidden_sizes = config.algorithm_config.hidden
    if config.ppo.channels:
        if config.state != "all" or config.drop or config.algo != "ppo":
            raise UsageError(
                "ppo.channels convolves the whole grid, so it needs --state all, --algo ppo and "
                f"no --drop; got --state {config.state}, --algo {config.algo} and "
                f"drop={config.drop}."
            )
        return ConvFactory.from_layout(observations, config.ppo.channels, hidden_sizes)
    is_kept = ~observations.get_signal_mask(config.drop)
    if config.state == "all":
        for preprocessor, span in observations.images:
            if is_kept[span].all() and is_kept.sum() == span.stop - span.start:
                height, width, channels = preprocessor.output_shape
                # The temporal features append the frame difference, as further channels.
                shape = height, width, 2 * channels if uses_motion else channels
                return ConvFactory(shape, CONV_CHANNELS, hidden_sizes, PATCH_SIZES)
    return MlpFactory(hidden_sizes, relu=ALGORITHMS[config.algo].relu)


def _build_algorithm(
    config: TrainConfig, actions: ActionLayout, network_factory: NetworkFactory, is_masked: bool
) -> Algorithm:
    check_action_space(config.algo, actions)
    spec = ALGORITHMS[config.algo]
    options = {name: getattr(config, name) for name in spec.extra_settings}
    build, distribution = spec.load_builder(), create_distribution(actions, is_masked=is_masked)
    return build(config.algorithm_config, distribution, network_factory, **options)
