"""The learner of `--state all` and of `--signals`, whose selection is fixed."""

from endorl.training.representation_learners.base import RepresentationLearner


class AllSignalsLearner(RepresentationLearner):
    """Gives the policy every signal that the user has not dropped, from the first step on."""

    needs_exploration = False
