"""sweep, diff and replay."""

import json
import random
import shutil
import time
import unittest

from harness import HAS_AVX2, ROOT, SMALL, VALIDATOR, Case, main, save

AXES = {"dtype": ["fp32", "bf16"], "ranks": [2, 3], "seed": {"from": 1, "to": 5}}


class Study(Case):
    def config(self, **keys):
        path = self.dir / "config.json"
        path.write_text(
            json.dumps(
                {"op": "column-linear", "tokens": 7, "in": 26, "out": 34, "axes": AXES} | keys
            )
        )
        return path

    def lines(self, folder):
        found = [
            json.loads(line)
            for path in (self.dir / folder).glob("*.jsonl")
            for line in path.read_text().splitlines()
        ]
        return sorted(found, key=lambda report: report["case"])


class Sweep(Study):
    def test_a_sweep_killed_at_random_points_ends_equal_to_a_whole_one(self):
        config = self.config(axes=AXES | {"seed": {"to": 59}})
        self.shardiff("sweep", config, "--dir whole")
        whole, results = (self.dir / name / "results.jsonl" for name in ("whole", "killed"))
        dice = random.Random(0)
        for size in sorted(dice.sample(range(whole.stat().st_size * 3 // 4), 6)):
            with self.start("sweep", config, "--dir killed") as process:
                while process.poll() is None and not (
                    results.exists() and results.stat().st_size > size
                ):
                    time.sleep(0.001)
                process.kill()
            # As if the kill had come in the middle of a line.
            results.write_bytes(results.read_bytes()[: -dice.randint(1, 900)])
        self.shardiff("sweep", config, "--dir killed")
        self.assertEqual(results.read_bytes(), whole.read_bytes())

    def test_parts_and_devices_cover_every_case_once(self):
        self.shardiff("sweep", self.config(), "--dir out --part 1/2")
        summary = self.report("sweep", self.config(), "--dir out --part 2/2 --devices 0,1")
        self.assertEqual([report["case"] for report in self.lines("out")], list(range(20)))
        self.assertEqual(summary["counts"], {"rounding": 20})
        self.assertIn("ranks,3,10", (self.dir / "out" / "summary.csv").read_text())
        self.refuses("holds another sweep", "sweep", self.config(tokens=8), "--dir out")

    def test_an_unfinished_sweep_says_so(self):
        self.shardiff("sweep", self.config(), "--dir out --part 1/2")
        self.assertIn("only 10 of its 20 cases", self.shardiff("show out").stdout)
        self.shardiff("sweep", self.config(), "--dir out --part 2/2")
        self.assertNotIn("unfinished", self.shardiff("show out").stdout)

    def test_a_part_without_cases_is_no_pass(self):
        report = self.report("sweep", self.config(axes={}), "--dir out --part 2/2")
        self.assertEqual((report["verdict"], report["counts"]), ("listed", {}))

    def test_a_case_that_a_part_and_the_whole_both_ran_counts_once(self):
        self.shardiff("sweep", self.config(), "--dir out")
        self.shardiff("sweep", self.config(), "--dir other --part 1/2")
        for path in (self.dir / "other").glob("results*.jsonl"):
            path.rename(self.dir / "out" / path.name)
        self.assertEqual(
            self.report("sweep", self.config(), "--dir out")["counts"], {"rounding": 20}
        )

    def test_a_case_that_cannot_run_is_recorded_and_the_rest_go_on(self):
        cases = [{"backend": "sim:v100"}, {"in": 1e12}, {"inject": "wrong-scale"}, {}]
        self.shardiff("sweep", self.config(axes={}, cases=cases), "--dir out", status=2)
        self.assertEqual(
            [report["verdict"] for report in self.lines("out")],
            ["unsupported", "error", "defect", "rounding"],
        )
        for report in self.lines("out"):
            VALIDATOR.validate(report)
        self.refuses(
            "unknown dtype", "sweep", self.config(axes={"dtype": ["fp32", "fp33"]}), "--dir other"
        )

    def test_an_axis_of_files_leaks_no_user_name(self):
        (self.dir / "runs-of-quentin").mkdir()
        tensors = {"input": ([1, 2], [1, 2]), "weight": ([1, 2], [3, 4])}
        path = save(self.dir / "runs-of-quentin" / "x", tensors)
        config = self.config(tokens=1, out=1, axes={"inputs": [str(path)]}, **{"in": 2})
        self.shardiff("sweep", config, "--dir out", env={"USER": "quentin"})
        for written in (self.dir / "out").iterdir():
            self.assertNotIn("quentin", written.read_text())

    def test_run_with_several_cases_writes_a_report_a_line(self):
        self.assertIn("20 cases", self.shardiff("run", self.config(), "--json out.jsonl").stdout)
        self.assertEqual(len((self.dir / "out.jsonl").read_text().splitlines()), 20)


class Diff(Study):
    @unittest.skipUnless(HAS_AVX2, "OpenBLAS's Haswell kernels need AVX2")
    def test_machines_with_other_openblas_cores_part(self):
        for name, core in (("a", "Haswell"), ("b", "Haswell"), ("c", "Nehalem")):
            self.shardiff("sweep", self.config(), "--dir", name, env={"OPENBLAS_CORETYPE": core})
        self.assertEqual(self.report("diff a b")["verdict"], "same")
        report = self.report("diff a b c", status=1)
        self.assertEqual((report["agree"], report["outliers"]), ([["a", "b"], ["c"]], []))
        self.assertEqual(
            report["environments"], {"openblas_core": ["Haswell", "Haswell", "Nehalem"]}
        )

    def test_a_machine_that_disagrees_with_its_twins_stands_out(self):
        report = self.report("run clip", SMALL)
        for name in "abc":
            if name == "c":
                report["tensors"][0]["hash"]["sharded"] = "0" * 16
            (self.dir / name).write_text(json.dumps(report))
        self.assertEqual(self.report("diff a b c", status=1)["outliers"], ["c"])

    def test_a_run_with_another_algorithm_is_no_outlier(self):
        for name, flags in (("a", ""), ("b", ""), ("c", "--algo ordered")):
            self.shardiff(f"run row-linear --dtype fp32 --backend cpu {flags} --json {name}")
        report = self.report("diff a b c", status=1)
        self.assertEqual((report["agree"], report["outliers"]), ([["a", "b"], ["c"]], []))

    def test_cases_are_not_merged_and_summaries_are_refused(self):
        for name in "ab":
            config = self.config(axes={"backend": ["cpu", "sim:h100"]})
            self.shardiff("sweep", config, "--dir", name, "--json summary.json")
        self.assertEqual(self.report("diff a b")["compared"], 2)
        self.refuses("give its folder", "diff summary.json summary.json")

    def test_two_simulated_gpus_part_at_the_first_gemm(self):
        for gpu in ("a100", "h100"):
            self.shardiff(f"run row-linear --out-dtype fp32 --backend sim:{gpu} --json {gpu}")
        self.assertEqual(
            self.report("diff a100 h100", status=1)["changes"][0]["tensors"][0], "output"
        )


class Replay(Study):
    def test_a_simulated_report_replays_with_any_threads_but_not_on_another_gpu(self):
        self.shardiff(
            "run row-linear --dtype fp16 --out-dtype fp32 --backend sim:a100 --split-k 2",
            "--json r.json",
        )
        self.assertTrue(self.report("replay r.json", env={"SHARDIFF_THREADS": "1"})["simulated"])
        self.assertEqual(
            self.report("replay r.json --backend sim:h100", status=1)["verdict"], "changed"
        )

    @unittest.skipUnless(HAS_AVX2, "OpenBLAS's Haswell kernels need AVX2")
    def test_a_report_replays_on_its_own_core_unless_another_is_asked_for(self):
        self.env.pop("OPENBLAS_CORETYPE", None)
        self.shardiff(
            "run row-linear --dtype fp32 --json r.json", env={"OPENBLAS_CORETYPE": "Prescott"}
        )
        report = self.report("replay r.json")
        self.assertEqual((report["verdict"], report["environments"]), ("same", {}))
        report = self.report("replay r.json", status=1, env={"OPENBLAS_CORETYPE": "Haswell"})
        self.assertIn("OPENBLAS_CORETYPE is set", report["notes"][0])

    def test_user_files_are_found_by_their_hashes(self):
        tensors = {"input": ([1, 2], [1, 2]), "weight": ([1, 2], [3, 4])}
        self.shardiff("run row-linear --json r.json --inputs", save(self.dir / "x", tensors).name)
        self.shardiff("replay r.json")
        shutil.move(self.dir / "x", self.dir / "moved")
        self.refuses("is not here", "replay r.json")
        save(self.dir / "x", tensors | {"input": ([1, 2], [1, 3])})
        self.refuses("its hash differs", "replay r.json")
        self.shardiff("replay r.json --files moved")

    def test_check_and_compare_reports_replay(self):
        self.shardiff("run rmsnorm --ranks 2 --eps 0.1 --save s")
        for command in ("check rmsnorm --eps 0.1", "compare --only output"):
            self.shardiff(
                command, "s/full.safetensors s/rank0.safetensors s/rank1.safetensors --json r.json"
            )
            self.assertEqual(len(set(self.report("replay r.json")["verdicts"])), 1)

    def test_what_release_one_wrote_still_opens(self):
        old = ROOT / "tests" / "data" / "schema-1"
        self.shardiff("replay", old / "report.json")
        self.assertIn("split-sum", self.shardiff("show", old / "report.json").stdout)
        shutil.copytree(old / "sweep", self.dir / "sweep")
        self.assertEqual(self.report("sweep", old / "config.json", "--dir sweep")["cases"], 2)
        self.shardiff("sweep", old / "config.json", "--dir fresh")
        self.assertEqual(self.report("diff sweep fresh")["compared"], 2)
        (self.dir / "newer").write_text(
            json.dumps(json.loads((old / "report.json").read_text()) | {"schema": 2})
        )
        self.refuses("Use a newer one", "show newer")


if __name__ == "__main__":
    main()
