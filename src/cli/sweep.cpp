#include "shardiff/study/sweep.hpp"

#include "command.hpp"
#include "output.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/render.hpp"
#include "shardiff/study/planned_case.hpp"

namespace shardiff {
namespace {

// Slurm arrays count from 0 or from 1, so part 0 is another name for part N.
SweepPart parse_part(const std::string& text) {
  const Strings numbers = split(text, '/');
  const Index index = numbers.size() == 2 ? to_integer(numbers[0]).value_or(-1) : -1;
  const Index count = numbers.size() == 2 ? to_integer(numbers[1]).value_or(0) : 0;
  if (count < 1 || count > kMaxCases || index < 0 || index > count)
    throw InputError("--part takes I/N, with I from 1 to N or from 0 to N - 1; not '{}'", text);
  return {(index + count - 1) % count, count};
}

int run_sweep(const Arguments& arguments) {
  if (arguments.value("dir").empty())
    throw InputError("sweep needs --dir, a folder for its results");
  std::vector<Index> devices;
  for (const auto& device : split(arguments.value("devices"), ',')) {
    devices.push_back(to_integer(device).value_or(-1));
    if (devices.back() < 0)
      throw InputError("--devices takes GPU numbers, such as 0,1,2,3; not '{}'", device);
  }
  const SweepPart part = arguments.has("part") ? parse_part(arguments.value("part")) : SweepPart{};
  const Plan plan = plan_from(arguments);
  Output output(arguments);
  warn_of_unused_flags(arguments, sampled_cases(plan));
  const Report summary = sweep(plan, arguments.value("dir"), part, devices);
  write_file(arguments.value("dir") + "/summary.csv", render(summary, ReportFormat::csv, false));
  return output.finish(summary);
}

}  // namespace

Command sweep_command() {
  return {
      .name = "sweep",
      .summary = "Run every combination of a config's settings into a folder. It can be resumed",
      .operands = "CONFIG.json",
      .examples =
          "  shardiff sweep configs/sweep-small.json --dir results/laptop\n"
          "  shardiff sweep configs/sweep-llama.json --dir results/h100 --part 3/8 --devices "
          "0,1,2,3\n\n"
          "A config holds flags, and lists of their values under axes:\n"
          "  {\"op\": \"row-linear\", \"axes\": {\"ranks\": [2, 4, 8], \"dtype\": [\"fp32\", "
          "\"bf16\"]}}\n"
          "An installed shardiff has the examples in PREFIX/share/shardiff/configs.",
      .fewest_operands = 1,
      .most_operands = 1,
      .settings = all_setting_groups(),
      .flags = with_report_flags(
          {{"dir", "DIR", "Where results go. Run the same command again to resume"},
           {"part", "I/N", "Run every Nth case, as one task of an array"},
           {"devices", "LIST", "Share the cases among these GPUs, a process each"}}),
      .run = run_sweep};
}

}  // namespace shardiff
