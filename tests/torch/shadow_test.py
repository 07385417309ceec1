"""What a capture promises about the run that it watches."""

import copy
import io
import json
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import redirect_stderr
from pathlib import Path

import models
import shardiff
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import Run, finish, start_ranks
from shardiff.compat import unobserved
from shardiff.record.norm_forms import default_epsilon
from shardiff.rendezvous import presence
from shardiff.shadow.run import ShadowRun
from torch import nn


def train(model, inputs, steps=2):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).float().square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def hooks_and_patches(model):
    hooks = [
        (len(m._forward_hooks), len(m._forward_pre_hooks), len(m._forward_hooks_always_called))
        for m in model.modules()
    ]
    hooks += [len(p._backward_hooks or ()) for p in model.parameters()]
    patched = torch.tensor, torch.as_tensor, threading.Thread.start, torch._C.Future.then
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    optimizers = len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks)
    own = [dict(vars(cls)) for cls in (torch.Tensor, torch.UntypedStorage)]
    return hooks, patched, modes, optimizers, own, torch._dynamo.eval_frame._stance.stance


def twin_of(function, *inputs):
    """The twin of what a function returns, and the kinds of event on the way."""
    shadow = ShadowRun()
    with shadow.active():
        result = function(*inputs)
        with unobserved():
            twin = shadow.twin(result.detach())
            twin = (result if twin is None else twin).to(torch.float64, copy=True)
    return twin, {event.kind for event in shadow.events}


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.dir = Path(folder.name)
        torch.manual_seed(0)


class RealRun(Case):
    def test_capturing_changes_no_bit(self):
        vision = nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Flatten(),
            nn.Linear(144, 3),
        )
        encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        for dtype in (torch.float32, torch.bfloat16):
            for model, x in (
                (models.Llama(bias=True), torch.randint(models.VOCABULARY, (2, 9))),
                (vision, torch.randn(4, 3, 8, 8).to(dtype)),
                (encoder, torch.randn(2, 5, 16).to(dtype)),
            ):
                plain, watched = (copy.deepcopy(model).to(dtype) for _ in range(2))
                torch.manual_seed(1)
                train(plain, x)
                torch.manual_seed(1)
                with shardiff.capture(watched, self.dir):
                    train(watched, x)
                torch.testing.assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)

    def test_everything_is_restored_after_an_exception_too(self):
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        train(model, torch.randn(3, 4))
        before = hooks_and_patches(model)
        with shardiff.capture(model, self.dir / "whole"):
            train(model, torch.randn(3, 4))
        self.assertEqual(hooks_and_patches(model), before)
        with (
            self.assertRaisesRegex(RuntimeError, "shapes"),
            shardiff.capture(model, self.dir / "cut"),
        ):
            train(model, torch.randn(3, 4))
            model(torch.randn(3, 5))
        self.assertEqual(hooks_and_patches(model), before)
        with (
            self.assertRaisesRegex(RuntimeError, "nested"),
            shardiff.capture(model, self.dir / "a"),
        ):
            shardiff.capture(model, self.dir / "b").__enter__()
        self.assertEqual(hooks_and_patches(model), before)

    def test_a_near_tie_follows_the_twin_and_is_counted(self):
        x = torch.tensor([1.0, 1.0]).bfloat16()
        nudge = torch.tensor([0, 1e-3]).bfloat16()
        self.assertEqual(int((x + nudge).argmax()), 0)
        twin, events = twin_of(lambda: (x + nudge).argmax().float())
        self.assertEqual((float(twin), events), (1, {"earlier", "near-tie"}))

    def test_an_overflow_is_not_hidden_from_the_program(self):
        x = torch.tensor([6e4]).half()
        self.assertEqual(float(twin_of(lambda: (x + x).isfinite().float())[0]), 0)

    def test_a_rank_outside_the_capture_is_named_and_hangs_nobody(self):
        def step(run):
            presence.PATIENCE_SECONDS = 0.2
            model, said = nn.Linear(4, 4), io.StringIO()

            def work(times):
                for _ in range(times):
                    model(torch.ones(2, 4)).sum().backward()
                    dist.all_reduce(model.bias.grad)

            with redirect_stderr(said):
                if run.case == "leaves early":
                    with run.capture(model):
                        work(1)
                        if run.rank == 0:
                            dist.distributed_c10d._get_default_store().wait(["left"])
                            work(1)
                    dist.distributed_c10d._get_default_store().set("left", "1")
                    work(run.rank)
                elif run.rank == 0:
                    with run.capture(model):
                        work(2)
                else:
                    work(2)
            assert model.bias.grad.tolist() == [12] * 4
            assert run.rank == 1 or "outside the capture" in said.getvalue()

        for case in ("never enters", "leaves early"):
            (self.dir / case).mkdir()
            runs = [
                Run(case, torch.float32, "sharded", rank, 2, self.dir / case) for rank in (0, 1)
            ]
            self.assertTrue(finish(start_ranks(step, runs)), case)


