// Pairs the layers of two captures, or takes one alone, and judges them.
#include <algorithm>

#include "capture_account.hpp"
#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/capture.hpp"
#include "shardiff/study/check.hpp"
#include "shardiff/study/given_files.hpp"

namespace shardiff {
namespace {

// Without an unsharded run, a tensor's full shape follows from its recorded layout.
TensorMap joined_alone(Capture& capture) {
  TensorMap full;
  for (const auto& rank : capture.ranks) {
    for (const auto& [name, tensor] : rank) {
      if (full.contains(name)) continue;
      auto pieces = chunks_of(capture.ranks, name);
      const auto layout = layout_for(capture.layouts, name);
      Shape shape = tensor.shape();
      const Placement placement = layout.value_or(Layout{}).overall();
      if (placement.kind == Placement::Kind::shard && !shape.empty()) {
        const auto dim = static_cast<std::size_t>(placement.dim + std::ssize(shape)) % shape.size();
        shape[dim] = 0;
        for (const auto& piece : pieces)
          shape[dim] +=
              piece.tensor.dimensions() == std::ssize(shape) ? piece.tensor.shape()[dim] : 0;
      }
      full[name] = join(name, shape, std::move(pieces), layout).tensor();
    }
  }
  return full;
}

// With tokens split, a replicated parameter's gradient is summed after the backward pass. The
// capture then also has its final value, unless another use of the parameter added to it.
void settle_gradients(Evidence& evidence, const Layer& layer) {
  const auto whole = evidence.full.find(layer.prefix + "grad_output");
  const auto pieces = chunks_of(evidence.ranks, layer.prefix + "grad_output");
  if (whole == evidence.full.end() || pieces.empty() ||
      pieces.back().tensor.rows() == whole->second.rows())
    return;
  for (const char* parameter : {"weight", "bias"}) {
    const std::string settled = fmt::format("{}settled_{}", layer.prefix, parameter);
    const std::string gradient = fmt::format("{}grad_{}", layer.prefix, parameter);
    if (chunks_of(evidence.ranks, settled).empty()) {
      const auto own = chunks_of(evidence.ranks, gradient);
      if (!own.empty() && own.front().tensor.dimensions() == 1 &&
          !evidence.layouts.contains(gradient))
        evidence.layouts[gradient] = Layout::of(Placement::Kind::partial);
      continue;
    }
    for (auto& rank : evidence.ranks) {
      if (rank.contains(settled)) rank[gradient] = rank[settled];
    }
    evidence.layouts.erase(gradient);
    if (evidence.layouts.contains(settled)) evidence.layouts[gradient] = evidence.layouts[settled];
  }
}

Evidence paired(Capture full, Capture sharded) {
  const bool cut_short = !full.raised.empty() || !sharded.raised.empty();
  Evidence evidence{.full = joined_alone(full),
                    .ranks = std::move(sharded.ranks),
                    .layouts = std::move(sharded.layouts),
                    .chain = Chain::with_gaps};
  for (const auto& layer : full.layers) {
    const auto other = std::ranges::find(sharded.layers, layer.name, &Layer::name);
    if (other == sharded.layers.end()) continue;
    // Autocast on one side only is a loss of precision, not something to allow for.
    evidence.layers.push_back(layer);
    if (other->autocast != layer.autocast) evidence.layers.back().autocast = DType::fp64;
  }
  if (evidence.layers.empty() && !cut_short)
    throw InputError(
        "the two captures have no layer name in common. Capture the same module of each, or give "
        "capture() a rename function");
  return evidence;
}

}  // namespace

Report check_captures(const Strings& files, const Json& config) {
  const auto split_at = files.begin() + std::clamp(config.at("unsharded-files").get<Index>(),
                                                   Index{1}, std::ssize(files));
  Capture first = read_capture({files.begin(), split_at});
  Environment facts;
  const auto add_settings = [&](const Capture& capture, std::string_view prefix) {
    for (const auto& [key, value] : capture.settings.items())
      facts.emplace_back(std::string(prefix) + key, plain_text(value));
  };
  Strings notes = first.notes;
  Evidence evidence;
  CaptureAccount account;
  const bool alone = split_at == files.end();
  if (alone && config.contains("mesh"))
    throw InputError("--mesh needs the unsharded capture too, which gives the full shapes");
  if (alone) {
    add_settings(first, "");
    account = account_for(first);
    for (const auto& [name, layout] : layouts_from(config)) first.layouts[name] = layout;
    evidence = {.layers = first.layers,
                .full = joined_alone(first),
                .layouts = first.layouts,
                .sharded_alone = first.ranks.size() > 1,
                .chain = Chain::with_gaps};
    if (evidence.sharded_alone) evidence.ranks = first.ranks;
  } else {
    Capture second = read_capture({split_at, files.end()});
    add_settings(first, "unsharded.");
    add_settings(second, "sharded.");
    for (const auto& [key, value] : first.settings.items()) {
      if (second.settings.value(key, value) != value)
        notes.push_back(fmt::format("{} was {} unsharded and {} sharded.", key, plain_text(value),
                                    plain_text(second.settings[key])));
    }
    notes.insert(notes.end(), second.notes.begin(), second.notes.end());
    account = account_for(first, second);
    evidence = paired(std::move(first), std::move(second));
    for (const auto& [pattern, layout] : layouts_from(config)) {
      std::erase_if(evidence.layouts, [&, wanted = pattern](const auto& entry) {
        return name_matches(wanted, entry.first);
      });
      evidence.layouts[pattern] = layout;
    }
  }
  for (auto& layer : evidence.layers) settle_gradients(evidence, layer);
  evidence.missing = account.missing;
  evidence.lost_gradients = account.lost_gradients;

  Judgement judgement = judge(evidence, judge_settings(parse_case(config)));
  const auto odd = std::ranges::find_if(judgement.tensors, [](const TensorJudgement& tensor) {
    return tensor.verdict == Verdict::defect && tensor.unsharded_is_wrong();
  });
  if (odd != judgement.tensors.end()) {
    notes.push_back(fmt::format(
        "The unsharded {} is off too. If its class computes another formula by design, such as 1 + "
        "weight or a fused activation, leave it out with capture(only=...).",
        odd->layer));
  }
  if (is_pass(judgement.verdict))
    notes.emplace_back(
        "Only the captured layers are judged. A fault between them, or in a hook on a gradient, is "
        "seen only if it is large.");
  for (auto* name : {&judgement.first_different, &judgement.first_faulty}) {
    if (*name) *name = module_of(**name);
  }
  Report report = new_report("check", config, facts);
  report.problem = fmt::format("check  {}  {}", counted(std::ssize(evidence.layers), "layer"),
                               counted(std::max<Index>(std::ssize(evidence.ranks), 1), "rank"));
  JudgedBody& body = add_judgement(report, judgement, true);
  body.one_side = alone;
  body.coverage = coverage_of(account, evidence, judgement);
  add_notes(report, notes);
  return report;
}

}  // namespace shardiff
