#include "implementations.hpp"

#include <algorithm>

#include "contexts.hpp"
#include "tensors.hpp"

namespace shardiff {
namespace {

bool trains(const StepGraph& graph) {
  return std::ranges::any_of(graph.values, &StepValue::is_backward) ||
         !graph.optimizer_steps.empty() ||
         std::ranges::any_of(graph.ends, [](const ShardSummary& each) {
           return each.kind == ShardSummary::Kind::gradient && !each.absent;
         });
}

bool lacks_a_name(const StepGraph& graph, const StepGraph& other_side) {
  std::set<std::string> names;
  for (const ShardSummary& piece : other_side.ends)
    names.insert(piece.names.begin(), piece.names.end());
  return std::ranges::any_of(graph.ends, [&](const ShardSummary& piece) {
    return piece.kind == ShardSummary::Kind::parameter &&
           std::ranges::none_of(piece.names,
                                [&](const auto& name) { return names.contains(name); });
  });
}

// As where an engine makes its logits outside the model, with the same names for its weights.
bool returns_logits_elsewhere(const StepGraph& reference, const StepGraph& candidate) {
  const auto modules_of = [](const StepGraph& graph) {
    std::map<Index, std::string> by_width;
    for (const StepValue& value : graph.values) {
      if (!value.logits.empty()) by_width[value.width()] = graph.module_of(value);
    }
    return by_width;
  };
  const auto own = modules_of(reference);
  const auto theirs = modules_of(candidate);
  if (own.empty() || !theirs.contains(own.rbegin()->first)) return false;
  const std::string& module = theirs.at(own.rbegin()->first);
  return std::ranges::count(reference.calls, module, &ModuleCall::module) == 0 ||
         std::ranges::count(candidate.calls, own.rbegin()->second, &ModuleCall::module) == 0;
}

void keep_first_forward(StepGraph& graph) {
  std::vector<Index> kept;
  for (Index number = 0; number < std::ssize(graph.values); ++number) {
    if (graph.values[number].step == 0 && !graph.values[number].is_backward())
      kept.push_back(number);
  }
  std::erase_if(graph.ends, [](const ShardSummary& each) { return !each.is_start(); });
  for (Index number = 0; ShardSummary& piece : graph.ends) piece.start = number++;
  graph.unread.clear();
  graph.optimizer_steps.clear();
  graph.terms.clear();
  graph.losses.clear();
  graph.idle.clear();
  std::set<Index> calls;
  for (const Index number : kept) calls.insert(graph.values[number].call);
  for (Index number = 0; ModuleCall& call : graph.calls) {
    if (!calls.contains(number++)) call.tokens.reset();
  }
  keep_values(graph, kept);
}

// Running statistics go with their module. Caches and tables are each implementation's own.
void rename_buffers(const StepGraph& reference, StepGraph& candidate,
                    const WeightPairing& weights) {
  std::set<std::string> names;
  for (const ShardSummary& piece : reference.ends)
    names.insert(piece.names.begin(), piece.names.end());
  for (ShardSummary& piece : candidate.ends) {
    if (piece.kind != ShardSummary::Kind::buffer && piece.kind != ShardSummary::Kind::state)
      continue;
    for (std::string& name : piece.names) {
      const std::string owner = weights.module_for(piece.rank, owner_of(name));
      const std::string own = (owner.empty() ? "" : owner + '.') + name.substr(name.rfind('.') + 1);
      if (names.contains(own)) name = own;
    }
  }
}

}  // namespace

Alignment align_implementations(StepGraph& reference, StepGraph& candidate) {
  Alignment alignment;
  if (!reference.is_whole_model || !candidate.is_whole_model) return alignment;
  const std::array graphs{&reference, &candidate};
  const std::array training{trains(reference), trains(candidate)};
  const bool both_train = training[0] && training[1];
  alignment.has_other_modules =
      (lacks_a_name(reference, candidate) && lacks_a_name(candidate, reference) &&
       WeightPairing(reference, candidate).has_other_names()) ||
      (!both_train && returns_logits_elsewhere(reference, candidate));
  if (!alignment.has_other_modules && (both_train || ran_alike(reference, candidate) ||
                                       !Contexts(reference, candidate).is_generating()))
    return alignment;
  if (training[0] != training[1]) {
    alignment.trainer = training[0] ? kReference : kCandidate;
    keep_first_forward(*graphs[*alignment.trainer]);
  }
  std::optional<Contexts> contexts;
  if (!both_train && !contexts.emplace(reference, candidate).can_align()) contexts.reset();
  for (const std::size_t side : {kReference, kCandidate}) {
    if (contexts) contexts->label(*graphs[side], side);
    graphs[side]->is_other_implementation = alignment.has_other_modules;
  }
  if (alignment.has_other_modules) {
    // The pairing above points into records that keep_first_forward() has since moved.
    WeightPairing weights(reference, candidate);
    pair_tensors(reference, candidate, weights);
    rename_buffers(reference, candidate, weights);
    alignment.mapping = weights.rename(reference, candidate, both_train);
  }
  if (contexts) alignment.tokens = contexts->keep_shared_rows(reference, candidate);
  return alignment;
}

}  // namespace shardiff
