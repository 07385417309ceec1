"""The CUDA backend against tests/stand_in. None of this says anything about a real GPU."""

import json
import os
import subprocess
import unittest
from pathlib import Path

from harness import ROOT, SHARDIFF, SMALL, Case, main, tensor

STAND_IN = os.environ.get("SHARDIFF_STAND_IN")
LIBRARIES = ["libcuda.so.1", "libcublasLt.so.13", "libcublas.so.13", "libnccl.so.2"]
# The stand-in's heuristic splits k for the shard of this shape, and not for the whole.
SHAPE = "--tokens 16 --in 200 --out 64 --ranks 2"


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

    def test_gpu_check_carries_on_after_failures(self):
        command = [ROOT / "scripts" / "gpu-check", self.dir, SHARDIFF]
        done = subprocess.run(
            command, capture_output=True, text=True, env=self.env | {"PYTHON": "false"}
        )
        self.assertEqual(
            (done.returncode, done.stdout.splitlines()[-1]), (1, "0 passed, 17 failed, 1 skipped")
        )


@unittest.skipUnless(STAND_IN, "this build has no CUDA backend")
class StandIn(Case):
    def setUp(self):
        super().setUp()
        self.plain_env = dict(self.env)
        (self.dir / "lib").mkdir()
        for name in LIBRARIES:
            (self.dir / "lib" / name).symlink_to(STAND_IN)
        self.env["LD_LIBRARY_PATH"] = str(self.dir / "lib")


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

    def test_algos_finds_the_other_class_and_the_way_out(self):
        report = self.report("algos --out-dtype fp32", SHAPE)
        full, shard = report["gemms"][:2]
        self.assertEqual(sum(len(group["algorithms"]) for group in full["classes"]), 22)
        self.assertIn("split-k=2", shard["chosen"])
        self.assertEqual(full["classes"][0]["schedule"], "serial")
        self.assertEqual(
            [(a["same_class"], a["split_sum"]) for a in report["answers"]],
            [(False, False), (False, True), (True, False)],
        )
        for flags, verdict in (
            ("", "rounding"),
            ("--algo " + report["answers"][0]["algo"], "identical"),
        ):
            self.assertEqual(
                tensor(self.report("run column-linear --out-dtype fp32", SHAPE, flags), "output")[
                    "verdict"
                ],
                verdict,
            )

    def test_exhaustive_adds_algorithms_but_no_class(self):
        usual, every = (
            self.report("algos --tokens 4 --in 70 --out 4 --ranks 1", flag)["gemms"][0]
            for flag in ("", "--exhaustive")
        )
        self.assertEqual(
            {group["hash"] for group in usual["classes"]},
            {group["hash"] for group in every["classes"]},
        )
        self.assertGreater(
            len(every["classes"][0]["algorithms"]), len(usual["classes"][0]["algorithms"])
        )
        self.assertEqual((len(usual["cut_off"]), every["cut_off"]), (1, []))

    def test_broken_algorithms_are_caught(self):
        for fault, problem in (
            ("drops-terms", "last 1 term"),
            ("unwritten", "unwritten"),
            ("overrun", "outside its output"),
        ):
            classes = self.report("algos", SHAPE, status=1, env={"STAND_IN_FAULT": fault})["gemms"][
                0
            ]["classes"]
            broken = [group for group in classes if group["problems"]]
            self.assertEqual(
                {name[:5] for group in broken for name in group["algorithms"]}, {"id=21"}
            )
            self.assertIn(problem, " ".join(broken[0]["problems"]))
        self.assertNotIn(
            "id=21",
            json.dumps(
                self.report("algos", SHAPE, env={"STAND_IN_FAULT": "refuses-to-start"})["gemms"]
            ),
        )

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
        (self.dir / "own").mkdir()
        for name in LIBRARIES[1:]:
            (self.dir / "lib" / name).rename(self.dir / "own" / name)
        python = self.dir / "python"
        python.write_text(
            f"#!/bin/sh\nls -d {self.dir}/own/* | sed 's/^/7f00-7f01 r-xp 0 0:0 1  /'\n"
        )
        python.chmod(0o755)
        for flags in ("--cublas own", "--cublas own/libcublas.so.13", "--from-python ./python"):
            self.assertEqual(
                self.report("run row-linear", SMALL, flags)["environment"]["cublas"], "13.0.0"
            )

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
