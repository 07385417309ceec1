#include "untested.hpp"

#include <algorithm>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

bool has_replicas(const SharedParameter& parameter) {
  return std::ranges::all_of(parameter.candidate.held,
                             [](const WeightedShard& each) { return each.weight < 1; });
}

// Gradients that agree although no rank sent them anywhere: every rank then had the same data.
// Under tensor or pipeline parallelism that is as it should be, for those of the replicated
// weights.
Strings never_reduced(const DiagnosisContext& context) {
  const StepGraph& graph = context.matcher.candidate;
  if (graph.rank_count() < 2 || (!graph.has_twins && !ran_alike(graph, graph))) return {};
  Strings names;
  for (const EndComparison& end : context.ends) {
    if (end.is_zero || end.is_wrong()) continue;
    const SharedParameter& parameter = context.parameter(end.result.name);
    const bool is_replicated = has_replicas(parameter);
    const auto pieces = context.pieces[kCandidate].later(
        parameter.candidate, ShardSummary::Kind::gradient, context.step);
    if (std::ranges::any_of(
            pieces, [&](const auto* piece) { return was_reduced(graph, *piece, !is_replicated); }))
      continue;
    if (!is_replicated) return {};
    names.push_back(parameter.name);
  }
  // Shards with no gradient are those of tensor parallelism if the model adds up across ranks.
  const bool has_shards = std::ranges::any_of(context.parameters, [](const SharedParameter& each) {
    return !each.is_buffer && !has_replicas(each);
  });
  const bool adds_in_model = std::ranges::any_of(
      graph.collectives,
      [&](const StepCollective& each) { return each.adds && graph.nodes[each.node].call >= 0; });
  const bool are_frozen = std::ranges::all_of(context.ends, [&](const EndComparison& end) {
    return end.is_zero || has_replicas(context.parameter(end.result.name));
  });
  return has_shards && adds_in_model && are_frozen ? Strings{} : names;
}

// For each slice of a shard of a gradient whose value shows it: its place in the whole, less its
// place in the shard. A run of slices has one such offset, which is listed once.
std::vector<Index> offsets_of(const ShardSummary& piece, const ShardSummary& whole,
                              double tolerance) {
  const Margins own = piece.margins();
  const Margins all = whole.margins();
  const auto cut = std::ranges::mismatch(own.shape, all.shape).in1;
  if (own.shape.size() != all.shape.size() || cut == own.shape.end()) return {};
  const std::size_t dim = cut - own.shape.begin();
  std::multimap<double, Index> by_sum;
  for (Index index = 0; const double sum : all.along(dim))
    by_sum.emplace(sum * whole.factor, index++);
  std::vector<Index> offsets;
  for (Index i = 0; const double sum : own.along(dim)) {
    const auto first = by_sum.lower_bound((sum * piece.factor) - tolerance);
    const auto last = by_sum.upper_bound((sum * piece.factor) + tolerance);
    if (first != last && std::next(first) == last &&
        (offsets.empty() || offsets.back() != first->second - i))
      offsets.push_back(first->second - i);
    ++i;
  }
  return offsets;
}

// A constant's shards all look alike, so nothing says which part of the gradient is a rank's own.
// They are taken to lie in the order of the ranks, along one axis of a mesh after another, each in
// a few sections, as those of a fused projection are.
bool has_unknown_order(const DiagnosisContext& context, const EndComparison& end) {
  const SharedParameter& parameter = context.parameter(end.result.name);
  if (!is_constant(parameter.reference.sums)) return false;
  const auto pair = context.wholes(parameter, ShardSummary::Kind::gradient, context.step, false);
  if (pair[0].held.size() != 1) return false;
  std::vector<Index> offsets;
  for (const WeightedShard& each : pair[1].held) {
    constexpr std::size_t kMostSections = 4;
    const auto own = offsets_of(*each.piece, pair[0].first(), end.result.limit * pair[0].size());
    if (own.empty() || each.piece->first != 0) continue;
    const auto& placement = context.matcher.candidate.ends[each.piece->start].placement;
    if (own.size() > kMostSections || !std::ranges::is_sorted(own) ||
        (placement && std::ranges::count(placement->offset, own.front()) == 0))
      return true;
    if (!placement && std::ranges::count(offsets, own.front()) == 0) offsets.push_back(own.front());
  }
  for (std::size_t stride = 1; stride <= offsets.size(); ++stride) {
    std::vector<Index> strided;
    for (std::size_t first = 0; first < stride && offsets.size() % stride == 0; ++first) {
      for (std::size_t i = first; i < offsets.size(); i += stride) strided.push_back(offsets[i]);
    }
    if (!strided.empty() && std::ranges::is_sorted(strided)) return false;
  }
  return !offsets.empty();
}

