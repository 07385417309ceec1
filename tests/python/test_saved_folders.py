"""compare on the folders in tests/data/folders, which the libraries themselves wrote."""

import itertools
import json
import os
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, call, missing_text, refusal, report

FOLDERS = DATA / "folders"
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl")
ZERO = [path.name.removesuffix("-truth.safetensors") for path in FOLDERS.glob("*-truth.*")]


def last_value_at(path):
    """The offset of a byte of the largest tensor, or None if the file has no tensor."""
    if path.suffix == ".safetensors":
        return path.stat().st_size - 2
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if "/data/" in each.filename]
    if not members:
        return None
    member = max(members, key=lambda each: each.file_size)
    lengths = struct.unpack_from("<HH", path.read_bytes(), member.header_offset + 26)
    return member.header_offset + 30 + sum(lengths) + 2


def files_with_tensors():
    for path in sorted(FOLDERS.glob("*/**/*")):
        folder = path.relative_to(FOLDERS).parts[0]
        # Beside ZeRO's partitions, the model's and the experts' files hold a second copy.
        is_copy = folder in ZERO and "zero0" not in folder and "model_states" in path.name
        if path.suffix in SUFFIXES and not is_copy and last_value_at(path) is not None:
            yield str(path.relative_to(FOLDERS))


def copy_of(name, to="copy"):
    return Path(shutil.copytree(FOLDERS / name, to))


def verdict(*words):
    return report("compare", *words)["verdict"]


def weights(value=1.0):
    return {"w": torch.arange(12.0).view(3, 4) * value}


def two_models():
    for side in "ab":
        Path(side).mkdir()
        save_file(weights(), f"{side}/model.safetensors")


@pytest.mark.parametrize("file", list(files_with_tensors()))
def test_a_change_in_any_file_is_found_and_so_is_its_absence(file):
    name, _, inside = file.partition("/")
    changed = copy_of(name) / inside
    assert verdict(FOLDERS / name, "copy") == "identical"
    data = bytearray(changed.read_bytes())
    data[last_value_at(changed)] ^= 0x40
    changed.write_bytes(data)
    assert verdict(FOLDERS / name, "copy", "--bitwise") == "different"
    changed.unlink()
    done = call("compare", FOLDERS / name, "copy")
    # That pipeline has each model's weights in several forms.
    assert (done.returncode == 0) == (name == "diffusers"), done.stdout


@pytest.mark.parametrize("name", sorted(ZERO))
def test_deepspeeds_experts_and_muon_give_the_true_weights(name):
    truth = FOLDERS / f"{name}-truth.safetensors"
    result = report("compare", truth, FOLDERS / name)
    assert (result["verdict"], len(result["tensors"])) == ("identical", len(load_file(truth)))


def test_muons_momentum_agrees_between_stages():
    result = report("compare", FOLDERS / "muon-zero2", FOLDERS / "muon-zero3")
    momenta = [each for each in result["tensors"] if each["name"].endswith("momentum_buffer")]
    assert [each["shape"] for each in momenta] == [[5, 3], [7, 5], [3, 7]]
    assert not result["only_expected"] + result["only_actual"] + result.get("missing", [])


def test_experts_whose_data_parallel_ranks_are_neighbours():
    name = "moe-zero2-ep2-dp4-bf16"
    paths = sorted(copy_of(name).glob("*/*optim_states.pt"))
    saved = [torch.load(path, weights_only=False, pickle_module=Inert) for path in paths]
    for key in ("single_partition_of_fp32_groups", "state"):
        one, two = (
            state[key] if key in state else state["base_optimizer_state"][key]
            for state in (each["optimizer_state_dict"] for each in saved[1:3])
        )
        one[1], two[1] = two[1], one[1]
    for path, each in zip(paths, saved, strict=True):
        state = each["optimizer_state_dict"]
        state |= {"zero_stage": 2, "loss_scaler": None, "param_slice_mappings": None}
        torch.save(each, path)
    assert verdict(FOLDERS / name, "copy") == "identical"


