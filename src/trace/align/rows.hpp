#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "../compare/noise.hpp"
#include "assemblies.hpp"
#include "shardiff/trace/evidence.hpp"

// Looks for each row of the reference's values among the candidate's.
namespace shardiff {

// How far one side's real values are from their twins, in the rows that were found.
struct RealError {
  double squares = 0;
  double errors = 0;
  double dot = 0;
  double worst_row = 0;  // relative to the row's size, or to a typical row's if that is larger
  double overflowed = 0;
  double bits = 0;
  std::string dtype;

  [[nodiscard]] double relative() const { return squares > 0 ? std::sqrt(errors / squares) : 0; }
};

struct Match {
  bool comparable = false;      // the candidate has values of this module that could make it up
  std::vector<Index> missing;   // rows
  std::vector<double> factors;  // of each row that was found, and 0 for the others
  std::vector<Index> holders;   // a value of the candidate's that has each row, or -1
  Index found = 0;
  double least_factor = 1;
  double greatest_factor = 1;
  std::vector<double> shared_factors;  // each was found from several rows together
  bool is_partial = false;             // found only as a sum over ranks
  std::vector<Index> summands;         // the values in the first such sum
  double difference = 0;               // of the rows that were found
  double real_difference = 0;          // of their real values
  double limit = 0;
  Noise noise;  // that it hands on
  std::array<RealError, 2> errors;

  [[nodiscard]] bool has_all_rows() const { return comparable && missing.empty(); }
  // How far apart, relative to their size, the factors of rows that have the same one may be.
  [[nodiscard]] double factor_slack() const { return 4 * limit; }
  [[nodiscard]] bool is_uneven() const {
    return greatest_factor - least_factor > factor_slack() * std::abs(greatest_factor);
  }
  [[nodiscard]] bool has_factor(double factor) const {
    return !is_uneven() && std::abs(greatest_factor - factor) <= 2 * limit * std::abs(factor);
  }
};

// Rows of one of the candidate's values that are no row of the reference.
struct UnmatchedRows {
  Index value;
  std::vector<Index> rows;
};

class Matcher {
 public:
  Matcher(const StepGraph& reference, const StepGraph& candidate);

  // Steps go in order. `parameters` is how far apart the last one left them.
  void match_step(Index step, const Noise& parameters);

  [[nodiscard]] const Match& match_of(Index value) const { return matches_[value]; }
  // The candidate's values of the same module, role and step.
  [[nodiscard]] const std::vector<Index>& counterparts(Index value) const;
  [[nodiscard]] Assemblies& assemblies_for(Index value) const;
  [[nodiscard]] const std::vector<UnmatchedRows>& unmatched_rows_of(Index value) const {
    return unmatched(value).values;
  }
  [[nodiscard]] bool has_unmatched_rows(Index value) const { return unmatched(value).has_rows; }
  // The first event of a kind just before a value, on either side, or null.
  [[nodiscard]] const StepEvent* event_before(Index value, StepEvent::Kind kind) const;
  // Likewise on one side. Of several casts, it is the one to the fewest bits.
  [[nodiscard]] const StepEvent* event_before(Index value, StepEvent::Kind kind,
                                              std::size_t which) const;
  [[nodiscard]] bool follows_collective(Index value, std::size_t which) const;
  [[nodiscard]] bool candidate_ran(const StepValue& value, StepValue::Role role) const;
  [[nodiscard]] const StepGraph& side(std::size_t which) const {
    return which == kReference ? reference : candidate;
  }
  [[nodiscard]] const NoiseSources& noise(std::size_t which) const { return noise_[which]; }
  // How far apart correct twins may be, where the reference's real values are `error` from theirs.
  // 0 unless that is more than rounding gives a well-conditioned tensor of that size.
  [[nodiscard]] double twin_error_beside(double error, double size) const;
  [[nodiscard]] bool has_twins() const { return reference.has_twins && candidate.has_twins; }

  const StepGraph& reference;
  const StepGraph& candidate;

 private:
  using Slot = std::tuple<Index, std::string, StepValue::Role>;
  using Slots = std::map<Slot, std::vector<Index>>;
  // A slot has a value for each micro-batch or decoded token, on each side. Working these two out
  // for every one of them would take quadratic time.
  struct CandidateFacts {
    std::string dtype;  // the coarsest
    Noise noise;
    Ancestry from;
  };
  struct Unmatched {
    std::vector<UnmatchedRows> values{};
    bool has_rows = false;
  };
  struct UnmatchedSearch {
    double limit;
    std::vector<double> factors;  // the usual one first
    Unmatched all{};
    Unmatched without_trials{};
    std::size_t right_rows = 0;
  };

  [[nodiscard]] const CandidateFacts& facts_of(Index value) const;
  [[nodiscard]] const Unmatched& unmatched(Index value) const;
  void search_unmatched(Index value, UnmatchedSearch& search) const;
  [[nodiscard]] static Slot slot_of(const StepGraph& graph, const StepValue& value);
  [[nodiscard]] static Slots slots_of(const StepGraph& graph);
  [[nodiscard]] Noise noise_before(Index value, const Noise& parameters) const;
  [[nodiscard]] double usual_factor(const StepValue& value) const;
  [[nodiscard]] bool may_have_flipped(Index value) const;
  void match_value(Index number, const Noise& parameters);

  RankGroups groups_;
  double coarsest_unit_;              // among the reference's values
  std::set<std::string> with_kinks_;  // modules, where no graph shows what came before a value
  Slots in_reference_;
  Slots in_candidate_;
  std::array<NoiseSources, 2> noise_;
  mutable std::map<std::pair<Slot, Index>, Assemblies> assemblies_;
  mutable std::map<Slot, CandidateFacts> facts_;
  // By a slot, a width and an argument's name.
  mutable std::map<std::tuple<Slot, Index, std::string>, std::deque<UnmatchedSearch>> searches_;
  std::vector<Match> matches_;
};

// The median size of the rows that are not zero.
[[nodiscard]] double typical_row(std::span<const RowSums> rows);

}  // namespace shardiff
