import json
from dataclasses import FrozenInstanceError, asdict, replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from endorl.algorithms.config import PpoConfig
from endorl.config import TrainConfig, read_settings
from endorl.core.actions import ActionLayout
from endorl.core.errors import UsageError
from endorl.core.image_preprocessing import ImageConfig
from endorl.core.json_conversion import dataclass_from_json, dataclass_to_json
from endorl.core.observations import ObservationLayout
from endorl.core.validation import apply_overrides


def test_nested_override_changes_only_named_fields():
    config = apply_overrides(
        TrainConfig(), {"steps": np.int64(5), "keep": "x", "ppo": {"hidden": [8]}}
    )
    assert (config.steps, config.keep, config.ppo.hidden) == (5, ("x",), (8,))
    assert config.ppo.gamma == TrainConfig().ppo.gamma
    assert apply_overrides(TrainConfig(), config.to_json()) == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": 5}, "Did you mean 'steps'"),
        ({"gamma": 0.9}, "belongs under 'ppo'"),
        ({"steps": 0}, "at least 1"),
        ({"steps": "many"}, "type int"),
        ({"seed": -1}, "between 0"),
        ({"state": "some"}, "one of auto, all"),
        ({"steps": True}, "steps must be at least 1, of type int, not True"),
        (
            {"ppo": {"entropy": float("inf")}},
            "entropy must be at least 0, a finite number, not inf",
        ),
        ({"ppo": {"hidden": [8, 0]}}, r"hidden .* between 1 and 8192, .* not \[8, 0\]"),
        ({"asr": {"horizon": 1}}, "horizon must be between 2 and 10000"),
        ({"ppo": 3}, "ppo must be of type PpoConfig, not 3"),
        ({"significance": 0.6}, "significance must be between 1e-12 and 0.5"),
        ({"ppo": {"gamma": float("nan")}}, "between 0 and 1"),
        ({"state": "all", "signals": "runs/a"}, "Choose one"),
    ],
)
def test_rejects_invalid_setting(settings, message):
    with pytest.raises(UsageError, match=message):
        apply_overrides(TrainConfig(), settings)


def test_converts_numpy_scalars_and_paths_to_builtin_types():
    config = TrainConfig(signals=Path("run"), select=np.False_, min_effect=np.float32(0.5))
    values = [config.signals, config.select, config.min_effect]
    assert (values, list(map(type, values))) == (["run", False, 0.5], [str, bool, float])


def test_constructor_rejects_an_unknown_nested_setting():
    with pytest.raises(UsageError, match="Did you mean 'gamma'"):
        TrainConfig(ppo={"gama": 0.5})


def test_config_is_frozen_and_hashable_and_replace_validates():
    config = PpoConfig(hidden=[np.int64(8)])
    assert {config} == {replace(PpoConfig(), hidden=(8,))}
    with pytest.raises(FrozenInstanceError):
        config.gamma = 0.5
    with pytest.raises(UsageError, match="gamma"):
        replace(config, gamma=2)


def test_stored_json_equals_that_of_asdict_and_round_trips():
    image, mode = spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(3)
    space = spaces.Dict(image=image, pair=spaces.Tuple([mode, spaces.Box(0, 1, (2,), float)]))
    observations = ObservationLayout.from_space(space, ImageConfig(shrink=8))
    assert observations.categorical_signals[1].tolist() == [3]  # Cached, and not to be stored.
    for layout in (observations, ActionLayout.from_space(mode)):
        text = json.dumps(dataclass_to_json(layout))
        assert text == json.dumps(asdict(layout))
        assert repr(dataclass_from_json(type(layout), json.loads(text))) == repr(layout)


def test_rejects_stored_json_with_a_missing_or_mistyped_field():
    fields = dataclass_to_json(ActionLayout.from_space(spaces.Discrete(3)))
    with pytest.raises(ValueError, match="shape"):
        dataclass_from_json(ActionLayout, fields | {"shape": ["x"]})
    del fields["reach"]
    with pytest.raises(ValueError, match="reach"):
        dataclass_from_json(ActionLayout, fields)


def test_settings_file_accepts_utf8_bom_and_crlf_but_not_utf16(tmp_path):
    path = tmp_path / "settings.toml"
    path.write_bytes("steps = 5\r\n[ppo]\r\ngamma = 0.5\r\n".encode("utf-8-sig"))
    assert read_settings(path) == {"steps": 5, "ppo": {"gamma": 0.5}}
    path.write_bytes("steps = 5".encode("utf-16"))
    with pytest.raises(UsageError, match="UTF-8"):
        read_settings(path)
