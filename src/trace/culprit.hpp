#pragma once

#include <algorithm>

#include "shardiff/trace/step_judgement.hpp"

// What the stages of the judge hand to each other.
namespace shardiff {

// How an end result is wrong. The causes are made from this.
struct Mismatch {
  StepFault fault{};
  std::optional<Index> value{};  // the reference's, if it is an output or an input's gradient
  bool is_absent = false;        // on the fault's side
  bool is_non_finite = false;
  bool is_reordered = false;
  bool replicas_differ = false;
  bool is_partial_sum = false;  // of a value
  bool is_hidden_by_clip = false;
  Index partial_terms = 0;  // of replicas that add up: their number, or 1 if their mean is right
};

// One end result on both sides.
struct EndComparison {
  EndResult result{};
  std::optional<Mismatch> mismatch{};
  std::vector<Index> sources{};  // the reference's nearest values before it
  double limit_on_values = 0;    // relative to the tensor, where an update's own is to its change
  bool is_zero = false;          // or all noise, so that agreeing shows little
  bool is_exactly_zero = false;  // the reference's gradient, or its update's change
  bool is_stepped = false;       // a gradient that the reference's optimizer got
  bool is_right_unclipped = false;  // a gradient, before clipping scaled it
  bool is_random = false;           // random numbers entered after its last recorded ancestor
  bool had_collective = false;
  // How far each side's real values are from their twins, relative to the twins' size.
  std::array<double, 2> errors{};
  std::array<double, 2> overflowed{};
  std::array<std::string, 2> dtypes{};
  std::array<const StepEvent*, 2> casts{};  // to a narrower dtype, after its last recorded ancestor
  std::array<std::vector<Index>, 2> nodes{};  // that hold a loss or state
  std::optional<double> shown_by_bits{};   // if the real values are equal: the most that can hide
  std::array<double, 2> lost_of_update{};  // the share, on a side that steps in fewer bits

  [[nodiscard]] bool is_wrong() const { return mismatch.has_value(); }
};

using Ends = std::vector<EndComparison>;

[[nodiscard]] inline bool most_are_wrong(const Ends& ends) {
  return 2 * std::ranges::count_if(ends, &EndComparison::is_wrong) > std::ssize(ends);
}

// How one side's real values stray from twins that agree.
struct Inaccuracy {
  enum class Kind : std::uint8_t { overflow, kernel, precision, update } kind;
  why::LostPrecision error{};
  const StepEvent* cast = nullptr;
  bool is_sent = false;
};

// The first of the candidate's operators whose result is not the reference's.
struct WrongOperator {
  Index node = 0;
  FaultSource::Kind kind{};
  std::optional<Index> counterpart{};  // the reference's node
  std::optional<double> factor{};      // if that is all that differs
};

// A fault that has been found, on its way to a place and a cause.
struct Culprit {
  enum class Stage : std::uint8_t {
    start,
    forward,
    backward,
    gradient,
    clip,
    update,
    accuracy,
    result
  };
  Stage stage{};
  StepFault fault{};
  std::optional<Index> value{};         // the reference's first wrong one
  const EndComparison* end = nullptr;   // or, with no such value, the first wrong end result
  std::optional<Index> call{};          // the reference's, if it is a forward pass that goes wrong
  std::optional<Index> partial_sum{};   // a value that was used as if it were the whole
  std::string used_for{};               // the tensor that was made of it
  std::optional<double> part_factor{};  // on the wrong slices of an end result, or on their change
  std::optional<Inaccuracy> inaccuracy{};
  std::optional<WrongOperator> wrong_operator{};
  std::vector<Index> nodes{};  // the candidate's that hold the wrong tensor, before any reduction
  bool has_pattern = false;    // such as one factor, which noise does not leave
  std::optional<gap::Any> doubt{};  // why it proves no fault after all

  [[nodiscard]] const Mismatch* mismatch() const {
    return end != nullptr && end->mismatch ? &*end->mismatch : nullptr;
  }
};

}  // namespace shardiff
