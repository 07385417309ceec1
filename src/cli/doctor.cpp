#include "shardiff/study/doctor.hpp"

#include "shardiff/cli/command.hpp"

namespace shardiff {

Command doctor_command() {
  return {"doctor",
          "Say what was found, and check that each backend computes correctly",
          "",
          "  shardiff doctor\n  shardiff doctor --from-python python3\n  shardiff doctor --record "
          "dots --vectors dots",
          0,
          0,
          {"Backend"},
          with_report_flags(
              {{"vectors", "DIR", "Check the simulator against these captured dot products"},
               {"record", "DIR", "Capture dot products on this GPU's tensor cores"}}),
          [](const Arguments& arguments) {
            return Output(arguments).finish(
                doctor({typed_settings(arguments.settings), arguments.value("vectors"),
                        arguments.value("record")}));
          }};
}

}  // namespace shardiff
