#include "output.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "command.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/json.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {

ReportFormat format_from(const Arguments& arguments) {
  const std::string word = arguments.has("format") ? arguments.value("format") : "text";
  try {
    return parse_word<ReportFormat>(word == "md" ? "markdown" : word);
  } catch (const InputError& error) {
    throw InputError("--format: {}", error.what());
  }
}

void print_report(const Report& report, ReportFormat format) {
  const char* no_colour = std::getenv("NO_COLOR");
  const char* terminal = std::getenv("TERM");
  const bool colour = isatty(STDOUT_FILENO) != 0 && (no_colour == nullptr || *no_colour == '\0') &&
                      (terminal == nullptr || std::string_view(terminal) != "dumb");
  write_file("-", render(report, format, colour));
}

Output::Output(const Arguments& arguments)
    : arguments_(arguments), format_(format_from(arguments)) {
  if (!arguments.has("json")) return;
  const std::string path = arguments.value("json");
  Strings inputs = arguments.positional;
  inputs.push_back(plain_text(arguments.settings.value("inputs", Json(""))));
  for (const auto& log : arguments.values("log")) inputs.push_back(log);
  for (const auto& input : inputs) {
    if (std::error_code missing; std::filesystem::equivalent(path, input, missing))
      throw InputError("--json would overwrite the input {}. Choose another path", input);
  }
  json_.emplace(path);
}

void Output::add_line(Report report) {
  has_lines_ = true;
  set_arguments(report, arguments_.all);
  if (json_) json_->write(json_text(report_json(report)) + '\n');
}

int Output::finish(Report report) {
  if (report.is_left_to_rank_0()) return 0;
  set_arguments(report, arguments_.all);
  if (json_ && !has_lines_) json_->write(json_text(report_json(report), 1) + '\n');
  if (json_) json_->commit();
  if (arguments_.value("json") != "-") print_report(report, format_);
  return exit_status(report);
}

}  // namespace shardiff
