// Where two runs of one command first part. They have the same operators in the same order.
#include <bit>

#include "locate.hpp"

namespace shardiff {
namespace {

bool have_same_sums(const OperatorSums& a, const OperatorSums& b) {
  const auto bits = [](const OperatorSums& sums) {
    return std::bit_cast<std::array<std::uint64_t, 4>>(
        std::array{sums.sum, sums.squares, sums.wave.real(), sums.wave.imag()});
  };
  return a.shape == b.shape && bits(a) == bits(b);
}

// The twins show terms in another order. A kernel may vary only in its own dtype.
bool do_the_same(const StepGraph& a, const StepNode& own, const StepGraph& b,
                 const StepNode& other) {
  if (own.kind != other.kind || a.operators[own.name] != b.operators[other.name]) return false;
  if (own.kind == StepNode::Kind::value && own.record >= 0 && other.record >= 0)
    return a.values[own.record].totals().bits == b.values[other.record].totals().bits;
  return !own.sums || !other.sums || have_same_sums(*own.sums, *other.sums);
}

}  // namespace

std::optional<FaultSource> first_parting(const StepGraph& reference, const StepGraph& candidate) {
  const std::size_t count = std::min(reference.nodes.size(), candidate.nodes.size());
  for (Index number = 0; std::cmp_less(number, count); ++number) {
    const StepNode* node = &candidate.nodes[number];
    if (do_the_same(reference, reference.nodes[number], candidate, *node)) continue;
    FaultSource source{node->is_operator() ? FaultSource::Kind::differs : FaultSource::Kind::last};
    if (const auto makers = operators_before(candidate, number);
        !node->is_operator() && !makers.empty())
      node = &candidate.nodes[makers.front()];
    source.operator_name = candidate.operators[node->name];
    source.frames[kCandidate] = candidate.frames_of(node->stack);
    return source;
  }
  return std::nullopt;
}

}  // namespace shardiff
