#include "shardiff/study/run.hpp"

#include <algorithm>

#include "command.hpp"
#include "output.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/planned_case.hpp"
#include "shardiff/study/summary.hpp"

namespace shardiff {
namespace {

int run_several(const Plan& plan, const Arguments& arguments) {
  if (arguments.has("save") || arguments.has("shrink"))
    throw InputError(
        "--save and --shrink take one case, and this config has {}. Choose one with --case",
        plan.size());
  Output output(arguments);
  warn_of_unused_flags(arguments, sampled_cases(plan));
  SweepSummary summary;
  {
    const Progress progress;
    for (Index number = 0; number < plan.size(); ++number) {
      progress.update("case", number + 1, plan.size());
      const Report report = run_planned_case(plan, number);
      summary.add(report);
      output.add_line(report);
    }
  }
  return output.finish(summary.report());
}

int run(const Arguments& arguments) {
  const Plan plan = plan_from(arguments);
  if (plan.size() > 1 && !arguments.has("case")) return run_several(plan, arguments);
  const Index number = arguments.has("case") ? to_integer(arguments.value("case")).value_or(-1) : 0;
  if (number < 0 || number >= plan.size())
    throw InputError("--case must be from 0 to {}", plan.size() - 1);
  const Json settings = plan.settings(number);
  const Case config = parse_case(settings);
  const auto launch = launch_of(config[kCollective]);
  if (config[kCollective] == Collective::nccl && !launch) {
    std::ignore = settled_case(find_operator(config[kOp]), config);
    std::ignore = Output(arguments);
    return launch_ranks(arguments.all, config[kRanks], gpu_count() < config[kRanks]);
  }
  if (launch && launch->rank > 0) {
    std::ignore = run_case(settings);  // rank 0 reports
    return 0;
  }

  Output output(arguments);
  const RunRequest request{arguments.value("save")};
  Report report = arguments.has("shrink")
                      ? shrink(run_case(settings, {.brief = true}), settings, request)
                      : run_case(settings, request);
  add_notes(report, warn_of_unused_flags(arguments, {config}));
  return output.finish(std::move(report));
}

}  // namespace

Command run_command() {
  return {.name = "run",
          .summary = "Compute an operator sharded and unsharded, and judge both against fp64",
          .operands = "OP|CONFIG.json",
          .first_words = operator_names(),
          .examples =
              "  shardiff run row-linear --in 4096 --out 1024 --ranks 4 --dtype bf16\n"
              "  shardiff run layernorm --split hidden --sharded.norm apex --trials 100\n"
              "  shardiff run row-linear --inject bias-per-rank\n\nOP is one of " +
              joined(operator_names(), ", ") + '.',
          .fewest_operands = 1,
          .most_operands = 1,
          .settings = all_setting_groups(),
          .flags = with_report_flags(
              {{"save", "DIR", "Write full.safetensors and rankN.safetensors, for check"},
               {"shrink", "", "Find the smallest sizes that still fail"},
               {"case", "N", "Run only this case of a config, counting from 0"}}),
          .run = run};
}

}  // namespace shardiff
