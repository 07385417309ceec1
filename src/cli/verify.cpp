#include "shardiff/study/verify.hpp"

#include <algorithm>

#include "command.hpp"
#include "embedded.hpp"
#include "output.hpp"
#include "shardiff/capture/capture.hpp"
#include "shardiff/judge/options.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/study/check.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

constexpr double kUsualPatience = 1800;  // as long as Gloo waits for a rank

std::optional<Index> count_from(const Arguments& arguments, const std::string& flag, Index least) {
  if (!arguments.has(flag)) return std::nullopt;
  const auto number = to_integer(arguments.value(flag));
  if (!number || *number < least)
    throw InputError("--{} takes a whole number of {} or more, not '{}'", flag, least,
                     arguments.value(flag));
  return number;
}

Strings flags_of_record(const Arguments& arguments) {
  Strings flags;
  for (const char* flag : {"steps", "layers"}) {
    if (const auto count = count_from(arguments, flag, 1))
      flags.push_back(fmt::format("--{}={}", flag, *count));
  }
  for (const std::string& text : arguments.values("rename")) {
    if (text.find('=') == std::string::npos || text.starts_with('='))
      throw InputError("--rename takes OLD=NEW, such as blocks=layers, not '{}'", text);
  }
  for (const char* flag : {"model", "only", "rename"}) {
    for (const std::string& value : arguments.values(flag))
      flags.push_back(fmt::format("--{}={}", flag, value));
  }
  for (const char* flag : {"compact", "no-shadow"}) {
    if (arguments.has(flag)) flags.push_back(fmt::format("--{}", flag));
  }
  return flags;
}

VerifyPlan verify_plan(const Arguments& arguments, const Json& config) {
  const auto dashes = std::ranges::find(arguments.all, "--");
  const auto allowed = judge_settings(parse_case(config)).allow;
  VerifyPlan plan{
      .command =
          dashes == arguments.all.end() ? Strings{} : Strings(dashes + 1, arguments.all.end()),
      .folder = arguments.has("dir") ? arguments.value("dir") : "shardiff-runs",
      .flags = flags_of_record(arguments),
      .skip = count_from(arguments, "skip", 0).value_or(0),
      .reference_skip = count_from(arguments, "reference-skip", 0),
      .splits_batch_norm =
          std::ranges::count(allowed, Cause::local_statistics, &Allowance::cause) > 0,
      .allows_eager = std::ranges::any_of(allowed, &Allowance::is_eager),
      .patience = static_cast<double>(count_from(arguments, "timeout", 1).value_or(kUsualPatience)),
      .package = shardiff_capture_script,
      .sitecustomize = shardiff_sitecustomize};
  if (plan.command.size() != arguments.positional.size())
    throw InputError("put -- before the command, as in shardiff verify -- python train.py");
  if (arguments.has("reference")) plan.reference = arguments.value("reference");
  return plan;
}

// The report gives this in place of the user's command, which may hold a key or a password.
Strings same_check(const Arguments& arguments, const VerifyPlan& plan) {
  Strings words{"check", plan.folder_of(kReferenceRun), plan.folder_of(kCandidateRun)};
  for (const auto& [key, value] : arguments.settings.items())
    words.push_back(fmt::format("--{}={}", key, plain_text(value)));
  for (const char* flag : {"sensitivity", "layout", "mesh"}) {
    for (const std::string& value : arguments.values(flag))
      words.push_back(fmt::format("--{}={}", flag, value));
  }
  return words;
}

Strings files_of_both(const VerifyPlan& plan, Json& config) {
  Strings files = capture_files(plan.folder_of(kReferenceRun));
  config["unsharded-files"] = files.size();
  std::ranges::copy(capture_files(plan.folder_of(kCandidateRun)), std::back_inserter(files));
  return files;
}

StepJudgement judge_both(const VerifyPlan& plan, Json config) {
  const Strings files = files_of_both(plan, config);
  return judge_capture_files(files, config);
}

int verify(const Arguments& arguments) {
  Json config = config_from(arguments, {"layout"});
  if (arguments.has("sensitivity"))
    config["sensitivity"] = sensitivity_from(arguments.value("sensitivity"));
  VerifyPlan plan = verify_plan(arguments, config);
  plan.judge = [&] { return judge_both(plan, config); };
  Arguments shown = arguments;
  shown.all = same_check(arguments, plan);
  Output output(shown);
  const auto no_reference = record_both(plan);
  const Strings files =
      no_reference ? capture_files(plan.folder_of(kCandidateRun)) : files_of_both(plan, config);
  if (no_reference) {
    config["unsharded-files"] = files.size();
    shown.all.erase(shown.all.begin() + 1);
  }
  Report report = no_reference ? check_without_reference(files, config, *no_reference)
                               : check_captures(files, config);
  if (output.writes_json()) add_files(report, files);
  return output.finish(report);
}

}  // namespace

Command verify_command() {
  return {
      .name = "verify",
      .summary = "Run a training script, and judge it against the same script in one process",
      .operands = "-- COMMAND...",
      .examples =
          "  shardiff verify -- torchrun --nproc-per-node 4 train.py --lr 3e-4\n"
          "  shardiff verify --reference 'python train.py --tp 1' -- deepspeed train.py --tp 4\n"
          "  shardiff verify -- python train.py\n"
          "  shardiff verify --reference 'python train.py' --reference-skip 6 -- python train.py "
          "--resume\n\n"
          "The reference takes the ranks' random weights, samples and learning rates, and neither\n"
          "run applies dropout. A command with one rank is compared with itself.",
      .fewest_operands = 1,
      .most_operands = kAnyNumber,
      .settings = {"Judgement"},
      .flags = with_report_flags(
          {{"reference", "COMMAND", "Compare with this, for a shell [the script in one process]"},
           {"reference-skip", "N", "Run the reference first, and let N of its steps go by"},
           {"dir", "DIR", "Keep the captures and the scripts' output here [shardiff-runs]"},
           {"timeout", "SECONDS", "End a run that makes no step and no output for so long [1800]"},
           {"steps", "N", "Capture N optimizer steps [as many as it takes to test every weight]"},
           {"skip", "N", "Let N steps go by first [0]"},
           {"layers", "N",
            "Build only the first N blocks of each stack, and one of each other kind"},
           {"model", "CLASS", "Capture the module of this class"},
           {"only", "PATTERN", "Capture only such modules: layers.0.*", true},
           {"rename", "OLD=NEW", "Replace OLD in the modules' names", true},
           {"compact", "", "Write small files, with no copy of the weights"},
           {"no-shadow", "", "Make no fp64 twins: less memory, less proof"},
           sensitivity_flag(),
           layout_flag(),
           mesh_flag()}),
      .run = verify};
}

}  // namespace shardiff
