import equinox as eqx
import jax
import numpy as np
import pytest

from endorl.networks.mlp import MlpFactory, transfer_weights
from endorl.representations.signal_selection import SelectedSignals


def create_custom_network(input_size, output_size, key):
    return eqx.nn.MLP(input_size, output_size, 3, 1, key=key)


@pytest.mark.parametrize("factory", [MlpFactory((3,)), create_custom_network])
@pytest.mark.parametrize("source_indices", [[2, 0], [2, -1, 0], [-1, 2, 0, -1]])
def test_weight_transfer_preserves_network_outputs(factory, source_indices):
    old = factory(3, 2, jax.random.key(0))
    transferred = transfer_weights(
        old, lambda size, _: factory(size, 2, jax.random.key(1)), np.array(source_indices), None
    )
    x = np.array([0.3, 0.0, -0.8])
    np.testing.assert_allclose(transferred(np.append(x, 55.0)[source_indices]), old(x), atol=1e-6)


def test_selection_ignores_dropped_signal_and_one_hot_encodes_category():
    selection = SelectedSignals.from_gains([0, 0, 3], np.array([1, 0, 1]))
    assert selection.features(jax.numpy.array([0.5, np.nan, 2])).tolist() == [0.5, 0, 0, 1]


def test_feature_with_increased_gain_has_no_source_index():
    old = SelectedSignals.from_gains([0, 0, 0, 0], np.array([1, 0.1, 0, 1]))
    new = SelectedSignals.from_gains([0, 0, 0, 0], np.array([0, 1, 1, 1]))
    assert new.get_source_indices(old).tolist() == [-1, -1, 2]
