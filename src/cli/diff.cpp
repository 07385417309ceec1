#include "shardiff/study/diff.hpp"

#include "command.hpp"
#include "output.hpp"

namespace shardiff {
namespace {

int run_diff(const Arguments& arguments) {
  return Output(arguments).finish(diff_reports(arguments.positional));
}

}  // namespace

Command diff_command() {
  return {.name = "diff",
          .summary = "What changed between reports, or sweep folders, from different machines",
          .operands = "A B...",
          .examples = "  shardiff diff a100.json h100.json\n  shardiff diff results/node*",
          .fewest_operands = 2,
          .most_operands = kAnyNumber,
          .flags = with_report_flags({}),
          .run = run_diff};
}

}  // namespace shardiff
