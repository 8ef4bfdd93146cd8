import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from probe_envs import ProbeEnv

import endorl
from endorl.adapters.image_perturbations import PERTURBATION_SAMPLERS

IMAGE = np.random.default_rng(0).integers(60, 200, (48, 64, 3), dtype=np.uint8)


class StaticImageEnv(ProbeEnv):
    """Returns the same array object at every step."""

    def __init__(self, image):
        super().__init__(spaces.Box(0, 255, image.shape, np.uint8))
        self.image = image.copy()

    def compute_observation(self):
        return self.image


def collect_frames(image, seed=0, **settings):
    env = endorl.VisuallyDistracted(StaticImageEnv(image), **settings)
    frames = np.array([env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(9))])
    assert np.array_equal(env.unwrapped.image, image)
    return frames


@pytest.mark.parametrize("kind", PERTURBATION_SAMPLERS)
def test_each_kind_is_seeded_and_keeps_the_image_recognizable(kind):
    frames = collect_frames(IMAGE, kinds=kind)
    assert np.array_equal(frames, collect_frames(IMAGE, kinds=kind))
    assert not np.array_equal(frames, collect_frames(IMAGE, seed=1, kinds=kind))
    assert (frames[0] != frames[-1]).any() == (kind != "colours")
    assert 0.25 < np.corrcoef(frames[-1].ravel(), IMAGE.ravel())[0, 1] < 0.9999
    assert (collect_frames(IMAGE, kinds=kind, strength=0) == IMAGE).all()


def test_perturbation_is_independent_of_the_axis_order():
    kinds, grey = list(PERTURBATION_SAMPLERS), IMAGE[..., 0]
    colour_frames, grey_frames = (
        collect_frames(IMAGE, kinds=kinds),
        collect_frames(grey, kinds=kinds),
    )
    assert np.array_equal(
        collect_frames(IMAGE.transpose(2, 0, 1), kinds=kinds), colour_frames.transpose(0, 3, 1, 2)
    )
    assert np.array_equal(collect_frames(np.stack([IMAGE] * 2), kinds=kinds)[:, 1], colour_frames)
    assert np.array_equal(collect_frames(np.stack([grey] * 4), kinds=kinds)[:, 3], grey_frames)
    assert np.array_equal(collect_frames(grey[..., None], kinds=kinds)[..., 0], grey_frames)
    assert np.array_equal(
        collect_frames(np.stack([grey] * 16), kinds=kinds, channels="first")[:, 9], grey_frames
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_non_image_entries_of_a_dict_are_unchanged():
    space = spaces.Dict(
        camera=spaces.Box(0, 255, (32, 32), np.uint8), ram=spaces.Box(0, 255, (128,), np.uint8)
    )
    env = endorl.VisuallyDistracted(ProbeEnv(space))
    check_env(env, skip_render_check=True)
    perturbed, clean = env.reset(seed=0)[0], ProbeEnv(space).reset(seed=0)[0]
    assert [np.array_equal(perturbed[key], clean[key]) for key in space] == [False, True]


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (StaticImageEnv(np.zeros((16, 20, 20), np.uint8)), {}, "channels='first' or 'last'"),
        (StaticImageEnv(IMAGE), {"kinds": ["colors"]}, "Did you mean 'colours'"),
        (StaticImageEnv(IMAGE), {"strength": 2}, "between 0 and 1"),
        (gym.make("CartPole-v1"), {}, "no uint8 image"),
    ],
)
def test_rejects_invalid_arguments(env, settings, message):
    with pytest.raises(endorl.EndorlError, match=message):
        endorl.VisuallyDistracted(env, **settings)
