#include "shardiff/study/doctor.hpp"

#include "command.hpp"
#include "embedded.hpp"
#include "output.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

int run_doctor(const Arguments& arguments) {
  return Output(arguments).finish(
      doctor({typed_settings(arguments.settings), arguments.value("vectors"),
              arguments.value("record"), shardiff_capture_script}));
}

}  // namespace

Command doctor_command() {
  return {
      .name = "doctor",
      .summary = "Say what was found, and check that each backend computes correctly",
      .examples =
          "  shardiff doctor\n  shardiff doctor --from-python python3\n  shardiff doctor --record "
          "dots --vectors dots",
      .settings = {"Backend"},
      .flags = with_report_flags(
          {{"vectors", "DIR", "Check the simulator against these captured dot products"},
           {"record", "DIR", "Capture dot products on this GPU's tensor cores"}}),
      .run = run_doctor};
}

}  // namespace shardiff
