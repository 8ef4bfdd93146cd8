"""Ablate signal selection and reward subtraction on the distracted Pendulum, with GAE and DAE."""

from harness import (
    format_column,
    get_signal_roles,
    parse_seeds,
    print_header,
    print_row,
    run_grid,
    run_training_trial,
)
from tasks import build_distracted_case

BASE_CASE = build_distracted_case("Pendulum")
ROLES = get_signal_roles(BASE_CASE["env"])
DISTRACTORS = [f"obs[{index}]" for index, role in enumerate(ROLES) if role != "plant"]

VARIANTS = {
    "all signals": {"state": "all"},
    "selection only": {"subtract": False},
    "subtraction only": {"select": False},
    "both (the default)": {},
    "given the true signals": {"state": "all", "drop": DISTRACTORS},
    "given the true signals and reward": {"env": "Pendulum-v1", "state": "all"},
}
ESTIMATORS = {"GAE": {}, "DAE": {"advantage": "dae"}}

if __name__ == "__main__":
    cases = {
        (variant, estimator): BASE_CASE | variant_settings | estimator_settings
        for variant, variant_settings in VARIANTS.items()
        for estimator, estimator_settings in ESTIMATORS.items()
    }
    print_header("agent", "estimator", "steps to -250", "final return")
    for names, results in run_grid(run_training_trial, cases, parse_seeds()):
        print_row(*names, *(format_column(results, x) for x in ("steps_to_target", "final_return")))
