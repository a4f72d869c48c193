"""The Triton kernels. Offsets are 64-bit, sums are in `WIDE`, and no result depends on the order of programs."""

import triton
import triton.language as tl


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["time", "last_id"])
def pair_boundaries(
    ids: tl.tensor,
    token_mask: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    before: tl.tensor,
    paired: tl.tensor,
    time: tl.tensor,
    last_id: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    """For each boundary of one contiguous row, write the time of the boundary before it in its document, or -1."""
    row = tl.program_id(0).to(tl.int64) * time
    carried = tl.zeros((), tl.int32)
    start = tl.zeros((), tl.int32)
    while start < time:
        now = start + tl.arange(0, TOKENS)
        ends, later, _ = _kind(ids, token_mask, position, table, row + now, now < time, last_id)
        ended, _, began = _kind(ids, token_mask, position, table, row + now - 1, (now > 0) & (now < time), last_id)
        # The latest mark before a place is odd if it is a boundary, and even if it is the start of a document.
        marks = tl.where(ended | began, 2 * (now - 1) + ended.to(tl.int32), 0)
        latest = tl.maximum(tl.associative_scan(marks, 0, _larger), carried)
        found = ends & later & (latest % 2 == 1)
        tl.store(before + row + now, tl.where(found, latest // 2, -1), now < time)
        tl.store(paired + row + now, found, now < time)
        carried = tl.max(latest)
        start += TOKENS


@triton.jit
def _kind(
    ids: tl.tensor,
    token_mask: tl.tensor,
    position: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    inside: tl.tensor,
    last_id: tl.tensor,
) -> tl.tensor:
    """Return whether each place is a real token that ends a segment, is not its document's first, and is its first."""
    real = tl.load(token_mask + places, inside, other=0) != 0
    index = tl.minimum(tl.maximum(tl.load(ids + places, inside, other=0), 0), last_id)
    later = tl.load(position + places, inside, other=0) != 0
    return real & (tl.load(table + index) != 0), real & later, real & ~later


@triton.jit(do_not_specialize=["tokens", "time"])
def measure_states(
    states: tl.tensor,
    before: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    time: tl.tensor,
    row_stride: tl.tensor,
    time_stride: tl.tensor,
    width_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SEGMENTS: tl.constexpr,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write a few tokens' norm and distance, and with `SEGMENTS` their segment's distance and norm change.

    The token before is in the same tile but for one row, so its second load is served by the cache.
    """
    places = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inside, now = places < tokens, places % time
    row = states + (places // time) * row_stride
    own, neighbour = (row + now * time_stride)[:, None], (row + (now - 1) * time_stride)[:, None]
    norm, distance = tl.zeros((TOKENS, COLUMNS), WIDE), tl.zeros((TOKENS, COLUMNS), WIDE)
    if SEGMENTS:
        then = tl.load(before + places, inside, other=-1).to(tl.int64)
        partner = (row + then * time_stride)[:, None]
        their_norm, across = tl.zeros((TOKENS, COLUMNS), WIDE), tl.zeros((TOKENS, COLUMNS), WIDE)
    for start in range(0, WIDTH, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        held, offsets = inside[:, None] & (columns < WIDTH), columns.to(tl.int64) * width_stride
        values = tl.load(own + offsets, held, other=0.0).to(WIDE)
        change = values - tl.load(neighbour + offsets, held & (now > 0)[:, None], other=0.0).to(WIDE)
        norm += values * values
        distance += change * change
        if SEGMENTS:
            theirs = tl.load(partner + offsets, held & (then >= 0)[:, None], other=0.0).to(WIDE)
            their_norm += theirs * theirs
            across += (values - theirs) * (values - theirs)
    length = tl.sqrt(tl.sum(norm, 1))
    tl.store(out + places, length, inside)
    tl.store(out + places + tokens, tl.sqrt(tl.sum(distance, 1)), inside)
    if SEGMENTS:
        tl.store(out + places + tokens + tokens, tl.sqrt(tl.sum(across, 1)), inside)
        tl.store(out + places + tokens + tokens + tokens, tl.abs(length - tl.sqrt(tl.sum(their_norm, 1))), inside)


@triton.jit(do_not_specialize=["time", "target_row_stride"])
def score_logits(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    log_z: tl.tensor,
    time: tl.tensor,
    row_stride: tl.tensor,
    time_stride: tl.tensor,
    vocab_stride: tl.tensor,
    target_row_stride: tl.tensor,
    target_time_stride: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write one token's loss and log Z, from a running maximum and a running sum of exponentials."""
    place = tl.program_id(0).to(tl.int64)
    row, now = place // time, place % time
    own = logits + row * row_stride + now * time_stride
    largest, total = tl.full((), float("-inf"), WIDE), tl.zeros((), WIDE)
    for start in range(0, VOCAB_SIZE, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        values = tl.load(own + columns.to(tl.int64) * vocab_stride, columns < VOCAB_SIZE, other=0.0).to(WIDE)
        values = tl.where(columns < VOCAB_SIZE, values, float("-inf"))
        grown = tl.maximum(largest, tl.max(values))
        shift = tl.where(grown == float("-inf"), 0.0, grown)  # all logits so far may be masked
        total = total * tl.exp(largest - shift) + tl.sum(tl.exp(values - shift))
        largest = grown
    target = tl.load(targets + row * target_row_stride + now * target_time_stride).to(tl.int64)
    picked = tl.load(own + tl.minimum(tl.maximum(target, 0), VOCAB_SIZE - 1) * vocab_stride).to(WIDE)
    tl.store(losses + place, (largest - picked) + tl.log(total))
    tl.store(log_z + place, largest + tl.log(total))
