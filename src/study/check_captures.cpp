// Reads one capture or two, and has them judged.
#include <algorithm>
#include <filesystem>
#include <ranges>

#include "capture_layers.hpp"
#include "captured_gemms.hpp"
#include "shardiff/capture/walks.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/study/check.hpp"
#include "shardiff/study/given_files.hpp"

namespace shardiff {
namespace {

void add_settings(const Capture& capture, std::string_view prefix, Environment& facts) {
  for (const auto& [key, value] : capture.settings.items())
    facts.emplace_back(std::string(prefix) + key, plain_text(value));
}

// Those of both captures, each once, and the settings that differ.
Strings notes_of(const Capture& full, const Capture& sharded) {
  Strings notes = full.notes;
  for (const auto& [key, value] : full.settings.items()) {
    if (sharded.settings.value(key, value) != value)
      notes.push_back(fmt::format("{} was {} unsharded and {} sharded.", key, plain_text(value),
                                  plain_text(sharded.settings[key])));
  }
  std::ranges::copy_if(sharded.notes, std::back_inserter(notes), [&](const std::string& note) {
    return std::ranges::count(full.notes, note) == 0;
  });
  return notes;
}

// A launcher that started one process, or a slip in the command, must not go unnoticed.
Strings notes_on_sides(const Capture& full, const Capture& sharded, bool same_files) {
  if (same_files || (!full.run.empty() && full.run == sharded.run))
    return {"Both sides are the same capture. Record each run into a folder of its own."};
  if (sharded.ranks.size() > 1) return {};
  if (full.graph && full.graph->launch.is_repeated)
    return {"The command has one rank, so it was compared with itself, and with its own twins."};
  if (full.graph && full.graph->launch.is_verified) return {};
  if (full.ranks.size() == 1)
    return {
        "Both captures have one rank. The report calls the first unsharded, and the second "
        "sharded."};
  return {
      fmt::format("The first capture has {} ranks, but is taken as the unsharded side. Swap them, "
                  "or a cause may be missed.",
                  full.ranks.size())};
}

// Where no step was captured, a last layer that is far wider than its input is taken for the head.
std::set<Index> vocabulary_of(const Capture& capture) {
  if (capture.graph) return vocabulary_sizes(*capture.graph);
  const TensorMap& tensors = capture.ranks.front();
  for (const auto& layer : capture.layers | std::views::reverse) {
    const auto weight = tensors.find(layer.prefix + "weight");
    if (weight == tensors.end() || weight->second.dimensions() != 2) continue;
    const Index rows = weight->second.rows();
    return rows > 4 * weight->second.cols() ? std::set{rows} : std::set<Index>{};
  }
  return {};
}

// What a capture's own files say is missing. `which` is "The capture", or names its side.
std::vector<Missing> gaps_in(const Capture& capture, std::string_view which, bool only_layers) {
  std::vector<Missing> missing;
  if (const auto& cut = capture.incomplete)
    missing.push_back({fmt::format("{} is incomplete: {}", which, cut->what), cut->remedy});
  if (only_layers && capture.left_out > 0)
    missing.push_back({fmt::format("{} has no whole tensors for {}, since it is so large", which,
                                   counted(capture.left_out, "layer")),
                       "Give the other capture too, or choose some with --only or only=."});
  if (only_layers && !capture.unseen.empty())
    missing.push_back(
        {fmt::format("{} ({}) had no weight that could be read",
                     counted(std::ssize(capture.unseen), "layer"), listed(capture.unseen, 3)),
         "Turn offloading off, or leave them out with --only or only=."});
  return missing;
}

void add_adjustments(const Capture& capture, Report& report) {
  if (!capture.graph) return;
  for (const auto& [what, detail] : capture.graph->launch.adjusted) {
    if (std::ranges::count(report.adjusted, what, &AdjustedEntry::what) == 0)
      report.adjusted.push_back({what, detail});
  }
}

Report report_on_one(const Capture& capture, const Json& config) {
  Environment facts;
  add_settings(capture, "", facts);
  Report report = new_report("check", config, facts);
  add_adjustments(capture, report);
  return report;
}

void add_lone_step(const Capture& capture, const StepJudgement& step, Report& report) {
  report.problem = fmt::format("check  {}  {}", counted(step.steps, "step"),
                               counted(std::ssize(capture.ranks), "rank"));
  JudgedBody& body = add_step(report, step);
  body.one_side = true;
  body.coverage.reset();
}

// With no other side, the ranks are held to each other, and each layer to its formula.
Report check_alone(const Capture& capture, const Json& config) {
  if (config.contains("mesh"))
    throw InputError("--mesh needs the unsharded capture too, which gives the full shapes");
  Report report = report_on_one(capture, config);
  const JudgeOptions options = judge_settings(parse_case(config));
  if (const auto step = capture.graph && !capture.incomplete ? judge_alone(*capture.graph, options)
                                                             : std::nullopt) {
    add_lone_step(capture, *step, report);
    return report;
  }
  Evidence evidence;
  if (capture.graph && !ran_alike(*capture.graph, *capture.graph)) {
    evidence.missing = {{"The ranks ran other data or other modules, so they make no whole",
                         "Give the unsharded capture too."}};
  } else if (capture.layers.empty() && !capture.incomplete) {
    evidence.missing = {
        {"The capture has no operands of a linear or norm layer",
         "Give the other capture too, or capture without --compact or compact=True."}};
  } else {
    evidence = layers_alone(capture, layouts_from(config));
  }
  const auto gaps = gaps_in(capture, "The capture", true);
  evidence.missing.insert(evidence.missing.begin(), gaps.begin(), gaps.end());
  Judgement judgement = judge(evidence, options);
  const auto odd = std::ranges::find_if(judgement.tensors, [](const TensorJudgement& tensor) {
    return tensor.verdict == Verdict::defect && tensor.unsharded_is_wrong();
  });
  if (odd != judgement.tensors.end()) {
    judgement.notes.push_back(fmt::format(
        "The unsharded {} is off too. If its class computes another formula by design, such as 1 + "
        "weight or a fused activation, leave it out with --only or only=.",
        odd->layer));
  }
  if (is_pass(judgement.verdict))
    judgement.notes.emplace_back(
        "Only the captured layers are judged. A fault between them, or in a hook on a gradient, is "
        "not seen.");
  for (auto* name : {&judgement.first_different, &judgement.first_faulty}) {
    if (*name) *name = module_of(**name);
  }
  report.problem = fmt::format("check  {}  {}", counted(std::ssize(evidence.layers), "layer"),
                               counted(std::max<Index>(std::ssize(evidence.ranks), 1), "rank"));
  JudgedBody& body = add_judgement(report, judgement, true);
  body.one_side = true;
  body.coverage = layer_coverage(capture, evidence, judgement);
  std::set<Index> vocabulary;
  for (const Index shard : vocabulary_of(capture))
    vocabulary.insert({shard, shard * std::ssize(capture.ranks)});
  hide_token_ids(vocabulary, body);
  add_notes(report, capture.notes);
  return report;
}

Strings one_sided_gradients(const Capture& full, const Capture& sharded) {
  Strings names;
  for (const Layer& layer : full.layers) {
    for (const char* role : {"grad_output", "grad_weight", "grad_bias"}) {
      const auto has_it = [&](const TensorMap& rank) { return rank.contains(layer.prefix + role); };
      if (std::ranges::any_of(full.ranks, has_it) != std::ranges::any_of(sharded.ranks, has_it))
        names.push_back(layer.prefix + role);
    }
  }
  return names;
}

StepJudgement judge_captures(Capture& full, Capture& sharded, const Json& config) {
  const bool only_layers = !full.graph || !sharded.graph || full.incomplete || sharded.incomplete;
  StepOptions options{
      [&](const std::string& module) { return full.wanted(module) && sharded.wanted(module); },
      judge_settings(parse_case(config)),
      {},
      gaps_in(full, "The unsharded capture", only_layers)};
  if (config.contains("sensitivity")) options.sensitivity = config["sensitivity"].get<double>();
  std::ranges::copy(gaps_in(sharded, "The sharded capture", only_layers),
                    std::back_inserter(options.missing));
  // Format 1 was for ranks that each have the whole batch.
  const bool are_alike =
      !sharded.graph || ran_alike(full.graph ? *full.graph : *sharded.graph, *sharded.graph);
  if (only_layers && !are_alike) {
    // Layers alone cannot tell other data from a fault.
    full.layers.clear();
    sharded.layers.clear();
    if (options.missing.empty())
      options.missing.push_back(
          {"The unsharded capture is from an older version",
           "Capture it again, so that ranks with other data can be matched."});
  }
  if (only_layers) {
    full.graph = graph_of_layers(full);
    sharded.graph = graph_of_layers(sharded);
  }
  options.layers = score_layers(full, sharded, are_alike, layouts_from(config), options.judge);
  // The layers' gradients are then no end results, and only their sigmas have looked at them.
  if (only_layers) std::ranges::copy(options.layers.missing, std::back_inserter(options.missing));
  if (const Strings names = one_sided_gradients(full, sharded);
      only_layers && options.missing.empty() && !names.empty())
    options.missing.push_back({fmt::format("Only one capture has {}", listed(names, 3)),
                               "Capture both again with this version, which can tell why."});
  return judge_steps(*full.graph, *sharded.graph, std::move(options));
}

Strings::const_iterator first_sharded(const Strings& files, const Json& config) {
  return files.begin() +
         std::clamp(config.at("unsharded-files").get<Index>(), Index{1}, std::ssize(files));
}

}  // namespace

StepJudgement judge_capture_files(const Strings& files, const Json& config) {
  Capture full = read_capture({files.begin(), first_sharded(files, config)});
  Capture sharded = read_capture({first_sharded(files, config), files.end()});
  return judge_captures(full, sharded, config);
}

Report check_without_reference(const Strings& files, const Json& config, const Missing& why) {
  const Capture capture = read_capture(files);
  const StepGraph graph = capture.graph.value_or(StepGraph{});
  StepJudgement step =
      judge_alone(graph, judge_settings(parse_case(config)))
          .value_or(StepJudgement{Verdict::inconclusive, graph.has_twins, graph.step_count()});
  step.gaps = {why};
  Report report = report_on_one(capture, config);
  add_lone_step(capture, step, report);
  return report;
}

Report check_captures(const Strings& files, const Json& config) {
  const auto split_at = first_sharded(files, config);
  Capture full = read_capture({files.begin(), split_at});
  if (split_at == files.end()) return check_alone(full, config);
  Capture sharded = read_capture({split_at, files.end()});
  std::set<Index> vocabulary = vocabulary_of(full);
  vocabulary.merge(vocabulary_of(sharded));
  Environment facts;
  add_settings(full, "unsharded.", facts);
  add_settings(sharded, "sharded.", facts);
  Report report = new_report("check", config, facts);
  const StepJudgement step = judge_captures(full, sharded, config);
  report.problem =
      fmt::format("check  {}  {}  {}", counted(step.modules.total, "module"),
                  counted(step.steps, "step"), counted(std::ssize(sharded.ranks), "rank"));
  add_step(report, step).one_side = false;
  const auto folder_of = [](const std::filesystem::path& file) {
    return file.parent_path().string();
  };
  if (full.graph && sharded.graph)
    add_first_gemm(*full.graph, *sharded.graph, step,
                   {folder_of(files.front()), folder_of(*split_at)}, report);
  add_adjustments(full, report);
  add_adjustments(sharded, report);
  if (config.value("fail-on", "") == "tolerance" && report.verdict == Outcome::rounding &&
      !tests_any_tolerance(report))
    add_notes(report, {"--fail-on tolerance has nothing to test, since no layer's shards could be "
                       "joined. Leave it out, and the verdict decides."});
  hide_token_ids(vocabulary, std::get<JudgedBody>(report.body));
  std::error_code ignored;
  add_notes(report, notes_on_sides(full, sharded,
                                   std::filesystem::equivalent(files.front(), *split_at, ignored)));
  add_notes(report, notes_of(full, sharded));
  return report;
}

}  // namespace shardiff
