import ml_dtypes
import numpy as np
import pytest
import torch

import tvm_vision as tv
from tvm_vision.api.checks import FLOATS, INTEGERS

# A shape for each method of the CUDA schedule, and for the sizes at which one hands over to the next.
SHAPES = [
    *((1, n) for n in (1, 2, 31, 33, 255, 256, 257, 513, 1024, 1025, 2049)),
    (3, 2500),
    *((17, n) for n in (1, 48, 49, 255, 256, 257, 513, 1024, 1025, 4096, 4097)),
    (8, 8193),
    (1, 70001),
    (33, 8192),
    (17, 16384),
    (16, 16385),
    (1, 131073),
]


def values(rng, shape, dtype):
    """The whole range of a type, with ties and every special value."""
    dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    x = rng.integers(256, size=(*shape, dtype.itemsize), dtype="uint8").view(dtype)[..., 0]
    if dtype.kind in "iu":
        special = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    else:
        special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, ml_dtypes.finfo(dtype).smallest_subnormal]
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(special, dtype), shape), x)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_method(on, rng, shape):
    on.check("argsort", values(rng, shape, "float32"), descending=bool(shape[1] % 2))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS)
def test_every_type(once, rng, dtype):
    for shape in [(2, 1100), (20, 7), (17, 300), (1, 66000), (1, 131100)]:
        x = values(rng, shape, dtype)
        found, indices = once.check("sort", x, descending=shape[0] > 2, index_dtype="int32")
        assert found.tobytes() == np.take_along_axis(x, indices, -1).tobytes()


@pytest.mark.parametrize("spread", [1, 2, 255, 256, 257, 70000])
def test_narrow_ranges_skip_digits(on, rng, spread):
    x = rng.integers(spread, size=(17, 700), dtype="int32") - 100
    on.check("sort", x, index_dtype="int32")


def test_long_rows_take_several_tiles_to_a_block(once, rng):
    once.check("sort", values(rng, (67, 17000), "uint8"), index_dtype="int32")


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -2])
def test_any_axis(once, rng, axis):
    once.check("sort", rng.integers(9, size=(3, 70, 1, 5)).astype("float32"), axis, descending=True)


def test_one_axis(once):
    x = np.array([0.0, np.nan, -0.0, np.inf, 1, 0.0], "float32")
    assert once.argsort(x).tolist() == [0, 2, 5, 4, 3, 1]
    assert once.argsort(x, descending=True).tolist() == [1, 3, 4, 0, 2, 5]


@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((1, 9), 9),
        ((2, 3000), 40),
        ((20, 600), 1),
        ((17, 4097), 300),
        ((2, 70001), 1000),
        ((1, 140001), 20),
        ((16, 17000), 8192),
        ((16, 17000), 9000),
    ],
    ids=str,
)
def test_topk(on, rng, shape, k):
    on.check("topk", values(rng, shape, "float32"), k, largest=bool(k % 2))


@pytest.mark.parametrize("dtype", ["float32", "uint64", "int8"])
def test_the_first_few_of_short_rows(once, rng, dtype):
    """Lengths around the longest row that CUDA sorts in one warp. The minimum and the maximum key each fill a row."""
    few = [(1, 1), (20, 20), (33, 7), (129, 2), (256, 20), (256, 21), (257, 10), (1000, 5), (1024, 6), (1025, 1)]
    many = [(1, 1), (48, 1), (49, 1), (49, 5), (256, 5), (257, 5), (1024, 5), (1024, 6), (1025, 1)]
    for rows, length, k in [*((16, *case) for case in few), *((17, *case) for case in many)]:
        x = values(rng, (rows, length), dtype)
        x[:2] = np.array([[np.nan], [-np.inf]] if dtype == "float32" else [[np.iinfo(dtype).max], [0]], dtype)
        for largest in (True, False):
            once.check("topk", x, k, largest=largest)


@pytest.mark.parametrize("dtype", ["float32", "uint64", "int8"])
@pytest.mark.parametrize("outliers", [0, 50, 2000])
def test_topk_when_nearly_all_keys_are_equal(once, rng, dtype, outliers):
    x = np.full((2, 40000), 7, dtype)
    x.ravel()[rng.integers(x.size, size=outliers)] = values(rng, (outliers,), dtype)
    once.check("topk", x, 100)


@pytest.mark.parametrize("length", [31, 32, 63, 68, 97, 1000, 30011])
def test_the_cpus_bound_on_topk_loses_nothing(rng, length):
    """Sorted rows, rows whose best items all fall to one group, and many ties, on one thread and on several."""
    steps = np.arange(length)
    x = np.float32([steps, -steps, steps % 32, steps % 64 == 5, steps // 40, rng.integers(3, size=length)])
    for k in (1, 15, 16, max(length // 4 - 17, 2), length // 4, length):
        for largest in (True, False):
            np.testing.assert_equal(tv.topk(x, k, largest=largest), tv.reference.topk(x, k, largest=largest))


def test_more_rows_than_a_grid_axis_holds(once):
    _, indices = once.topk(np.tile(np.float32([1, 3, 2]), (70000, 1)), 1)
    assert indices.shape == (70000, 1)
    assert (indices == 1).all()


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((5, 0), 0), ((0, 0), 0), ((3, 4), 0), ((0, 90000), 7)])
def test_empty(once, shape, k):
    once.check("argsort", np.zeros(shape, "float32"))
    once.check("topk", np.zeros(shape, "float32"), k)


def test_random_shapes(once, rng):
    for _ in range(25):
        shape = int(2 ** rng.uniform(0, 5)), int(2 ** rng.uniform(0, 12))
        x = rng.normal(size=shape).round(rng.integers(4)).astype("float32")
        once.check("topk", x, rng.integers(shape[1] + 1), largest=rng.random() < 0.5)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
def test_reference_against_torch(rng, dtype, descending):
    x = values(rng, (4, 500), dtype)
    expected = torch.sort(torch.from_numpy(x), stable=True, descending=descending).indices
    np.testing.assert_array_equal(tv.reference.argsort(x, descending=descending), expected)


@pytest.mark.parametrize(
    ("length", "k"), [(1025, 1), (5000, 100), (32768, 128), (32769, 1), (41000, 700), (54000, 200)]
)
def test_the_first_few_of_rows_with_patterns(on, rng, length, k):
    ramp = np.arange(length, dtype="float32")
    high_columns = rng.random(length, "float32") + (ramp % 16 < 2)
    on.check("topk", np.stack([rng.random(length, "float32").round(2), ramp, -ramp, ramp * 0, high_columns]), k)


def test_a_long_row_whose_best_crowd_into_a_few_groups(once, rng):
    """CUDA hashes this row into 66 x 32 groups. All the high values go to the first 15 x 32, fewer than k."""
    step, column = np.divmod(np.arange(40000), 66 * 32)
    rotation = step * step * 0x9E37_79B1 % 2**32 * 66 >> 32
    x = rng.random((2, 40000), "float32")
    x[1] += (column // 32 - rotation) % 66 < 15
    once.check("topk", x, 500)
