"""Builds the page as a tree of elements, so that whatever a user wrote stays text."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement

from ckdsl.errors import Span

CHARACTER_WIDTH = 6.7  # of the pictures' font
COLOURS = 8  # the style sheet has the classes c0, c1, ...


def add(parent: Element, tag: str, text: object = None, **attributes: object) -> Element:
    """In an attribute's name, `_` stands for `-`, and `kind` for `class`. Attributes that are None are left out."""
    named = {
        "class" if name == "kind" else name.replace("_", "-"): f"{value:.5g}"
        if type(value) is float
        else _printable(value)
        for name, value in attributes.items()
        if value is not None
    }
    element = SubElement(parent, tag, named)
    if text is not None:
        element.text = _printable(text)
    return element


def _printable(text: object) -> str:
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in str(text))


def picture(parent: Element, width: float, height: float, label: str) -> Element:
    width, height = round(width), round(height)
    return add(parent, "svg", width=width, height=height, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def box(
    parent: Element,
    place: tuple[float, float, float, float],
    kind: str,
    label: str = "",
    tip: str = "",
    span: Span | None = None,
) -> None:
    """A rectangle at (x, y, width, height), with its label if that fits."""
    x, y, width, height = place
    group = add(parent, "g", data_line=line_key(span)) if tip or span else parent
    if tip:
        add(group, "title", tip)
    add(group, "rect", x=x, y=y, width=width, height=height, kind=kind)
    if label and len(label) * CHARACTER_WIDTH <= width + 1:
        add(group, "text", label, x=x + width / 2, y=y + height / 2, kind="inside")


def cycle_axis(svg: Element, frame: tuple[float, float, float, float], cycles: int) -> None:
    """Rules and their numbers, across (left, top, width, bottom)."""
    left, top, width, bottom = frame
    step = next(s * 10**power for power in range(12) for s in (1, 2, 5) if s * 10**power * width >= 80 * cycles)
    for cycle in range(0, cycles + 1, step):
        x = left + cycle * width / cycles
        add(svg, "path", d=f"M{x:.1f} {top}V{bottom}", kind="rule")
        add(svg, "text", cycle, x=x, y=bottom + 12, kind="inside faint")
    add(svg, "text", "modelled cycles", x=0, y=bottom + 12, kind="faint")


def line_key(span: Span | None) -> str | None:
    """What ties a shape or a line of C++ to its line of source."""
    return f"{span.path}:{span.line}" if span else None


def colour(number: int | None) -> str:
    return "plain" if number is None else f"c{number % COLOURS}"
