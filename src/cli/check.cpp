#include "shardiff/study/check.hpp"

#include <filesystem>

#include "shardiff/cli/command.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {
namespace {

int check(const Arguments& arguments) {
  Output output(arguments);
  Json config = typed_settings(arguments.settings);
  for (const char* flag : {"name", "layout"}) {
    if (arguments.has(flag)) config[flag] = arguments.values(flag);
  }
  const Strings& words = arguments.positional;
  Strings files(words.begin() + 1, words.end());
  const bool captures = words.size() <= 2 && std::ranges::all_of(words, [](const auto& word) {
                          return std::filesystem::is_directory(word);
                        });
  if (std::filesystem::is_regular_file(words.front()) &&
      words.front().find('.') != std::string::npos) {
    throw InputError(
        "check takes an operator before its files, such as check row-linear FULL RANK... For any "
        "two files, use compare");
  }
  const bool names_operator = std::ranges::count(operator_names(), words.front()) > 0;
  if (!captures && (names_operator || !std::filesystem::is_directory(words.front())))
    config["op"] = find_operator(words.front()).name;
  if (arguments.has("norms")) {
    if (files.size() != 2)
      throw InputError("usage: shardiff check clip --norms EXPECTED ACTUAL --ranks P --dtype D");
    return output.finish(check_norms(files[0], files[1], config));
  }
  for (const char* key : {"ranks", "dtype", "elements"}) {
    if (config.contains(key))
      throw InputError("--{} goes with --norms. Otherwise the files say it", key);
  }
  if (config.contains("op")) {
    if (files.empty()) throw InputError("usage: shardiff check OP FULL RANK...");
    files = in_rank_order(files);
  } else {
    if (words.size() > 2) throw InputError("usage: shardiff check FULL_DIR SHARDED_DIR");
    files = capture_files(words.front());
    config["unsharded-files"] = files.size();
    for (auto& file : words.size() == 2 ? capture_files(words.back()) : Strings{})
      files.push_back(std::move(file));
  }
  Json report = config.contains("op") ? check_files(files, config) : check_captures(files, config);
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command check_command() {
  return {
      "check",
      "Judge tensors, or a captured model, from your own code",
      "OP FULL RANK... | FULL_DIR [SHARDED_DIR]",
      "  shardiff check row-linear full.safetensors rank*.safetensors\n"
      "  shardiff check rmsnorm full.pt rank0.pt rank1.pt --eps 1e-6 --name input=hidden_states\n"
      "  shardiff check captures/full captures/sharded\n"
      "  shardiff check clip --norms 1.8731 2.6490 --ranks 2 --dtype fp32\n\n"
      "Tensors are named input, weight, bias, grad_output, output, grad_input, grad_weight and\n"
      "grad_bias; for clip and grad-sync, grad.NAME, clipped.NAME and total_norm.",
      1,
      kAnyNumber,
      {"Formula", "Judgement", "ranks", "dtype", "elements", "shard-size", "block-norm",
       "post-norm"},
      with_report_flags(
          {{"name", "ROLE=NAME", "The files call this tensor NAME", true},
           {"layout", "NAME=LAYOUT", "replica, partial, dim:D, fused:A,B,C or flat", true},
           {"norms", "", "Judge two logged gradient norms, given --ranks and --dtype"}}),
      check};
}

}  // namespace shardiff
