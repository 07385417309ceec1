#pragma once

#include "shardiff/trace/step_judgement.hpp"

// What the parts of the judge hand to each other.
namespace shardiff {

struct StepFault {
  FaultPlace place{};
  std::optional<Finding> cause{};
  std::string side = "sharded";

  [[nodiscard]] Verdict verdict() const {
    return cause ? verdict_of(cause->cause) : Verdict::defect;
  }
};

// One end result on both sides.
struct EndComparison {
  EndResult result{};
  std::optional<StepFault> fault{};
  Ancestry from{};                  // in the reference
  bool is_zero = false;             // or all noise, so that agreeing shows little
  bool is_right_unclipped = false;  // a gradient, before clipping scaled it
  bool is_random = false;           // random numbers entered after its last recorded ancestor
  bool had_collective = false;
  // How far each side's real values are from their twins, relative to the twins' size.
  std::array<double, 2> errors{};
  std::array<double, 2> overflowed{};
  std::array<std::string, 2> dtypes{};
  std::array<std::string, 2> casts{};  // to a narrower dtype, after its last recorded ancestor

  [[nodiscard]] bool is_wrong() const { return fault.has_value(); }
};

inline constexpr std::array kSideNames{"unsharded", "sharded"};

// "tokens 3, 16 to 31", or "every token" if there are `extent` of them.
[[nodiscard]] std::string runs_text(const std::string& noun, const std::set<Index>& numbers,
                                    Index extent);
[[nodiscard]] std::string ranks_text(const std::vector<Index>& ranks);

}  // namespace shardiff
