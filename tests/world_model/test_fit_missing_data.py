import numpy as np
import polars as pl
import pytest
import synthetic_envs
from dataset_helpers import COLUMN_ROLES, generate_table

import endorl
from endorl.config import FitConfig
from endorl.core.validation import apply_overrides
from endorl.training.world_model_trainer import create_world_model_fitter


def initialize_model(table):
    """Return the linear initialization, which suffices to test how inputs are parsed."""
    config = apply_overrides(FitConfig(), COLUMN_ROLES)
    return create_world_model_fitter(table, config, None, print).init().model


def test_encode_parses_inputs_with_the_schema_of_the_training_table(tmp_path):
    pytest.importorskip("onnxruntime")
    table = generate_table(synthetic_envs.CategoricalSignalEnv, rows=1_000).with_columns(
        light=pl.col("light").replace_strict({0: "red", 1: "amber", 2: "green"}, return_dtype=str),
        a=pl.col("a").round().replace({-1: 0, 0: 2, 1: 3}),
        step=pl.int_range(pl.len()),
    )
    with_nulls = table.with_columns(pl.when(pl.col("step") % 97 > 0).then(pl.col("v", "r")))
    initialize_model(with_nulls).save(tmp_path)
    model, episode = endorl.load(tmp_path), table.head(50)
    signals, actions = episode.drop("e", "a", "r", "step"), episode["a"].to_numpy()
    states = model.encode(signals.to_numpy(), actions)
    assert np.isfinite(states).all()
    reordered = episode[episode.columns[::-1]]
    np.testing.assert_array_equal(model.encode(reordered, reordered), states)
    np.testing.assert_array_equal(
        model.encode(episode.drop("e", "a", "r").to_numpy(), actions), states
    )
    assert not np.allclose(model.encode(signals.with_columns(light=pl.lit("red")), actions), states)
    with pytest.raises(endorl.EndorlError, match="none of its levels: amber, green, red"):
        model.encode(signals.with_columns(light=pl.lit("blue")), actions)
    with pytest.raises(endorl.EndorlError, match="none of the model's choices, 0, 2, 3"):
        model.encode(signals, np.ones(50))
    assert endorl.export(model, tmp_path / "encoder.onnx") < 1e-4


def test_warns_about_closed_loop_data():
    model = initialize_model(
        generate_table(synthetic_envs.ExogenousRewardEnv, 1_000, lambda obs, last, rng: -obs["v"])
    )
    assert "closed loop" in model.notes.warnings[0]
