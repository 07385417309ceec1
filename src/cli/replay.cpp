#include "shardiff/cli/command.hpp"
#include "shardiff/study/diff.hpp"

namespace shardiff {

Command replay_command() {
  return {"replay",
          "Run a report's configuration again, and say whether the bits are the same",
          "REPORT",
          "  shardiff replay report.json\n  shardiff replay report.json --backend sim:h100\n\n"
          "Without a GPU, a GPU's report is replayed on its simulator.",
          1,
          1,
          {"Backend"},
          with_report_flags(
              {{"files", "PATH", "A file that the report rests on, or their folder", true}}),
          [](const Arguments& arguments) {
            return Output(arguments).finish(replay(arguments.positional.front(), arguments.settings,
                                                   arguments.values("files")));
          }};
}

}  // namespace shardiff
