"""Each path against NumPy. Without a GPU, Triton's kernels run in its interpreter."""

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from lightning_hstats.functional import histogram
from lightning_hstats.functional.layout import NextTokens, Rows
from lightning_hstats.kernels.choice import Kernels, PassMeter
from lightning_hstats.kernels.pairs import Boundaries, boundary_table

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
VIEWS = {
    "contiguous": lambda t: t,
    "time first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "width first": lambda t: t.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "a slice": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.fixture(params=["host", "accelerator", "triton"])
def kernels(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("HSTATS_KERNELS", "triton" if request.param == "triton" else "torch")
    if request.param != "host":
        monkeypatch.setattr("lightning_hstats.functional.devices.HOST", None)
    made = Kernels()
    made.device = torch.device("cpu") if request.param == "host" else DEVICE
    made.rounds_differences = request.param == "accelerator"
    yield made
    assert made.name == ("triton" if request.param == "triton" else "torch")


def random_layout(rows, time, seed=0, ids=4):
    """Holes in the mask and several documents in a row. Ids 0 and 1 end a segment."""
    random = np.random.default_rng(seed)
    mask, position = random.random((rows, time)) > 0.15, np.zeros((rows, time), int)
    for row in range(rows):
        count = 0
        for place in np.flatnonzero(mask[row]):
            position[row, place] = count = 0 if random.random() < 3 / time else count
            count += 1
    return random.integers(ids, size=(rows, time)), mask, position


def segment_pairs(ids, mask, position):
    pairs = []
    for row in range(len(ids)):
        last = None
        for place in np.flatnonzero(mask[row]):
            last = None if position[row, place] == 0 else last
            if ids[row, place] < 2:
                pairs += [(row, last, place)] * (last is not None)
                last = place
    return np.array(pairs, int).reshape(-1, 3).T


def check_states(kernels, states, layout):
    tensors = (torch.from_numpy(each).to(kernels.device) for each in layout)
    meter = PassMeter(kernels, Boundaries(*tensors, boundary_table([0, 1], kernels.device)))
    for _ in range(2):
        meter.add(states.to(kernels.device))
    norms, distances, (across, changes, paired) = meter.result()
    exact = states.cpu().double().numpy()
    lengths, (row, before, after) = np.linalg.norm(exact, axis=-1), segment_pairs(*layout)
    rtol = 1e-12 if states.dtype == torch.float64 else 2e-6
    of_differences = 2**-8 if kernels.rounds_differences and states.dtype == torch.bfloat16 else rtol
    np.testing.assert_allclose(norms[1].cpu(), lengths, rtol)
    np.testing.assert_allclose(
        distances[1, :, 1:].cpu(), np.linalg.norm(np.diff(exact, axis=1), axis=-1), of_differences
    )
    expected = np.linalg.norm(exact[row, after] - exact[row, before], axis=-1)
    np.testing.assert_allclose(across[1, paired].cpu(), expected, of_differences)
    atol = 2 * rtol * lengths[np.isfinite(lengths)].max()
    np.testing.assert_allclose(changes[1, paired].cpu(), abs(lengths[row, after] - lengths[row, before]), atol=atol)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "view"), list(zip(TYPES, VIEWS, strict=True)))
def test_states_of_any_type_and_layout(kernels, dtype, view):
    check_states(kernels, VIEWS[view]((normal(3, 11, 300) * 5000).to(dtype)), random_layout(3, 11))


@pytest.mark.parametrize(("rows", "time", "width"), [(1, 1, 1), (5, 1, 3), (1, 2, 513), (2, 9, 256)])
@pytest.mark.slow
def test_states_of_any_shape(kernels, rows, time, width):
    check_states(kernels, normal(rows, time, width).float(), random_layout(rows, time, seed=time))


def test_a_segment_may_span_a_kernels_tiles(kernels, monkeypatch):
    if kernels._forced == "triton":
        monkeypatch.setattr("lightning_hstats.kernels.triton_path._ROW_TOKENS", 4)
    check_states(kernels, normal(2, 41, 4).float(), random_layout(2, 41, ids=12))


def test_nan_and_infinity_stay_with_their_tokens(kernels):
    states = normal(2, 12, 20).float()
    states[0, 0, 3], states[0, 5, 0], states[1, 7, 19] = torch.nan, torch.inf, -torch.inf
    check_states(kernels, states, random_layout(2, 12, ids=3))


