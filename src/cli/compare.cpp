#include "shardiff/study/compare.hpp"

#include "command.hpp"
#include "output.hpp"
#include "shardiff/study/given_files.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

int compare(const Arguments& arguments) {
  Output output(arguments);
  Json config = config_from(arguments, {"only", "exclude", "layout"});
  if (arguments.has("name")) config["name"] = config_from(arguments, {"name"})["name"];
  for (const char* flag : {"bitwise", "equal-nan", "main-only"}) config[flag] = arguments.has(flag);
  const Strings files = in_rank_order(arguments.positional);
  Report report = compare_report(files, config);
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command compare_command() {
  return {.name = "compare",
          .summary = "Bitwise and tolerance diff of tensor files or checkpoints",
          .operands = "EXPECTED ACTUAL...",
          .examples =
              "  shardiff compare before.pt after.safetensors --only 'model.layers.0.*'\n"
              "  shardiff compare full.pt rank*.pt --layout '*.qkv.weight=fused:4,1,1'\n"
              "  shardiff compare hf-model/ checkpoints/step-100/\n\n"
              "Files are safetensors, .npy, .npz, pickles or what torch.save writes. Several "
              "ACTUAL files "
              "are ranks.\nA folder is a checkpoint of Hugging Face, torch.distributed.checkpoint, "
              "Megatron or "
              "DeepSpeed, or has each rank's DTensors.",
          .fewest_operands = 2,
          .most_operands = kAnyNumber,
          .settings = {"rtol", "atol", "fail-on"},
          .flags = with_report_flags(
              {{"only", "PATTERN", "Compare only names that match, with * and ?", true},
               {"exclude", "PATTERN", "Leave out names that match, such as 'optimizer/*'", true},
               {"main-only", "", "Of a folder, compare only the weights that a library would load"},
               {"name", "EXPECTED=ACTUAL",
                "Pair tensors whose names differ. A * is the same text in both", true},
               layout_flag(),
               mesh_flag(),
               {"bitwise", "", "Any difference in bits is different"},
               {"equal-nan", "", "NaN matches NaN"}}),
          .run = compare};
}

}  // namespace shardiff
