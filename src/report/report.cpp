#include "shardiff/report/report.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "shardiff/config/options.hpp"

namespace shardiff {
namespace {

Strings private_names() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  Strings names{host.data()};
  for (const char* variable : {"USER", "LOGNAME", "HOME"}) {
    if (const char* value = std::getenv(variable))
      names.push_back((std::filesystem::path(value) / "").parent_path().filename());
  }
  std::erase(names, "");
  return names;
}

// As in pytest-of-alice, but not in malice.
void hide_word(std::string& text, const std::string& word) {
  const auto in_word = [&](std::size_t at) {
    return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
  };
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (!in_word(at - 1) && !in_word(at + word.size())) text.replace(at, word.size(), "_");
  }
}

bool any_tensor(const Json& report, const char* group, const char* count) {
  return std::ranges::any_of(report.value("tensors", Json::array()), [&](const Json& tensor) {
    return tensor.contains(group) && tensor[group][count] != 0;
  });
}

}  // namespace

std::string shardiff_version() { return SHARDIFF_VERSION; }

std::string public_path(const std::string& path) {
  static const Strings hidden = private_names();
  Strings parts = split(path, '/');
  if (parts.size() < 2) return path;
  const bool outside = parts.front().empty() || parts.front().starts_with('~') ||
                       std::ranges::count(parts, "..") > 0;
  std::erase(parts, "");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const bool home = i > 0 && (parts[i - 1] == "home" || parts[i - 1] == "Users");
    if (home) parts[i] = "_";
    for (const auto& name : hidden) hide_word(parts[i], name);
  }
  if (outside && parts.size() > 2) parts.erase(parts.begin(), parts.end() - 2);
  return joined(parts, "/");
}

std::string public_text(const std::string& message) {
  Strings words = split(message, ' ');
  std::ranges::transform(words, words.begin(), public_path);
  return joined(words, " ");
}

Json new_report(std::string_view command, Json config, const Environment& environment) {
  // Libraries are named by their versions. A report must never make a replay load or run a file.
  for (const char* key : kLibraryKeys) config.erase(key);
  if (config.contains("inputs")) config["inputs"] = public_path(config["inputs"]);
  Json facts = {{"shardiff", shardiff_version()}};
  for (const auto& [key, value] : environment) facts[key] = value;
  return {{"schema", kSchemaVersion},
          {"command", command},
          {"argv", Json::array()},
          {"config", std::move(config)},
          {"environment", std::move(facts)}};
}

void set_arguments(Json& report, const Strings& arguments) {
  Json& argv = report["argv"] = Json::array();
  for (const auto& argument : arguments) {
    const auto value = argument.starts_with("--") ? argument.find('=') + 1 : 0;
    argv.push_back(argument.substr(0, value) + public_path(argument.substr(value)));
  }
}

void add_notes(Json& report, const Strings& notes) {
  if (!report.contains("notes")) report["notes"] = Json::array();
  for (const auto& note : notes) report["notes"].push_back(note);
}

int exit_status(const Json& report) {
  if (report.contains("status")) return report["status"];
  const auto fail_on = parse_word<FailOn>(report.at("config").value("fail-on", "verdict"));
  const Json trials = report.value("trials", Json::object());
  const Strings passing{"identical", "rounding", "close", "same", "ok"};
  const bool bad_verdict =
      std::ranges::count(passing, report.at("verdict").get<std::string>()) == 0;
  // One side alone has nothing to differ from.
  if (fail_on == FailOn::verdict || report.value("one_side", false)) return bad_verdict ? 1 : 0;
  // Tensors that could not be compared pass no test.
  const bool unmatched = report.at("command") == "compare" && report.value("unmatched", 0) > 0;
  const bool bits_differ =
      any_tensor(report, "bitwise", "different") || trials.value("bits_differ", 0) > 0 ||
      std::ranges::any_of(report.value("answers", Json::array()),
                          [](const Json& answer) { return answer["same_class"] == false; });
  const bool mismatched =
      any_tensor(report, "tolerance", "mismatched") || trials.value("failed", 0) > 0;
  if (!report.contains("tensors"))
    return (bits_differ && fail_on == FailOn::bits) || bad_verdict ? 1 : 0;
  return unmatched || (fail_on == FailOn::bits ? bits_differ : mismatched) ? 1 : 0;
}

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
    for (auto& flag : flags_of(report.at("config"))) words.push_back(std::move(flag));
  } else {
    for (const auto& word : report.at("argv")) words.push_back(word);
  }
  return shell_command(words);
}

}  // namespace shardiff
