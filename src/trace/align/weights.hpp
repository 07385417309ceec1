#pragma once

#include <functional>

#include "shardiff/trace/step_judgement.hpp"
#include "shards.hpp"

// Pairs the parameters of two implementations by their values, whatever they are called.
namespace shardiff {

// A group is some of the reference's parameters, with the candidate's pieces that have their
// values.
class WeightPairing {
 public:
  // Pairs those that their values give away.
  WeightPairing(const StepGraph& reference, const StepGraph& candidate);

  // Whether that has paired some that have no name in common.
  [[nodiscard]] bool has_other_names() const;
  // The same for a module on two ranks only if it is the same part of the model. Stages of a
  // pipeline may each number their layers from zero.
  [[nodiscard]] std::string identity_of(Index rank, const std::string& module) const;

  // Pairs the rest, such as gains that are all 1. `share_a_tensor` takes a module of the reference,
  // and the identity of one of the candidate.
  using ModuleTest = std::function<bool(const std::string&, const std::string&)>;
  void pair_the_rest(const ModuleTest& share_a_tensor);

  // Modules that own paired parameters: the reference's name, and the candidate's identity.
  struct Owners {
    std::string reference;
    std::string candidate;
    bool are_alone;  // neither is one of several that were fused
  };
  [[nodiscard]] std::vector<Owners> owners() const;
  // The smallest of the reference's modules that holds the parameters of this one, or of its
  // parent.
  [[nodiscard]] std::string module_for(Index rank, const std::string& module) const;

  // Gives each group one name on both sides. These must be the graphs that it was made with.
  [[nodiscard]] std::vector<PairedWeights> rename(StepGraph& reference, StepGraph& candidate,
                                                  bool trains) const;

 private:
  struct Weight {
    std::size_t side;
    Strings names;
    ShardList pieces;  // one, for the candidate
    Index group;
    std::set<PairedWeights::How> how{};
    std::vector<Index> parts{};  // the reference's weights that it has, in its order
    std::string order{};
    bool is_covered = false;  // each of its lines, but for padding, is on the other side
    bool is_paired = false;

    [[nodiscard]] const ShardSummary& first() const { return *pieces.front(); }
  };
  using Weights = std::vector<Index>;

  [[nodiscard]] Index group_of(Index weight) const;
  [[nodiscard]] std::map<Index, std::array<Weights, 2>> groups() const;
  void join(Index own, Index theirs);
  void pair_by_lines();
  // Of those that are not paired yet. Each of the candidate's has its pieces on every rank.
  [[nodiscard]] std::vector<Weights> unpaired(std::size_t side) const;
  [[nodiscard]] Whole whole_of(const Weights& weights) const;
  using PairTest = std::function<bool(Index own, Index theirs, bool is_same)>;
  void pair_where(std::optional<PairedWeights::How> how, const PairTest& holds);
  void pair_biases();
  void index_modules();

  const StepGraph& reference_;
  const StepGraph& candidate_;
  std::vector<Weight> weights_;
  using RankAndName = std::pair<Index, std::string>;
  std::map<RankAndName, Index> anchors_;        // of each module: its first weight that has lines
  std::map<RankAndName, std::string> modules_;  // what module_for() gives
};

}  // namespace shardiff
