"""fp64 copies of kernels that are compiled for sm_90. No GPU runs them."""

import pytest

pytest.importorskip("triton", reason="it needs Triton, which scripts/test installs")

import runpy
from pathlib import Path

import torch
import triton
import triton.language as tl
from one_layer import ROWS, WIDTH, assert_exact, compare, launch, reason_for_loss
from shardiff.binary import find_binary
from shardiff.shadow.triton.widening import NoWideCopy, WideKernel
from stand_in_driver import LAUNCHES, SHARED_MEMORY, Driver
from support import ROOT
from triton.language.extra import libdevice

triton.runtime.driver.set_active(Driver())


@pytest.fixture(autouse=True)
def no_launches_yet():
    LAUNCHES.clear()


@triton.jit
def wave(x, y, gain, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + at, tl.sin(tl.load(x + at).to(tl.float32) * gain))


@triton.jit
def compile_only(x, WHAT: tl.constexpr):
    at = x + tl.arange(0, 128)
    value = tl.load(at).to(tl.float32)
    if WHAT == "mathematics":
        value = (
            tl.sigmoid(value) + tl.erf(value) + libdevice.tanh(value) + libdevice.pow(value, 1.5)
        )
    elif WHAT == "scans and atomics":
        tl.atomic_add(at, tl.cumsum(value) + tl.max(value))
    elif WHAT == "fp8":
        value = value.to(tl.float8e4nv).to(tl.float32)
    elif WHAT == "random":
        value = tl.rand(1, tl.arange(0, 128))
    elif WHAT == "assembly":
        value = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=r,r", [value], tl.float32, True, 1
        )
    elif WHAT == "fast_expf":
        value = libdevice.fast_expf(value)
    elif WHAT == "tile":
        tile = tl.load(x + tl.arange(0, 256)[:, None] * 256 + tl.arange(0, 128)[None, :])
        value = tl.sum(tl.dot(tl.trans(tile), tile), 0)
    tl.store(at, value)


def launch_wide(what):
    wide = WideKernel(compile_only)
    arguments = torch.zeros(128, dtype=torch.float64), what
    wide.launch(triton.JITFunction.run, arguments, {"grid": (1,), "warmup": False})
    return wide


def cached_files():
    return sorted(Path("cache").rglob("*"))


def test_the_users_compilations_stay_as_they_are():
    activation = launch(wave, 0.3)
    activation(torch.zeros(ROWS, WIDTH).half())
    files, kernels = cached_files(), dict(wave.device_caches[0][0])
    assert_exact(compare(lambda x: (0.3 * x).sin(), activation))
    assert files
    assert (cached_files(), wave.device_caches[0][0]) == (files, kernels)
    assert [types - {"constexpr"} for _, types, _ in LAUNCHES[1:]] == [
        {"*fp16", "fp32"},
        {"*fp64", "fp64"},
    ]


def test_the_launches_of_gpu_check_are_tuned_without_twins_and_fit_with_fewer_stages():
    assert (
        runpy.run_path(str(ROOT / "scripts/triton_launches.py"))["main"](find_binary(), ".", "cpu")
        == 0
    )
    products = [("*fp64" in types, made) for name, types, made in LAUNCHES if name == "product"]
    assert [is_wide for is_wide, _ in products[:4]] == [False, False, False, True]
    assert {made.num_stages for is_wide, made in products if not is_wide} == {3}
    assert {made.num_stages for is_wide, made in products if is_wide} == {1}
    assert max(made.shared for _, made in products) <= SHARED_MEMORY


@pytest.mark.parametrize("what", ["mathematics", "scans and atomics", "fp8", "random"])
def test_these_compile_in_fp64(what):
    assert launch_wide(what).draws == (what == "random")


@pytest.mark.parametrize(
    ("what", "reason"),
    [
        ("assembly", "still has fp32"),
        ("fast_expf", "does not compile"),
        ("tile", "too much shared memory"),
    ],
)
def test_these_say_why_they_do_not(what, reason):
    with pytest.raises(NoWideCopy, match=reason):
        launch_wide(what)
    assert not LAUNCHES


def test_the_reason_reaches_the_report():
    @triton.jit
    def root(x, y, N: tl.constexpr):
        at = tl.program_id(0) * N + tl.arange(0, N)
        tl.store(y + at, tl.sqrt_rn(tl.abs(tl.load(x + at).to(tl.float32))))

    assert "Expected dtype" in reason_for_loss(compare(lambda x: x.abs().sqrt(), launch(root)))