class Inert:
    """Loads DeepSpeed's files without DeepSpeed."""

    __name__ = "inert"

    class Anything:
        def __init__(self, *_):
            pass

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            is_own = module.startswith("deepspeed")
            return Inert.Anything if is_own else super().find_class(module, name)


def test_an_adapter_is_paired_across_formats():
    assert verdict(FOLDERS / "peft", FOLDERS / "peft-bin") == "identical"


def test_the_whole_file_is_the_model_whatever_shards_lie_beside_it():
    stale = FOLDERS / "whole-then-sharded"
    result = report("compare", stale / "model.safetensors", stale)
    assert {each["verdict"] for each in result["tensors"]} == {"identical"}
    assert result["verdict"] == "inconclusive"
    assert "model.safetensors.index.json (with other weights)" in missing_text(result)
    assert verdict(stale / "model.safetensors.index.json", stale) == "different"


def test_an_index_whose_shards_are_gone_is_no_obstacle():
    folder = FOLDERS / "sharded-then-whole"
    assert verdict(folder / "model.safetensors", folder) == "identical"


def test_the_advice_on_a_file_of_one_side_works():
    trained = FOLDERS / "peft-trainer" / "checkpoint-2"
    adapter = trained / "adapter_model.safetensors"
    assert "--exclude 'optimizer/*'" in missing_text(report("compare", adapter, trained))
    assert verdict(adapter, trained, "--main-only") == "identical"
    without = ["--exclude", "optimizer/*", "--exclude", "rng_state/*"]
    assert verdict(adapter, trained, *without) == "identical"
    assert verdict(adapter, trained, "--only", "base_model.*") == "identical"


def test_a_lone_checkpoint_further_down_stands_for_its_folder():
    paths = sorted(copy_of("lightning").rglob("*.ckpt"))
    for path in paths[1:]:
        path.unlink()
    assert verdict(paths[0], "copy") == "identical"


