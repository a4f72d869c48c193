import numpy as np
import pytest
import torch

from lightning_hstats.functional import paths


def random_states(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(5, 4, 64), (30, 9, 16), (4, 4, 16)], ids=["wide", "tall", "square"])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-15, 0), (1e25, 0), (1, 1000)])
def test_pca_matches_numpys_svd_up_to_sign(shape, scale, offset):
    states = random_states(*shape) * scale + offset
    rows = states.double().numpy().reshape(-1, shape[2])
    _, singular, vt = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    expected = ((rows - rows.mean(0)) @ vt[:6].T).reshape(*shape[:2], 6)
    expected -= expected.mean(1, keepdims=True)

    directions, explained = paths.principal_components(states)
    signs = np.sign((directions.numpy() * vt[:6]).sum(1))
    np.testing.assert_allclose(directions * torch.tensor(signs)[:, None], vt[:6], atol=1e-9)
    np.testing.assert_allclose(explained, singular[:6] ** 2 / (singular**2).sum(), rtol=1e-9)
    np.testing.assert_allclose(paths.project(states, directions).numpy() * signs, expected, atol=1e-8 * scale)


@pytest.mark.parametrize(
    ("shape", "components"), [((1, 3, 32), 2), ((2, 2, 32), 3), ((9, 9, 4), 4), ((1, 1, 32), 0), ((0, 3, 8), 0)]
)
def test_few_points_give_few_components(shape, components):
    states = random_states(*shape)
    directions, explained = paths.principal_components(states)
    assert paths.project(states, paths.align(directions)).shape == (*shape[:2], components)
    assert explained.sum() == pytest.approx(1 if components else 0)


def test_rounding_noise_is_not_a_component():
    on_a_plane = random_states(20, 5, 2) @ random_states(2, 32, seed=1) + 3
    assert len(paths.principal_components(on_a_plane)[0]) == 2
    assert len(paths.principal_components(random_states(32).expand(7, 3, 32))[0]) == 0


def test_the_input_is_left_as_it_was():
    states = random_states(4, 3, 8).double()
    paths.principal_components(states)
    assert torch.equal(states, random_states(4, 3, 8).double())


def test_alignment_undoes_any_flip_of_the_solver():
    before, _ = paths.principal_components(random_states(9, 5, 16))
    after, _ = paths.principal_components(random_states(9, 5, 16) + 0.01 * random_states(9, 5, 16, seed=1))
    flips = torch.tensor([1, -1, -1, 1, -1, 1])[:, None]
    assert torch.equal(paths.align(after * flips), paths.align(after))
    assert ((paths.align(after, before * flips) * before * flips).sum(1) > 0.9).all()
    assert ((paths.align(after, -before[:2])[:2] * -before[:2]).sum(1) > 0.9).all()
    assert ((paths.align(after[:2], -before) * -before[:2]).sum(1) > 0.9).all()


def test_scalars_follow_their_definitions():
    states = random_states(7, 4, 12) + 0.5
    z = states.double().numpy()
    length = np.linalg.norm
    cosines = [a @ b / length(a) / length(b) for i, a in enumerate(z[:, -1]) for b in z[:i, -1]]
    assert paths.last_move(states) == pytest.approx(np.mean([length(p[-1] - p[-2]) / length(p[-1]) for p in z]))
    assert paths.mean_cosine(states) == pytest.approx(np.mean(cosines))
    np.testing.assert_allclose(paths.distance_to_end(states), length(z - z[:, -1:], axis=2))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_broken_token_leaves_the_others_as_they_were(bad):
    healthy = random_states(6, 4, 12)
    states = torch.cat([healthy, random_states(1, 4, 12, seed=1)])
    states[-1, :, 3] = bad
    directions, _ = paths.principal_components(states)
    assert torch.equal(directions, paths.principal_components(healthy)[0])
    torch.testing.assert_close(paths.project(states, directions)[:-1], paths.project(healthy, directions))
    assert paths.project(states, directions)[-1].isnan().all()
    assert paths.distance_to_end(states)[-1].isnan().all()
    assert paths.last_move(states) == paths.last_move(healthy)
    assert paths.mean_cosine(states) == paths.mean_cosine(healthy)


def test_a_broken_point_leaves_the_rest_of_its_path():
    states = random_states(6, 4, 12)
    states[:, 1] = torch.nan
    directions, _ = paths.principal_components(states)
    rest = [0, 2, 3]
    torch.testing.assert_close(paths.project(states, directions)[:, rest], paths.project(states[:, rest], directions))


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_states_without_a_direction_claim_nothing(value):
    states = torch.full((3, 4, 8), value)
    assert paths.principal_components(states)[0].shape == (0, 8)
    assert np.isnan([paths.last_move(states), paths.mean_cosine(states)]).all()
