"""Random schedule lines, which the draft's target nearly always accepts."""


def place_operand(draft, name, is_left, is_loaded=True):
    """A tile that a dot takes. If it is not loaded as it stands, it is computed from loads."""
    if draft.chance(0.5):
        return
    if draft.oddly(0.35) and (is_left or not draft.is_hopper):
        options = ["registers", *_stages(draft, 1, 2)]
    else:
        options = ["shared", *["async"] * (not draft.oddly(0.5))]
        if is_loaded and draft.oddly(0.25):
            options += [f"slices {draft.pick(2, 2, 4)}", f"stages {draft.pick(1, 2)}"]
        else:
            options += _stages(draft, 1, 2, 2, 3, 3, 3, 4, 4)
        if draft.arch in ("gfx950", "sm_90") and not draft.is_fp8 and draft.chance(0.1):
            options.append("transposed")
    _place(draft, name, options)


def place_load(draft, name):
    """A tile that arithmetic takes."""
    if draft.chance(0.35):
        _place(draft, name, [draft.pick("registers", "shared", "shared, async"), *_stages(draft, 1, 2, 3)])


def place_product(draft, name):
    """A dot's result that depends on no earlier iteration."""
    if draft.chance(0.5 if draft.wants_ping_pong and not draft.is_hopper else 0.12):
        _place(draft, name, ["registers", *_stages(draft, 2, 2, 3)])
    elif draft.chance(0.1):
        _place(draft, name, ["registers", f"split {draft.pick(0, 1)}"])


def _stages(draft, *counts):
    return [f"stages {draft.pick(*counts)}"] if draft.runs_every_iteration else []


def _place(draft, name, options):
    draft.placements.append(f"{name} in {', '.join(options)}")


def settings(draft):
    lines = []
    if draft.wants_ping_pong and draft.can_ping_pong:
        lines += ["groups 2", f"waves {8 if draft.is_hopper else draft.pick(2, 4, 4, 8)}"]
    elif draft.chance(0.35):
        lines.append(f"waves {draft.pick(4, 8) if draft.is_hopper else draft.pick(2, 2, 4, 4, 8)}")
    if draft.chance(0.3):
        lines.append(f"order {draft.pick('plain', 'ascending', 'descending', 'grouped', 'chiplets')}")
    if draft.arch.startswith("gfx9") and draft.chance(0.25):
        lines.append(f"matrix {draft.pick(16, 32)}")
    for switch in ("producer", "persistent", "overlap") if draft.is_hopper else ():
        lines += [f"{switch} {draft.pick('on', 'on', 'off')}"] * draft.chance(0.3)
    return lines