@pytest.mark.parametrize(
    "name", ["head.npy", "deep/er/head.npz", "head", "wandb/run/files/ema.weights"]
)
def test_tensors_are_found_under_any_name(name):
    two_models()
    for side, value in (("a", 1), ("b", 2)):
        path = Path(side, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            save = {".npy": np.save, ".npz": np.savez}.get(path.suffix)
            save(file, np.full(3, value)) if save else torch.save(weights(value), file)
    assert verdict("a", "b") == "different"


@pytest.mark.parametrize("name", ["head.h5", "head.gguf", "tf_model.h5", "data.unknown", "x.pt"])
def test_a_file_that_cannot_be_read_passes_only_with_the_same_bytes(name):
    two_models()
    for side in "ab":
        Path(side, name).write_bytes(b"\x89HDF\0\0\1\2\3\4\5")
    assert verdict("a", "b") == "identical"
    Path("b", name).write_bytes(b"\x89HDF\0\0\1\2\3\4\6")
    result = report("compare", "a", "b")
    assert (result["verdict"], name in missing_text(result)) == ("inconclusive", True)
    Path("b", name).unlink()
    assert verdict("a", "b") == ("identical" if name == "tf_model.h5" else "inconclusive")


@pytest.mark.parametrize(("value", "want"), [(1, "identical"), (2, "inconclusive")])
def test_a_second_format_is_excused_only_if_it_has_the_same_weights(value, want):
    two_models()
    tensors = weights(value)
    torch.save(tensors | {"tied": tensors["w"], "ids": torch.arange(3)}, "a/pytorch_model.bin")
    assert verdict("a", "b") == want


def test_quantised_weights_are_no_copy():
    two_models()
    save_file({"qweight": torch.arange(12)}, "a/model.int8.safetensors")
    assert verdict("a", "b") == "inconclusive"


def test_raw_floats_are_not_taken_for_text():
    two_models()
    for side, value in (("a", 1.1), ("b", 2.1)):
        np.full(100, value, np.float32).tofile(f"{side}/table")
    assert verdict("a", "b") == "inconclusive"


def test_a_file_is_paired_with_its_namesake_whatever_lies_beside_that():
    for name, value in (("a/last", 1), ("b/last", 2), ("b/epoch=0", 1)):
        Path(name).parent.mkdir(exist_ok=True)
        torch.save(weights(value), f"{name}.ckpt")
    result = report("compare", "a", "b")
    assert [(each["name"], each["verdict"]) for each in result["tensors"]] == [
        ("last/w", "different")
    ]


def test_a_model_is_paired_with_its_namesake_beside_an_adapter():
    two_models()
    for side in "ab":
        os.remove(f"{side}/model.safetensors")
        torch.save(weights(), f"{side}/model.pt")
    save_file({"lora": torch.ones(2)}, "b/adapter_model.safetensors")
    result = report("compare", "a", "b")
    assert (result["verdict"], len(result["tensors"])) == ("inconclusive", 1)


def test_a_lone_checkpoint_brings_its_optimizer_along():
    copy_of("peft-trainer/checkpoint-2", "run/checkpoint-2")
    assert verdict("run", FOLDERS / "peft-trainer/checkpoint-2") == "identical"


def test_a_folder_of_optimizer_state_is_no_second_model():
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        shutil.copytree(DATA / "checkpoints/dcp", f"state/{name}")
    assert verdict(DATA / "checkpoints/hf", "state", "--main-only") == "identical"


def test_ranks_of_two_steps_are_not_joined():
    Path("run").mkdir()
    for step, rank in itertools.product((1, 2), (0, 1)):
        shutil.copy(DATA / f"checkpoints/dtensors/rank{rank}.pt", f"run/step{step}_rank{rank}.pt")
    assert len(report("compare", "run", "run")["tensors"]) == 2 * 5


def test_shards_of_which_some_are_missing_can_be_excluded():
    two_models()
    Path("a/old").mkdir()
    save_file(weights(), "a/old/model-00001-of-00002.safetensors")
    assert verdict("a", "b") == "inconclusive"
    assert verdict("a", "b", "--exclude", "old/*") == "identical"


def test_an_equal_second_model_is_no_copy():
    two_models()
    save_file(weights(), "a/model_1.safetensors")
    assert verdict("a", "b") == "inconclusive"


def test_files_without_tensors_and_links_back_up_are_passed_over():
    two_models()
    for name in ("tokenizer.model", "events.out.tfevents.1", ".git/lfs/ab", "._model.safetensors"):
        Path("a", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a", name).write_bytes(b"\0\1\2")
    Path("a/LICENSE").write_text("Anyone may use this.")
    torch.save({"epoch": 3}, "a/scheduler.pt")
    os.symlink(".", "a/itself")
    os.symlink("/nowhere/debug.log", "a/debug.log")
    result = report("compare", "a", "b")
    assert (result["verdict"], result["notes"]) == ("identical", [])


def test_a_link_to_a_folder_outside_is_not_followed_and_not_passed():
    two_models()
    os.symlink("../b", "a/teacher")
    for side in "ab":
        torch.save(weights(), f"{side}/teacher.pt")
    assert "leads out of the folder" in missing_text(report("compare", "a", "b"))


def test_earlier_steps_are_compared_if_both_sides_have_them():
    for side in "ab":
        copy_of("muon-zero2", side)
    shutil.copytree(FOLDERS / "muon-zero2/global_step2", "a/global_step1")
    assert "not its latest" in report("compare", "a", "b")["notes"][0]
    shutil.copytree(FOLDERS / "moe-zero1-ep1/global_step2", "b/global_step1")
    assert verdict("a", "b") == "different"


def test_a_models_folder_in_the_cache_is_its_main_revision():
    source, cache = FOLDERS / "sentence-transformers", Path("models--some--model")
    for name in ("blobs", "refs", "snapshots/old"):
        (cache / name).mkdir(parents=True)
    (cache / "refs/main").write_text("1110a2")
    save_file(weights(), cache / "snapshots/old/model.safetensors")
    for number, path in enumerate(each for each in source.rglob("*") if each.is_file()):
        link = cache / "snapshots/1110a2" / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        blob = shutil.copy(path, cache / "blobs" / f"{number:040x}")
        link.symlink_to(os.path.relpath(blob, link.parent))
    for folder in (cache, cache / "snapshots/1110a2"):
        result = report("compare", source, folder)
        assert result["verdict"] == "identical"
        assert "2_Dense/linear.weight" in [each["name"] for each in result["tensors"]]


def test_plain_files_of_ranks_are_not_taken_for_one_model():
    two_models()
    os.remove("b/model.safetensors")
    for rank in range(2):
        torch.save(weights(), f"b/rank{rank}.pt")
    assert "give them as files" in refusal("compare", "a", "b")


def test_a_report_is_replayed_only_on_the_same_files():
    copy_of("accelerate")
    call("compare", "copy", "copy", "--exclude", "model_1/*", "--json", "r.json")
    assert report("replay", "r.json")["verdict"] == "same"
    shutil.copy("copy/optimizer.bin", "copy/optimizer_1.bin")
    assert "its hash differs" in refusal("replay", "r.json")


def test_a_report_from_before_folders_had_parts_is_replayed_on_the_main_weights():
    copy_of("peft-trainer/checkpoint-2")
    earlier = report("compare", "copy", FOLDERS / "peft", "--main-only")
    del earlier["config"]["main-only"]
    Path("r.json").write_text(json.dumps(earlier))
    assert report("replay", "r.json", "--files", FOLDERS)["verdict"] == "same"


@pytest.mark.parametrize("seed", range(12))
def test_the_rows_and_columns_that_differ_are_named(seed):
    dice = np.random.default_rng(seed)
    shape = [(1, 5000), (3000, 1), (70, 1100), (4, 9, 33)][seed % 4]
    dtype = [torch.float32, torch.bfloat16, torch.int64][seed % 3]
    expected = torch.randint(-50, 50, shape).to(dtype)
    actual = expected.clone()
    matrix = actual.view(-1, shape[-1])
    runs = [[sorted(dice.integers(extent, size=2).tolist())] for extent in matrix.shape]
    ((top, bottom),), ((left, right),) = runs
    matrix[top : bottom + 1, left : right + 1] += 30
    save_file({"w": expected}, "a.safetensors")
    save_file({"w": actual}, "b.safetensors")
    location = report("compare", "a.safetensors", "b.safetensors")["tensors"][0]["location"]
    assert [location["rows"], location["columns"]] == runs
    assert location["elements"] == (bottom - top + 1) * (right - left + 1)


def test_rounding_elsewhere_does_not_hide_the_rows_that_are_wrong():
    expected = torch.randn(40, 16)
    actual = expected.bfloat16()
    actual[8:10, 3:] += 1
    save_file({"w": expected}, "a.safetensors")
    save_file({"w": actual}, "b.safetensors")
    text = call("compare", "a.safetensors", "b.safetensors").stdout
    assert "w, in 26 elements: rows 8-9; columns 3-15." in text


def test_scattered_rows_of_an_embedding_are_only_counted():
    actual = torch.zeros(10_000, 2)
    save_file({"w": actual}, "a.safetensors")
    save_file({"w": actual.index_fill(0, torch.arange(7, 9000, 1000), 1)}, "b.safetensors")
    location = report("compare", "a.safetensors", "b.safetensors")["tensors"][0]["location"]
    assert (location["rows"], "9 of 10000 rows" in location["text"]) == ([], True)


@pytest.mark.parametrize(
    ("places", "text"),
    [([5, 199_999], "columns 5, 199999"), (range(0, 200_000, 1000), "200 scattered elements")],
)
def test_one_long_row_is_searched_to_its_end_unless_it_is_scattered(places, text):
    flat = torch.zeros(200_000)
    save_file({"w": flat}, "a.safetensors")
    save_file({"w": flat.index_fill(0, torch.tensor(list(places)), 1)}, "b.safetensors")
    found = report("compare", "a.safetensors", "b.safetensors")
    assert text in found["tensors"][0]["location"]["text"]
