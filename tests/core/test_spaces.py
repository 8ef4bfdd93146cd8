import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.observations import ObservationLayout

NESTED_SPACE = spaces.Dict(
    [
        ("zeta", spaces.Box(-1, 1, (2,))),
        (
            "arm",
            spaces.Dict([("mode", spaces.Discrete(3, start=5)), ("on", spaces.MultiBinary(1))]),
        ),
        ("pair", spaces.Tuple([spaces.Box(0, 1, ()), spaces.MultiDiscrete([2, 4])])),
    ]
)
OBSERVATION = {"arm": {"on": [1], "mode": 7}, "pair": (0.5, [1, 3]), "zeta": [0.25, -0.75]}


def test_flatten_is_independent_of_dict_key_order():
    layout = ObservationLayout.from_space(NESTED_SPACE)
    assert dict(zip(layout.names, layout.flatten(OBSERVATION, ()), strict=True)) == {
        "zeta[0]": 0.25,
        "zeta[1]": -0.75,
        "arm.mode": 7,
        "arm.on": 1,
        "pair[0]": 0.5,
        "pair[1][0]": 1,
        "pair[1][1]": 3,
    }


def test_signal_mask_expands_keys_and_suggests_closest_name():
    layout = ObservationLayout.from_space(NESTED_SPACE)
    assert (
        layout.get_signal_mask(["arm", "zeta[1]"]).tolist()
        == [False, True, True, True] + [False] * 3
    )
    with pytest.raises(UsageError, match=r"Did you mean 'arm\.mode'"):
        layout.get_signal_mask(["arm.mdoe"])


def test_subtracts_origin_before_float32_cast():
    layout = ObservationLayout.from_space(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    rows = layout.with_origin(np.array([1e9])).to_rows(np.array([[1e9 + 1e-3]]))
    assert rows[0, 0] == pytest.approx(1e-3, rel=1e-3)


def test_uint8_vector_is_not_an_image():
    assert not ObservationLayout.from_space(spaces.Box(0, 255, (128,), np.uint8)).has_image
    assert ObservationLayout.from_space(spaces.Box(0, 255, (48, 48), np.uint8)).has_image


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (OBSERVATION | {"zeta": [1, 2, 3]}, r"zeta has shape \(3,\)"),
        ({"zeta": [1, 2]}, r"no array arm\.mode"),
    ],
)
def test_reports_missing_or_misshapen_leaf(obs, message):
    with pytest.raises(UsageError, match=message):
        ObservationLayout.from_space(NESTED_SPACE).get_batch_shape(obs)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 100, (2,)),
        spaces.Box(-np.inf, np.inf, (2,)),
        spaces.Box(np.float32([0.1, 3]), np.float32([np.inf, 3])),
        spaces.Box(-3, 3, (2, 1), np.int64),
    ],
)
@given(values=st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=2))
def test_maps_any_policy_output_to_finite_action_in_bounds(space, values):
    action = ActionLayout.from_space(space).to_env(np.array(values))
    assert space.contains(action)
    assert np.isfinite(action).all()


def test_offsets_discrete_actions_by_space_start():
    layout = ActionLayout.from_space(spaces.Discrete(3, start=-1))
    assert layout.to_env(np.array([[0], [1], [2]])).tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("space", "message"),
    [(spaces.Box(2, 2, (1,)), "only one action"), (spaces.Text(3), "TransformAction")],
)
def test_rejects_unsupported_action_space(space, message):
    with pytest.raises(UsageError, match=message):
        ActionLayout.from_space(space)
