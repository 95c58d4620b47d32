import numpy as np
import pytest
import torch
from PIL import Image

from nesterov.lab.paths import command as paths
from nesterov.lab.paths.surfaces import BOWL, MOMENTUM, SURFACES


def test_the_command_draws_two_pictures_and_an_animation(command, tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_FRAMES", 3)
    command("paths", "--out", tmp_path / "new")
    frames = {}
    for path in (tmp_path / "new").iterdir():
        with Image.open(path) as image:
            frames[path.name] = image.n_frames
    assert frames == {"paths.png": 1, "paths.gif": 3, "look_ahead.png": 1}


@pytest.mark.parametrize("surface", SURFACES, ids=lambda surface: surface.name)
def test_paths_stay_in_the_picture_and_momentum_ends_nearer_a_minimum_than_sgd(surface):
    low, high = np.transpose([surface.x_range, surface.y_range])
    distances = {}
    for name, build in surface.optimizers().items():
        path = surface.trace(build)
        assert ((low < path) & (path < high)).all(), name
        distances[name] = np.linalg.norm(path[-1] - surface.minima, axis=1).min()
    assert max(distances, key=distances.get) == "SGD"


@pytest.mark.parametrize(("name", "looks_ahead"), [("Momentum", False), ("NAG", True)])
def test_the_diagrams_gradient_arrow_is_the_gradient_where_it_starts(name, looks_ahead):
    before, here, after = torch.tensor(BOWL.trace(BOWL.optimizers()[name]))
    ahead = here + MOMENTUM * (here - before)
    gradient = torch.func.grad(lambda point: BOWL.loss(*point))(ahead if looks_ahead else here)
    torch.testing.assert_close(after - ahead, -BOWL.plain_lr * gradient)
