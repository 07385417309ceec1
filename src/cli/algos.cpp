#include "shardiff/study/algos.hpp"

#include <filesystem>

#include "command.hpp"
#include "output.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

int algos(const Arguments& arguments) {
  Output output(arguments);
  if (Strings logs = arguments.values("log"); !logs.empty()) {
    logs.insert(logs.end(), arguments.positional.begin(), arguments.positional.end());
    return output.finish(log_report(logs, typed_settings(arguments.settings)));
  }
  const AlgosRequest request{arguments.has("exhaustive"), to_real(arguments.value("budget"))};
  if (arguments.has("budget") && !(request.budget.value_or(-1) >= 0))
    throw InputError("--budget takes seconds, not '{}'", arguments.value("budget"));
  const Strings& operands = arguments.positional;
  if (operands.size() == 2) {
    for (const char* flag : {"tokens", "in", "out", "ranks", "dtype", "out-dtype", "inputs"}) {
      if (arguments.settings.contains(flag))
        throw InputError("the captures give the sizes and dtypes, so leave out --{}", flag);
    }
    return output.finish(captured_algos_report({operands[0], operands[1]}, arguments.settings,
                                               request, arguments.value("dir")));
  }
  if (arguments.has("dir") || (!operands.empty() && std::filesystem::is_directory(operands[0])))
    throw InputError("give two captures: the unsharded one's folder, and then the sharded one's");
  const Plan plan = plan_from(arguments);
  if (plan.size() > 1)
    throw InputError("algos takes one case, and this config has {}", plan.size());
  Report report = algos_report(plan.settings(0), request);
  add_notes(report, warn_of_unused_flags(arguments, {parse_case(report.config)}));
  return output.finish(report);
}

}  // namespace

Command algos_command() {
  return {
      .name = "algos",
      .summary =
          "Run each algorithm for a layer's matrix products (GEMMs), and group equal results",
      .operands = "column-linear|row-linear | FULL_DIR SHARDED_DIR",
      .first_words = {"column-linear", "row-linear"},
      .examples =
          "  shardiff algos --tokens 7 --in 26 --out 34 --ranks 2 --dtype fp32\n"
          "  shardiff algos shardiff-runs/reference shardiff-runs/candidate\n"
          "  shardiff algos --log full.log --log sharded.log\n\n"
          "To make a log, run your program with CUBLASLT_LOG_MASK=2 CUBLASLT_LOG_FILE=full.log.",
      .most_operands = 2,
      .settings = {"tokens", "in", "out", "ranks", "dtype", "out-dtype", "data", "scale", "seed",
                   "inputs", "Backend", "GEMM", "fail-on", "timeout"},
      .flags = with_report_flags(
          {{"exhaustive", "",
            "Also try variants that should give the same bits, with no time limit"},
           {"budget", "SECONDS",
            "Stop trying a GEMM's algorithms after this long [3 on a GPU, or for captures]"},
           {"dir", "DIR", "Keep the results for two captures here. Run it again to resume"},
           {"log", "FILE", "Read a cuBLASLt log; give two to see what changed", true}}),
      .run = algos};
}

}  // namespace shardiff
