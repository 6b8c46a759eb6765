"""Writes the results into the manual's page, below its text."""

from collections import Counter

from tests.sweep.rows import LIBRARIES

MARK = "<!-- `make sweep` writes the rest of this page. -->"
_FAULTS = ("hardly split", "too slow", "refused", "crashed", "wrong")
_MEDIA = {
    "image": ("pixel", "patches", "grid_thw"),
    "sound": ("input_features", "input_values", "audio_mel"),
}


def write_table(page, rows, untried):
    """`untried` has the keys of the architectures that have no row."""
    text = page.read_text(encoding="utf-8").partition(MARK)[0]
    tried = {
        library: sorted((row for row in rows if row.library == library), key=lambda row: row.name)
        for library in LIBRARIES
    }
    tried = {library: own for library, own in tried.items() if own}
    sections = [_totals(tried), *(_section(library, own, untried) for library, own in tried.items())]
    page.write_text(text + "\n\n".join([MARK, *sections]) + "\n", encoding="utf-8")


def _totals(tried):
    lines = []
    for library, rows in tried.items():
        counts = Counter(row.outcome for row in rows)
        built = counts["works"] + sum(counts[each] for each in _FAULTS)
        works = f"{counts['works']} ({counts['works'] / max(built, 1):.1%})"
        releases = ", ".join(sorted({row.versions[library] for row in rows if row.versions}))
        faults = counts["too slow"] + counts["refused"] + counts["crashed"]
        lines.append(
            [
                f"{library} {releases}",
                len(rows),
                built,
                works,
                counts["hardly split"],
                faults,
                counts["wrong"],
            ]
        )
    return "## Totals\n\n" + _table(
        ["Library", "Tried", "Built", "Work", "Hardly split", "Fail with an error", "Wrong"], lines
    )


def _section(library, rows, untried):
    built = [row for row in rows if row.outcome != "not built"]
    lines = [[f"`{row.name}`", row.model, _result(row), _share(row), _also(row)] for row in built]
    parts = [
        f"## {library}",
        _table(["Architecture", "Class", "Result", "Weights on a rank", "Also tried with"], lines),
    ]
    if others := [f"`{row.name}`" for row in rows if row.outcome == "not built"]:
        parts.append(f"These were not built: {', '.join(others)}.")
    if names := [f"`{key.partition('/')[2]}`" for key in untried if key.startswith(f"{library}/")]:
        parts.append(f"These {len(names)} have not been tried: {', '.join(names)}.")
    return "\n\n".join(parts)


def _result(row):
    if row.outcome == "works":
        return "works in pieces" if row.pieces else "works"
    if row.outcome == "partly tried":
        return "equal, but `generate` was not tried"
    stage = row.detail.partition(":")[0] if row.detail.startswith("on ") else ""
    return f"**{row.outcome}**" + (f" ({stage})" if stage else "")


def _share(row):
    return "" if row.share is None else f"{row.share:.0%}"


def _also(row):
    names = " ".join(row.inputs)
    media = [kind for kind, words in _MEDIA.items() if any(word in names for word in words)]
    return ", ".join([*media, *["`generate`"] * row.generates, *["float64"] * row.in_float64])


def _table(titles, lines):
    head = [f"| {' | '.join(titles)} |", "|" + "---|" * len(titles)]
    return "\n".join(head + [f"| {' | '.join(map(str, line))} |" for line in lines])
