"""Masks, in the many ways that people spell them."""


def condition(draft, rows, columns, span):
    """Of two index tiles that broadcast together. The columns stay below about `span`."""
    offset = draft.pick(f"kind * {span // 4}", f"{span // 3}", f"kind * {span // 2} - 5", "-2")

    def bound():
        return draft.scalar("end", draft.random.randint(span // 4, span))

    causal = [f"{columns} <= {rows} + {offset}", f"{rows} + {offset} > {columns}", f"{rows} - {columns} >= -({offset})"]
    terms = [
        lambda: draft.pick(*causal),
        lambda: draft.pick(*causal),
        lambda: f"{columns} < {bound()}",
        lambda: f"~({columns} >= {bound()})",
        lambda: f"{columns} > {rows} - {draft.pick(3, 20)}",
        lambda: f"{rows} >= kind * 3",  # hides whole rows
        lambda: f"{columns} // {draft.pick(8, 24)} <= ({rows} + {offset}) // {draft.pick(8, 24)}",
        lambda: f"({rows} - {columns}) % {draft.pick(2, 3, 16)} != 0",
        lambda: f"({rows} ^ {columns}) % 3 != 0",
        lambda: f"2 * {columns} - {rows} < {bound()}",
    ]
    text = f"({draft.pick(*terms)()})"
    for _ in range(draft.pick(0, 0, 1, 1, 2)):
        text = f"({text} {draft.pick('&', '&', '&', '|', 'and')} ({draft.pick(*terms)()}))"
    return text


def filled(draft, tile, seen, fill):
    """The tile with `fill` where it is not seen. `seen()` gives a new condition."""
    return draft.pick(
        lambda: f"where({seen()}, {tile}, {fill})",
        lambda: f"where({seen()}, {tile}, {fill})",
        lambda: f"where(~{seen()}, {fill}, {tile})",
        lambda: f"where({seen()}, where({seen()}, {tile}, {fill}), {fill})",
        lambda: f"where(~{seen()}, {fill}, where({seen()}, {tile}, {fill}))",
        lambda: f"where(({seen()}).T, ({tile}).T, {fill}).T",
    )()


def before_exponential(draft, tile, seen):
    fill = draft.usually("-inf", "-1e30", "-1e4")
    if not draft.oddly(0.45):
        return filled(draft, tile, seen, fill)
    total = draft.pick(f"{tile} + where({seen()}, 0.0, {fill})", f"where(~{seen()}, {fill}, 0.0) + {tile}")
    # A dot may accumulate onto the fill, and then rounds at that size.
    return f"inexact({total})" if fill == "-1e4" else total


def zeroed(draft, tile, seen):
    if draft.chance(0.5):
        return filled(draft, tile, seen, "0.0")
    return f"{tile} * {draft.pick('f32({})', 'where({}, 1.0, 0.0)').format(seen())}"
