import pytest

import tapwise as tw
from tapwise.bench import run
from tapwise.bench.rows import read_rows, suite_names
from tapwise.bench.workload import PASSES

CLEAN = "lrn x=2x8x5x5 size=5 # one\ndeform_conv float16 x=1x2x4x4 offset=1x2x4x4 w=3x2x1x1 data=zero_offsets\n"


def rows_of(tmp_path, content):
    path = tmp_path / "problems.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(str(path))


@pytest.mark.parametrize("suite", suite_names())
def test_a_suite_has_rows_for_each_device_with_distinct_labels(suite):
    for device in "cpu", "cuda:0":
        rows = read_rows(suite, device)
        assert {row.problem.device for row in rows} == {device}
        assert len({(row.workload.group(row.problem), row.label) for row in rows}) == len(rows)
        assert all(read_rows(row.text)[0].problem == row.problem for row in rows)


@pytest.mark.parametrize("suite", ["deform", "deform-variants"])
def test_cpu_rows_have_a_sixteenth_of_the_batch(suite):
    for small, large in zip(read_rows(suite, "cpu"), read_rows(suite, "cuda"), strict=True):
        batch, *rest = large.problem.x.shape
        assert small.problem.x.shape == (max(batch // 16, 1), *rest)
        assert (small.problem.w.shape, small.data) == (large.problem.w.shape, large.data)


def test_random_permutations_cover_the_ranks_and_all_move_something():
    sources = [row.problem.src for row in read_rows("permute-random")]
    assert len(sources) == 50
    assert {src.ndim for src in sources} == set(range(2, 8))
    assert not any(src.same_layout(src.dense()) for src in sources)


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.replace(" ", " \t\u00a0").replace("=", " = "),
        "# a title\n\n   \n" + CLEAN.replace("\n", "\n  # between\n").rstrip(),
    ],
)
def test_a_file_as_typed_reads_like_a_clean_one(tmp_path, typed):
    assert [row.text for row in rows_of(tmp_path, typed)] == [row.text for row in rows_of(tmp_path, CLEAN)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lrm x=1x2x3 size=3", "the operator is 'lrm'"),
        ("lrn x=1x2x3", "lacks size"),
        ("lrn x=1x2x3 size=3 data=zero_offsets", "data is 'zero_offsets'"),
        ("lrn x=0x2x3 size=3", "no elements"),
        ("lrn x=1x2x3 size=3 blend=1,1", "blended"),
        ("relayout cuda src=4@-1", "negative stride"),
    ],
)
def test_a_wrong_line_gets_its_number_and_cause(tmp_path, line, cause):
    with pytest.raises(tw.ArgumentError, match=f"line 3: .*{cause}"):
        rows_of(tmp_path, f"# title\nlrn x=1x2x3 size=3\n{line}\n")


@pytest.mark.parametrize(
    ("content", "cause"), [(b"# nothing\n", "holds no problem"), (CLEAN.encode("utf-16"), "UTF-8")]
)
def test_a_file_without_readable_problems_is_refused(tmp_path, content, cause):
    with pytest.raises(tw.ArgumentError, match=cause):
        rows_of(tmp_path, content)


def test_only_a_line_without_a_type_is_repeated_for_each():
    types = ["float16", "float32"]
    assert [row.problem.x.dtype for row in read_rows("lrn x=1x2x3 size=3", "cpu", types)] == types
    assert [row.problem.x.dtype for row in read_rows("lrn float64 x=1x2x3 size=3", "cpu", types)] == ["float64"]


def test_a_backward_problem_becomes_the_step_of_its_forward_pass():
    arrays = "x=1x2x4x4 offset=1x2x2x2 stride=2"
    (row,) = read_rows(f"deform_conv_backward dy=1x3x2x2 {arrays} want=dw,dbias w_shape=3,2,1,1")
    assert row.problem == read_rows(f"deform_conv {arrays} w=3x2x1x1 bias=3")[0].problem
    assert row.passes == ("step",)


def test_a_problem_too_big_for_memory_is_refused_before_any_runs():
    with pytest.raises(tw.ArgumentError, match="GiB"):
        run.plan(read_rows("lrn x=100000x100000x1000 size=5"), PASSES)
