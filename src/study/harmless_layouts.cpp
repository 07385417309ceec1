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
bool is_read_in_sections(const Finding& cause, const Judgement& layers, const TensorMap& rank) {
  const auto own = std::ranges::find(layers.layers, cause.layer, &LayerSummary::name);
  if (layers.layers.end() - own < 2) return false;
  const auto before = rank.find(own[0].name + "/input");
  const auto after = rank.find(own[1].name + "/input");
  // A next layer with the same input, as k_proj has after q_proj, does not read this output.
  if (before == rank.end() || after == rank.end() || bitwise_equal(before->second, after->second))
    return false;
  const double inherited = own == layers.layers.begin() ? 0 : own[-1].output_difference;
  return own[1].input_difference <= few_roundings(after->second.dtype()) + (4 * inherited);
}

}  // namespace

bool blames_harmless_layout(const Judgement& layers, const Capture& sharded) {
  bool has_one = false;
  for (const Finding& cause : layers.causes) {
    const bool is_partial = cause.cause == Cause::missing_reduction;
    if (!is_partial && cause.cause != Cause::shard_order) continue;
    if (!sharded.steps || cause.tensors.empty() ||
        !(is_partial ? is_reduced_later(cause, *sharded.steps)
                     : is_read_in_sections(cause, layers, sharded.ranks.front())))
      return false;
    has_one = true;
  }
  return has_one;
}

}  // namespace shardiff
