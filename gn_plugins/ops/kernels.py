"""Triton kernels for relu(GN(x) + residual) and its gradients. launch.py plans and starts them.

A program works on tiles of BC channels by BS positions of one sample, in either layout. Large maps
are split along the positions: each program leaves partial sums per channel, a small kernel merges
them in a fixed order, and a second pass writes the result. No atomics, so results are repeatable.
Groups that fit in one tile are done in one pass.

With RANK above 0 each sample has extents over its last RANK dimensions, whose sizes end in H and W.
Positions outside them are read as zeros, are not counted, and are written as zeros.

Loops are ``while`` loops because Triton's interpreter cannot take ``range`` over an argument.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# Sizes are never specialised on, so a new image size compiles nothing. ALIGN tells the compiler
# what it needs to know for vector loads.
_kernel = triton.jit(
    do_not_specialize=["N", "C", "S", "H", "W", "D", "splits", "span", "group_programs"],
    do_not_specialize_on_alignment=["Gamma", "Beta", "Stats", "Extents"],
)


@triton.jit
def _place(
    program: tensor, C: tensor, S: tensor, splits: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """A program's sample, split and channels, and the addresses of its sample's first tile."""
    blocks = tl.cdiv(C, BC)
    first = program % blocks * BC
    split = program // blocks % splits
    n = (program // blocks // splits).to(tl.int64)
    channel = tl.arange(0, BC)
    position = tl.arange(0, BS)
    # Only the scalar part of an address needs 64 bits.
    if LAST:
        C = C // ALIGN * ALIGN
        origin = n * S * C + first
        step = C.to(tl.int64) * BS
        within = channel[:, None] + position[None, :] * C
    else:
        S = S // ALIGN * ALIGN
        origin = (n * C + first) * S
        step = tl.full([], BS, tl.int64)
        within = channel[:, None] * S + position[None, :]
    return n, split, first + channel, origin, step, within, C, S


@triton.jit
def _limit(Extent: tensor, size: tensor) -> tensor:
    return tl.minimum(tl.maximum(tl.load(Extent), 0), size).to(tl.int32)


@triton.jit
def _extent(
    Extents: tensor, n: tensor, S: tensor, H: tensor, W: tensor,
    RANK: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """Sample n's depth, height and width."""
    depth = S // (H * W)
    height = H
    width = W
    if RANK > 0:
        width = _limit(Extents + n * RANK + RANK - 1, width)
    if RANK > 1:
        height = _limit(Extents + n * RANK + RANK - 2, height)
    if RANK > 2:
        depth = _limit(Extents + n * RANK, depth)
    return depth, height, width


