#include "shardiff/study/check.hpp"

#include <algorithm>
#include <filesystem>

#include "command.hpp"
#include "output.hpp"
#include "shardiff/capture/capture.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/given_files.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

// `words` are the folders of one capture or two.
Strings files_of_captures(const Strings& words, Json& config) {
  if (words.size() > 2) throw InputError("usage: shardiff check FULL_DIR SHARDED_DIR");
  Strings files = capture_files(words.front());
  config["unsharded-files"] = files.size();
  if (words.size() == 2) std::ranges::copy(capture_files(words.back()), std::back_inserter(files));
  return files;
}

// The first word is an operator or a folder. A name that is both is a folder if the next is too.
bool names_captures(const Strings& words) {
  if (std::filesystem::is_regular_file(words.front()) &&
      words.front().find('.') != std::string::npos) {
    throw InputError(
        "check takes an operator before its files, such as check row-linear FULL RANK... For any "
        "two files, use compare");
  }
  if (words.front().find('/') != std::string::npos) return true;
  const bool names_operator = std::ranges::count(operator_names(), words.front()) > 0;
  return std::filesystem::is_directory(words.front()) &&
         (!names_operator || std::filesystem::is_directory(words.back()));
}

int check(const Arguments& arguments) {
  Output output(arguments);
  Json config = config_from(arguments, {"name", "layout"});
  const Strings& words = arguments.positional;
  const bool captures = names_captures(words);
  if (!captures) config["op"] = find_operator(words.front()).name;

  if (arguments.has("norms")) {
    if (words.size() != 3)
      throw InputError("usage: shardiff check clip --norms EXPECTED ACTUAL --ranks P --dtype D");
    return output.finish(check_norms(words[1], words[2], config));
  }
  if (arguments.has("sensitivity")) {
    if (!captures || words.size() != 2) throw InputError("--sensitivity goes with two captures");
    config["sensitivity"] = sensitivity_from(arguments.value("sensitivity"));
  }
  if (captures && config.contains("dtype"))
    throw InputError("a capture says its own dtypes: leave out --dtype");
  for (const char* key : {"ranks", "elements"}) {
    if (config.contains(key))
      throw InputError("--{} goes with --norms. Otherwise the files say it", key);
  }
  if (!captures && words.size() == 1) throw InputError("usage: shardiff check OP FULL RANK...");

  const Strings files =
      captures ? files_of_captures(words, config) : in_rank_order({words.begin() + 1, words.end()});
  Report report = captures ? check_captures(files, config) : check_files(files, config);
  add_notes(report, captures ? warn_of_flags_beside_captures(arguments)
                             : warn_of_unused_flags(arguments, {parse_case(config)}));
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command check_command() {
  return {
      .name = "check",
      .summary = "Judge two captured training steps, or one layer's saved tensors",
      .operands = "FULL_DIR [SHARDED_DIR] | OP FULL RANK...",
      .first_words = operator_names(),
      .examples =
          "  shardiff check runs/full runs/sharded\n"
          "  shardiff check row-linear full.safetensors rank*.safetensors\n"
          "  shardiff check rmsnorm full.pt rank0.pt rank1.pt --eps 1e-6 --name "
          "input=hidden_states\n"
          "  shardiff check clip --norms 1.8731 2.6490 --ranks 2 --dtype fp32\n\n"
          "Folders come from python -m shardiff record, or from shardiff.capture(). They need no "
          "flags.\n"
          "In files, tensors are named input, weight, bias, grad_output, output, grad_input,\n"
          "grad_weight and grad_bias, with input_scale and weight_scale for fp8. clip has\n"
          "grad.NAME, clipped.NAME and total_norm. grad-sync also has local.NAME, a rank's\n"
          "gradient before the reduction. all-reduce has input and output.\n"
          "For tensors that were saved with .float(), --dtype says what they were computed in.\n"
          "--ranks and --elements go with --norms.",
      .fewest_operands = 1,
      .most_operands = kAnyNumber,
      .settings = {"Formula", "Judgement", "ranks", "dtype", "elements", "shard-size", "block-norm",
                   "post-norm"},
      .flags = with_report_flags(
          {{"name", "ROLE=NAME", "The files call this tensor NAME", true},
           sensitivity_flag(),
           layout_flag(),
           mesh_flag(),
           {"norms", "", "Judge two logged gradient norms, given --ranks and --dtype"}}),
      .run = check};
}

}  // namespace shardiff
