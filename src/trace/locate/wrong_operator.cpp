#include "wrong_operator.hpp"

#include <algorithm>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// What it means that a result does not agree, from the surest.
enum class Disagreement : std::uint8_t {
  same_code,  // the reference runs that operator on that line, for as many elements
  same_size,  // the reference does something else there
  unknown,    // such as a block of ring attention, which the reference never has
};

// The region is all that feeds the wrong tensor, and from which no agreeing result lies on the way
// there. A result that only seems wrong, because the ranks hold it otherwise, is followed by one
// that agrees, and so lies outside.
class OperatorSearch {
 public:
  OperatorSearch(const StepGraph& reference, const StepGraph& candidate,
                 const OperatorMatcher& matcher, const OperatorQuestion& question)
      : reference_(reference), candidate_(candidate), matcher_(matcher), question_(question) {}

  std::optional<WrongOperator> run() {
    std::vector<Index> makers;
    for (const Index node : question_.wrong) {
      const auto before =
          at(node).is_operator() ? std::vector{node} : operators_before(candidate_, node);
      makers.insert(makers.end(), before.begin(), before.end());
    }
    if (makers.empty()) return std::nullopt;
    grow_region(makers);
    std::map<Index, Disagreement> wrong;
    for (const Index node : suspects_) {
      if (const auto kind = disagreement_of(node); kind != Disagreement::unknown)
        wrong[node] = kind;
    }
    cleared_ = feeding_right_results(wrong);
    std::erase_if(wrong, [&](const auto& entry) {
      return cleared_.contains(entry.first) && counterparts_of(entry.first).empty();
    });
    for (const Index node : fed_by(wrong)) wrong.erase(node);
    if (wrong.empty()) {
      if (const auto node = bringer_of(question_.factor))
        return WrongOperator{*node, FaultSource::Kind::last};
      const auto last = std::ranges::max_element(makers, {}, [&](Index node) {
        return std::tuple(agreement(node) != Agreement::equal, -at(node).rank, node);
      });
      return WrongOperator{maker_of_values(*last), FaultSource::Kind::last};
    }
    const auto& [node, kind] = *std::ranges::min_element(
        wrong, {}, [](const auto& entry) { return std::pair(entry.second, entry.first); });
    if (kind == Disagreement::same_size && maker_of_values(node) != node)
      return WrongOperator{maker_of_values(node), FaultSource::Kind::last};
    return describe(node, kind);
  }

 private:
  [[nodiscard]] const StepNode& at(Index node) const { return candidate_.nodes[node]; }
  [[nodiscard]] Agreement agreement(Index node) const { return matcher_.agreement_of(node); }
  [[nodiscard]] bool is_value(Index node) const {
    return at(node).kind == StepNode::Kind::value && at(node).record >= 0;
  }

  [[nodiscard]] bool has_size_of_some_result(Index node) const {
    return std::ranges::any_of(matcher_.in_same_module(node),
                               [&](Index other) { return matcher_.fits_size(node, other); });
  }

  // Where the ranks have no more elements than the reference, the sums of its maker can tell more.
  [[nodiscard]] bool is_right_value(Index node) const {
    if (!is_value(node) || !question_.right.contains(at(node).record)) return false;
    return !question_.complete.contains(at(node).record) ||
           std::ranges::none_of(operators_before(candidate_, node), [&](Index maker) {
             return agreement(maker) == Agreement::none && has_size_of_some_result(maker);
           });
  }

  // Rows are matched in any order, so a result in another order is followed past right values too.
  void grow_region(const std::vector<Index>& makers) {
    std::vector<std::pair<Index, bool>> pending;  // each with whether only its order is in question
    std::set<std::pair<Index, bool>> seen;
    const auto reach = [&](Index node, Index user, bool only_order) {
      if (is_right_value(node)) only_order = true;
      if (at(node).is_operator()) {
        const Agreement own = agreement(node);
        if (own == Agreement::equal) return;
        if (!only_order || own == Agreement::reordered) suspects_.insert(node);
        only_order = only_order || own == Agreement::reordered;
      }
      region_[node].push_back(user);
      if (seen.emplace(node, only_order).second) pending.emplace_back(node, only_order);
    };
    for (const Index node : makers) reach(node, node, false);
    while (!pending.empty()) {
      const auto [node, only_order] = pending.back();
      pending.pop_back();
      for (const Index input : at(node).inputs) reach(input, node, only_order);
      // One rank's wrong shard makes the sum over all of them differ, so they go together.
      if (!at(node).is_operator()) continue;
      const auto peers = matcher_.candidate_sites().peers_of(node);
      if (!joined_.insert(peers.front()).second) continue;
      for (const Index peer : peers) reach(peer, peer, only_order);
    }
  }

