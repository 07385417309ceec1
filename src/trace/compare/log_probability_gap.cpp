// How far apart two correct runs' log-probabilities are, and whose rounding puts them there.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "logits.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using Kind = OperatorKind;
constexpr std::size_t kKinds = static_cast<std::size_t>(Kind::other) + 1;
constexpr std::size_t kFlipsShown = 3;
constexpr double kSmallestShare = 0.005;

// The mean square of one rounding, over that of its unit: 1/12 of a last place's square, where
// significands are spread as logarithms are.
constexpr double kRoundingSquares = 0.154;

// Of an error's square, by the kind that rounded. The last is error that both sides have alike.
using Shares = std::array<double, kKinds + 1>;

bool has_any(std::string text, std::initializer_list<std::string_view> words) {
  std::ranges::transform(text, text.begin(),
                         [](unsigned char letter) { return std::tolower(letter); });
  return std::ranges::any_of(
      words, [&](std::string_view word) { return text.find(word) != std::string::npos; });
}

bool is_any(std::string_view name, std::initializer_list<std::string_view> names) {
  name.remove_prefix(name.starts_with("aten::") ? 6 : 0);
  name.remove_suffix(name.ends_with('_') ? 1 : 0);
  return std::ranges::count(names, name) > 0;
}

// Each operator's error is known from its twin. A part of it is its own rounding, and the rest has
// the shares of its inputs' errors. Independent errors add in squares.
class ErrorShares {
 public:
  ErrorShares(const StepGraph& graph, const std::set<Index>& equal, const std::set<Index>& logits)
      : graph_(graph), states_(graph.nodes.size()) {
    for (const Index node : logits) find_head(node);
    for (Index number = 0; number < std::ssize(graph.nodes); ++number) {
      if (graph.nodes[number].step == 0 && graph.nodes[number].kind != StepNode::Kind::exchange)
        add(number);
      if (equal.contains(number) && states_[number].relative > 0)
        (states_[number].shares = {}).back() = 1;
    }
  }

  [[nodiscard]] const Shares& at(Index node) const { return states_[node].shares; }
  [[nodiscard]] double head_unit() const { return heads_.empty() ? 0 : head_unit_; }

 private:
  struct State {
    double absolute = 0;  // squares of errors
    double relative = 0;
    Shares shares{};
    Kind kind = Kind::other;
  };

  [[nodiscard]] const std::string& name_of(Index node) const {
    return graph_.operators[graph_.nodes[node].name];
  }
  [[nodiscard]] bool is_product(Index node) const {
    return is_any(name_of(node), {"mm", "addmm", "mv", "bmm", "_grouped_mm", "_scaled_mm"});
  }

  void find_head(Index node) {
    for (auto makers = operators_before(graph_, node); !makers.empty();
         makers = operators_before(graph_, node)) {
      node = std::ranges::max(makers);
      head_unit_ = std::max(head_unit_, graph_.nodes[node].unit);
      if (!is_product(node)) continue;
      heads_.insert(node);
      return;
    }
  }

  [[nodiscard]] Kind kind_of(Index number) const {
    const StepNode& node = graph_.nodes[number];
    const std::string& name = name_of(number);
    const std::string owner = node.call < 0 ? "" : graph_.calls[node.call].class_name;
    const auto& stack = graph_.stacks[node.stack];
    const std::string code =
        joined({name, owner, stack.empty() ? "" : graph_.frames[stack.front()].function}, " ");
    if (heads_.contains(number)) return Kind::head;
    if (node.kind == StepNode::Kind::collective) return Kind::collective;
    if (has_any(code, {"rotar", "rotat", "rope"})) return Kind::rotary;
    const bool is_batched =
        is_any(name, {"bmm", "baddbmm"}) && !has_any(code, {"expert", "moe", "linear"});
    if (is_batched || has_any(name, {"attention", "attn", "_fa2", "_fa3"})) return Kind::attention;
    if (is_product(number)) return Kind::linear;
    if (has_any(code, {"attention", "attn"})) return Kind::attention;
    if (is_any(name, {"add"}) && node.inputs.size() > 1) return Kind::residual;
    return has_any(code, {"norm"}) ? Kind::norm : Kind::other;
  }

