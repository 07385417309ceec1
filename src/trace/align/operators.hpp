#pragma once

#include <functional>

#include "assemblies.hpp"

// Looks for the result of one of the candidate's operators among the reference's, by its sums.
namespace shardiff {

// Results of one operator of the code that may make up a whole: one alone, or those of several
// ranks or calls.
struct OperatorTotal {
  std::vector<Index> nodes;
  std::vector<const OperatorSums*> parts;  // of each of those
  double sum = 0;
  double squares = 0;
  Index count = 0;
};

// One step's operators, grouped by where they are in the code.
class OperatorSites {
 public:
  OperatorSites(const StepGraph& graph, Index step);

  // Those that the node is a part of, and first the node alone. None if it has no sums.
  [[nodiscard]] std::vector<const OperatorTotal*> totals_of(Index node) const;
  // The same operator in the same call on every rank, with this one.
  [[nodiscard]] std::vector<Index> peers_of(Index node) const;
  // The same operator of the nearest earlier layer on that rank, or -1.
  [[nodiscard]] Index in_earlier_layer(Index node) const { return places_[node].earlier; }

  // A few others on that rank that the same line and operator made, in other calls.
  [[nodiscard]] std::vector<Index> with_same_code(Index node) const;

 private:
  // An operator, its line and its phase.
  using Code = std::tuple<Index, Index, StepNode::Phase>;
  struct SitePlace {
    Index site = -1;
    Index use = 0;  // how often its rank had come there before
    Index earlier = -1;
    Index repeat = 0;  // of that code within its call, as in a loop
  };
  static constexpr Index kEvery = -1;
  [[nodiscard]] const OperatorTotal& total(Index site, const std::vector<Index>& ranks,
                                           Index use) const;

  const StepGraph& graph_;
  RankGroups groups_;
  std::vector<SitePlace> places_;
  std::map<std::tuple<Index, Code, Index>, std::vector<Index>> by_code_;  // with rank and repeat
  std::vector<std::map<Index, std::vector<Index>>> sites_;  // the nodes of each, by rank
  mutable std::map<std::tuple<Index, std::vector<Index>, Index>, OperatorTotal> totals_;
};

// From the weakest evidence to the strongest. `unordered` has the right values in an order that
// could not be tested, which counts as equal unless some test of it fails.
enum class Agreement : std::uint8_t { none, unordered, reordered, equal };

class OperatorMatcher {
 public:
  // `limit` is the relative noise. A gradient may be the reference's times one of `factors`, or
  // times anything if there are none.
  OperatorMatcher(const StepGraph& reference, const StepGraph& candidate, Index step, double limit,
                  std::vector<double> factors);

  // With any operator of the reference, whatever it is called and wherever it is. `copies`
  // is how many were followed back to get here.
  [[nodiscard]] Agreement agreement_of(Index node, Index copies = 0) const;
  [[nodiscard]] bool agrees_with(Index node, Index reference_node) const;
  // The factor between the two, if nothing else differs.
  [[nodiscard]] std::optional<double> factor_between(Index node, Index reference_node) const;

  // The reference's operators in the same module and pass, and of those the ones on the same line.
  [[nodiscard]] const std::vector<Index>& in_same_module(Index node) const;
  [[nodiscard]] std::vector<Index> on_same_line(Index node) const;
  // Whether the ranks together have as many elements as that operator's result.
  [[nodiscard]] bool fits_size(Index node, Index reference_node) const;

  [[nodiscard]] const OperatorSites& candidate_sites() const { return sites_[1]; }

 private:
  [[nodiscard]] Agreement compare(const OperatorTotal& total, const OperatorTotal& wanted,
                                  double factor) const;
  [[nodiscard]] Agreement compare(const OperatorTotal& total, const OperatorTotal& wanted) const;
  [[nodiscard]] Agreement search(Index node) const;
  [[nodiscard]] std::optional<Agreement> agreement_of_copy(Index node, Index copies) const;
  using PairTest = std::function<bool(const OperatorTotal&, const OperatorTotal&)>;
  [[nodiscard]] bool any_pair(Index node, Index reference_node, const PairTest& holds) const;

  const StepGraph& reference_;
  const StepGraph& candidate_;
  double limit_;
  std::vector<double> factors_;
  std::vector<bool> is_gradient_;  // of each of the candidate's nodes
  std::array<OperatorSites, 2> sites_;
  std::multimap<double, const OperatorTotal*> by_sum_;    // the reference's
  std::multimap<double, const OperatorTotal*> by_ratio_;  // of the sum to the norm
  std::map<std::pair<std::string, bool>, std::vector<Index>> by_module_;
  mutable std::map<Index, Agreement> known_;
};

}  // namespace shardiff
