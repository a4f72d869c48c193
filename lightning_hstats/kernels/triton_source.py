"""The Triton kernels. Offsets are 64-bit, and sums are in `WIDE`.

No result depends on the order of programs, but for the last bits of a histogram's float64 total.
"""

import triton
import triton.language as tl


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["time", "end_id"])
def lay_out(
    ids: tl.tensor,
    token_mask: tl.tensor,
    restarts: tl.tensor,
    labels: tl.tensor,
    marks_ignored: tl.tensor,
    follows: tl.tensor,
    position: tl.tensor,
    targets: tl.tensor,
    time: tl.tensor,
    end_id: tl.tensor,
    RESTARTS: tl.constexpr,
    ENDS: tl.constexpr,
    LABELS: tl.constexpr,
    IGNORED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write one contiguous row's `follows` and `position`, and with `LABELS` its `targets`."""
    row = tl.program_id(0).to(tl.int64) * time
    counted, began = tl.zeros((), tl.int32), tl.zeros((), tl.int32)  # real tokens so far, and at the document's start
    start = tl.zeros((), tl.int32)
    while start < time:
        now = start + tl.arange(0, TOKENS)
        places, inside = row + now, now < time
        real, restart, goes_on = _links(ids, token_mask, restarts, row, now, time, end_id, RESTARTS, ENDS)
        tl.store(follows + places, goes_on, inside)
        count = counted + tl.cumsum(real.to(tl.int32), 0)
        counted = tl.max(count)
        if RESTARTS or ENDS:
            starts = tl.where(real & (restart | (count == 1)), count, 0)
            latest = tl.maximum(tl.associative_scan(starts, 0, _larger), began)
            began = tl.max(latest)
            tl.store(position + places, count - latest, inside)
        else:
            tl.store(position + places, count - 1, inside)
        if LABELS:
            next_real, _, next_goes_on = _links(ids, token_mask, restarts, row, now + 1, time, end_id, RESTARTS, ENDS)
            label, has_next = tl.load(labels + places, inside, other=0), now + 1 < time
            is_next = has_next & (label == tl.load(ids + places + 1, has_next, other=0))
            kept = real & (~is_next | next_goes_on | ((tl.load(marks_ignored) != 0) & ~next_real))
            if ENDS:
                kept = kept & (tl.load(ids + places, inside, other=0) != end_id)
            tl.store(targets + places, tl.where(kept, label, IGNORED), inside)
        start += TOKENS


@triton.jit
def _links(
    ids: tl.tensor,
    token_mask: tl.tensor,
    restarts: tl.tensor,
    row: tl.tensor,
    now: tl.tensor,
    time: tl.tensor,
    end_id: tl.tensor,
    RESTARTS: tl.constexpr,
    ENDS: tl.constexpr,
) -> tl.tensor:
    """Return whether each place is a real token, is said to start a document, and follows a token of its own."""
    places, inside = row + now, now < time
    real = tl.load(token_mask + places, inside, other=0) != 0
    after_real = tl.load(token_mask + places - 1, inside & (now > 0), other=0) != 0
    restart = now < 0
    if RESTARTS:
        restart = tl.load(restarts + places, inside, other=0) != 0
    if ENDS:
        restart = restart | (after_real & (tl.load(ids + places - 1, after_real, other=0) == end_id))
    return real, restart, real & after_real & ~restart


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


@triton.jit(do_not_specialize=["length", "layer_stride"])
def count_values(
    values: tl.tensor,
    mask: tl.tensor,
    counts: tl.tensor,
    total: tl.tensor,
    largest: tl.tensor,
    length: tl.tensor,
    layer_stride: tl.tensor,
    value_stride: tl.tensor,
    MASKED: tl.constexpr,
    BINS: tl.constexpr,
    PER_DECADE: tl.constexpr,
    LOWEST_DECADE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Add some of one layer's values to its histogram. After the bins come zeros, non-finite and masked values."""
    tiles = tl.cdiv(length, VALUES)
    layer, tile = (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64)
    places = tile * VALUES + tl.arange(0, VALUES)
    inside = places < length
    kept = inside
    if MASKED:
        kept = tl.load(mask + places, inside, other=0) != 0
    value = tl.load(values + layer * layer_stride + places * value_stride, kept, other=0.0)
    is_positive = (value > 0) & (value < float("inf"))
    decades = tl.log2(tl.where(is_positive, value, 1.0)) * 0.30102999566398120
    index = tl.minimum(tl.maximum((decades - LOWEST_DECADE) * PER_DECADE, 0.0), BINS - 1).to(tl.int32)
    column = tl.where(is_positive, index, tl.where(value == 0, BINS, BINS + 1))
    own = counts + layer * (BINS + 3)
    tl.atomic_add(own + column, 1, kept, sem="relaxed")
    tl.atomic_add(own + BINS + 2, tl.sum((inside & ~kept).to(tl.int64)), sem="relaxed")
    positive = tl.where(is_positive, value, 0.0).to(tl.float64)
    tl.atomic_add(total + layer, tl.sum(positive), sem="relaxed")
    tl.atomic_max(largest + layer, tl.max(positive), sem="relaxed")
