import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import tapwise as tw
from tapwise.ops import transfer
from tests.api.common import IMAGE, assert_same_step, randn

RECORD = np.dtype([("id", "u1"), ("weight", "f4"), ("name", "S2")])
NUMPY_TYPES = ["?", "i2", "c16", ">f4", "S3", "U3", "V16", "M8[ns]", RECORD, ml_dtypes.int4, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
def test_any_numpy_type_of_plain_data(dtype):
    x = np.random.default_rng(0).integers(0, 2, 5 * 7 * np.dtype(dtype).itemsize, np.uint8).view(dtype).reshape(5, 7)
    for y in tw.permute(x, (1, 0)), tw.relayout(x.T, np.empty((7, 5), dtype)):
        assert y.dtype == x.dtype and y.flags.c_contiguous
        assert y.tobytes() == x.T.tobytes()


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex32, torch.complex128], ids=str
)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_any_tensor_type(device, dtype):
    raw = (randn(5, 7, dtype.itemsize, device=device) > 0).to(torch.uint8)
    y = tw.permute(raw.view(dtype).squeeze(-1), (1, 0))
    assert y.dtype == dtype and y.is_contiguous()
    assert torch.equal(y.view(torch.uint8).view(7, 5, -1), raw.transpose(0, 1))


@pytest.mark.parametrize("axes", [(0, 2, 3, 1), [-1, 0, 1, -2], range(4), np.array([3, 2, 1, 0])], ids=str)
def test_permute_and_its_gradient(device, axes):
    assert_same_step(lambda x: tw.permute(x, axes), lambda x: x.permute(*axes), randn(*IMAGE, device=device))


def test_permute_always_copies():
    for x in np.ones((3, 1), np.float32), np.ones((), np.float32), np.ones((0, 2), np.float32):
        y = tw.permute(x, range(x.ndim))
        assert np.array_equal(x, y) and not np.shares_memory(x, y)


def test_elements_pair_up_in_row_major_order():
    src = np.broadcast_to(np.arange(12, dtype=np.float32).reshape(3, 1, 4)[::-1], (3, 5, 4))
    dst = np.zeros((10, 12), np.float32)[::-1, ::2].T
    assert tw.relayout(src, dst) is dst
    np.testing.assert_array_equal(dst.ravel(), src.ravel())


def test_an_image_is_converted_scaled_and_transposed_at_once(device):
    image = torch.arange(9 * 31 * 3, device=device).to(torch.uint8).view(9, 31, 3)
    out = torch.full((3, 9, 31), torch.nan, dtype=torch.float16, device=device)
    tw.permute(image, (2, 0, 1), out=out, blend=(1 / 256, 0))
    assert torch.equal(out, image.permute(2, 0, 1).half() / 256)


@pytest.mark.parametrize(
    ("src", "dst"),
    [
        (lambda a: a.T, lambda a: a),
        (lambda a: a, lambda a: a),
        (lambda a: a[:-1], lambda a: a[1:]),
        (lambda a: a[1:], lambda a: a[:-1]),
        (lambda a: a[:, ::2], lambda a: a[:, 1::2]),
        (lambda a: a[3].expand(40, 40), lambda a: a.T),
    ],
)
def test_shared_memory_gives_the_result_of_a_separate_source(device, src, dst):
    matrix = randn(40, 40, device=device)
    expected = matrix.clone()
    dst(expected).copy_(src(matrix))
    tw.relayout(src(matrix), dst(matrix))
    assert torch.equal(matrix, expected)


def test_shared_memory_with_negative_strides_and_across_libraries():
    values = np.arange(1000, dtype=np.float32)
    tw.relayout(values[::-1], values)
    np.testing.assert_array_equal(values, np.arange(1000)[::-1])
    tw.relayout(values[::-1], torch.from_numpy(values))
    np.testing.assert_array_equal(values, np.arange(1000))


def test_a_source_that_overlaps_itself():
    windows = as_strided(np.arange(9, dtype=np.float32), (7, 3), (4, 4), writeable=False)
    np.testing.assert_array_equal(tw.permute(windows, (1, 0)), windows.T)


def _place(where, tensor, layout):
    """`tensor` in "numpy" or on a device: as it is, transposed in memory, or with gaps (and reversed, in NumPy)."""
    rows, columns = tensor.shape
    base = tensor.new_zeros(rows * columns * 2, device="cpu" if where == "numpy" else where)
    strides = {"dense": (columns, 1), "transposed": (1, rows), "gaps": (2 * columns, 2)}[layout]
    placed = base.as_strided(tensor.shape, strides)
    if where == "numpy" and layout == "gaps":
        return placed.copy_(tensor.flip(0)).numpy()[::-1]
    return placed.copy_(tensor).numpy() if where == "numpy" else placed.copy_(tensor)


def _check_every_layout(copy, source, destination):
    values, existing = torch.arange(12.0 * 20).view(12, 20), randn(20, 12).round()
    layouts = itertools.product(["dense", "transposed", "gaps"], repeat=2)
    for (first, second), (dtype, blend) in itertools.product(
        layouts, [(torch.float32, None), (torch.float16, None), (torch.float32, (2, 1))]
    ):
        dst = _place(destination, existing.to(dtype), second)
        copy(_place(source, values, first), dst, blend=blend)
        expected = values.view(20, 12) * 2 + existing if blend else values.view(20, 12)
        assert dst.tolist() == expected.tolist(), (first, second, dtype, blend)


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ("numpy", "cpu"),
        ("cpu", "numpy"),
        *(
            pytest.param(*pair, marks=pytest.mark.gpu)
            for pair in [("numpy", "cuda"), ("cuda", "numpy"), ("cpu", "cuda"), ("cuda", "cpu")]
        ),
        pytest.param("cuda:0", "cuda:1", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")),
    ],
)
def test_between_libraries_and_devices(source, destination):
    _check_every_layout(tw.relayout, source, destination)


def test_the_staging_of_a_transfer_with_the_host_on_both_sides():
    def send(src, dst, blend):
        sides = (
            transfer.Side.of(tensor, tw.Spec(tensor.shape, tensor.dtype, tensor.stride())) for tensor in (src, dst)
        )
        transfer.send(*sides, blend)

    _check_every_layout(send, "cpu", "cpu")


def test_bfloat16_scalars_and_empty_arrays_cross_between_libraries(device):
    for shape in (5,), (), (0, 3):
        src = np.full(shape, 1.5, ml_dtypes.bfloat16)
        there = tw.relayout(src, torch.zeros(shape, dtype=torch.bfloat16, device=device))
        assert tw.relayout(there, np.zeros_like(src)).tobytes() == src.tobytes()


def test_the_algorithm_follows_the_canonical_layouts():
    def chosen(src, dst=None):
        return tw.plan(tw.relayout, src, dst or src.dense()).algorithm

    block = tw.Spec((16, 64, 32, 128), "float32")
    assert chosen(block.permute(2, 0, 3, 1), block.permute(2, 0, 3, 1)) == "copy"
    assert chosen(tw.Spec((16, 64, 100), "float32", (64 * 128, 128, 1))) == "pitched"
    assert chosen(block.permute(0, 2, 1, 3)) == "runs"
    assert chosen(block.permute(0, 2, 3, 1)) == "transpose"
    assert chosen(tw.Spec((64, 90), "float32", (1, 64)), tw.Spec((90, 64), "float32", (1, 90))) == "gather"
