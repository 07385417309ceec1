#include "data.hpp"

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {
namespace {

// The first floating-point input of a call, or null. A call's inputs are recorded as it begins.
const StepValue* first_input(const Steps& steps, Index call) {
  const auto rank =
      std::ranges::equal_range(steps.values, steps.calls[call].rank, {}, &StepValue::rank);
  const auto found = std::ranges::find(rank, call, &StepValue::call);
  return found != rank.end() && found->role == StepValue::Role::input ? &*found : nullptr;
}

std::set<Index> outermost_calls(const Steps& steps, Index step) {
  std::set<Index> calls;
  for (const auto& value : steps.values) {
    const Index call = outermost_call(steps, value.call);
    if (value.step == step && !steps.calls[call].recomputed) calls.insert(call);
  }
  return calls;
}

// A sequence that several ranks hold counts once.
std::map<double, Index> token_counts(const Steps& steps, Index step, Index last_call) {
  std::set<std::vector<double>> sequences;
  for (const Index call : outermost_calls(steps, step)) {
    if (call > last_call) break;
    const auto& tokens = steps.calls[call].tokens;
    for (Index row = 0; tokens && tokens->size() > 0 && row < tokens->rows(); ++row) {
      std::vector<double> sequence(tokens->cols());
      tokens->read(row * tokens->cols(), tokens->cols(), sequence.data());
      sequences.insert(std::move(sequence));
    }
  }
  std::map<double, Index> counts;
  for (const auto& sequence : sequences) {
    for (const double token : sequence) ++counts[token];
  }
  return counts;
}

bool has_more(const std::map<double, Index>& a, const std::map<double, Index>& b) {
  return std::ranges::any_of(a, [&](const auto& entry) {
    return !b.contains(entry.first) || b.at(entry.first) < entry.second;
  });
}

}  // namespace

Index outermost_call(const Steps& steps, Index call) {
  while (steps.calls[call].parent >= 0) call = steps.calls[call].parent;
  return call;
}

bool takes_positions(const ModuleCall& call) {
  if (!call.indices) return false;
  Index rising = 0;
  for (Index i = 1; i < call.indices->size(); ++i)
    rising += call.indices->at(i) == call.indices->at(i - 1) + 1 ? 1 : 0;
  return 2 * rising >= call.indices->size() - 1;
}

std::set<Index> vocabulary_sizes(const Steps& steps) {
  std::set<std::string> embeddings;
  for (const auto& call : steps.calls) {
    const bool has_ids = call.indices && (call.indices->size() == 1 || !takes_positions(call));
    if (call.tokens || has_ids) embeddings.insert(call.module);
  }
  std::set<Index> sizes;
  if (embeddings.empty()) return sizes;
  for (const auto& piece : steps.ends) {
    if (piece.kind == EndPiece::Kind::parameter && piece.shape.size() == 2 &&
        std::ranges::any_of(piece.names,
                            [&](const auto& name) { return embeddings.contains(owner_of(name)); }))
      sizes.insert(piece.shape.front());
  }
  // The logits may be wider than the embedding, or the model may have none.
  for (const auto& value : steps.values) {
    const bool enters = std::ranges::none_of(value.from.values, [&](Index source) {
      return steps.values[source].is_backward() && !steps.values[source].is_scalar();
    });
    if (value.role == StepValue::Role::grad_output && enters) sizes.insert(value.width());
  }
  return sizes;
}

bool had_other_data(const Matcher& matcher, Index step, Index last_call) {
  const auto own = token_counts(matcher.reference, step, last_call);
  const auto theirs = token_counts(matcher.candidate, step, kEveryCall);
  if (!own.empty() && !theirs.empty())
    return has_more(own, theirs) &&
           has_more(theirs, token_counts(matcher.reference, step, kEveryCall));
  // With `only`, an outermost call may be that of any module.
  return std::ranges::any_of(outermost_calls(matcher.reference, step), [&](Index call) {
    const StepValue* input = first_input(matcher.reference, call);
    if (call > last_call || input == nullptr || !input->from.values.empty() ||
        !matcher.reference.calls[call].module.empty())
      return false;
    const Index number = input - matcher.reference.values.data();
    return !matcher.match_of(number).missing.empty() &&
           std::ranges::any_of(matcher.strays_of(number),
                               [](const Strays& strays) { return !strays.rows.empty(); });
  });
}

bool had_same_input(const Steps& a, Index call_in_a, const Steps& b, Index call_in_b) {
  call_in_a = outermost_call(a, call_in_a);
  call_in_b = outermost_call(b, call_in_b);
  const auto& own = a.calls[call_in_a].tokens;
  const auto& theirs = b.calls[call_in_b].tokens;
  if (own || theirs)
    return own && theirs && own->shape() == theirs->shape() && bitwise_equal(*own, *theirs);
  const StepValue* first = first_input(a, call_in_a);
  const StepValue* second = first_input(b, call_in_b);
  if (first == nullptr || second == nullptr) return first == second;
  return first->shape == second->shape &&
         std::ranges::equal(first->rows, second->rows, [](const auto& x, const auto& y) {
           return std::abs(x.scattered - y.scattered) <= kSameInput * size_of(x);
         });
}

bool ran_alike(const Steps& reference, const Steps& candidate) {
  std::vector<Index> own;
  for (const Index call : outermost_calls(reference, 0)) {
    if (reference.calls[call].rank == 0) own.push_back(call);
  }
  std::vector<std::size_t> seen(candidate.rank_count());
  for (const Index call : outermost_calls(candidate, 0)) {
    const std::size_t position = seen[candidate.calls[call].rank]++;
    if (position >= own.size() || !had_same_input(reference, own[position], candidate, call))
      return false;
  }
  return std::ranges::count(seen, own.size()) == std::ssize(seen);
}

}  // namespace shardiff
