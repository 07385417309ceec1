#pragma once

#include "../align/rows.hpp"

// Whether one of the reference's values is right on the ranks, taken by itself.
namespace shardiff {

enum class MatchStatus : std::uint8_t {
  unknown,  // it has no counterpart that it could be compared with
  agrees,
  rescaled,  // every row is there, with another factor than the values before it had
  differs,
  absent,  // a gradient that reaches this module on one side only
};

class MatchStatuses {
 public:
  explicit MatchStatuses(const Matcher& matcher);

  [[nodiscard]] const Matcher& matcher() const { return matcher_; }
  [[nodiscard]] MatchStatus of(Index value) const;
  // The missing rows that something depends on: not padding, nor tokens without a gradient.
  [[nodiscard]] std::vector<Index> missing_rows(Index value) const;
  // Whether a rank's copy of a row is wrong, where another rank's is right.
  [[nodiscard]] bool has_wrong_copy(Index value) const;
  // The nearest gradients before one that were found. None if it comes from the loss.
  [[nodiscard]] std::vector<Index> gradients_before(Index value) const;
  // Whether it comes from the loss, or from outputs that the ranks pad to other widths.
  [[nodiscard]] bool is_first_gradient(Index value) const;

 private:
  [[nodiscard]] MatchStatus work_out(Index value) const;
  [[nodiscard]] bool is_rescaled(Index value) const;

  const Matcher& matcher_;
  std::map<std::tuple<Index, StepValue::Role, std::string>, Index> by_slot_;
  mutable std::vector<std::optional<MatchStatus>> known_;
};

}  // namespace shardiff
