#include "capture_layers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "local_layers.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// Without an unsharded run, a tensor's full shape follows from its recorded layout.
TensorMap joined_alone(const Capture& capture) {
  TensorMap full;
  for (const auto& rank : capture.ranks) {
    for (const auto& [name, tensor] : rank) {
      if (full.contains(name) || name.find("#sample/") != std::string::npos) continue;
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

// An operand with no layout is taken for a replica. If the ranks' copies are nothing alike, they
// may as well be shards.
std::optional<std::string> operand_of_unknown_layout(const Capture& capture, const Layer& layer) {
  for (const char* role : {"weight", "bias", "input", "grad_output"}) {
    std::string name = layer.prefix + role;
    const auto pieces = chunks_of(capture.ranks, name);
    const auto is_unrelated = [&](const auto& piece) {
      const Tensor& first = pieces.front().tensor;
      return piece.tensor.shape() != first.shape() ||
             measure_gap(first, piece.tensor).relative_rms() > kUnrelated;
    };
    if (!layout_for(capture.layouts, name) &&
        std::ranges::any_of(pieces | std::views::drop(1), is_unrelated))
      return name;
  }
  return std::nullopt;
}

std::vector<Missing> leave_out_unknown_layouts(Capture& capture) {
  Strings operands;
  std::erase_if(capture.layers, [&](const Layer& layer) {
    const auto operand = operand_of_unknown_layout(capture, layer);
    if (!operand) return false;
    operands.push_back(*operand);
    for (auto& rank : capture.ranks)
      std::erase_if(rank, [&](const auto& entry) { return entry.first.starts_with(layer.prefix); });
    return true;
  });
  if (operands.empty()) return {};
  return {
      {fmt::format("The ranks hold unrelated values in {}, which may be shards or wrong replicas",
                   listed(operands, 3)),
       "Give the unsharded capture too, or say how they are sharded with --layout."}};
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

bool have_twins(const Capture& full, const Capture& sharded) {
  return full.graph && full.graph->has_twins && sharded.graph && sharded.graph->has_twins;
}

// Each side with its own operands. The other's tensors give the shapes, and the figures of a diff.
Evidence joined_layers(const Capture& full, const Capture& sharded, const Layouts& layouts) {
  Evidence evidence{.full = joined_alone(full),
                    .ranks = sharded.ranks,
                    .layouts = sharded.layouts,
                    .chain = have_twins(full, sharded) ? Chain::inputs_checked : Chain::with_gaps,
                    .skips_misfits = layouts.empty()};
  for (const auto& layer : full.layers) {
    const auto other = std::ranges::find(sharded.layers, layer.name, &Layer::name);
    if (other == sharded.layers.end()) continue;
    // Autocast on one side only is a loss of precision, not something to allow for.
    evidence.layers.push_back(layer);
    if (other->autocast != layer.autocast) evidence.layers.back().autocast = DType::fp64;
  }
  for (const auto& [pattern, layout] : layouts) {
    std::erase_if(evidence.layouts, [&, wanted = pattern](const auto& entry) {
      return name_matches(wanted, entry.first);
    });
    evidence.layouts[pattern] = layout;
  }
  for (const auto& layer : evidence.layers) settle_gradients(evidence, layer);
  return evidence;
}

bool has_only_narrow_sums(const Judgement& layers) {
  return layers.verdict == Verdict::precision_loss &&
         std::ranges::all_of(layers.causes, [](const Finding& cause) {
           return !cause.is_fault() || cause.cause == Cause::low_precision_accumulation;
         });
}

Judgement score_whole_layers(const Capture& full, const Capture& sharded, bool are_alike,
                             const Layouts& layouts, JudgeOptions options) {
  if (full.layers.empty() || sharded.layers.empty()) return {};
  // Twins cover every element, so the sigmas need only enough to tell the arithmetic.
  constexpr Index kSampleBesideTwins = 16384;
  if (have_twins(full, sharded) && options.sample == 0) {
    options.sample = kSampleBesideTwins;
    options.mentions_sample = false;
  }
  std::optional<Judgement> joined;
  try {
    if (are_alike) joined = judge(joined_layers(full, sharded, layouts), options);
  } catch (const InputError&) {
    if (!layouts.empty()) throw;  // otherwise the shards only fit no layout that is known
  }
  if (joined && joined->first_different)
    joined->first_different = module_of(*joined->first_different);
  if (joined && !has_only_narrow_sums(*joined)) return *joined;
  // Ranks that share the tokens have shorter sums, so one kernel is off by other amounts.
  Judgement local = judge_layers_locally(full, sharded, options, &Capture::layers);
  return joined && (is_fault(local.verdict) || local.tensors.empty()) ? *joined : local;
}

}  // namespace

Evidence layers_alone(Capture capture, const Layouts& layouts) {
  for (const auto& [name, layout] : layouts) capture.layouts[name] = layout;
  auto missing = leave_out_unknown_layouts(capture);
  Evidence evidence{.layers = capture.layers,
                    .full = joined_alone(capture),
                    .layouts = capture.layouts,
                    .sharded_alone = capture.ranks.size() > 1,
                    .chain = Chain::with_gaps};
  evidence.missing = std::move(missing);
  if (evidence.sharded_alone) evidence.ranks = capture.ranks;
  for (const auto& layer : evidence.layers) settle_gradients(evidence, layer);
  return evidence;
}

Judgement score_layers(const Capture& full, const Capture& sharded, bool are_alike,
                       const Layouts& layouts, const JudgeOptions& options) {
  Judgement whole = score_whole_layers(full, sharded, are_alike, layouts, options);
  if (is_fault(whole.verdict) || full.sampled_layers.empty() || sharded.sampled_layers.empty())
    return whole;
  Judgement sampled = judge_layers_locally(full, sharded, options, &Capture::sampled_layers);
  return is_fault(sampled.verdict) || whole.tensors.empty() ? sampled : whole;
}

CoverageEntry layer_coverage(const Capture& capture, const Evidence& evidence,
                             const Judgement& judgement) {
  std::set<std::string> parameters;
  std::set<std::string> gradients;
  std::set<std::string> judged;
  double sensitivity = 0;
  for (const auto& tensor : judgement.tensors) {
    for (const auto& side : {tensor.unsharded, tensor.sharded}) {
      if (side) judged.insert(tensor.name);
      if (side && side->score.relative_noise > 0 && side->score.relative_noise < kAllNoise)
        sensitivity = std::max(sensitivity, side->score.power.whole);
    }
  }
  for (const auto& layer : evidence.layers) {
    for (const std::string role : {"weight", "bias"}) {
      if (evidence.full.contains(layer.prefix + role))
        parameters.insert(module_of(layer.name) + role);
      if (judged.contains(layer.prefix + "grad_" + role))
        gradients.insert(module_of(layer.name) + role);
    }
  }
  const auto all_of = [](const auto& names) {
    return CountEntry{std::ssize(names), std::ssize(names)};
  };
  return {.modules = {std::ssize(evidence.layers),
                      std::ssize(capture.layers) + std::ssize(capture.unseen) + capture.left_out +
                          std::ssize(capture.skipped)},
          .parameters = all_of(parameters),
          .gradients = all_of(gradients),
          .sensitivity = sensitivity > 0 ? sensitivity : HUGE_VAL};
}

}  // namespace shardiff