class Twins(Case):
    def test_twins_are_what_fp64_computes(self):
        def out_argument(x):
            return torch.add(x, x / 3, out=x.new_empty(0))

        def views(x):
            y = x / 3
            y[1:, ::2].T.mul_(0.7)
            y[0] = y[2].flip(0)
            return y.unfold(1, 2, 1).sum(-1)

        def statistics(x):
            mean, variance = x.new_zeros(6), x.new_ones(6)
            F.batch_norm(x / 3, mean, variance, training=True)
            return variance

        def copied(x):
            with torch.inference_mode():
                return (x / 3).T.reshape(-1).to(torch.float64).clone()

        x = torch.randn(4, 6).bfloat16()
        for function in (
            out_argument,
            views,
            statistics,
            copied,
            lambda x: x * x.new_tensor([0.1]) + torch.full_like(x, 0.3),
            lambda x: x * (x / 3).sum().item() * (x / 7).tolist()[0][0],
            lambda x: (
                torch.fft.rfft(x.to(torch.promote_types(x.dtype, torch.float32)) / 3).conj().imag
            ),
            lambda x: torch.baddbmm(x.new_empty(1, 4, 4), x[None] / 3, x.T[None], beta=0),
        ):
            twin, events = twin_of(function, x)
            self.assertNotIn("lost", events, function)
            torch.testing.assert_close(twin, function(x.double()), rtol=1e-13, atol=1e-14)

    def test_a_ratio_of_integers_is_wide(self):
        self.assertEqual(float(twin_of(lambda: torch.tensor(1) / torch.tensor(3))[0]), 1 / 3)

    def test_a_tensor_that_is_made_of_tensors_has_their_twins(self):
        x = torch.randn(5)
        twin, _ = twin_of(lambda x: torch.tensor([[x[0] / 3, x[1] / 7]]), x)
        self.assertEqual(twin.tolist(), [[float(x[0]) / 3, float(x[1]) / 7]])

    def test_a_deep_copy_has_the_twin_too(self):
        x = torch.randn(5)
        twin, events = twin_of(lambda x: copy.deepcopy((x / 3)[1:]) + 0, x)
        self.assertNotIn("lost", events)
        self.assertTrue(twin.equal(x[1:].double() / 3))

    def test_a_twin_that_is_lost_is_noticed(self):
        def through_numpy(x):
            y = x / 3
            y.numpy()[0] *= 2
            return y + 0

        def through_bytes(x):
            return (x / 3).view(torch.uint8).clone().view(torch.float32)

        x = torch.randn(5)
        for function in (through_numpy, through_bytes):
            twin, events = twin_of(function, x)
            self.assertIn("lost", events, function)
            torch.testing.assert_close(twin.float(), function(x))


class Calls(Case):
    def test_check_gives_the_report_and_assert_same_its_text(self):
        model, x = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(6, 4)
        for name, factor in (("a", 1), ("b", 1), ("-c", 1.00001)):
            model.zero_grad()
            with shardiff.capture(model, self.dir / name):
                (model(x).sum() * factor).backward()
        self.assertEqual(shardiff.check(self.dir / "a", self.dir / "b")["verdict"], "identical")
        shardiff.assert_same(self.dir / "a", self.dir / "b")
        with self.assertRaisesRegex(AssertionError, r"(?s)DEFECT.*loss.*1\.00001 times"):
            shardiff.assert_same(self.dir / "a", self.dir / "-c")
        with self.assertRaisesRegex(shardiff.ShardiffError, "not a folder"):
            shardiff.check(self.dir / "a", self.dir / "d")

    def test_a_norm_is_judged_with_the_default_epsilon_of_this_pytorch(self):
        for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            # Far below the epsilon's root, the norm divides by that root alone.
            x = torch.full((4,), 2.0**-14, dtype=dtype) * (2.0**-30 if dtype.itemsize == 8 else 1)
            used = (x / F.rms_norm(x, (4,)))[0].item() ** 2
            self.assertAlmostEqual(default_epsilon(dtype) / used, 1, delta=0.05, msg=dtype)

    def test_a_compact_capture_holds_nothing_of_a_parameters_size(self):
        model = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024))
        with shardiff.capture(model, self.dir, compact=True):
            train(model, torch.randn(4, 1024))
        self.assertLess((self.dir / "rank0.safetensors").stat().st_size, model[0].weight.nbytes / 4)

    def test_importing_the_package_does_not_import_torch(self):
        code = "import json, sys, shardiff; print(json.dumps('torch' in sys.modules))"
        self.assertFalse(json.loads(subprocess.check_output([sys.executable, "-c", code])))


if __name__ == "__main__":
    unittest.main()