  [[nodiscard]] bool is_open(Index node) const {
    const auto& sums = at(node).sums;
    return suspects_.contains(node) && agreement(node) == Agreement::none && sums &&
           sums->squares > 0 && (question_.counts_scalars || element_count(sums->shape) > 1);
  }

  // The one input that may be wrong, back to where only the ranks run its code. That is far
  // likelier to be at fault than code which both sides run.
  [[nodiscard]] std::optional<Index> input_from_own_code(Index node) const {
    auto inputs = operators_before(candidate_, node);
    std::erase_if(inputs, [&](Index input) {
      const bool has_moved = suspects_.contains(input) && agreement(input) == Agreement::reordered;
      return !(is_open(input) || has_moved) || cleared_.contains(input);
    });
    if (inputs.size() != 1) return std::nullopt;
    return matcher_.on_same_line(inputs.front()).empty() ? maker_of_values(inputs.front())
                                                         : input_from_own_code(inputs.front());
  }

  // The first whose result is an input times the factor by which the wrong tensor is off.
  [[nodiscard]] std::optional<Index> bringer_of(double factor) const {
    for (const Index node : suspects_) {
      for (const Index input :
           is_open(node) ? operators_before(candidate_, node) : std::vector<Index>{}) {
        const auto& [own, other] = std::tie(at(node).sums, at(input).sums);
        if (own && other && own->shape == other->shape &&
            std::abs(factor - 1) > kLargestTwinNoise &&
            std::abs(std::sqrt(own->squares / other->squares) - factor) <= kTwinLimit * factor)
          return node;
      }
    }
    return std::nullopt;
  }

  // Goes back past collectives and copies, which only hand on what was not right before.
  [[nodiscard]] Index maker_of_values(Index node) const {
    const auto inputs = operators_before(candidate_, node);
    for (const Index input : inputs) {
      const auto& [own, other] = std::tie(at(node).sums, at(input).sums);
      const bool is_collective = at(node).kind == StepNode::Kind::collective;
      if (!own || !other || !is_open(input) || element_count(own->shape) == 1) continue;
      const bool is_copy = inputs.size() == 1 &&
                           std::abs(own->squares - other->squares) <= kTwinLimit * own->squares;
      if (is_collective || is_copy) return maker_of_values(input);
    }
    return node;
  }

  // Where the reference has one kernel, none of the ranks' steps towards it has an equal. But a
  // step is right if its call makes a right result of it.
  [[nodiscard]] std::set<Index> feeding_right_results(
      const std::map<Index, Disagreement>& wrong) const {
    std::set<std::pair<Index, StepNode::Phase>> calls;
    for (const auto& [node, kind] : wrong) calls.emplace(at(node).call, at(node).phase);
    std::set<Index> feeding;
    for (Index node = std::ssize(candidate_.nodes) - 1; node >= 0; --node) {
      const StepNode& own = at(node);
      if (!calls.contains({own.call, own.phase}) || !own.is_operator()) continue;
      const bool is_right = own.sums && own.sums->is_float && agreement(node) == Agreement::equal;
      if (is_right || feeding.contains(node)) feeding.insert(own.inputs.begin(), own.inputs.end());
    }
    return feeding;
  }

  // The nodes of the region that come after any of these, on any rank.
  [[nodiscard]] std::set<Index> fed_by(const std::map<Index, Disagreement>& wrong) const {
    std::set<Index> after;
    std::vector<Index> pending;
    const auto add_users = [&](Index node) {
      for (const Index user : region_.at(node)) {
        if (user == node || after.contains(user)) continue;
        for (const Index peer : matcher_.candidate_sites().peers_of(user)) {
          if (region_.contains(peer) && after.insert(peer).second) pending.push_back(peer);
        }
      }
    };
    for (const auto& [node, kind] : wrong) add_users(node);
    while (!pending.empty()) {
      const Index node = pending.back();
      pending.pop_back();
      add_users(node);
    }
    return after;
  }

