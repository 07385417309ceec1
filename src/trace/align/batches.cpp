#include "batches.hpp"

#include <algorithm>

#include "shardiff/trace/limits.hpp"
#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {
namespace {

std::set<Index> outermost_calls(const StepGraph& graph, Index step) {
  std::set<Index> calls;
  for (const auto& value : graph.values) {
    const Index call = outermost_call(graph, value.call);
    if (value.step == step && !graph.calls[call].recomputed) calls.insert(call);
  }
  return calls;
}

// A sequence that several ranks hold counts once.
std::map<double, Index> token_counts(const StepGraph& graph, const std::set<Index>& calls,
                                     Index last_call = kEveryCall) {
  std::set<std::vector<double>> sequences;
  for (const Index call : calls) {
    if (call > last_call) break;
    const auto& tokens = graph.calls[call].tokens;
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

// The passes that trained on a batch. A pipeline's later stages do not run the model's first
// module, and its trial pass gets no gradient.
std::set<Index> passes_through(const std::string& first_module, const StepGraph& graph,
                               Index step) {
  std::set<Index> entered;
  std::set<Index> trained;
  for (const auto& value : graph.values) {
    if (value.step != step) continue;
    const Index call = outermost_call(graph, value.call);
    if (graph.module_of(value) == first_module) entered.insert(call);
    if (value.is_backward()) trained.insert(call);
  }
  std::erase_if(entered, [&](Index call) { return !trained.contains(call); });
  return entered;
}

// The commonest of the ranks' tokens is left out, since it may be padding.
double token_ratio(std::map<double, Index> own, std::map<double, Index> theirs) {
  const double padding = commonest(theirs).first;
  own.erase(padding);
  theirs.erase(padding);
  if (own.empty() || has_more(own, theirs)) return 1;
  const auto total = [](const std::map<double, Index>& counts) {
    double sum = 0;
    for (const auto& [token, count] : counts) sum += static_cast<double>(count);
    return sum;
  };
  return total(theirs) / total(own);
}

// By their width and a sum, so that copies count once. Rows of zeros may be padding.
std::set<std::pair<Index, float>> input_rows(const StepGraph& graph, const std::set<Index>& calls) {
  std::set<std::pair<Index, float>> rows;
  for (const Index call : calls) {
    const StepValue* input = first_input(graph, call);
    if (input == nullptr) continue;
    for (const auto& row : input->rows) {
      if (row.totals.magnitudes > 0)
        rows.emplace(input->width(), static_cast<float>(row.scattered));
    }
  }
  return rows;
}

}  // namespace

// A call's inputs are recorded as it begins.
const StepValue* first_input(const StepGraph& graph, Index call) {
  const Index first = graph.calls[call].first_value;
  const bool is_input = first >= 0 && graph.values[first].role == StepValue::Role::input;
  return is_input ? &graph.values[first] : nullptr;
}

std::optional<std::string> other_data(const Matcher& matcher, Index step, Index last_call) {
  const StepGraph& graph = matcher.reference;
  if (graph.has_contexts) return std::nullopt;  // so only the same tokens were compared
  const auto calls = outermost_calls(graph, step);
  const auto own = token_counts(graph, calls, last_call);
  const auto theirs = token_counts(matcher.candidate, outermost_calls(matcher.candidate, step));
  if (!own.empty() && !theirs.empty()) {
    const bool differ = has_more(own, theirs) && has_more(theirs, token_counts(graph, calls));
    return differ ? std::optional("") : std::nullopt;
  }
  // With `only`, an outermost call may be that of any module.
  for (const Index call : calls) {
    const StepValue* input = first_input(graph, call);
    if (call > last_call || input == nullptr || !input->from.values.empty() ||
        (!graph.calls[call].module.empty() && !graph.is_whole_model))
      continue;
    const Index number = input - graph.values.data();
    if (!matcher.match_of(number).missing.empty() && matcher.has_unmatched_rows(number))
      return tensor_name(graph, *input);
  }
  return std::nullopt;
}

Shape batch_shape(const StepGraph& graph, Index call) {
  call = outermost_call(graph, call);
  if (const auto& tokens = graph.calls[call].tokens) return tokens->shape();
  const StepValue* input = first_input(graph, call);
  if (input == nullptr || input->shape.empty()) return {};
  return {input->shape.begin(), input->shape.end() - (input->shape.size() > 1 ? 1 : 0)};
}

double batch_ratio(const Matcher& matcher, Index step) {
  const StepGraph& reference = matcher.reference;
  const auto first = std::ranges::find_if(reference.values, [&](const StepValue& value) {
    return value.step == step && value.role == StepValue::Role::output;
  });
  if (first == reference.values.end()) return 1;
  const auto own = passes_through(reference.module_of(*first), reference, step);
  const auto theirs = passes_through(reference.module_of(*first), matcher.candidate, step);
  if (auto tokens = token_counts(matcher.candidate, theirs); !tokens.empty())
    return token_ratio(token_counts(reference, own), std::move(tokens));
  const auto own_rows = input_rows(reference, own);
  const auto their_rows = input_rows(matcher.candidate, theirs);
  if (own_rows.empty() || !std::ranges::includes(their_rows, own_rows)) return 1;
  return static_cast<double>(their_rows.size()) / static_cast<double>(own_rows.size());
}

bool had_same_input(const StepGraph& a, Index call_in_a, const StepGraph& b, Index call_in_b) {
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

bool ran_alike(const StepGraph& reference, const StepGraph& candidate) {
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
