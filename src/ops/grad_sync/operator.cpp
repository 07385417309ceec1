#include "shardiff/ops/operator.hpp"

#include "../clip/kernel.hpp"
#include "../clip/parameters.hpp"
#include "formula.hpp"
#include "kernel.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

std::vector<Operand> grad_sync_operands(const Case& c) {
  std::vector<Operand> operands;
  for (const auto& parameter : model_parameters(c)) {
    Shape stacked = parameter.shape;
    stacked.insert(stacked.begin(), c[kRanks] * c[kMicroBatches]);
    operands.push_back(
        {"local." + parameter.name, stacked, Operand::Kind::activation, c[kDtype], c[kScale]});
    operands.push_back(
        {"param." + parameter.name, parameter.shape, Operand::Kind::gradient, c[kDtype]});
  }
  return operands;
}

std::vector<Layer> grad_sync_layers(const Case& c) {
  const FormulaPointer average = shared_formula(AverageFormula(c[kRanks], c[kLossScale]));
  return {{"gather", "", shared_formula(GatherFormula{}), "", true},
          {"average", "", average, "ranks", true},
          {"clip", "", clip_formula(c), "", true},
          {"flat.average", kFlatPrefix, average, "ranks", true},
          {"flat.clip", kFlatPrefix, clip_formula(c), "", true}};
}

void require_gathered_sources(Evidence& evidence) {
  Strings without_source;
  for (const auto& name : names_after("gathered.", evidence.full)) {
    if (!evidence.full.contains("param." + name)) without_source.push_back("gathered." + name);
  }
  if (!without_source.empty())
    evidence.missing.push_back({fmt::format("{} could not be judged", listed(without_source, 3)),
                                "Save the whole parameter as param.NAME in the unsharded file."});
}

void arrange_gradients(Evidence& evidence) {
  require_gathered_sources(evidence);
  evidence.unsharded.other_pass = !evidence.ranks.empty();
  Strings without_terms;
  const Strings names = names_after("grad.", evidence.full);
  for (const auto& name : names) {
    stack_terms(evidence, "local." + name, evidence.full.at("grad." + name));
    if (!evidence.full.contains("local." + name)) without_terms.push_back("grad." + name);
  }
  // With clipping, such a gradient is at least compared, as an operand.
  const bool clips =
      evidence.full.contains("total_norm") || !names_after("clipped.", evidence.full).empty();
  if (without_terms.empty() || clips) return;
  const std::string remedy = "Save each rank's gradient from before the reduction as local.NAME.";
  if (without_terms.size() == names.size())
    throw InputError("no file has local.NAME or total_norm, so there is nothing to judge. {}",
                     remedy);
  evidence.missing.push_back(
      {fmt::format("{} could not be judged", listed(without_terms, 3)), remedy});
}

void settle_grad_sync(Case& c) {
  c.set(kShardSize, shard_size_of(c));
  if (c[kRanks] % shard_size_of(c) != 0)
    throw InputError("--shard-size {} must divide --ranks {}", shard_size_of(c), c[kRanks]);
  if (shard_size_of(c) % node_size_of(c) != 0)
    throw InputError("--node-size {} must divide the shard size, {}", node_size_of(c),
                     shard_size_of(c));
  if (c[kMicroBatches] != c.on(RunSide::unsharded, kMicroBatches))
    throw InputError("grad-sync needs the same --micro-batches on both sides");

  if (plants(c, Cause::double_count) && !is_hierarchical(c))
    throw InputError("--inject double-count needs a --shard-size below --ranks");
  if (plants(c, Cause::duplicate_shard) && shard_size_of(c) == 1)
    throw InputError("--inject duplicate-shard needs a --shard-size above 1");
  if (plants(c, Cause::shard_order) &&
      (node_size_of(c) == 1 || node_size_of(c) == shard_size_of(c))) {
    throw InputError(
        "--inject shard-order needs shard groups of several nodes, such as --shard-size 4 "
        "--node-size 2");
  }
}

Layouts grad_sync_layouts(const Case& c) {
  const auto flat_on = [&](Index shard_size) {
    return Layout{{{Placement::Kind::replicate}, {Placement::Kind::flat}},
                  sync_mesh(c[kRanks], shard_size)};
  };
  Layouts layouts;
  for (const std::string pattern : {"grad.*", "clipped.*", "param.*"}) {
    layouts[pattern] =
        c[kShardSize] ? flat_on(shard_size_of(c)) : Layout::of(Placement::Kind::flat);
    layouts[kFlatPrefix + pattern] = flat_on(c[kRanks]);
  }
  return layouts;
}

Tensor fit_grad_sync(Case& c, const TensorMap& given) {
  return fit_to_gradients(c, given, "local.", true);
}

std::string grad_sync_sizes(const Case& c) {
  return fmt::format("{:.0f} elements in shard groups of {}", parameter_elements(c),
                     shard_size_of(c));
}

OperatorKernel::Cost grad_sync_cost(const Case& c) {
  const double elements =
      parameter_elements(c) * static_cast<double>((c[kRanks] * (c[kMicroBatches] + 1)) + 8);
  return {elements, 100 * elements};
}

SideHints grad_sync_hints(const Execution& run, const TensorMap& tensors) {
  if (run.side == RunSide::unsharded) return {};
  // Gradients cross the wire times the loss scale, so that is where they can underflow.
  SideHints hints{.underflow = smallest_normal(storage_of(run[kDtype])) / run[kLossScale]};
  for (const auto& [name, tensor] : tensors) hints.roundings[name] = run[kMicroBatches] - 1;
  return hints;
}

}  // namespace

Operator grad_sync_operator() {
  using enum Cause;
  const OperatorKernel kernel{.operands = grad_sync_operands,
                              .fit_to_inputs = fit_grad_sync,
                              .execute = execute_grad_sync,
                              .hints = grad_sync_hints,
                              .sizes_text = grad_sync_sizes,
                              .cost = grad_sync_cost,
                              .settle = settle_grad_sync,
                              .remedies = clip_remedies,
                              .faults = {{missing_reduction, "average"},
                                         {wrong_scale, "average"},
                                         {shard_order, "gather"},
                                         {duplicate_shard, "gather"},
                                         {double_count, "clip"},
                                         {low_precision_reduction, "average"}},
                              .sizes = {&kElements, &kRanks}};
  return {.name = "grad-sync",
          .options = merged({{&kElements, &kParameters, &kShardSize, &kNodeSize, &kPreDivide},
                             clipping_options(),
                             sum_options(),
                             {&kLossScale, &kMicroBatches}}),
          .layers = grad_sync_layers,
          .layouts = grad_sync_layouts,
          .arrange = arrange_gradients,
          .assumed = {&kMaxNorm, &kNormType},
          .kernel = kernel};
}

}  // namespace shardiff
