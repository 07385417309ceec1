#include "shardiff/study/diff.hpp"

#include "shardiff/cli/command.hpp"

namespace shardiff {

Command diff_command() {
  return {"diff",
          "What changed between reports, or sweep folders, from different machines",
          "A B...",
          "  shardiff diff a100.json h100.json\n  shardiff diff results/node*",
          2,
          kAnyNumber,
          {},
          with_report_flags({}),
          [](const Arguments& arguments) {
            return Output(arguments).finish(diff_reports(arguments.positional));
          }};
}

}  // namespace shardiff
