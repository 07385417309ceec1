"""The CUDA backend against tests/stand_in. None of this says anything about a real GPU."""

import os
import re
import shutil
import sys
import unittest
from pathlib import Path

from harness import SHARDIFF, SMALL, Case, main
from stand_in import SHAPE, STAND_IN, StandIn

NEW_TORCH = """
from types import SimpleNamespace as Space
cuda = Space(is_available=lambda: True)
backends = Space(
    cuda=Space(cublas_workspace_size=lambda: 4 << 20, cublaslt_workspace_size=lambda: 2 << 20)
)
"""
OLD_TORCH = """
import os
from types import SimpleNamespace as Space
def linear(*operands):
    with open(os.environ["CUBLASLT_LOG_FILE"], "w") as log:
        log.write("[cublasLt][1][Trace][cublasLtMatmul] A=0X1 workSpaceSizeInBytes=8388608 beta=0")
cuda = Space(is_available=lambda: True, synchronize=lambda: None)
backends, nn = Space(cuda=None), Space(functional=Space(linear=linear))
float16, ones = None, lambda *sizes, **options: [None]
"""


@unittest.skipUnless(STAND_IN, "this build has no CUDA backend")
class Kernels(Case):
    def test_the_ptx_leaves_no_operation_to_the_compilers_choice(self):
        ptx = Path(os.environ["SHARDIFF_PTX"]).read_text()
        instructions = set(re.findall(r"^\s+(?:@!?%p\d+ )?([a-z]+\.[\w.]+)", ptx, re.MULTILINE))
        self.assertLessEqual({"add.rn.f32", "mul.rn.f32", "div.rn.f32"}, instructions)
        # Without .rn, the assembler is free to fuse a product and a sum.
        loose = r"^(fma|mad)\b.*\.b?f\d|\.ftz|\.approx|^div\.full|^(add|sub|mul)\.f\d"
        self.assertEqual([name for name in instructions if re.search(loose, name)], [])


@unittest.skipIf(Path("/dev/nvidiactl").exists(), "this machine has a GPU")
class WithoutGpu(Case):
    def test_cuda_exits_3_with_the_reason(self):
        for command in (
            "run clip --backend cuda",
            "algos --backend cuda",
            "run clip --collective nccl",
            "doctor --record out",
        ):
            self.refuses("NVIDIA driver" if STAND_IN else "built without CUDA", command, status=3)


