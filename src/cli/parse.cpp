// The one file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include <algorithm>

#include "command.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

struct Declared {
  CLI::Option* option;
  bool is_setting;
  bool is_switch;
};

class Parser {
 public:
  explicit Parser(const Command& command)
      : app_(command.summary, "shardiff " + command.name), examples_(command.examples) {
    app_.allow_extras();
    app_.get_formatter()->column_width(34);
    app_.get_formatter()->label("OPTIONS",
                                command.operands.empty() ? "FLAGS" : "FLAGS] [" + command.operands);

    for (const auto& flag : command.flags) declare(flag, "Options", false);
    for (const AnyOption* option : settings_taken(command)) declare_setting(*option);
  }

  std::optional<Arguments> parse(const Strings& words) {
    Arguments arguments{.all = words};
    Strings reversed = with_switch_values_joined({words.begin() + 1, words.end()});
    std::ranges::reverse(reversed);
    try {
      app_.parse(reversed);
    } catch (const CLI::CallForHelp&) {
      // Not as CLI11's footer, which its newer versions reflow.
      write_file("-", fmt::format("{}\n\nExamples:\n{}\n", trimmed(app_.help()), examples_));
      return std::nullopt;
    } catch (const CLI::ParseError& error) {
      throw InputError("{}. See {} --help", error.what(), app_.get_name());
    }
    bool flags_ended = false;
    for (const auto& word : app_.remaining()) {
      if (!flags_ended && word.size() > 1 && word.starts_with('-') && word != "--" &&
          !to_real(word))
        refuse_flag(word);
      if (word != "--" || flags_ended) arguments.positional.push_back(word);
      flags_ended = flags_ended || word == "--";
    }
    for (const auto& [name, declared] : declared_) collect(name, declared, arguments);
    return arguments;
  }

 private:
  void declare(const Flag& flag, const std::string& group, bool is_setting) {
    const bool is_switch = flag.value_name.empty();
    const std::string& help = flag.help;
    CLI::Option* option =
        is_switch ? app_.add_flag("--" + flag.name, help)
                  : app_.add_option("--" + flag.name, help)->option_text(flag.value_name);
    option->group(group)->multi_option_policy(flag.repeats ? CLI::MultiOptionPolicy::TakeAll
                                                           : CLI::MultiOptionPolicy::TakeLast);
    declared_[flag.name] = {option, is_setting, is_switch};
    if (flag.repeats) repeating_.push_back(flag.name);
  }

  void declare_setting(const AnyOption& option) {
    const std::string key(option.key);
    const Json usual = option.json(option.fallback);
    const std::string shown =
        usual.is_null() || usual == false ? "" : " [" + setting_text(usual) + "]";
    declare({key, option.value_name(), std::string(option.help) + shown, key == "allow"},
            word_for(option.topic) +
                (option.per_side() ? " (for one side: --unsharded.KEY, --sharded.KEY)" : ""),
            true);
    for (const RunSide side : kRunSides) {
      if (option.per_side())
        declare({word_for(side) + '.' + key, option.value_name(), ""}, "", true);
    }
  }

  // People write "--overlap false" as readily as "--overlap=false".
  [[nodiscard]] Strings with_switch_values_joined(const Strings& words) const {
    Strings result;
    for (const auto& word : words) {
      const auto before = result.empty() || !result.back().starts_with("--")
                              ? declared_.end()
                              : declared_.find(result.back().substr(2));
      if (before != declared_.end() && !before->second.is_switch && word == "--" &&
          std::ranges::count(result, "--") == 0)
        throw InputError("--{} needs a value. See {} --help", before->first, app_.get_name());
      const Strings truths{"true", "false", "on", "off", "yes", "no"};
      if (before != declared_.end() && before->second.is_switch &&
          std::ranges::count(truths, lower_case(word)) > 0) {
        result.back() += '=' + word;
      } else {
        result.push_back(word);
      }
    }
    return result;
  }

  [[noreturn]] void refuse_flag(const std::string& word) const {
    Strings known;
    for (const auto& [name, declared] : declared_) known.push_back("--" + name);
    const std::string flag = word.substr(0, word.find('='));
    // What training frameworks call the number of ranks.
    const Strings rank_counts{"--tp", "--dp", "--tp-size", "--world-size", "--gpus", "--nproc"};
    const bool means_ranks = std::ranges::count(rank_counts, flag) > 0;
    throw InputError("unknown flag '{}'.{} See {} --help", flag,
                     suggestion(means_ranks ? "--ranks" : flag, known), app_.get_name());
  }

  void collect(const std::string& name, const Declared& declared, Arguments& arguments) const {
    Strings values = declared.option->results();
    if (values.empty()) return;
    if (std::ranges::count(repeating_, name) == 0) values = {values.back()};
    if (declared.is_setting) {
      arguments.settings[name] = joined(values, ",");
    } else if (!declared.is_switch || declared.option->as<bool>()) {
      arguments.flags[name] = values;
    }
  }

  CLI::App app_;
  std::string examples_;
  std::map<std::string, Declared> declared_;
  Strings repeating_;
};

}  // namespace

std::optional<Arguments> parse_arguments(const Command& command, const Strings& words) {
  auto arguments = Parser(command).parse(words);
  if (arguments && (arguments->positional.size() < command.fewest_operands ||
                    arguments->positional.size() > command.most_operands)) {
    throw InputError("usage: shardiff {0} {1}, and it was given {2}. See shardiff {0} --help",
                     command.name, command.operands.empty() ? "[FLAGS]" : command.operands,
                     arguments->positional.empty()
                         ? "nothing"
                         : "'" + joined(arguments->positional, "' '") + "'");
  }
  return arguments;
}

}  // namespace shardiff
