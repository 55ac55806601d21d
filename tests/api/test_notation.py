"""The one-line text form of problems."""

import random
import re

import pytest

import tapwise as tw
from tapwise.problems.parsing import parse
from tests.conformance.cases import CASES


@pytest.mark.parametrize(
    "line",
    [
        "lrn float32 cpu x=8x96x55x55 size=5",
        "lrn_backward bfloat16 cuda:1 dy=8x4x9:last x=8x4x9 size=1,2 alpha=1e-05 mode=within",
        "activation float16 cuda x=100:unaligned kind=leaky_relu,0.1",
        "binary float64 cpu a=scalar b=3x4 y=3x4@1,-3 op=max scales=2.0,1.0 blend=1.0,0.5",
        "relayout uint8 cpu src=1x3x4x4:last dst=1x3x4x4:float16",
        "relayout V3 cpu src=4x4@1,4",
        "deform_conv float16 cuda x=1x4x8x8 offset=1x18x7x8:float32 w=4x4x3x3 padding=0:1,1:1",
    ],
)
def test_a_line_is_written_as_it_was_read(line):
    assert str(parse(line)) == line


def test_case_spacing_and_order_are_free_and_the_caller_gives_defaults():
    assert parse(" LRN  size = 5 x=2x3x4 ", dtype="float16") == parse("lrn float16 cpu x=2x3x4 size=2,2")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the operator is ''"),
        ("lrn x=2x3x4", "lacks size"),
        ("lrn x=2x3x4 size=5 size=5", "twice"),
        ("lrn x=2x3x4 size=5 gamma=1", "'gamma'"),
        ("lrn x=2*3*4 size=5", "x is '2\\*3\\*4'"),
        ("lrn x=2x3x4:first size=5", "mark 'first'"),
        ("lrn quickly x=2x3x4 size=5", "word 'quickly'"),
        ("lrn x=" + "2x" * 5000, "characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_line_says_what_is_wrong(line, message):
    with pytest.raises(tw.ArgumentError, match=message):
        parse(line)


def test_a_damaged_line_is_refused_or_is_another_problem():
    rng = random.Random(0)
    lines = [re.split(r"(\W|(?<=\d)x)", case.line) for case in CASES]
    odd = [
        "",
        "0",
        "-1",
        "1.5",
        "nan",
        "inf",
        "1e999",
        "9" * 400,
        "true",
        "none",
        ",",
        ":",
        "@",
        "=",
        "²",
        "\0",
        "1,2:3",
    ]
    for _ in range(4000):
        tokens = list(rng.choice(lines))
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(len(tokens))] = rng.choice(rng.choice([odd, rng.choice(lines)]))
        try:
            problem = parse("".join(tokens))
        except tw.ArgumentError:
            continue
        assert parse(str(problem)) == problem
