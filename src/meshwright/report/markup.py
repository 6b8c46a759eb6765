"""Builds HTML in which everything is text unless it was made here."""

from __future__ import annotations

import html
from collections.abc import Iterable

from meshwright.support.text import printable


class Markup(str):
    """Already HTML, so not escaped again."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`class_` gives `class`, and `aria_label` gives `aria-label`."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escaped(str(value))}"' for key, value in attributes.items()
    )
    flat = (each for child in children for each in ([child] if isinstance(child, str) else child))
    inner = "".join(each if isinstance(each, Markup) else _escaped(each) for each in flat)
    return Markup(f"<{name}{opening}>{inner}</{name}>")


def _escaped(text: str) -> str:
    return html.escape(printable(text))
