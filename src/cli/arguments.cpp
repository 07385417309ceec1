// The flags and operands that several commands share.

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "command.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {

std::vector<Flag> with_report_flags(std::vector<Flag> flags) {
  flags.push_back(
      {"json", "FILE", "Write the report; - writes it, and nothing else, to standard output"});
  flags.push_back(format_flag());
  return flags;
}

Flag format_flag() {
  return {"format", "text|markdown|html|csv", "How the report is printed [text]"};
}

Flag layout_flag() {
  return {
      "layout", "NAME=LAYOUT",
      "How the ranks hold NAME: replica, partial, dim:D, fused:A,B,C or flat. With --mesh, one for "
      "each axis, as in dim:0/dim:1",
      true};
}

Flag mesh_flag() { return {"mesh", "AXIS=N,...", "The grid of the ranks, such as dp=2,tp=4"}; }

Flag sensitivity_flag() {
  return {"sensitivity", "X",
          "Pass a step whose results were tested to this share of their size [0.1%]"};
}

double sensitivity_from(const std::string& text) {
  const bool is_percent = text.ends_with('%');
  double number = 0;
  parse_value(text.substr(0, text.size() - (is_percent ? 1 : 0)), number);
  if (!(number > 0) || !std::isfinite(number))
    throw InputError("--sensitivity takes a share above zero, such as 0.05 or 5%, not '{}'", text);
  return is_percent ? number / 100 : number;
}

Json config_from(const Arguments& arguments, const Strings& lists) {
  Json config = typed_settings(arguments.settings);
  for (const auto& flag : lists) {
    if (arguments.has(flag)) config[flag] = arguments.values(flag);
  }
  if (arguments.has("mesh")) config["mesh"] = arguments.value("mesh");
  return config;
}

Options settings_taken(const Command& command) {
  const auto takes = [&](std::string_view word) {
    return std::ranges::count(command.settings, word) > 0;
  };
  Options taken;
  for (const AnyOption* option : all_options()) {
    if (takes(option->key) || takes(word_for(option->topic))) taken.push_back(option);
  }
  return taken;
}

Strings all_setting_groups() {
  const Strings topics = spellings<Topic>();
  return {topics.begin() + 1, topics.end()};
}

Plan plan_from(const Arguments& arguments) {
  const std::string subject =
      arguments.positional.empty() ? "column-linear" : arguments.positional.front();
  const bool is_operator = std::ranges::count(operator_names(), subject) > 0;
  if (is_operator ||
      (!std::filesystem::exists(subject) && subject.find_first_of("./") == std::string::npos)) {
    return {{{"op", find_operator(subject).name}}, arguments.settings};
  }
  const Json file = parse_json(read_text(subject), subject);
  try {
    return {file, arguments.settings, std::filesystem::path(subject).parent_path()};
  } catch (const InputError& error) {
    throw InputError("{}: {}", subject, error.what());
  }
}

}  // namespace shardiff
