#include "shardiff/cli/command.hpp"
#include "shardiff/study/check.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {
namespace {

int compare(const Arguments& arguments) {
  Output output(arguments);
  Json config = typed_settings(arguments.settings);
  for (const char* flag : {"only", "layout"}) {
    if (arguments.has(flag)) config[flag] = arguments.values(flag);
  }
  for (const char* flag : {"bitwise", "equal-nan"}) config[flag] = arguments.has(flag);
  const Strings files = in_rank_order(arguments.positional);
  Json report = compare_report(files, config);
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command compare_command() {
  return {"compare",
          "Bitwise and tolerance diff of tensor files",
          "EXPECTED ACTUAL...",
          "  shardiff compare before.pt after.safetensors --only 'model.layers.0.*'\n"
          "  shardiff compare full.pt rank*.pt --layout '*.qkv.weight=fused:4,1,1'\n\n"
          "Files are safetensors, .npy, .npz or what torch.save writes. Several ACTUAL files are "
          "ranks.",
          2,
          kAnyNumber,
          {"rtol", "atol", "fail-on"},
          with_report_flags(
              {{"only", "PATTERN", "Compare only names that match, with * and ?", true},
               {"layout", "NAME=LAYOUT", "replica, partial, dim:D, fused:A,B,C or flat", true},
               {"bitwise", "", "Any difference in bits is different"},
               {"equal-nan", "", "NaN matches NaN"}}),
          compare};
}

}  // namespace shardiff
