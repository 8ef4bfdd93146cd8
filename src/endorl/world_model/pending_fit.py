"""The state of a world model fit that a training run has started and not yet finished."""

from typing import Any, NamedTuple

from endorl.core.observations import ObservationLayout
from endorl.core.protocols import Arrays
from endorl.storage.serialization import from_arrays, select_by_prefix, to_arrays
from endorl.world_model.fitting import FitState
from endorl.world_model.vision.image_encoder import create_autoencoder_templates
from endorl.world_model.vision.training import AutoencoderState

ARRAY_PREFIX = "pending_fit"


class PendingFit(NamedTuple):
    """A fit in progress, which trains the autoencoders and then the VAE."""

    metrics: dict[str, float]
    """The metrics of this step so far. They are reported together when the fit ends."""
    autoencoders: dict[int, AutoencoderState]
    """By the start index of their images."""
    fit_state: FitState | None = None
    """None until the autoencoders are trained."""

    def snapshot(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the JSON fields that `restore` reads."""
        arrays, fit_fields = self.fit_state.snapshot() if self.fit_state else ({}, None)
        arrays |= to_arrays("autoencoders", self.autoencoders)
        fields = {"metrics": self.metrics, "images": list(self.autoencoders), "fit": fit_fields}
        return {f"{ARRAY_PREFIX}/{key}": array for key, array in arrays.items()}, fields

    @staticmethod
    def restore(
        arrays: Arrays, fields: dict[str, Any], layout: ObservationLayout, embedding_size: int
    ) -> PendingFit:
        """Rebuild the result of `snapshot`, whose images have `layout` and `embedding_size`."""
        arrays = select_by_prefix(ARRAY_PREFIX, arrays)
        models = create_autoencoder_templates(layout, fields["images"], embedding_size)
        template = {start: AutoencoderState.create(model) for start, model in models.items()}
        autoencoders = from_arrays("autoencoders", template, arrays)
        fit_state = FitState.restore(arrays, fields["fit"]) if fields["fit"] else None
        return PendingFit(fields["metrics"], autoencoders, fit_state)
