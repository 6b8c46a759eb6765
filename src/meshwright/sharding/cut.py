"""How one dim is dealt out to the ranks of one mesh axis."""

from __future__ import annotations

import msgspec

from meshwright.sharding.sizes import Size, apply, product, quotient


class Cut(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A dim seen as `outer` repeats of a few sections, each made of `units` blocks of one of `widths`.

    Ranks are dealt whole units, the same ones in every section:

    - `Cut(1, 576, (1,))`: 576 single elements.
    - `Cut(1, 3, (192,))`: the same width as 3 groups of heads.
    - `Cut(3, 12, (64,))`: fused Q, K and V of 12 heads each.
    - `Cut(1, 2, (256, 64, 64))`: fused Q, K and V, with 2 KV heads that serve 4 query heads each.
    """

    outer: Size
    units: Size
    widths: tuple[Size, ...]

    @classmethod
    def plain(cls, size: Size) -> Cut:
        return cls(1, size, (1,))

    @classmethod
    def of(cls, outer: Size, units: Size, widths: tuple[Size, ...]) -> Cut:
        """The canonical form, in which `widths` does not repeat itself."""
        count = len(widths)
        period = next(n for n in range(1, count + 1) if widths[:n] * (count // n) == widths)
        return cls(product(outer, count // period), units, widths[:period])

    @property
    def is_contiguous(self) -> bool:
        return self.outer == 1 and len(self.widths) == 1

    @property
    def unit_size(self) -> Size:
        """The elements that come with one unit."""
        width = self.widths[0] if len(self.widths) == 1 else apply("add", *self.widths)
        return product(self.outer, width)

    def runs(self, start: Size, share: Size) -> list[tuple[int, int]]:
        """The `(start, length)` of each run of elements in `share` units from `start` on."""
        outer, units, first, count, *widths = map(
            _known, (self.outer, self.units, start, share, *self.widths)
        )
        runs, offset = [], 0
        for width in widths * outer:
            runs.append((offset + first * width, count * width))
            offset += units * width
        return runs

    def compose(self, inner: Cut) -> Cut | None:
        """The cut of the whole dim that results from cutting our units as `inner` says."""
        if len(self.widths) == 1:
            outer, sections = product(self.outer, inner.outer), inner.widths
        elif isinstance(inner.outer, int):
            outer, sections = self.outer, inner.widths * inner.outer
        else:
            return None
        return Cut.of(outer, inner.units, tuple(product(a, b) for a in self.widths for b in sections))

    def decompose(self, whole: Cut) -> Cut | None:
        """The `inner` for which `self.compose(inner) == whole`, if there is one."""
        outer, sections = quotient(whole.outer, self.outer), whole.widths
        if outer is not None and len(self.widths) > 1:
            if not isinstance(outer, int):
                return None
            sections = (sections * outer)[: len(sections) * outer // len(self.widths)]
            outer = 1
        widths = tuple(w for each in sections if (w := quotient(each, self.widths[0])) is not None)
        if outer is None or not widths or len(widths) < len(sections):
            return None
        inner = Cut.of(outer, whole.units, widths)
        fits = product(inner.units, inner.unit_size) == self.units
        return inner if fits and self.compose(inner) == whole else None

    def __repr__(self) -> str:
        widths = "|".join(map(str, self.widths))
        text = f"{self.units} units" + (f" of {widths}" if widths != "1" else "")
        return text if self.outer == 1 else f"{self.outer} x {text}"


def _known(size: Size) -> int:
    if not isinstance(size, int):
        raise TypeError(f"the size {size} depends on the call")
    return size