  void add(Index number) {
    const StepNode& node = graph_.nodes[number];
    State& own = states_[number];
    std::vector<Index> inputs;
    for (const Index input : node.inputs) {
      const StepNode& each = graph_.nodes[input];
      if (each.kind != StepNode::Kind::exchange) inputs.push_back(input);
      if (each.kind == StepNode::Kind::exchange && inputs.empty()) inputs = each.inputs;
    }
    // A sum takes on its terms' errors, and a product its factors' relative errors.
    const bool is_sum = is_any(name_of(number), {"add", "sub", "index_add", "cat", "stack"});
    double total = 0;
    State largest;
    for (const Index input : inputs) {
      const State& each = states_[input];
      const double weight = is_sum ? each.absolute : each.relative;
      for (std::size_t kind = 0; kind < own.shares.size(); ++kind)
        own.shares[kind] += weight * each.shares[kind];
      total += weight;
      if (each.relative >= largest.relative) largest = each;
    }
    for (double& share : own.shares) share = total > 0 ? share / total : 0;
    const bool is_known = node.sums && node.sums->squares > 0 && node.unit > 0;
    own.absolute = is_known ? square(node.error) : largest.absolute;
    own.relative = is_known ? own.absolute / node.sums->squares : largest.relative;
    // A cast belongs to the operator whose result it rounds.
    const bool is_cast = is_any(name_of(number), {"_to_copy", "copy"});
    own.kind = !node.is_operator() || (is_cast && total > 0) ? largest.kind : kind_of(number);
    if (!is_known || own.absolute == 0 || (total > 0 && is_exact(number, inputs))) return;
    const double share =
        total > 0 ? std::min(kRoundingSquares * square(node.unit) / own.relative, 1.0) : 1;
    for (double& each : own.shares) each *= 1 - share;
    own.shares[static_cast<std::size_t>(own.kind)] += share;
  }

  // It only moves values, or it leaves their relative error as it is, as a gain of 1 does.
  [[nodiscard]] bool is_exact(Index number, const std::vector<Index>& inputs) const {
    const auto is_same = [&](Index input) {
      return std::abs(states_[input].relative - states_[number].relative) <=
             kSameSetting * states_[number].relative;
    };
    const bool keeps_dtype = std::ranges::any_of(
        operators_before(graph_, number),
        [&](Index input) { return graph_.nodes[input].unit >= graph_.nodes[number].unit; });
    return std::ranges::any_of(inputs, is_same) ||
           (keeps_dtype && is_any(name_of(number), {"_to_copy", "copy"})) ||
           is_any(name_of(number),
                  {"clone", "cat", "stack", "index", "index_select", "index_put", "index_copy",
                   "gather", "scatter", "embedding", "neg", "where", "masked_fill", "repeat",
                   "repeat_interleave", "constant_pad_nd", "relu", "topk"});
  }

  const StepGraph& graph_;
  std::vector<State> states_;
  std::set<Index> heads_;
  double head_unit_ = 0;  // the coarsest from there to the logits
};

// A mean over tokens by their probabilities, and over rows.
struct GapSums {
  double weights = 0;
  double magnitudes = 0;
  double largest = 0;
  double divergence = 0;
  std::array<double, 2> errors{};
  std::array<double, 2> error_squares{};
  double head_squares = 0;  // of rounding the logits, over the square of their unit

  // `factor` is one over the temperature. It moves weight to the likelier tokens.
  void add(std::span<const SampledToken> own, std::span<const SampledToken> theirs, double factor) {
    struct Token {
      double weight;
      double logit;
      std::array<double, 2> errors;
    };
    std::vector<Token> tokens;
    Token total{};
    for (const SampledToken& token : own) {
      const auto other = std::ranges::find(theirs, token.id, &SampledToken::id);
      if (other == theirs.end()) continue;
      const double weight =
          token.weight * std::exp((factor - 1) * (token.logit - own.front().logit));
      tokens.push_back({weight, token.logit, {factor * token.error, factor * other->error}});
      total.weight += weight;
      for (const std::size_t side : {kReference, kCandidate})
        total.errors[side] += weight * tokens.back().errors[side];
    }
    for (Token& token : total.weight > 0 ? std::span(tokens) : std::span<Token>{}) {
      const double weight = token.weight / total.weight;
      // To first order, the errors of normalised log-probabilities have a mean of zero.
      for (const std::size_t side : {kReference, kCandidate}) {
        if (factor != 1) token.errors[side] -= total.errors[side] / total.weight;
        errors[side] += weight * std::abs(token.errors[side]);
        error_squares[side] += weight * square(token.errors[side]);
      }
      const double gap = token.errors[kCandidate] - token.errors[kReference];
      weights += weight;
      magnitudes += weight * std::abs(gap);
      largest = std::max(largest, std::abs(gap));
      divergence += weight * (std::expm1(-gap) + gap);  // whose mean is KL(candidate, reference)
      // The softmax takes out what the likeliest token's error adds to all of them.
      if (token.logit != 0)
        head_squares +=
            weight * (1 - weight) * square(factor * std::ldexp(2, std::ilogb(token.logit))) / 12;
    }
  }
};

