#include "harmless_layouts.hpp"

#include <algorithm>

#include "capture_account.hpp"
#include "shardiff/judge/few_roundings.hpp"

namespace shardiff {
namespace {

// After a reduction, every rank hands the next module the very same bits. Noise cannot hide that.
bool is_reduced_later(const Finding& cause, const Steps& steps) {
  using enum StepValue::Role;
  const bool is_backward = cause.tensors.front().ends_with("/grad_input");
  if (!is_backward && !cause.tensors.front().ends_with("/output")) return false;
  std::set<Index> parents;
  for (const auto& call : steps.calls) parents.insert(call.parent);
  std::vector<const StepValue*> partials(steps.rank_count());
  std::map<Index, double> bits;  // by rank
  for (const auto& value : steps.values) {
    const StepValue*& partial = partials[value.rank];
    if (partial == nullptr) {
      if (value.role == (is_backward ? grad_input : output) &&
          steps.module_of(value) == module_of(cause.layer))
        partial = &value;
      continue;
    }
    if (value.role != (is_backward ? grad_output : input) || value.shape != partial->shape ||
        parents.contains(value.call) || bits.contains(value.rank))
      continue;
    for (const auto& row : value.rows) bits[value.rank] += row.totals.bits;
  }
  return std::ssize(bits) == steps.rank_count() &&
         std::ranges::all_of(
             bits, [&](const auto& entry) { return entry.second == bits.begin()->second; });
}

// The next layer's input is right only if the columns were read in the order that they have.
bool is_read_in_sections(const Finding& cause, const Judgement& layers) {
  const auto own = std::ranges::find(layers.layers, cause.layer, &LayerSummary::name);
  if (layers.layers.end() - own < 2) return false;
  const auto input_of = [&](const LayerSummary& layer) {
    return std::ranges::find(layers.tensors, layer.name + "/input", &TensorJudgement::name);
  };
  const auto before = input_of(own[0]);
  const auto after = input_of(own[1]);
  // A layer beside it, as k is beside q, shows nothing.
  if (before == layers.tensors.end() || after == layers.tensors.end() ||
      before->difference.expected_hash == after->difference.expected_hash)
    return false;
  const double inherited = own == layers.layers.begin() ? 0 : own[-1].output_difference;
  return own[1].input_difference <= few_roundings(after->dtype) + (4 * inherited);
}

}  // namespace

bool blames_harmless_layout(const Judgement& layers, const Steps& sharded) {
  const auto first = std::ranges::find_if(layers.causes, &Finding::is_fault);
  if (first == layers.causes.end() || first->tensors.empty()) return false;
  return first->cause == Cause::missing_reduction
             ? is_reduced_later(*first, sharded)
             : first->cause == Cause::shard_order && is_read_in_sections(*first, layers);
}

}  // namespace shardiff
