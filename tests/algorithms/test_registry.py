"""The algorithm registry, and its consistency with `TrainConfig`."""

import subprocess
import sys

import pytest

from endorl.algorithms.registry import ALGORITHMS
from endorl.config import TrainConfig


def test_a_registry_entry_alone_adds_a_choice_and_a_group_of_settings():
    program = """
from endorl.algorithms.registry import ALGORITHMS
ALGORITHMS["other"] = ALGORITHMS["dqn"]
from endorl.cli.parsing import parse_arguments
command = parse_arguments("train CartPole-v1 --out x --algo other --other.updates 7".split())
assert command.settings.algorithm_config.updates == 7
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(("name", "spec"), ALGORITHMS.items())
def test_registered_algorithm_has_a_config_field_and_a_builder(name, spec):
    config = TrainConfig(algo=name)
    assert type(config.algorithm_config) is spec.config_class
    assert all(hasattr(config, setting) for setting in spec.extra_settings)
    assert callable(spec.load_builder())


def test_registry_and_config_do_not_import_jax():
    program = (
        "import sys, endorl.algorithms.registry, endorl.config; assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
