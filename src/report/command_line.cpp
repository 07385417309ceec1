#include "shardiff/report/command_line.hpp"

#include <pwd.h>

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

std::string reproducing_command(const Json& report) {
  Strings words{"shardiff"};
  if (report.at("command") == "run") {
    words.emplace_back("run");
    words.push_back(report.at("config").at("op"));
    for (auto& flag : flags_of(all_options(), report.at("config")))
      words.push_back(std::move(flag));
  } else {
    for (const auto& word : report.at("argv")) words.push_back(word);
  }
  return shell_command(words);
}

}  // namespace shardiff
