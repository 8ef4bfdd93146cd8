"""The learner of `--state log`, which fine-tunes an agent that was trained on a log."""

from typing import Any

from endorl.builder import AnyEncoder
from endorl.core.protocols import Arrays
from endorl.representations.history_features import HistoryEncoder
from endorl.training.representation_learners.base import RepresentationLearner


class LogHistoryLearner(RepresentationLearner):
    """Keeps the signals and the memory that the log gave the agent."""

    needs_exploration = False

    def restore(self, arrays: Arrays, fields: dict[str, Any]) -> tuple[Any, AnyEncoder]:
        """Return no state, and the template of the stored encoder."""
        return None, HistoryEncoder.create_template(arrays, "learner/encoder")
