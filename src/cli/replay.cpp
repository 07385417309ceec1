#include "shardiff/study/replay.hpp"

#include "command.hpp"
#include "output.hpp"

namespace shardiff {
namespace {

int run_replay(const Arguments& arguments) {
  return Output(arguments).finish(
      replay(arguments.positional.front(), arguments.settings, arguments.values("files")));
}

}  // namespace

Command replay_command() {
  return {.name = "replay",
          .summary = "Run a report's configuration again, and say whether the bits are the same",
          .operands = "REPORT",
          .examples =
              "  shardiff replay report.json\n  shardiff replay report.json --backend sim:h100\n\n"
              "Without a GPU, a GPU's report is replayed on its simulator.",
          .fewest_operands = 1,
          .most_operands = 1,
          .settings = {"Backend"},
          .flags = with_report_flags(
              {{"files", "PATH", "A file that the report rests on, or their folder", true}}),
          .run = run_replay};
}

}  // namespace shardiff
