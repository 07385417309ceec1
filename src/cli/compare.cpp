#include "shardiff/study/compare.hpp"

#include "command.hpp"
#include "output.hpp"
#include "shardiff/study/given_files.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

int compare(const Arguments& arguments) {
  Output output(arguments);
  Json config = config_from(arguments, {"only", "layout"});
  for (const char* flag : {"bitwise", "equal-nan"}) config[flag] = arguments.has(flag);
  const Strings files = in_rank_order(arguments.positional);
  Report report = compare_report(files, config);
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command compare_command() {
  return {
      .name = "compare",
      .summary = "Bitwise and tolerance diff of tensor files",
      .operands = "EXPECTED ACTUAL...",
      .examples =
          "  shardiff compare before.pt after.safetensors --only 'model.layers.0.*'\n"
          "  shardiff compare full.pt rank*.pt --layout '*.qkv.weight=fused:4,1,1'\n\n"
          "Files are safetensors, .npy, .npz or what torch.save writes. Several ACTUAL files are "
          "ranks.",
      .fewest_operands = 2,
      .most_operands = kAnyNumber,
      .settings = {"rtol", "atol", "fail-on"},
      .flags = with_report_flags(
          {{"only", "PATTERN", "Compare only names that match, with * and ?", true},
           layout_flag(),
           mesh_flag(),
           {"bitwise", "", "Any difference in bits is different"},
           {"equal-nan", "", "NaN matches NaN"}}),
      .run = compare};
}

}  // namespace shardiff
