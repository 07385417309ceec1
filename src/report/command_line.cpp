#include "shardiff/report/command_line.hpp"

#include <algorithm>
#include <cctype>

#include "shardiff/ops/registry.hpp"

namespace shardiff {

std::string shell_command(const Strings& words) {
  Strings quoted;
  for (const auto& word : words) {
    const bool plain = !word.empty() && std::ranges::all_of(word, [](unsigned char c) {
      return std::isalnum(c) != 0 ||
             std::string_view("-_.,:/=+@%").find(static_cast<char>(c)) != std::string_view::npos;
    });
    std::string text;
    for (const char c : word) text += c == '\'' ? "'\\''" : std::string(1, c);
    quoted.push_back(plain ? word : '\'' + text + '\'');
  }
  return joined(quoted, " ");
}

std::string reproducing_command(const Report& report) {
  Strings words = report.argv;
  if (report.command == "run") {
    words = flags_of(all_options(), report.config);
    words.insert(words.begin(), {"run", report.config.at("op").get<std::string>()});
  }
  words.insert(words.begin(), "shardiff");
  return shell_command(words);
}

}  // namespace shardiff
