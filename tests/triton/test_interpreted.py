"""Twins for kernels that Triton's interpreter runs. No GPU takes part."""

import interpreter  # noqa: F401

# isort: split
import runpy

import pytest
import shardiff
import torch
import triton
import triton.language as tl
from one_layer import ROWS, WIDTH, Layer, assert_exact, compare, launch, reason_for_loss
from shardiff.binary import find_binary
from support import ROOT, missing_text
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def places(N: tl.constexpr):
    return tl.program_id(0) * N + tl.arange(0, N)


@triton.jit
def wave(x, y, gain, DTYPE: tl.constexpr, N: tl.constexpr):
    value = tl.load(x + places(N)).to(DTYPE)
    tl.store(y + places(N), tl.sin(value.to(tl.float32) * gain) * 0.1)


def plain_wave(x):
    return (x * 0.3).sin() * 0.1


def test_the_launches_of_gpu_check():
    assert (
        runpy.run_path(str(ROOT / "scripts/triton_launches.py"))["main"](find_binary(), ".", "cpu")
        == 0
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_scalars_constants_and_dtypes_among_the_arguments_are_widened(dtype):
    assert_exact(compare(plain_wave, launch(wave, 0.3, tl.float32), dtype))


def test_a_fault_is_found_at_its_launch():
    result = compare(plain_wave, launch(wave, 0.3000003, tl.float16))
    assert result["verdict"] == "defect"
    assert result["step"]["fault"]["line"]["operator"] == "wave"
    assert result["source"][0]["function"].endswith("activation")


def test_capturing_changes_no_bit_and_counts_nothing_twice():
    @triton.jit
    def counted(x, y, count, N: tl.constexpr):
        tl.atomic_add(count, 1)
        tl.store(y + places(N), tl.sin(tl.load(x + places(N)).to(tl.float32)))

    count, x = torch.zeros(1, dtype=torch.int32), torch.randn(ROWS, 8).half()
    model = Layer(launch(counted, count)).half()
    expected = model(x)
    with shardiff.capture(model, "run"):
        assert model(x).equal(expected)
    assert count.item() == 2 * ROWS


def test_a_table_of_addresses_is_not_followed_to_the_real_tensors():
    @triton.jit
    def double_in_place(x, table, N: tl.constexpr):
        at = tl.load(table).to(tl.pointer_type(tl.float16)) + places(N)
        tl.store(at, tl.load(at) * 2)

    def activation(x):
        y = x.clone()
        double_in_place[(ROWS,)](y, torch.tensor([y.data_ptr()]), WIDTH)
        return y

    assert "pointer from an integer" in reason_for_loss(compare(lambda x: 2 * x, activation))


def test_bits_lose_the_twin_and_say_why():
    @triton.jit
    def magnitude(x, y, N: tl.constexpr):
        bits = tl.load(x + places(N)).to(tl.float32).to(tl.int32, bitcast=True)
        tl.store(y + places(N), (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True))

    result = compare(torch.abs, launch(magnitude))
    assert "Cannot bitcast" in reason_for_loss(result)
    assert "or run in fp32" in " ".join(result["notes"])


def test_a_constant_that_was_cut_short_is_rounding():
    @triton.jit
    def exponential(x, y, N: tl.constexpr):
        tl.store(y + places(N), tl.exp2(tl.load(x + places(N)).to(tl.float32) * 1.442695))

    result = compare(torch.exp, launch(exponential))
    assert result["verdict"] == "rounding"
    assert result["coverage"]["sensitivity"] < 1e-4
    assert "1.442695" in result["step"]["lost_twins"][0]["what"]


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "identical"), (1.002, "defect")])
def test_a_branch_on_the_dtype_is_held_to_the_copys_branch(gain, verdict):
    @triton.jit
    def by_dtype(x, y, gain, N: tl.constexpr):
        value = tl.load(x + places(N))
        if value.dtype == tl.float16:
            value = value.to(tl.float32) * gain
        tl.store(y + places(N), value * 3)

    result = compare(lambda x: 3 * x, launch(by_dtype, gain))
    assert result["verdict"] == verdict
    assert 1e-4 <= result["coverage"]["sensitivity"] <= 1e-3 or verdict == "defect"


def test_random_numbers_are_no_defect():
    @triton.jit
    def drop(x, y, seed, N: tl.constexpr):
        tl.store(y + places(N), tl.where(tl.rand(seed, places(N)) > 0.5, tl.load(x + places(N)), 0))

    result = compare(launch(drop, 1), launch(drop, 2))
    assert result["verdict"] == "inconclusive"
    assert "random numbers" in missing_text(result)


def test_indices_follow_the_twin():
    @triton.jit
    def largest(x, y, index, N: tl.constexpr):
        rounded = (tl.load(x + places(N)) + 1000).to(tl.float16)
        best = tl.argmax(rounded, 0)
        tl.store(index + tl.program_id(0), best)
        tl.store(y + places(N), tl.where(tl.arange(0, N) == best, 1.0, 0.0))

    index = torch.zeros(ROWS, dtype=torch.int32)
    result = compare(lambda x: (x == x.amax(1, True)).to(x.dtype), launch(largest, index))
    assert_exact(result)
    assert result["step"]["near_ties"] > 0


def test_tensor_descriptors():
    @triton.jit
    def triple(x, y):
        y.store([0, 0], x.load([0, 0]) * 3)

    def activation(x):
        y = torch.empty_like(x)
        triple[(1,)](*(TensorDescriptor.from_tensor(t, [ROWS, WIDTH]) for t in (x, y)))
        return y

    assert_exact(compare(lambda x: 3 * x, activation))


def test_a_kernel_inside_a_custom_operator():
    @torch.library.custom_op("interpreted::wave", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return launch(wave, 0.3, tl.float32)(x)

    assert_exact(compare(plain_wave, operator))
