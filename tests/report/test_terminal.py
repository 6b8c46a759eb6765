import io

import pytest
from rich.console import Console

from meshwright.planning.summary import Collective, Weight
from meshwright.report import grouping, terminal, wording
from tests.report.summaries import GIB, HOSTILE, HOSTILE_SHOWN, hostile, large, small


def lines(summary, title="net"):
    file = io.StringIO()
    terminal.show(summary, title, Console(file=file, width=40, color_system=None))
    return [" ".join(line.split()) for line in file.getvalue().splitlines() if line]


def test_the_verdict_comes_first_then_memory_layouts_and_collectives():
    assert lines(small()) == [
        "Fits: 8.0 GiB of 10.0 GiB on the fullest device, about 40 ms per call.",
        "net on 2 x h100 as tp=2",
        "Compute 30 ms, communication 10 ms (25%). All figures are estimates.",
        "Note: The search ran out of time.",
        "Memory at the peak rank 0 rank 1",
        "weights 6.0 GiB 3.0 GiB",
        "activations 2.0 GiB 1.0 GiB",
        "total 8.0 GiB 4.0 GiB",
        "limit 10.0 GiB 10.0 GiB",
        "Weights shape split per device",
        "qkv.weight 36 x 12 tp,None 576 bytes to 1.1 KiB",
        "norm.weight 12 whole 48 bytes",
        "Collectives: 1",
        "10 ms 1 x all-reduce over tp, 4.0 KiB",
        "in out (net.py:9)",
        "its sum is owed",
        "Operators without a rule, which every rank runs whole",
        "4 ms 1 x mine.sort, 10% of the time",
        "in head (net.py:12)",
        "meshwright.register_rule(op, rule) lets one be split.",
    ]


@pytest.mark.parametrize(
    ("limits", "start"),
    [
        (None, "Needs 8.0 GiB on the fullest device (no limit given)"),
        ([8 * GIB, 5 * GIB], "Fits: 8.0 GiB of 8.0 GiB"),
        ([20 * GIB, 3 * GIB], "Does not fit: 4.0 GiB of 3.0 GiB"),
    ],
)
def test_the_verdict_names_the_rank_nearest_to_its_own_limit(limits, start):
    assert lines(small(limit_bytes=limits))[0].startswith(start)


def test_126_layers_on_64_ranks_take_no_more_lines_than_3_layers():
    shown = lines(large())
    assert len(shown) == len(lines(large(3))) < 35
    assert "model.layers.{0..125}.self_attn.o_proj.weight 16384 x 16384 None,tp+dp 1008.0 MiB" in shown
    assert "126 ms 126 x reduce-scatter over dp, backward, 64.0 MiB" in shown
    assert "Memory at the peak rank 63 rank 62 rank 61 rank 0" in shown
    assert "Other ranks (60) hold 15.0 GiB to 74.0 GiB; --html lists all." in shown


def test_what_is_left_out_is_the_cheapest_and_is_counted():
    weights = [Weight(f"w{size}", (size,), "int8", (), (size, size)) for size in range(1, 28)]
    collectives = [Collective("all-gather", "tp", f"m{n}", "", 8, n / 1000, "why") for n in range(1, 13)]
    shown = lines(small(weights=weights, collectives=collectives))
    assert "Smaller weights (3): 6 bytes; --html lists all." in shown
    assert "3 ms 2 more; --html lists all." in shown


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"h.0.w": 1, "h.1.w": 2, "h.2.w": 1, "h.3.w": 1, "h.4.w": 1}, {"h.{0,2..4}.w": 4, "h.1.w": 1}),
        ({f"h.{n}.w": n % 2 for n in range(12)}, {"h.{0,2,..,10}.w": 6, "h.{1,3,..,11}.w": 6}),
        ({f"{a}.e.{b}": 1 for a in range(3) for b in range(2)}, {"{0..2}.e.{0,1}": 6}),
        ({"0.0": 1, "0.1": 1, "1.0": 1}, {"{0,1}.0": 2, "0.1": 1}),
        ({"fc1": 1, "fc2": 1, "a.01": 1, "a.1": 1}, {"fc1": 1, "fc2": 1, "a.01": 1, "a.1": 1}),
    ],
)
def test_a_folded_name_covers_only_weights_that_exist_and_are_alike(sizes, expected):
    weights = [Weight(name, (size,), "int8", (), (size, size)) for name, size in sizes.items()]
    assert {each.name: each.count for each in grouping.weights(small(weights=weights))} == expected


def test_names_from_the_model_stay_text():
    text = "\n".join(lines(hostile(), HOSTILE))
    assert text.count(HOSTILE_SHOWN) == text.count("[bold red]") == 13
    assert "\x1b" not in text and "\u202e" not in text


def test_a_terminal_that_lacks_a_character_gets_its_code():
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    terminal.show(small(), "模型", Console(file=file))
    assert b"\\u6a21\\u578b on 2 x h100" in file.buffer.getvalue()


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 us"), (1.234e-5, "12.3 us"), (0.9999, "1 s"), (0.5, "500 ms"), (4321, "4321 s")],
)
def test_times_have_three_digits_and_no_exponent(seconds, text):
    assert wording.seconds(seconds) == text
