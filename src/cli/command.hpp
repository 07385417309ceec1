#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/config/case.hpp"
#include "shardiff/study/plan.hpp"

namespace shardiff {

// A flag that is not a setting of a case.
struct Flag {
  std::string name;
  std::string value_name;  // empty for a switch
  std::string help;
  bool repeats = false;
};

struct Arguments {
  Strings all;
  Strings positional;
  Json settings = Json::object();
  std::map<std::string, Strings> flags;

  [[nodiscard]] bool has(const std::string& flag) const { return flags.contains(flag); }
  [[nodiscard]] Strings values(const std::string& flag) const {
    return has(flag) ? flags.at(flag) : Strings{};
  }
  [[nodiscard]] std::string value(const std::string& flag) const {
    return has(flag) ? flags.at(flag).back() : "";
  }
};

struct Command {
  std::string name;
  std::string summary;
  std::string operands;  // for the usage line
  Strings first_words;   // that the first operand may be, besides a path
  std::string examples;
  std::size_t fewest_operands = 0;
  std::size_t most_operands = 0;
  Strings settings;  // keys, or whole groups, of the options that it takes
  std::vector<Flag> flags;
  int (*run)(const Arguments& arguments);
};
inline constexpr std::size_t kAnyNumber = ~std::size_t{0};

[[nodiscard]] Command verify_command();
[[nodiscard]] Command run_command();
[[nodiscard]] Command check_command();
[[nodiscard]] Command compare_command();
[[nodiscard]] Command algos_command();
[[nodiscard]] Command sweep_command();
[[nodiscard]] Command diff_command();
[[nodiscard]] Command replay_command();
[[nodiscard]] Command show_command();
[[nodiscard]] Command doctor_command();
[[nodiscard]] Command capture_script_command();
[[nodiscard]] Command completion_command();
// In the order of --help.
[[nodiscard]] std::vector<Command> all_commands();

// The options of a case that are flags of the command.
[[nodiscard]] Options settings_taken(const Command& command);

// Nothing if the words asked for help, which has then been printed.
[[nodiscard]] std::optional<Arguments> parse_arguments(const Command& command,
                                                       const Strings& words);

// `flags` and those that every command with a report has.
[[nodiscard]] std::vector<Flag> with_report_flags(std::vector<Flag> flags);
[[nodiscard]] Strings all_setting_groups();
[[nodiscard]] Flag layout_flag();
[[nodiscard]] Flag mesh_flag();
[[nodiscard]] Flag format_flag();
[[nodiscard]] Flag sensitivity_flag();
[[nodiscard]] double sensitivity_from(const std::string& text);
// The settings, and those of the repeatable flags `lists` that were given.
[[nodiscard]] Json config_from(const Arguments& arguments, const Strings& lists);

// Says on standard error which flags none of the cases reads, and returns those sentences.
Strings warn_of_unused_flags(const Arguments& arguments, const std::vector<Case>& cases);
Strings warn_of_flags_beside_captures(const Arguments& arguments);

// The cases that an operator's name, or a config file, and the flags ask for.
[[nodiscard]] Plan plan_from(const Arguments& arguments);

}  // namespace shardiff