@triton.jit
def _masks(
    c: tensor, tile: tensor, C: tensor, S: tensor, H: tensor, W: tensor, depth: tensor,
    height: tensor, width: tensor,
    BS: constexpr, RANK: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """Masks of a tile: its values in the map, those in the extents, and the latter's positions."""
    position = tile * BS + tl.arange(0, BS)
    counted = position < S
    stored = (c < C)[:, None] & counted[None, :]
    if RANK > 0:
        row = position // W
        counted = counted & (position - row * W < width)
        if RANK == 2:
            counted = counted & (row < height)
        if RANK == 3:
            counted = counted & (row % H < height) & (row // H < depth)
    return stored, (c < C)[:, None] & counted[None, :], counted


@triton.jit
def _of_group(Pairs: tensor, n: tensor, c: tensor, C: tensor, D: tensor) -> tuple[tensor, ...]:
    """Two values per (sample, group), as columns over the channels."""
    at = Pairs + 2 * (n * (C // D) + c // D)
    return tl.load(at, c < C, 0.0)[:, None], tl.load(at + 1, c < C, 0.0)[:, None]


@triton.jit
def _of_channel(Values: tensor, c: tensor, C: tensor) -> tensor:
    return tl.load(Values + c, c < C, 0.0).to(tl.float32)[:, None]


@triton.jit
def _read(Values: tensor, at: tensor, within: tensor, mask: tensor) -> tensor:
    return tl.load(Values + at + within, mask, 0.0).to(tl.float32)


@triton.jit
def _write_output(
    Y: tensor, Residual: tensor, at: tensor, within: tensor, stored: tensor, mask: tensor,
    xhat: tensor, gamma: tensor, beta: tensor,
    ADD: constexpr, RELU: constexpr,
) -> None:  # fmt: skip
    y = tl.fma(xhat, gamma, beta)
    if ADD:
        y += _read(Residual, at, within, mask)
    if RELU:
        y = tl.where(y < 0, 0.0, y)  # tl.maximum would hide a NaN.
    tl.store(Y + at + within, tl.where(mask, y, 0.0), stored)


@triton.jit
def _through_relu(
    DY: tensor, Y: tensor, at: tensor, within: tensor, mask: tensor, xhat: tensor, gamma: tensor,
    beta: tensor,
    ADD: constexpr, RELU: constexpr,
) -> tensor:  # fmt: skip
    """The gradient before the ReLU. Without a residual, x gives the gate, which saves a read."""
    dy = _read(DY, at, within, mask)
    if RELU:
        y = _read(Y, at, within, mask) if ADD else tl.fma(xhat, gamma, beta)
        dy = tl.where(y <= 0, 0.0, dy)
    return dy


@triton.jit
def _store_partials(
    Partials: tensor, row: tensor, c: tensor, C: tensor, first: tensor, second: tensor,
) -> None:  # fmt: skip
    tl.store(Partials + row * 2 * C + c, first, c < C)
    tl.store(Partials + row * 2 * C + C + c, second, c < C)


@triton.jit
def _group_sum(per_channel: tensor, BC: constexpr, GROUP: constexpr) -> tensor:
    sums = tl.sum(tl.reshape(per_channel, [BC // GROUP, GROUP]), 1)
    return tl.reshape(tl.broadcast_to(sums[:, None], [BC // GROUP, GROUP]), [BC])


@_kernel
def partial_moments(
    X: tensor, Partials: tensor, Extents: tensor, N: tensor, C: tensor, S: tensor, H: tensor,
    W: tensor, splits: tensor, span: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    """Each channel's mean and summed squared deviation over one split, by Welford's update.

    The splits' counts follow the partials.
    """
    n, split, c, origin, step, within, C, S = _place(
        tl.program_id(0), C, S, splits, LAST, ALIGN, BC, BS
    )
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    mean = tl.zeros([BC, BS], tl.float32)
    m2 = tl.zeros([BC, BS], tl.float32)
    count = tl.zeros([1, BS], tl.float32)
    tile = split * span
    while tile < tl.minimum((split + 1) * span, tl.cdiv(S, BS)):
        _stored, mask, counted = _masks(c, tile, C, S, H, W, depth, height, width, BS, RANK)
        x = _read(X, origin + tile * step, within, mask)
        count += counted[None, :].to(tl.float32)
        delta = tl.where(mask, x - mean, 0.0)
        mean += delta * (1.0 / tl.maximum(count, 1.0))
        m2 += delta * (x - mean)
        tile += 1
    length = tl.sum(count)
    overall = tl.sum(mean * count, 1) / tl.maximum(length, 1.0)
    apart = mean - overall[:, None]
    _store_partials(
        Partials, n * splits + split, c, C, overall, tl.sum(m2 + apart * apart * count, 1)
    )
    tl.store(Partials + N.to(tl.int64) * splits * 2 * C + n * splits + split, length)


@triton.jit
def _group_entries(
    Partials: tensor, start: tensor, C: tensor, D: tensor, splits: tensor,
    BLOCK: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """BLOCK of the partial pairs that belong to this program's (sample, group)."""
    n = tl.program_id(0) // (C // D)
    group = tl.program_id(0) % (C // D)
    entry = start + tl.arange(0, BLOCK)
    split = entry // D
    c = group * D + entry % D
    mask = entry < splits * D
    at = Partials + (n.to(tl.int64) * splits + split) * 2 * C + c
    return tl.load(at, mask, 0.0), tl.load(at + C, mask, 0.0), split, c, mask


@_kernel
def merge_moments(
    Partials: tensor, Stats: tensor, N: tensor, C: tensor, D: tensor, splits: tensor, eps: tensor,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """The mean and 1/std of one (sample, group), by Chan's formula."""
    Counts = Partials + N.to(tl.int64) * splits * 2 * C + tl.program_id(0) // (C // D) * splits
    total = 0.0
    mean = 0.0
    m2 = 0.0
    start = 0
    while start < splits * D:
        means, m2s, split, _, mask = _group_entries(Partials, start, C, D, splits, BLOCK)
        counts = tl.load(Counts + split, mask, 0.0)
        count = tl.sum(counts)
        own = tl.sum(means * counts) / tl.maximum(count, 1.0)
        share = count / tl.maximum(total + count, 1.0)
        spread = tl.sum(m2s + (means - own) * counts * (means - own))
        m2 += spread + total * share * (own - mean) * (own - mean)
        mean += (own - mean) * share
        total += count
        start += BLOCK
    tl.store(Stats + 2 * tl.program_id(0), mean)
    tl.store(Stats + 2 * tl.program_id(0) + 1, 1.0 / tl.sqrt_rn(m2 / tl.maximum(total, 1.0) + eps))


@_kernel
def normalize(
    X: tensor, Residual: tensor, Gamma: tensor, Beta: tensor, Stats: tensor, Y: tensor,
    Extents: tensor, C: tensor, S: tensor, H: tensor, W: tensor, D: tensor, splits: tensor,
    span: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, ADD: constexpr,
    RELU: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    # Backwards, because the cache still holds what the first pass read last.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    n, split, c, origin, step, within, C, S = _place(program, C, S, splits, LAST, ALIGN, BC, BS)
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    mean, rstd = _of_group(Stats, n, c, C, D)
    gamma = _of_channel(Gamma, c, C)
    beta = _of_channel(Beta, c, C)
    tile = tl.minimum((split + 1) * span, tl.cdiv(S, BS))
    while tile > split * span:
        tile -= 1
        at = origin + tile * step
        stored, mask, _counted = _masks(c, tile, C, S, H, W, depth, height, width, BS, RANK)
        xhat = (_read(X, at, within, mask) - mean) * rstd
        _write_output(Y, Residual, at, within, stored, mask, xhat, gamma, beta, ADD, RELU)


@_kernel
def forward_whole(
    X: tensor, Residual: tensor, Gamma: tensor, Beta: tensor, Stats: tensor, Y: tensor,
    Extents: tensor, C: tensor, S: tensor, H: tensor, W: tensor, eps: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, ADD: constexpr,
    RELU: constexpr, GROUP: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    n, _, c, origin, _, within, C, S = _place(tl.program_id(0), C, S, 1, LAST, ALIGN, BC, BS)
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    stored, mask, _counted = _masks(c, 0, C, S, H, W, depth, height, width, BS, RANK)
    count = tl.maximum(depth * height * width, 1) * GROUP
    x = _read(X, origin, within, mask)
    gamma = _of_channel(Gamma, c, C)
    beta = _of_channel(Beta, c, C)
    mean = _group_sum(tl.sum(x, 1), BC, GROUP) / count
    centred = tl.where(mask, x - mean[:, None], 0.0)
    rstd = 1.0 / tl.sqrt_rn(_group_sum(tl.sum(centred * centred, 1), BC, GROUP) / count + eps)
    at = Stats + 2 * (n * (C // GROUP) + c // GROUP)
    leads = (c < C) & (c % GROUP == 0)
    tl.store(at, mean, leads)
    tl.store(at + 1, rstd, leads)
    xhat = centred * rstd[:, None]
    _write_output(Y, Residual, origin, within, stored, mask, xhat, gamma, beta, ADD, RELU)


@_kernel
def partial_gradients(
    DY: tensor, X: tensor, Y: tensor, Gamma: tensor, Beta: tensor, Stats: tensor, Partials: tensor,
    DResidual: tensor, Extents: tensor, C: tensor, S: tensor, H: tensor, W: tensor, D: tensor,
    splits: tensor, span: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, ADD: constexpr,
    RELU: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    """Each channel's dbeta and dgamma over one split, and the residual's gradient."""
    n, split, c, origin, step, within, C, S = _place(
        tl.program_id(0), C, S, splits, LAST, ALIGN, BC, BS
    )
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    mean, rstd = _of_group(Stats, n, c, C, D)
    gamma = _of_channel(Gamma, c, C)
    beta = _of_channel(Beta, c, C)
    dbeta = tl.zeros([BC, BS], tl.float32)
    dgamma = tl.zeros([BC, BS], tl.float32)
    tile = split * span
    while tile < tl.minimum((split + 1) * span, tl.cdiv(S, BS)):
        at = origin + tile * step
        stored, mask, _counted = _masks(c, tile, C, S, H, W, depth, height, width, BS, RANK)
        xhat = (_read(X, at, within, mask) - mean) * rstd
        dy = _through_relu(DY, Y, at, within, mask, xhat, gamma, beta, ADD, RELU)
        if ADD:
            tl.store(DResidual + at + within, dy, stored)
        dbeta += dy
        dgamma += dy * xhat
        tile += 1
    _store_partials(Partials, n * splits + split, c, C, tl.sum(dbeta, 1), tl.sum(dgamma, 1))


@_kernel
def merge_gradients(
    Partials: tensor, Gamma: tensor, DGamma: tensor, DBeta: tensor, Extents: tensor, N: tensor,
    C: tensor, S: tensor, H: tensor, W: tensor, D: tensor, splits: tensor, group_programs: tensor,
    BLOCK: constexpr, BC: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    """The first programs append two means per (sample, group); the rest sum by channel."""
    program = tl.program_id(0)
    start = 0
    if program < group_programs:
        plain = tl.zeros([BLOCK], tl.float32)
        weighted = tl.zeros([BLOCK], tl.float32)
        while start < splits * D:
            dbetas, dgammas, _, channels, valid = _group_entries(
                Partials, start, C, D, splits, BLOCK
            )
            gamma = tl.load(Gamma + channels, valid, 0.0).to(tl.float32)
            plain += gamma * dbetas
            weighted += gamma * dgammas
            start += BLOCK
        means = Partials + N.to(tl.int64) * splits * 2 * C + 2 * program
        depth, height, width = _extent(Extents, program // (C // D), S, H, W, RANK)
        positions = tl.maximum(depth * height * width, 1)
        tl.store(means, tl.sum(plain) / positions / D)
        tl.store(means + 1, tl.sum(weighted) / positions / D)
    else:
        c = (program - group_programs) * BC + tl.arange(0, BC)
        dbeta = tl.zeros([BLOCK // BC, BC], tl.float32)
        dgamma = tl.zeros([BLOCK // BC, BC], tl.float32)
        while start < N * splits:
            row = (start + tl.arange(0, BLOCK // BC)).to(tl.int64)[:, None]
            at = Partials + row * 2 * C + c[None, :]
            mask = (row < N * splits) & (c < C)[None, :]
            dbeta += tl.load(at, mask, 0.0)
            dgamma += tl.load(at + C, mask, 0.0)
            start += BLOCK // BC
        tl.store(DBeta + c, tl.sum(dbeta, 0), c < C)
        tl.store(DGamma + c, tl.sum(dgamma, 0), c < C)


@_kernel
def input_gradient(
    DY: tensor, X: tensor, Gamma: tensor, Beta: tensor, Stats: tensor, Partials: tensor, DX: tensor,
    Extents: tensor, N: tensor, C: tensor, S: tensor, H: tensor, W: tensor, D: tensor,
    splits: tensor, span: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, RELU: constexpr,
    RANK: constexpr,
) -> None:  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    n, split, c, origin, step, within, C, S = _place(program, C, S, splits, LAST, ALIGN, BC, BS)
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    mean, rstd = _of_group(Stats, n, c, C, D)
    plain, weighted = _of_group(Partials + N.to(tl.int64) * splits * 2 * C, n, c, C, D)
    gamma = _of_channel(Gamma, c, C)
    beta = _of_channel(Beta, c, C)
    tile = tl.minimum((split + 1) * span, tl.cdiv(S, BS))
    while tile > split * span:
        tile -= 1
        at = origin + tile * step
        stored, mask, _counted = _masks(c, tile, C, S, H, W, depth, height, width, BS, RANK)
        xhat = (_read(X, at, within, mask) - mean) * rstd
        dy = _through_relu(DY, DY, at, within, mask, xhat, gamma, beta, False, RELU)
        dx = (dy * gamma - plain - xhat * weighted) * rstd
        tl.store(DX + at + within, tl.where(mask, dx, 0.0), stored)


@_kernel
def backward_whole(
    DY: tensor, X: tensor, Y: tensor, Gamma: tensor, Beta: tensor, Stats: tensor, Partials: tensor,
    DResidual: tensor, DX: tensor, Extents: tensor, C: tensor, S: tensor, H: tensor, W: tensor,
    LAST: constexpr, ALIGN: constexpr, BC: constexpr, BS: constexpr, ADD: constexpr,
    RELU: constexpr, GROUP: constexpr, RANK: constexpr,
) -> None:  # fmt: skip
    n, _, c, origin, _, within, C, S = _place(tl.program_id(0), C, S, 1, LAST, ALIGN, BC, BS)
    depth, height, width = _extent(Extents, n, S, H, W, RANK)
    stored, mask, _counted = _masks(c, 0, C, S, H, W, depth, height, width, BS, RANK)
    count = tl.maximum(depth * height * width, 1) * GROUP
    mean, rstd = _of_group(Stats, n, c, C, GROUP)
    gamma = _of_channel(Gamma, c, C)
    beta = _of_channel(Beta, c, C)
    xhat = (_read(X, origin, within, mask) - mean) * rstd
    dy = _through_relu(DY, Y, origin, within, mask, xhat, gamma, beta, ADD, RELU)
    if ADD:
        tl.store(DResidual + origin + within, dy, stored)
    dbeta = tl.sum(dy, 1)
    dgamma = tl.sum(dy * xhat, 1)
    _store_partials(Partials, n, c, C, dbeta, dgamma)
    scale = tl.reshape(gamma, [BC]) / count
    plain = _group_sum(dbeta * scale, BC, GROUP)
    weighted = _group_sum(dgamma * scale, BC, GROUP)
    dx = (dy * gamma - plain[:, None] - xhat * weighted[:, None]) * rstd
    tl.store(DX + origin + within, tl.where(mask, dx, 0.0), stored)
