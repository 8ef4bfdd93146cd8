import jax
import numpy as np
from image_envs import DotLaneEnv

import endorl
from endorl.core.image_preprocessing import ImageConfig
from endorl.core.observations import ObservationLayout
from endorl.world_model.vision.training import AutoencoderTrainer

CONFIG = ImageConfig(shrink=2, code=8, updates=600, denoise=0.5)
((PREPROCESSOR, _),) = ObservationLayout.from_space(DotLaneEnv.observation_space, CONFIG).images


def render_frames(env, count):
    return PREPROCESSOR(np.array([env.reset(seed=x)[0]["screen"] for x in range(count)])).astype(
        np.uint8
    )


def test_reconstructs_a_one_pixel_object_despite_visual_distractors():
    clean = render_frames(DotLaneEnv(), 1_600)
    autoencoder = AutoencoderTrainer(
        clean.__getitem__, len(clean), PREPROCESSOR, CONFIG, np.random.default_rng(0)
    ).train_model()
    reconstruct = jax.jit(jax.vmap(lambda frame: autoencoder.decode(autoencoder.encode(frame))))

    def locate_object(frames):
        return np.array(frames)[..., 0].reshape(len(frames), -1).argmax(axis=1)

    assert (locate_object(reconstruct(clean[:200])) == locate_object(clean[:200])).all()
    distracted = render_frames(endorl.VisuallyDistracted(DotLaneEnv()), 200)
    assert np.mean(locate_object(reconstruct(distracted)) == locate_object(clean[:200])) > 0.9
    errors = [
        np.abs(np.float32(x) - clean[:200]).mean() for x in (reconstruct(distracted), distracted)
    ]
    assert errors[0] < errors[1] / 3
    out_of_distribution = render_frames(
        endorl.VisuallyDistracted(DotLaneEnv(), ["border", "bars", "noise"]), 200
    )
    assert (
        np.mean(locate_object(reconstruct(out_of_distribution)) == locate_object(clean[:200])) > 0.9
    )
