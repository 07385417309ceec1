// Completion scripts, written from the same commands and options that the parser reads.
#include <algorithm>

#include "command.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/judge/options.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/options.hpp"

namespace shardiff {
namespace {

struct CompletedFlag {
  Flag flag;
  Strings words;  // that its value may be. With none, a value is completed as a path
};

Strings words_for(const Flag& flag) {
  Strings words;
  if (flag.value_name.find('|') != std::string::npos) return split(flag.value_name, '|');
  if (flag.value_name == "DTYPE") {
    using enum DType;
    for (const DType dtype : {fp32, tf32, fp16, bf16, e4m3, e5m2})
      words.emplace_back(name_of(dtype));
  } else if (flag.name == kBackend.key) {
    words = {"auto", "cpu", "cuda"};
    for (const auto& gpu : simulated_gpus()) words.push_back("sim:" + gpu);
  } else if (flag.name == kInject.key || flag.name == "allow") {
    words = spellings<Cause>();
    std::erase_if(words, [](const std::string& name) {
      return verdict_of(parse_word<Cause>(name)) == Verdict::rounding;
    });
    if (flag.name == "allow")
      words.insert(words.end(), {value_json(kAllowTf32), value_json(kAllowEager)});
  }
  return words;
}

std::vector<CompletedFlag> flags_of(const Command& command) {
  std::vector<CompletedFlag> flags{{{"help", "", "List this command's flags"}, {}}};
  for (const auto& flag : command.flags) flags.push_back({flag, words_for(flag)});
  for (const AnyOption* option : settings_taken(command)) {
    const Flag flag{std::string(option->key), option->value_name(), std::string(option->help)};
    flags.push_back({flag, words_for(flag)});
    for (const RunSide side : kRunSides) {
      if (option->per_side())
        flags.push_back(
            {{word_for(side) + '.' + flag.name, flag.value_name, flag.help}, words_for(flag)});
    }
  }
  return flags;
}

bool takes_number(const Flag& flag) {
  return flag.value_name == "N" || flag.value_name == "X" || flag.value_name == "SECONDS";
}

std::string bash_script(const std::vector<Command>& commands) {
  Strings names;
  std::string flags;
  std::string values;
  for (const auto& command : commands) {
    names.push_back(command.name);
    Strings spelt;
    for (const auto& [flag, words] : flags_of(command)) {
      spelt.push_back("--" + flag.name);
      if (flag.value_name.empty()) continue;
      values += fmt::format("    {}/--{}) words='{}' paths={} ;;\n", command.name, flag.name,
                            joined(words, " "), words.empty() && !takes_number(flag) ? "1" : "");
    }
    flags += fmt::format("    {}) flags='{}' first='{}' ;;\n", command.name, joined(spelt, " "),
                         joined(command.first_words, " "));
  }
  return fmt::format(R"script(# Load with: eval "$(shardiff completion bash)"
_shardiff() {{
  # Bash breaks words at = and :, so the line is split again.
  local line=${{COMP_LINE:0:COMP_POINT}} typed flags= first= words= paths=1
  read -ra typed <<<"$line"
  [[ $line != *[[:space:]] ]] || typed+=('')
  local command=${{typed[1]}} current=${{typed[-1]}} previous=${{typed[-2]}}
  [[ $current != --*=* ]] || previous=${{current%%=*}} current=${{current#*=}}
  case $command in
{}  esac
  case $command/$previous in
{}    *)
      if ((${{#typed[@]}} == 2)); then words='{} --help --version' paths=
      elif [[ $current == -* ]]; then words=$flags paths=
      elif ((${{#typed[@]}} == 3)); then words=$first
      fi ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current"; [[ -z $paths ]] || compgen -f -- "$current")
  [[ $current != *:* || $COMP_WORDBREAKS != *:* ]] || COMPREPLY=("${{COMPREPLY[@]#"${{current%:*}}:"}}")
}}
complete -o filenames -F _shardiff shardiff
)script",
                     flags, values, joined(names, " "));
}

// For a description inside single quotes, which _arguments reads once more.
std::string zsh_text(const std::string& text) {
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view("[]:\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter == '\'' ? std::string(R"('\'')") : std::string(1, letter);
  }
  return escaped;
}

std::string zsh_specification(const CompletedFlag& completed) {
  const auto& [flag, words] = completed;
  const std::string help = zsh_text(flag.help);
  if (flag.value_name.empty()) return fmt::format("'*--{}[{}]'", flag.name, help);
  std::string action = takes_number(flag) ? " " : "_files";
  if (!words.empty()) action = '(' + zsh_text(joined(words, " ")) + ')';
  return fmt::format("'*--{}=[{}]:{}:{}'", flag.name, help, zsh_text(flag.value_name), action);
}

std::string zsh_script(const std::vector<Command>& commands) {
  std::string summaries;
  std::string cases;
  for (const auto& command : commands) {
    summaries += fmt::format("    '{}:{}'\n", command.name, zsh_text(command.summary));
    cases += fmt::format("    {}) _arguments \\\n", command.name);
    for (const auto& flag : flags_of(command))
      cases += fmt::format("      {} \\\n", zsh_specification(flag));
    if (!command.first_words.empty())
      cases +=
          fmt::format("      '1: :{{compadd {}; _files}}' \\\n", joined(command.first_words, " "));
    cases += "      '*:file:_files' ;;\n";
  }
  return fmt::format(R"script(#compdef shardiff
# Load after compinit with: eval "$(shardiff completion zsh)". Or save as _shardiff in $fpath.
_shardiff() {{
  local -a summaries=(
{}  )
  if ((CURRENT == 2)); then
    _describe command summaries
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _shardiff ]]; then _shardiff "$@"; else compdef _shardiff shardiff; fi
)script",
                     summaries, cases);
}

int print_completion(const Arguments& arguments) {
  const std::string& shell = arguments.positional.front();
  if (shell != "bash" && shell != "zsh")
    throw InputError("there is no completion for '{}': give bash or zsh", shell);
  write_file("-", shell == "bash" ? bash_script(all_commands()) : zsh_script(all_commands()));
  return 0;
}

}  // namespace

Command completion_command() {
  return {.name = "completion",
          .summary = "Print a script with which the Tab key completes commands and flags",
          .operands = "bash|zsh",
          .first_words = {"bash", "zsh"},
          .examples =
              "  eval \"$(shardiff completion bash)\"    # in ~/.bashrc\n"
              "  eval \"$(shardiff completion zsh)\"     # in ~/.zshrc, after compinit",
          .fewest_operands = 1,
          .most_operands = 1,
          .run = print_completion};
}

}  // namespace shardiff