  [[nodiscard]] std::vector<Index> counterparts_of(Index node) const {
    std::vector<Index> found = matcher_.on_same_line(node);
    std::erase_if(found, [&](Index other) {
      return reference_.operators[reference_.nodes[other].name] !=
                 candidate_.operators[at(node).name] ||
             !matcher_.fits_size(node, other);
    });
    return found;
  }

  [[nodiscard]] Disagreement disagreement_of(Index node) const {
    const auto& sums = at(node).sums;
    if (question_.counts_scalars && is_open(node) && sums && element_count(sums->shape) == 1)
      return only_adds(node) ? Disagreement::unknown : Disagreement::same_size;
    if (!at(node).is_operator() || !sums || element_count(sums->shape) == 1 || sums->squares == 0)
      return zeroed(node) ? Disagreement::same_code : Disagreement::unknown;
    // Gradients are only ever added.
    if (at(node).kind == StepNode::Kind::collective && at(node).makes_gradient() &&
        at(node).record >= 0 && candidate_.collectives[at(node).record].takes_extreme)
      return Disagreement::same_code;
    // An earlier layer was right all the same.
    const Index earlier = matcher_.candidate_sites().in_earlier_layer(node);
    if (earlier >= 0 && !suspects_.contains(earlier) && agreement(earlier) <= agreement(node))
      return Disagreement::unknown;
    if (agreement(node) == Agreement::reordered)
      return begins_other_order(node) ? Disagreement::same_code : Disagreement::unknown;
    if (has_uncomparable_input(node)) return Disagreement::unknown;
    if (!counterparts_of(node).empty()) return Disagreement::same_code;
    const auto inputs = operators_before(candidate_, node);
    const bool keeps_shape = std::ranges::any_of(inputs, [&](Index input) {
      return agreement(input) != Agreement::none && at(input).sums->shape == sums->shape;
    });
    const bool reads_values = std::ranges::any_of(at(node).inputs, [&](Index input) {
      return is_value(input) || (at(input).is_operator() && agreement(input) != Agreement::none);
    });
    const bool is_comparable = keeps_shape || (reads_values && has_size_of_some_result(node));
    return sums->is_float && is_comparable ? Disagreement::same_size : Disagreement::unknown;
  }

  // The reference may add the same terms in another order, and then has none of the running sums.
  [[nodiscard]] bool only_adds(Index node) const {
    double rest = 0;
    for (const Index input : operators_before(candidate_, node))
      rest += at(input).sums.value_or(OperatorSums{}).sum;
    const double own = at(node).sums.value_or(OperatorSums{}).sum;
    return rest == 0 || std::abs(rest - own) <= kTwinLimit * std::abs(own);
  }

  // Whether it is all zeros, where the reference's never is.
  [[nodiscard]] bool zeroed(Index node) const {
    const auto totals = matcher_.candidate_sites().totals_of(node);
    if (totals.empty() || std::ranges::any_of(totals, &OperatorTotal::squares)) return false;
    const auto others = counterparts_of(node);
    return !others.empty() && std::ranges::all_of(others, [&](Index other) {
      return reference_.nodes[other].sums->squares > 0;
    });
  }

  // An input's rows may be right and its sums not, as where the ranks pad otherwise.
  [[nodiscard]] bool has_uncomparable_input(Index node) const {
    if (const auto known = uncomparable_.find(node); known != uncomparable_.end())
      return known->second;
    bool found = false;
    for (const Index input : at(node).inputs) {
      const auto known = uncomparable_.find(input);
      found = found || (known != uncomparable_.end() && known->second);
      if (!is_right_value(input)) continue;
      const auto makers = operators_before(candidate_, input);
      found = found || (!makers.empty() && std::ranges::all_of(makers, [&](Index maker) {
                return at(maker).sums && agreement(maker) == Agreement::none;
              }));
    }
    return uncomparable_[node] = found;
  }

