"""The paper's comparisons on CarRacing and take cover, as the plan of a sweep."""

from typing import Any

from endorl.adapters.image_perturbations import DEFAULT_KINDS, PERTURBATION_SAMPLERS
from endorl.experiments.config import PixelConfig

# The World Models baseline: the same networks without masks, and the policy reads all latents.
WORLD_MODELS_BASELINE = {"model": {"structured": False}}
IMAGINATION_RATIO = 1
OFF_POLICY_ALGORITHMS = {"carracing": "ddpg", "take-cover": "dqn"}
EVAL_DISTRACTORS = {
    "clean": [],
    "seen distraction": list(DEFAULT_KINDS),
    "unseen distraction": [kind for kind in PERTURBATION_SAMPLERS if kind not in DEFAULT_KINDS],
}


def build_sweep_plan(config: PixelConfig) -> dict[str, Any]:
    """Return the benchmark of `config` as the contents of a sweep file."""
    off_policy = {"algo": OFF_POLICY_ALGORITHMS[config.preset]}
    variants = {
        "ppo": {"algo": "ppo"},
        "ppo-world-models": {"algo": "ppo"} | WORLD_MODELS_BASELINE,
        "ppo-pixels": {"algo": "ppo", "state": "all"},
        "replay": off_policy,
        "replay-imagined": off_policy | {"asr": {"imagined": IMAGINATION_RATIO}},
        "cmaes": {"algo": "cmaes"},
        "cmaes-world-models": {"algo": "cmaes"} | WORLD_MODELS_BASELINE,
    }
    episodes: dict[str, Any] = {"episodes": config.episodes}
    return {
        "envs": [config.env],
        "seeds": list(range(config.seed, config.seed + config.runs)),
        "preset": config.preset,
        "settings": {"steps": config.steps},
        "variants": {name: variants[name] for name in config.variants},
        "tests": {name: episodes | {"distraction": x} for name, x in EVAL_DISTRACTORS.items()},
    }