// One over the temperature at which the reference takes its log-probabilities.
double factor_of(const LogitsPair& pair) {
  const auto all = std::ranges::equal_range(pair.values[kReference]->distributions,
                                            pair.rows[kReference], {}, &Distribution::row);
  const auto found = std::ranges::find(all, true, &Distribution::is_log);
  return found == all.end() || !(found->factor > 0) || std::abs(found->factor - 1) < kSameSetting
             ? 1
             : found->factor;
}

// The nodes of one side whose real values have the other side's bits.
std::set<Index> equal_nodes(const Matcher& matcher, std::size_t side) {
  std::set<Index> nodes;
  for (Index number = 0; number < std::ssize(matcher.reference.values); ++number) {
    const Match& match = matcher.match_of(number);
    if (match.found == 0 || match.real_difference > 0) continue;
    if (side == kReference) nodes.insert(matcher.reference.values[number].node);
    for (const Index holder : side == kCandidate ? match.holders : std::vector<Index>{}) {
      if (holder >= 0) nodes.insert(matcher.candidate.values[holder].node);
    }
  }
  return nodes;
}

// None unless both sides have their operators' errors.
std::vector<OperatorShare> shares_of(const Matcher& matcher, const std::vector<LogitsPair>& pairs,
                                     const GapSums& sums) {
  constexpr auto kHead = static_cast<std::size_t>(Kind::head);
  std::array<double, kKinds> squares{};
  for (const std::size_t side : {kReference, kCandidate}) {
    std::set<Index> logits;
    for (const LogitsPair& pair : pairs) logits.insert(pair.values[side]->node);
    const ErrorShares errors(matcher.side(side), equal_nodes(matcher, side), logits);
    if (errors.head_unit() == 0) return {};
    Shares mean{};
    for (const LogitsPair& pair : pairs)
      std::ranges::transform(mean, errors.at(pair.values[side]->node), mean.begin(), std::plus{});
    // Likely tokens have large logits, which are rounded more coarsely than the rest.
    const double head =
        std::min(square(errors.head_unit()) * sums.head_squares, sums.error_squares[side]);
    mean[kHead] = 0;
    const double rest = std::accumulate(mean.begin(), mean.end(), 0.0);
    for (std::size_t kind = 0; kind < kKinds && rest > 0; ++kind)
      squares[kind] += (sums.error_squares[side] - head) * mean[kind] / rest;
    squares[kHead] += head;
  }
  const double total = std::accumulate(squares.begin(), squares.end(), 0.0);
  std::vector<OperatorShare> shares;
  for (std::size_t kind = 0; kind < kKinds; ++kind) {
    if (squares[kind] > kSmallestShare * total)
      shares.push_back({static_cast<Kind>(kind), squares[kind] / total});
  }
  std::ranges::stable_sort(shares, std::greater{}, &OperatorShare::share);
  return shares;
}

// Of the first rank that has each router, since the others choose alike.
void add_flips(const StepGraph& graph, std::size_t side, std::vector<RouterFlips>& all) {
  std::map<std::string, std::pair<Index, std::size_t>> entries;  // a rank, and its place in `all`
  for (const FlippedChoice& flip : graph.flips) {
    if (flip.call < 0) continue;
    const ModuleCall& call = graph.calls[flip.call];
    const auto [entry, is_new] = entries.try_emplace(call.module, call.rank, all.size());
    if (is_new) all.push_back({kSideNames[side], shown_name(call.module)});
    RouterFlips& own = all[entry->second.second];
    if (entry->second.first != call.rank) continue;
    ++own.count;
    const auto calls = std::span(graph.calls).first(flip.call);
    const Index pass =
        own.first.size() < kFlipsShown
            ? std::ranges::count_if(
                  calls,
                  [&](const ModuleCall& each) { return each.rank == call.rank && each.tokens; })
            : -1;
    if (pass >= 0) own.first.push_back({pass, flip.row, flip.real, flip.twin});
  }
}

}  // namespace

std::optional<LogProbabilityGap> log_probability_gap(const Matcher& matcher,
                                                     const std::vector<LogitsPair>& pairs) {
  GapSums sums;
  for (const LogitsPair& pair : pairs)
    sums.add(pair.values[0]->logits_of(pair.rows[0]), pair.values[1]->logits_of(pair.rows[1]),
             factor_of(pair));
  if (!(sums.magnitudes > 0)) return std::nullopt;
  LogProbabilityGap gap{.tokens = std::ssize(pairs),
                        .mean = sums.magnitudes / sums.weights,
                        .largest = sums.largest,
                        .divergence = sums.divergence / sums.weights,
                        .shares = shares_of(matcher, pairs, sums)};
  for (const std::size_t side : {kReference, kCandidate}) {
    gap.errors[side] = sums.errors[side] / sums.weights;
    if (kNearer * sums.errors[side] < sums.errors[1 - side]) gap.nearer = kSideNames[side];
    add_flips(matcher.side(side), side, gap.flips);
  }
  return gap;
}

}  // namespace shardiff