def check_logits(kernels, logits, targets):
    losses, log_z = (each.cpu() for each in kernels.token_losses(*(t.to(kernels.device) for t in (logits, targets))))
    exact, counted = logits.cpu().double().numpy(), targets.numpy() >= 0
    expected = logsumexp(exact, axis=-1)
    expected_losses = expected - np.take_along_axis(exact, targets.clamp_min(0).numpy()[..., None], -1)[..., 0]
    finite = np.isfinite(expected_losses)
    np.testing.assert_array_equal(losses.isfinite(), finite)
    np.testing.assert_allclose(log_z[finite], expected[finite], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(losses[finite & counted], expected_losses[finite & counted], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("dtype", "view"), list(zip(TYPES, VIEWS, strict=True)))
@pytest.mark.slow
def test_logits_of_any_type_and_layout(kernels, dtype, view):
    targets = torch.tensor([[0, 8199, -100, 7], [4096, 4095, 1, 7]])[:, :3]
    check_logits(kernels, VIEWS[view]((normal(2, 3, 8200) * 30).to(dtype)), targets)


def test_masked_and_broken_logits(kernels):
    logits = normal(1, 6, 5000).float()
    logits[0, 0, :4500] = logits[0, 1] = logits[0, 2, 4999] = -torch.inf
    logits[0, 3, 17], logits[0, 4, 4500] = torch.nan, torch.inf
    check_logits(kernels, logits, torch.full((1, 6), 4999))


def laid_out(ids, mask, restarts, end_id, labels, marks_ignored):
    follows, position, targets = np.zeros_like(mask), np.zeros_like(ids), np.full_like(ids, -100)
    for row, place in np.argwhere(mask):
        earlier = np.flatnonzero(mask[row, :place])
        is_adjacent = place > 0 and mask[row, place - 1]
        starts = not len(earlier) or restarts[row, place] or (is_adjacent and ids[row, place - 1] == end_id)
        follows[row, place] = is_adjacent and not starts
        position[row, place] = 0 if starts else position[row, earlier[-1]] + 1
    for row, place in np.argwhere(mask & (ids != end_id)):
        is_next = place + 1 < ids.shape[1] and labels[row, place] == ids[row, place + 1]
        if not is_next or follows[row, place + 1] or (marks_ignored and not mask[row, place + 1]):
            targets[row, place] = labels[row, place]
    return follows, position, targets


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("end_id", "marks_ignored"), [(None, False), (None, True), (0, False), (np.int64(3), True)])
@pytest.mark.slow
def test_the_layout_of_padded_and_packed_rows(kernels, monkeypatch, is_packed, end_id, marks_ignored):
    if kernels._forced == "triton":
        monkeypatch.setattr("lightning_hstats.kernels.triton_path._ROW_TOKENS", 8)
    kernels.fuses(torch.zeros(1, device=kernels.device))
    for rows, time in [(3, 29), (2, 1), (1, 8)]:
        random, (ids, mask, _) = np.random.default_rng(time), random_layout(rows, time, seed=time, ids=7)
        restarts = (random.random(ids.shape) < 0.15) & is_packed
        labels = np.where(random.random(ids.shape) < 0.8, np.roll(ids, -1, 1), random.choice([-100, 2], ids.shape))
        tensors = [torch.from_numpy(each.T.copy()).T.to(kernels.device) for each in (ids, mask, restarts, labels)]
        given = Rows(*tensors[:2], tensors[2] if is_packed else None, end_id)
        found = kernels.lay_out(given, NextTokens(tensors[3], torch.tensor(marks_ignored, device=kernels.device)))
        follows, position, targets = laid_out(ids, mask, restarts, end_id, labels, marks_ignored)
        np.testing.assert_array_equal(found[0].cpu(), follows)
        np.testing.assert_array_equal(found[1].cpu().numpy()[mask], position[mask])
        np.testing.assert_array_equal(found[2].cpu(), targets)
        unlabelled = kernels.lay_out(given, None)
        assert unlabelled[2] is None
        torch.testing.assert_close(unlabelled[:2], found[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_masked", [False, True])
def test_counting_values(kernels, dtype, is_masked):
    random, device = np.random.default_rng(0), kernels.device
    bins = random.integers(-200, histogram.BINS + 200, (2, 1500))
    values = torch.from_numpy(10 ** ((bins + random.uniform(0.1, 0.9, bins.shape)) / 128 - 12)).to(dtype)
    special = {histogram.ZERO: [0.0, -0.0], histogram.NON_FINITE: [np.nan, np.inf, -np.inf]}
    values[:, :5] = torch.tensor([value for each in special.values() for value in each])
    columns = bins.clip(0, histogram.BINS - 1)
    columns[:, :5] = [column for column, each in special.items() for _ in each]
    mask = (random.random(1500) < 0.7) | (not is_masked)
    total = torch.zeros(2, dtype=torch.float64, device=device)
    tally = histogram.Tally(total.new_zeros(2, histogram.COLUMNS, dtype=torch.long), total, total.clone())
    kernels.fuses(total)
    for each in (values, values.T.contiguous().T):
        kernels.count(each.to(device), torch.from_numpy(mask).to(device) if is_masked else None, tally)
    counts = [np.bincount(row, minlength=histogram.COLUMNS) for row in np.where(mask, columns, histogram.IGNORED)]
    np.testing.assert_array_equal(tally.counts.cpu(), 2 * np.array(counts))
    finite = values.double().numpy()[:, 5:][:, mask[5:]]
    np.testing.assert_allclose(tally.total.cpu(), 2 * finite.sum(1), 1e-12)
    np.testing.assert_array_equal(tally.largest.cpu(), finite.max(1))


def test_an_empty_batch(kernels):
    nothing = torch.zeros(0, 5, dtype=torch.long, device=kernels.device)
    meter = PassMeter(kernels, Boundaries(nothing, nothing.bool(), nothing, boundary_table([0], kernels.device)))
    meter.add(states := torch.zeros(0, 5, 8, device=kernels.device))
    assert meter.result().norms.shape == (1, 0, 5)
    assert kernels.token_losses(states, nothing)[0].shape == (0, 5)
    assert kernels.lay_out(Rows(nothing, nothing.bool()), None)[1].shape == (0, 5)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["triton"], indirect=True)
def test_offsets_past_two_to_the_31(kernels):
    """The memory between the rows is never touched."""
    values = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device=DEVICE).as_strided((1, 3, 40), (0, 2**30 + 64, 1))
    values.copy_(normal(1, 3, 40))
    check_states(kernels, values, (np.array([[0, 3, 1]]), np.ones((1, 3), bool), np.arange(3)[None]))
    check_logits(kernels, values, torch.tensor([[0, 5, 39]]))