// A zero bias multiplies nothing, and so blocks no gradient.
bool may_block(const SharedParameter& parameter) {
  const Whole& start = parameter.reference;
  return !parameter.is_buffer && start.count > 0 && start.sums.totals.magnitudes == 0 &&
         (start.first().shape.size() > 1 || !parameter.name.ends_with("bias"));
}

}  // namespace

void TestedSoFar::add_step(const DiagnosisContext& context, const Ends& updates) {
  step_ = context.step;
  for (const EndComparison& end : context.ends) {
    if (!parameters_.contains(end.result.name)) order_.push_back(end.result.name);
    Parameter& own = parameters_[end.result.name];
    own.is_blocked = own.is_blocked && end.is_exactly_zero;
    if (end.is_zero) continue;
    own.has_gradient = true;
    own.was_stepped = own.was_stepped || end.is_stepped;
    own.has_unknown_order =
        own.has_unknown_order || (!end.is_wrong() && has_unknown_order(context, end));
  }
  for (const EndComparison& end : updates) {
    const auto own = parameters_.find(end.result.name);
    if (own != parameters_.end() && !end.is_exactly_zero && !own->second.changed_in)
      own->second.changed_in = step_;
  }
  if (unreduced_.empty()) unreduced_ = never_reduced(context);
}

bool TestedSoFar::has_run_changed(const std::string& name) const {
  const auto own = parameters_.find(name);
  return own != parameters_.end() && own->second.changed_in.value_or(step_) < step_;
}

Strings TestedSoFar::names_where(const std::function<bool(const Parameter&)>& holds) const {
  Strings names;
  std::ranges::copy_if(order_, std::back_inserter(names),
                       [&](const std::string& name) { return holds(parameters_.at(name)); });
  return names;
}

void TestedSoFar::add_gaps(const DiagnosisContext& context, StepJudgement& judgement) const {
  const auto add = [&](auto gap) {
    if (!gap.names.empty()) judgement.gaps.emplace_back(std::move(gap));
  };
  add(gap::NoUpdate{
      names_where([](const Parameter& each) { return each.was_stepped && !each.changed_in; })});
  Strings zero_weights;
  for (const SharedParameter& parameter : context.parameters) {
    const auto own = parameters_.find(parameter.name);
    if (own != parameters_.end() && own->second.has_gradient && may_block(parameter) &&
        !has_run_changed(parameter.name))
      zero_weights.push_back(parameter.name);
  }
  if (!zero_weights.empty())
    add(gap::BlockedGradients{names_where([](const Parameter& each) { return each.is_blocked; }),
                              zero_weights});
  add(gap::UnknownShardOrder{names_where([&](const Parameter& each) {
    return each.has_unknown_order && each.changed_in.value_or(step_) >= step_;
  })});
  add(gap::NeverReduced{unreduced_, context.matcher.candidate.has_twins});
  std::set<std::string> idle = context.matcher.reference.idle;
  idle.insert(context.matcher.candidate.idle.begin(), context.matcher.candidate.idle.end());
  std::erase_if(idle, [&](const std::string& name) {
    return parameters_.contains(name) && parameters_.at(name).was_stepped;
  });
  add(gap::IdleOptimizer{{idle.begin(), idle.end()}});
}

}  // namespace shardiff
