"""compare on what PyTorch, NumPy, DeepSpeed and Megatron really write."""

import json
import shutil
import subprocess

from harness import Case, main, make_captures, needs_packages, needs_torch


class Saved(Case):
    root = None

    def compare(self, *names, flags="", status=0):
        return self.report("compare", *(self.root / name for name in names), flags, status=status)

    def assert_identical(self, *names, tensors):
        report = self.compare(*names)
        self.assertEqual((report["verdict"], len(report["tensors"])), ("identical", tensors))
        return report


@needs_torch()
class Checkpoints(Saved):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "make_checkpoints.py")

    def test_fsdp_across_tensor_parallelism_is_identical_to_the_hugging_face_folder(self):
        for form in (
            "dcp",
            "dcp-safetensors",
            "dcp-hf",
            "dtensors",
            "hf/model.safetensors.index.json",
        ):
            with self.subTest(form):
                self.assert_identical("hf", form, tensors=17)
                self.assert_identical(form, "dcp", tensors=17)
        self.assert_identical("hf", *(f"dtensors/rank{rank}.pt" for rank in range(4)), tensors=17)

    def test_optimizer_state_is_compared_across_meshes(self):
        report = self.assert_identical("trained1", "trained4", tensors=17 + 3 * 16)
        self.assertIn("'epoch' is 1 and 4", report["notes"][0])
        report = self.assert_identical("hf", "trained4", tensors=17)
        self.assertEqual(report["tensors"][0]["actual_name"], "model.embed.weight")
        self.assertIn("48 tensors of training state", report["notes"][0])
        # A checkpoint for resuming has lost something if it lacks the state.
        self.assertEqual(len(self.compare("trained4", "dcp", status=1)["only_expected"]), 48)

    def test_each_fault_of_a_conversion_is_named(self):
        for folder, cause, evidence in (
            ("shards", "shard-order", "holds the expected one's 8-15, 0-7"),
            ("sections", "shard-order", "holds the expected one's 2-8, 0-1, 9-11"),
            ("rope", "shard-order", "other RoPE order: in each head of 8"),
            ("transposed", "shard-order", "transposed"),
            ("twice", "aliased-weight", "layers.0.down.weight, which is stored twice"),
            ("exchanged", "shard-order", "are exchanged"),
            ("renamed-exchanged", "shard-order", "are exchanged"),
            ("padded", "padding", "from 13 to 16"),
            ("widened", "low-precision-operands", "cast to fp16"),
            ("cast", "low-precision-operands", "cast to bf16"),
            ("drifted", "replicas-disagree", "rank0.pt and rank1.pt"),
        ):
            with self.subTest(folder):
                causes = self.compare("dcp", folder, flags="--bitwise", status=1)["causes"]
                self.assertEqual({each["name"] for each in causes}, {cause})
                self.assertIn(evidence, causes[0]["evidence"])
        self.assertIn(
            "half a head apart, where",
            self.compare("rope", "hf", status=1)["causes"][0]["evidence"],
        )
        self.assertEqual(self.compare("hf", "retrained", status=1)["causes"], [])

    def test_an_absent_tied_weight_is_a_fault_unless_the_configuration_ties_it(self):
        report = self.compare("tied", "headless", status=1)
        self.assertIn("tied weight is absent", report["causes"][0]["evidence"])
        self.assertIn(
            "is absent", self.assert_identical("tied", "headless-tied", tensors=16)["notes"][0]
        )
        self.assertEqual(
            self.compare("hf", "headless-tied", status=1)["only_expected"], ["head.weight"]
        )

    def test_other_names_are_paired_by_content_or_by_rule(self):
        report = self.assert_identical("hf", "renamed", tensors=17)
        names = {each["name"]: each.get("actual_name") for each in report["tensors"]}
        self.assertEqual(names["layers.1.down.bias"], "net.blocks.1.fc2.bias")
        self.assertEqual(names["layers.1.norm.weight"], "net.blocks.1.norm.weight")
        crossed = "--name layers.0.*=layers.1.* --name layers.1.*=layers.0.* --only *down.weight"
        self.assertEqual(self.compare("hf", "exchanged", flags=crossed)["verdict"], "identical")
        self.refuses(
            "pairs no tensors", "compare", self.root / "hf", self.root / "dcp", "--name a=b"
        )

    def test_the_worst_tensor_comes_first_with_its_first_difference(self):
        text = self.shardiff("compare", self.root / "hf", self.root / "rope", status=1).stdout
        self.assertRegex(text, r"first at\nlayers.1.q.weight .* different +\[1, 0\]\n")

    def test_a_missing_chunk_or_file_is_named(self):
        for form, file, said in (
            ("dcp", "__2_0.distcp", "__2_0.distcp is missing"),
            ("hf", "model-00002-of-00002.safetensors", "00002.safetensors is missing"),
            ("dtensors", "rank3.pt", "no chunk holds [4:8, 6:12]"),
        ):
            shutil.copytree(self.root / form, self.dir / form)
            (self.dir / form / file).unlink()
            report = self.report("compare", self.root / "hf", form, status=4)
            self.assertIn(said, report["missing"][0]["what"])
        self.shardiff("compare", self.root / "hf", "dtensors --fail-on bits", status=4)
        self.shardiff("compare", self.root / "hf", "dtensors --only table")

    def test_no_path_leads_out_of_the_folder(self):
        shutil.copytree(self.root / "hf", self.dir / "inside")
        part = self.dir / "inside/model-00001-of-00002.safetensors"
        outside = part.rename(self.dir / "outside.safetensors")
        part.symlink_to(outside)
        self.refuses("leads out of the folder", "compare inside inside")
        for path in ("../outside.safetensors", str(outside)):
            index = {"weight_map": {"embed.weight": path}}
            (self.dir / "inside/model.safetensors.index.json").write_text(json.dumps(index))
            self.refuses("leads out of the folder", "compare inside inside")

    def test_the_links_of_hugging_faces_cache_are_followed(self):
        blobs = shutil.copytree(self.root / "hf", self.dir / "cache/blobs")
        (snapshot := self.dir / "cache/snapshots/main").mkdir(parents=True)
        for blob in blobs.iterdir():
            (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
        self.shardiff("compare", snapshot, self.root / "dcp")

    def test_a_report_of_folders_is_replayed(self):
        self.shardiff("compare", self.root / "hf", self.root / "dcp", "--json r.json")
        self.assertEqual(self.report("replay r.json --files", self.root)["verdict"], "same")

    def test_no_tensor_hides_in_an_object_or_a_second_save(self):
        files = sorted(path.name for path in (self.root / "a").iterdir())
        self.assertEqual(len(files), 20)
        for name in files:
            with self.subTest(name):
                self.assertEqual(self.compare(f"a/{name}", f"a/{name}")["notes"], [])
                tensors = self.compare(f"a/{name}", f"b/{name}", status=1)["tensors"]
                self.assertEqual(max(each["bitwise"]["max_abs"] for each in tensors), 8)

    def test_bytes_after_the_data_are_refused(self):
        for name in ("a/two.pt", "a/two.npy", "a/legacy.pt", "hf/model-00001-of-00002.safetensors"):
            (self.dir / "longer").write_bytes((self.root / name).read_bytes() + b"more bytes")
            self.refuses("bytes", "compare longer longer")

    def test_every_code_of_the_rarer_floats_has_pytorchs_value(self):
        report = self.compare("codes.pt", "decoded.pt", flags="--equal-nan")
        self.assertEqual([each["bitwise"]["different"] for each in report["tensors"]], [0, 0, 0])
        self.assertEqual(
            [each["dtype"] for each in report["tensors"]], ["e4m3fnuz", "e5m2fnuz", "e8m0"]
        )

    def test_a_file_and_a_report_may_come_from_a_pipe(self):
        path = self.root / "a/topk.pt"
        with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
            report = self.report("compare", path, "-", stdin=cat.stdout)
        self.assertEqual(report["files"][0]["hash"], report["files"][1]["hash"])
        (self.dir / "r.json").write_text(json.dumps(report))
        with subprocess.Popen(["cat", self.dir / "r.json"], stdout=subprocess.PIPE) as cat:
            self.assertIn("IDENTICAL", self.shardiff("show -", stdin=cat.stdout).stdout)


@needs_packages("deepspeed", "megatron", "accelerate")
class FrameworkCheckpoints(Saved):
    @classmethod
    def setUpClass(cls):
        cls.root = make_captures(cls, "make_checkpoints.py", "frameworks")

    def test_zero_is_joined_as_deepspeeds_own_script_joins_it(self):
        for stage in (1, 2, 3):
            report = self.assert_identical(f"zero{stage}.pt", f"zero{stage}", tensors=17)
            self.assertIn(f"ZeRO stage {stage}", report["actual_format"])

    def test_adams_state_agrees_between_stages(self):
        names = [each["name"] for each in self.compare("zero1", "zero3")["tensors"]]
        self.assertIn("optimizer.state.layers.1.up.weight.exp_avg_sq", names)

    def test_megatrons_layers_are_unstacked_from_any_tensor_parallelism(self):
        for other in ("megatron.pt", "megatron1"):
            self.assert_identical(other, "megatron2", tensors=6)


if __name__ == "__main__":
    main()
