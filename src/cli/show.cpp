#include "command.hpp"
#include "output.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/reading.hpp"
#include "shardiff/report/render.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/summary.hpp"
#include "shardiff/study/sweep.hpp"

namespace shardiff {
namespace {

int show(const Arguments& arguments) {
  const ReportFormat format = format_from(arguments);
  SweepSummary summary;
  Report last;
  Index count = 0;
  for_each_report(arguments.positional.front(), [&](const Report& report) {
    summary.add(report);
    last = report;
    ++count;
  });
  if (count == 0) throw InputError("{} holds no report", arguments.positional.front());
  if (count > 1) {
    last = summary.report();
    set_arguments(last, {"show", arguments.positional.front()});
  }
  if (const Index planned = planned_cases(arguments.positional.front()).value_or(0);
      planned > count)
    add_notes(last, {fmt::format("This sweep is unfinished: only {} of its {} cases have run.",
                                 count, planned)});
  print_report(last, format);
  return 0;
}

}  // namespace

Command show_command() {
  return {
      .name = "show",
      .summary = "Print a saved report, or a sweep's folder, as text, Markdown, HTML or CSV",
      .operands = "REPORT",
      .examples =
          "  shardiff show report.json --format markdown\n  shardiff show results/laptop --format "
          "html > sweep.html",
      .fewest_operands = 1,
      .most_operands = 1,
      .flags = {format_flag()},
      .run = show};
}

}  // namespace shardiff
