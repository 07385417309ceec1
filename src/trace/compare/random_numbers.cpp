// What the ranks drew: their samples, their noise and dropout's masks. No value shows these faults,
// since the reference takes the ranks' samples, and no mask is applied.
#include <algorithm>

#include "../align/batches.hpp"
#include "proofs.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// A number for each module's tensor, and for each term of a gradient before its reduction.
std::vector<std::vector<double>> work_of_ranks(const StepGraph& graph) {
  std::vector<std::vector<double>> work(graph.rank_count());
  for (const StepValue& value : graph.values) work[value.rank].push_back(value.totals().squares);
  for (const GradientTerm& term : graph.terms) {
    double squares = 0;
    for (const double sum : term.margins.sums) squares += sum * sum;
    work[term.rank].push_back(squares);
  }
  return work;
}

// Other than a single number, such as the loss.
bool reduces_gradients(const StepGraph& graph, const StepCollective& collective) {
  const StepNode& node = graph.nodes[collective.node];
  return node.phase != StepNode::Phase::forward && !collective.takes_extreme &&
         graph.operators[node.name].find("reduce") != std::string::npos &&
         std::ranges::any_of(graph.ends, [&](const ShardSummary& piece) {
           return piece.kind == ShardSummary::Kind::gradient && piece.rank == node.rank &&
                  was_reduced(graph, piece, true);
         });
}

StepFault fault_at_dropout(const StepGraph& graph, const Dropout& dropout, StepCause cause) {
  StepFault fault{
      dropout.call < 0 ? Place{Place::Kind::loss} : in_module(graph.calls[dropout.call].module),
      "",
      dropout.is_recomputed ? StepPass::backward : StepPass::forward,
      dropout.step + 1,
      {dropout.rank}};
  if (dropout.call >= 0) fault.class_name = graph.calls[dropout.call].class_name;
  fault.cause = std::move(cause);
  fault.source = {FaultSource::Kind::use};
  fault.source->frames[kCandidate] = graph.frames_of(dropout.stack);
  return fault;
}

std::string module_of_dropout(const StepGraph& graph, const Dropout& dropout) {
  return dropout.call < 0 ? "" : graph.calls[dropout.call].module;
}

// Those with a mask, by step and module.
std::map<std::pair<Index, std::string>, std::vector<const Dropout*>> masks_in(
    const StepGraph& graph) {
  std::map<std::pair<Index, std::string>, std::vector<const Dropout*>> masks;
  for (const Dropout& each : graph.dropouts) {
    if (each.input != 0 && each.call >= 0)
      masks[{each.step, module_of_dropout(graph, each)}].push_back(&each);
  }
  return masks;
}

}  // namespace

std::optional<StepFault> duplicate_samples(const StepGraph& graph) {
  if (!graph.launch.is_verified) return std::nullopt;
  const auto work = work_of_ranks(graph);
  const auto is_near = [](double a, double b) { return std::abs(a - b) <= kLargestTwinNoise * a; };
  std::set<std::pair<Index, std::vector<Index>>> unlike;  // ranks, each with a group
  for (const StepCollective& collective : graph.collectives) {
    const Index own = graph.nodes[collective.node].rank;
    if (unlike.contains({own, collective.ranks})) continue;
    std::vector<Index> alike;
    for (Index rank = own; rank < graph.rank_count(); ++rank) {
      if (std::ranges::count(collective.ranks, graph.global_ranks[rank]) > 0 &&
          std::ranges::equal(work[own], work[rank], is_near))
        alike.push_back(rank);
    }
    if (alike.size() < 2) {
      unlike.emplace(own, collective.ranks);
    } else if (reduces_gradients(graph, collective)) {
      StepFault fault{in_module(""), "", StepPass::forward, 1, alike};
      fault.cause = {Cause::duplicate_data, Basis::recomputed, why::SameData{false}};
      return fault;
    }
  }
  return std::nullopt;
}

std::optional<StepFault> duplicate_noise(const StepGraph& reference) {
  if (reference.launch.same_noise.empty()) return std::nullopt;
  StepFault fault{in_module(""), "", StepPass::forward};
  fault.cause = {Cause::duplicate_data, Basis::recomputed, why::SameData{true}};
  fault.source = {FaultSource::Kind::use};
  fault.source->frames[kCandidate] = reference.launch.same_noise;
  return fault;
}

std::optional<StepFault> other_masks(const StepGraph& graph) {
  const Dropout* first = nullptr;
  const Dropout* first_original = nullptr;
  for (const auto& [place, all] : masks_in(graph)) {
    std::multimap<double, const Dropout*> by_input;
    for (const Dropout* each : all) {
      // A module may run twice on one input, as for a contrastive loss, and then has two masks.
      const Dropout* original = nullptr;
      bool is_matched = false;
      for (auto [other, end] = by_input.equal_range(each->input); other != end; ++other) {
        const Dropout& earlier = *other->second;
        const bool must_agree = each->is_recomputed
                                    ? earlier.rank == each->rank
                                    : earlier.rank != each->rank &&
                                          had_same_input(graph, earlier.call, graph, each->call);
        if (must_agree) original = &earlier;
        is_matched = is_matched || (must_agree && earlier.mask == each->mask);
      }
      if (!each->is_recomputed) by_input.emplace(each->input, each);
      if (original == nullptr || is_matched || (first != nullptr && first < each)) continue;
      first = each;
      first_original = original;
    }
  }
  if (first == nullptr) return std::nullopt;
  StepFault fault = fault_at_dropout(
      graph, *first,
      {Cause::replicas_disagree, Basis::recomputed, why::OtherMasks{first->is_recomputed}});
  if (!first->is_recomputed) fault.ranks.insert(fault.ranks.begin(), first_original->rank);
  return fault;
}

bool has_same_masks(const StepGraph& graph) {
  // A few elements may have one mask by chance, so every mask must have its like.
  std::map<double, const Dropout*> by_mask;
  std::set<double> shared;
  for (const Dropout& each : graph.dropouts) {
    if (each.input == 0 || each.call < 0) continue;
    const Dropout& other = *by_mask.try_emplace(each.mask, &each).first->second;
    if (other.rank != each.rank && !had_same_input(graph, other.call, graph, each.call))
      shared.insert(each.mask);
  }
  return !shared.empty() && shared.size() == by_mask.size();
}

std::optional<StepFault> other_dropout_rate(const Matcher& matcher) {
  std::array<std::map<std::string, double>, 2> largest;
  for (const std::size_t side : {kReference, kCandidate}) {
    for (const Dropout& each : matcher.side(side).dropouts) {
      double& rate = largest[side][module_of_dropout(matcher.side(side), each)];
      rate = std::max(rate, each.rate);
    }
  }
  for (const Dropout& each : matcher.candidate.dropouts) {
    const std::string module = module_of_dropout(matcher.candidate, each);
    const auto wanted = largest[kReference].find(module);
    const double own = largest[kCandidate][module];
    if (wanted != largest[kReference].end() && std::abs(own - wanted->second) > kSameSetting)
      return fault_at_dropout(matcher.candidate, each,
                              {Cause::inputs_differ, Basis::recomputed,
                               why::OtherSetting{"dropout", {own, wanted->second}}});
  }
  return std::nullopt;
}

}  // namespace shardiff
