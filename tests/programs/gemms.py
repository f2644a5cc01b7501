"""Loops of one to four dots that contract over the stream, and the epilogues that follow them."""

from programs import masks
from programs.streams import Stream


def write_gemm(draft):
    # Hopper keeps a dot in flight across iterations only in the plainest loops.
    draft.oddness *= not (draft.is_hopper and draft.chance(0.3))
    if draft.is_hopper:
        m, n, k = draft.pick(48, 64, 64, 128, 128, 192), draft.pick(16, 32, 64, 80, 128), draft.pick(32, 48, 64, 64)
    else:
        # hipcc's time goes to CK's templates, once for each layout, so equal extents are cheaper.
        m, k = draft.pick(16, 32, 32, 48, 64), draft.pick(16, 32, 32, 64)
        n = draft.usually(m, 16, 24, 32, 64)
    stream, dots = Stream(draft, k), draft.usually(1, 2, 2, 3, 4)
    sums = [draft.bind("acc", f"zeros([{m}, {n}])") for _ in range(min(dots, draft.pick(1, 2)))]
    with stream.loop(), stream.sometimes(0.15):
        for number in range(dots):
            if number == 0 or draft.chance(0.3):
                left = stream.operand("a", m, is_left=True)
            right = stream.operand("b", n)
            with stream.sometimes(0.2):
                accumulate(stream, sums[number % len(sums)], (m, n), f"{left}.T", right)
    draft.can_ping_pong = not draft.is_hopper
    results = [f"{total} * {(2 * k) ** -0.5:.3f}" for total in sums]
    epilogue(draft, results[0] if len(sums) == 1 else f"tanh({results[0]}) * ({results[1]})", (m, n), steps=4)


def accumulate(stream, total, shape, left, right):
    draft, product = stream.draft, f"dot({left}, {right})"
    update = draft.usually(
        lambda: f"{total} + {product}",
        lambda: f"dot({left}, {right}, {total})",
        lambda: f"dot({right}.T, {left}.T).T + {total}",
        lambda: f"{total} * 0.75 + {product}",
        lambda: f"{total} + {product} * {stream.scale(shape)}",
        lambda: f"{total} * {stream.scale(shape)} + {product}",
    )()
    draft.emit(f"{total} = {update}")


def epilogue(draft, tile, shape, steps):
    """Stores an f32 tile after up to so many steps of work."""
    m, n = shape

    def loaded(*extents):
        spans = ", ".join(f"0:{extent}" for extent in extents)
        return f"f32({draft.tensor('e', draft.values(extents, draft.other), draft.other)}[{spans}])"

    def projected(x):
        weights = draft.tensor("w", draft.values((n, n), draft.operand), draft.operand)
        return f"dot({draft.narrowed(x)}, {weights}[0:{n}, 0:{n}]) * {n**-0.5:.3f}"

    def seen():
        return masks.condition(draft, f"arange({m})[:, None]", f"arange({n})[None, :]", n)

    forms = [
        lambda x: f"{x} + {loaded(n)}[None, :]",
        lambda x: f"{x} * {loaded(m)}[:, None]",
        lambda x: f"{x} + {loaded(m, n)}",
        lambda x: f"{x} * sigmoid({x})",
        lambda x: f"0.5 * {x} * (1.0 + tanh(0.8 * {x} + 0.036 * {x} ** 3))",
        lambda x: f"clip({x}, -0.5, 2.0)",
        lambda x: f"{x} * rsqrt(sum({x} * {x}, 1) / {n} + 0.1)[:, None]",
        lambda x: f"exp({x} * 0.5 - max({x} * 0.5, 1)[:, None])",
        lambda x: f"{x} - max({x}, 0)[None, :]",
        lambda x: masks.zeroed(draft, x, seen),
        projected,
    ]
    tile = draft.bind("out", tile)
    for _ in range(draft.random.randint(0, steps)):
        tile = draft.bind("out", draft.pick(*forms)(tile))
    if draft.oddly(0.15):
        draft.store(f"sum({tile}, 0) * {m**-0.5:.3f}", (n,))
    draft.store(*((f"{tile}.T", (n, m)) if draft.chance(0.15) else (tile, shape)))