  // Many layouts have their own order. It then comes from indices, from the parameters, or from
  // code that the reference does not run.
  [[nodiscard]] bool begins_other_order(Index node) const {
    const auto inputs = operators_before(candidate_, node);
    const auto is_in_order = [&](Index input) {
      const auto& sums = at(input).sums;
      return sums && (element_count(sums->shape) == 1 ||
                      (sums->is_float && agreement(input) == Agreement::equal));
    };
    const auto has_own_dimensions = [&](Index input) {
      return at(input).sums->shape.size() <= at(node).sums->shape.size();
    };
    const auto with = [&](Agreement wanted) {
      return [this, wanted](Index other) { return agreement(other) == wanted; };
    };
    if (question_.has_interleaved_shards(candidate_.module_of(at(node))) ||
        std::ranges::any_of(inputs, with(Agreement::reordered)))
      return false;
    // The same code keeps the order in another module, or on another rank.
    const OperatorSites& sites = matcher_.candidate_sites();
    if (std::ranges::any_of(sites.with_same_code(node), with(Agreement::equal)) ||
        std::ranges::any_of(sites.peers_of(node), with(Agreement::equal)))
      return true;
    const auto runs_on_more_ranks = [&](Index input) {
      return sites.peers_of(input).size() > sites.peers_of(node).size();
    };
    return !inputs.empty() && std::ranges::all_of(inputs, is_in_order) &&
           std::ranges::any_of(inputs, has_own_dimensions) &&
           (!matcher_.on_same_line(node).empty() ||
            std::ranges::any_of(inputs, runs_on_more_ranks));
  }

  // An input may agree with another of the reference's results than the one that is needed here,
  // as the last term does where a sum was overwritten. That is the fault of the code that made it.
  [[nodiscard]] std::optional<Index> wrong_input(Index node,
                                                 const std::vector<Index>& others) const {
    for (const Index input : at(node).inputs) {
      if (!at(input).is_operator() || agreement(input) != Agreement::equal ||
          !matcher_.on_same_line(input).empty())
        continue;
      const bool is_needed = std::ranges::any_of(others, [&](Index other) {
        return std::ranges::any_of(operators_before(reference_, other), [&](Index wanted) {
          return matcher_.agrees_with(input, wanted);
        });
      });
      const auto has_its_size = [&](Index wanted) { return matcher_.fits_size(input, wanted); };
      if (!is_needed &&
          std::ranges::any_of(operators_before(reference_, others.front()), has_its_size))
        return input;
    }
    return input_from_own_code(node);
  }

  [[nodiscard]] WrongOperator describe(Index node, Disagreement kind) const {
    auto others = counterparts_of(node);
    if (const auto input = others.empty() ? std::nullopt : wrong_input(node, others))
      return {*input, FaultSource::Kind::last};
    WrongOperator found{node, kind == Disagreement::same_code ? FaultSource::Kind::differs
                                                              : FaultSource::Kind::region};
    if (!others.empty()) found.counterpart = others.front();
    if (others.empty()) others = matcher_.in_same_module(node);
    for (const Index other : others) {
      const bool is_same_operator =
          reference_.operators[reference_.nodes[other].name] == candidate_.operators[at(node).name];
      const auto factor = is_same_operator ? matcher_.factor_between(node, other) : std::nullopt;
      if (factor && agreement(node) == Agreement::none)
        return {node, FaultSource::Kind::differs, other, factor};
    }
    return found;
  }

  const StepGraph& reference_;
  const StepGraph& candidate_;
  const OperatorMatcher& matcher_;
  const OperatorQuestion& question_;
  std::map<Index, std::vector<Index>> region_;  // each node, with those in the region that it feeds
  std::set<Index> suspects_;                    // the rest only lead to a result in another order
  std::set<Index> joined_;
  std::set<Index> cleared_;
  mutable std::map<Index, bool> uncomparable_;  // filled in the order of the nodes
};

}  // namespace

std::optional<WrongOperator> find_wrong_operator(const StepGraph& reference,
                                                 const StepGraph& candidate,
                                                 const OperatorMatcher& matcher,
                                                 const OperatorQuestion& question) {
  return OperatorSearch(reference, candidate, matcher, question).run();
}

}  // namespace shardiff
