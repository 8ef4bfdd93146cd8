import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from independence_oracle import find_dependent_states
from scipy.linalg import subspace_angles
from scipy.stats import ortho_group

from endorl.envs.structured import StructuredConfig, StructuredSystem
from endorl.maths.graph import StructuralMatrices
from endorl.world_model.subspace.closure import (
    JacobianStatistics,
    find_closed_axes,
    find_closed_subspace,
)

SEEDS = st.integers(0, 2**31)


def sample_sparse_system(seed, size=7):
    rng = np.random.default_rng(seed)

    def sample_sparse(*shape, density):
        return (
            (rng.random(shape) < density) * rng.choice([-1, 1], shape) * rng.uniform(0.5, 1, shape)
        )

    dynamics = sample_sparse(size, size, density=0.2)
    dynamics *= 0.9 / max(1, abs(np.linalg.eigvals(dynamics)).max())
    return dynamics, sample_sparse(2, size, density=0.3), sample_sparse(size, density=0.25)


@given(SEEDS)
def test_graph_criterion_agrees_with_conditional_independence(seed):
    dynamics, control, reward = system = sample_sparse_system(seed)
    closure = StructuralMatrices(
        dynamics != 0, control != 0, reward != 0, None, None
    ).find_sufficient_states()
    assert find_dependent_states(*system, given=closure).tolist() == closure.tolist()
    assert find_dependent_states(*system, given=np.ones(7, bool)).tolist() == closure.tolist()


def test_child_of_an_asr_is_independent_of_the_return_only_given_the_previous_asrs():
    system = np.array([[0.8, 0.5], [0, 0]]), np.zeros((1, 2)), np.array([1.0, 0])
    assert find_dependent_states(*system, given=np.array([False, False])).tolist() == [True, True]
    assert find_dependent_states(*system, given=np.array([True, False])).tolist() == [True, False]


def compute_exact_statistics(seed, rotation):
    """Return the exact Jacobians of a structured system whose latent is `state @ rotation`."""
    system = StructuredSystem.from_config(StructuredConfig(system_seed=seed))
    dynamics = system.coupling + np.diag(system.persistence)
    gradients = np.random.default_rng(seed).normal(size=(500, 10)) * system.goal_mask @ rotation
    jacobians = np.tile(rotation.T @ dynamics.T @ rotation, (500, 1, 1))
    return JacobianStatistics(
        [gradients], jacobians, 0.1 * np.eye(10), np.zeros((10, 10)), step_count=10**12
    )


@given(SEEDS)
def test_finds_the_closed_subspace_under_any_rotation(seed):
    rotation = ortho_group.rvs(10, random_state=seed)
    statistics, expected = compute_exact_statistics(seed, rotation), rotation[:4].T
    basis = find_closed_subspace(statistics, 1e-4, lambda *_: True, keep_uncertain=False)
    # Two states with equal decay rates can act as one, so three directions may be enough.
    assert basis.shape[1] in (3, 4)
    assert subspace_angles(basis, expected).max() < 0.1
    for effect in (statistics.target_gradients[0], basis.T @ statistics.jacobians[0]):
        assert np.linalg.norm(effect - effect @ basis @ basis.T) < 0.01 * np.linalg.norm(effect)


@given(SEEDS)
def test_closed_axes_match_the_graph_criterion(seed):
    rotation = ortho_group.rvs(10, random_state=seed)
    selected = find_closed_axes(compute_exact_statistics(seed, rotation), rotation.T, 1e-3)
    assert selected.tolist() == [True] * 4 + [False] * 6


def test_keeps_unconfirmed_directions_only_with_keep_uncertain():
    statistics = compute_exact_statistics(0, np.eye(10))
    sizes = [
        find_closed_subspace(statistics, 1e-3, lambda *_: False, keep_uncertain=x).shape[1]
        for x in (0, 1)
    ]
    assert sizes == [0, 2]