class Backend(StandIn):
    def test_doctor_finds_it_and_every_operator_is_right(self):
        report = self.report("doctor --backend cuda")
        self.assertIn(
            "20 cases", next(c["detail"] for c in report["checks"] if c["name"] == "cuda")
        )
        self.assertEqual(len(report["capabilities"]["bf16"]), 3)
        for flags in (
            "block",
            "grad-sync",
            "row-linear --dtype e4m3",
            "column-linear --prefer-cublaslt --out-dtype fp32",
            "column-linear --micro-batches 2 --main-grad fp32 --fuse-accumulation",
            "row-linear --reduced-precision-reduction=false",
        ):
            self.assertEqual(
                self.report("run", flags, SMALL)["environment"]["device"], "Stand-in GPU"
            )

    def test_routes_are_pytorchs(self):
        def classic(flags, **options):
            gemms = self.report("run column-linear --ranks 1", SMALL, flags, **options)["gemms"]
            return [gemm["chosen"].startswith("classic,id=66") for gemm in gemms[:3]]

        self.assertEqual(classic(""), [False, True, True])
        self.assertEqual(classic("--bias none"), [True, True, True])
        self.assertEqual(classic("--prefer-cublaslt"), [False, False, False])
        self.assertEqual(classic("", env={"STAND_IN_FAULT": "no-heuristic"}), [True, True, True])
        self.shardiff("run row-linear --dtype fp16 --accumulate fp16", SMALL, status=1)

    def test_fewer_multiprocessors_change_the_choice_on_both_routes(self):
        def splits(command):
            report = self.report(command, "--tokens 8 --in 256 --out 24 --ranks 1")
            return ["split" in gemm["chosen"] for gemm in report["gemms"] if gemm["k"] == 256]

        for route in ("--bias none", "--prefer-cublaslt"):
            run = f"run column-linear {route}"
            self.assertEqual(splits(run), [True, True])
            self.assertEqual(splits(f"{run} --sm-count 8"), [False, False])
            self.assertEqual(splits(f"{run} --sharded.sm-count 8"), [True, False])
        self.assertEqual(set(splits("algos")), {True})
        self.assertEqual(set(splits("algos --sm-count 8")), {False})
        self.refuses("this GPU has", "run row-linear --sm-count 5000", SMALL)

    def test_every_failure_exits_3_with_its_reason(self):
        for fault, reason in {
            "busy": "make a context",
            "cublas-start": "start cuBLASLt",
            "out-of-memory": "allocate",
            "gemm": "could not multiply",
            "old-driver": "older driver",
            "launch": "launch column_sums",
        }.items():
            self.refuses(reason, "run row-linear", SMALL, status=3, env={"STAND_IN_FAULT": fault})
        self.assertEqual(
            self.report("run clip", env={"STAND_IN_FAULT": "no-device"})["environment"]["backend"],
            "cpu",
        )
        self.refuses("there is no --device 5", "run clip --device 5", status=3)
        self.refuses("cannot load libcublasLt", "run clip --cublas missing.so", status=3)
        self.refuses("cannot import torch", "run clip --from-python false", status=3)
        self.refuses("cannot run id=66", "run row-linear --algo id=66,tile=8x8", status=3)

    def test_libraries_come_from_where_they_are_asked_for(self):
        self.move_libraries_into_wheels()
        for flags in ("--cublas own", "--cublas own/libcublas.so.13", "--from-python ./python"):
            self.assertEqual(
                self.report("run row-linear", SMALL, flags)["environment"]["cublas"], "13.0.0"
            )

    def test_an_installed_binary_takes_the_libraries_of_its_environment(self):
        self.move_libraries_into_wheels()
        site = self.dir / "venv" / "lib" / "python3.12" / "site-packages"
        for folder in (site / "shardiff", site / "nvidia" / "cu13", self.dir / "venv" / "bin"):
            folder.mkdir(parents=True)
        (self.dir / "own").rename(site / "nvidia" / "cu13" / "lib")
        installed = shutil.copy(SHARDIFF, self.dir / "venv" / "bin")
        report = self.report("run row-linear --collective nccl", SMALL, executable=installed)
        self.assertEqual(report["environment"]["cublas"], "13.0.0")

    def test_workspaces_are_pytorchs(self):
        def sizes(flags="", **variables):
            facts = self.report("run row-linear", SMALL, flags, env=variables)["environment"]
            return int(facts["cublas_workspace"]) >> 10, int(facts["cublaslt_workspace"]) >> 10

        self.assertEqual(sizes(), (32768, 1024))
        small = {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}
        self.assertEqual(sizes(**small), (128, 128))
        self.assertEqual(sizes(**small, TORCH_CUBLASLT_UNIFIED_WORKSPACE="0"), (128, 1024))
        for fake, expected in ((NEW_TORCH, (4096, 2048)), (OLD_TORCH, (32768, 8192))):
            (self.dir / "torch.py").write_text(fake)
            flags = f"--cublas lib --from-python {sys.executable}"
            self.assertEqual(sizes(flags, PYTHONPATH=str(self.dir)), expected)

    def test_errors_carry_the_librarys_own_words(self):
        self.refuses(
            "(the kernel could not be launched)",
            "run row-linear",
            SMALL,
            status=3,
            env={"STAND_IN_FAULT": "gemm"},
        )
        self.refuses(
            "(no kernel has this configuration)", "run row-linear --algo id=66,tile=8x8", status=3
        )

    def test_a_classic_pin_runs_only_if_it_is_true(self):
        for pin in ("classic", "classic,id=66", "classic,id=66,tile=64x64,stages=64xAUTO"):
            self.shardiff("run row-linear --algo", pin, SMALL)
        for pin in ("classic,id=21,tile=64x64,stages=32x3", "classic,id=66,split-k=2"):
            self.refuses(
                "classic call runs classic,id=66", "run row-linear --algo", pin, SMALL, status=3
            )

    def test_doctor_fails_a_gpu_that_refuses_a_dtype_that_it_has(self):
        report = self.report("doctor --backend cuda", status=3, env={"STAND_IN_FAULT": "no-bf16"})
        self.assertEqual(report["verdict"], "failed")

    def test_a_gpus_report_replays_on_the_simulator(self):
        self.shardiff("run column-linear --out-dtype fp32 --json known.json", SHAPE)
        self.shardiff(
            "run column-linear --json unknown.json",
            SHAPE,
            env={"STAND_IN_FAULT": "unknown-default"},
        )
        self.env = self.plain_env
        self.assertEqual(self.report("replay known.json")["environment"]["backend"], "sim:h100")
        report = self.report("replay unknown.json", status=3)
        self.assertEqual(
            [result["sharded"] for result in report["replayed"]], ["declined"] * 3 + ["same"]
        )
        self.assertIn("id=41", " ".join(report["notes"]))

    def test_recorded_dot_products_are_read_back(self):
        self.assertEqual(
            self.report("doctor --record dots --vectors dots")["vectors"],
            {"files": 8, "cases": 2048, "matched": 2048},
        )


class Nccl(StandIn):
    def setUp(self):
        super().setUp()
        if b"ncclAllReduce" not in Path(STAND_IN).read_bytes():
            self.skipTest("this build has no NCCL")

    def test_a_process_for_each_rank_gives_the_in_process_bits(self):
        for flags in (
            "column-linear --ranks 2 --overlap",
            "block --ranks 3 --sequence-parallel",
            "grad-sync --ranks 4 --shard-size 2",
            "all-reduce --ranks 4",
        ):
            apart, together = (
                self.report("run", flags, SMALL, how)
                for how in ("--collective nccl", "--order pairwise")
            )
            self.assertEqual(
                [t["hash"] for t in apart["tensors"]], [t["hash"] for t in together["tensors"]]
            )
        self.shardiff(
            "run row-linear --collective nccl --inject missing-reduction", SMALL, status=1
        )

    def test_a_rank_that_dies_or_hangs_ends_the_run(self):
        for fault, reason in {
            "dies": "rank 1 died",
            "hang": "has died or hangs",
            "error": "finish a collective",
            "refuses": "NCCL refuses",
        }.items():
            timeout = 2 if fault == "hang" else 60
            done = self.shardiff(
                "run row-linear --collective nccl --ranks 2 --json r.json --timeout",
                timeout,
                SMALL,
                status=3,
                env={"STAND_IN_FAULT": f"nccl-{fault}"},
            )
            self.assertIn(reason, done.stderr)
            self.assertEqual(list(self.dir.glob("r.json*")), [])

    def test_a_sweep_on_a_device_that_is_missing_records_nothing(self):
        done = self.shardiff("sweep clip --backend cuda --dir out --devices 9", status=3)
        self.assertIn("there is no --device 9", done.stderr)
        self.assertEqual(list((self.dir / "out").glob("results*")), [])


if __name__ == "__main__":
    main()
