#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "shardiff/config/causes.hpp"
#include "shardiff/judge/score.hpp"

// A result goes from a Score, which measures its error, through Findings, which name causes, to a
// Diagnosis for each side. judgement.hpp adds those up to the verdict.
namespace shardiff {

// A cause that was found, and the evidence for it.
struct Finding {
  Cause cause;
  std::string evidence;
  std::map<std::string, double> fit{};
  std::string remedy{};  // in place of the cause's usual one
  // Set by the hypotheses, which change what a result is held to. Without it, a fault rests on its
  // values, and rounding on the noise that it permits.
  std::optional<Basis> basis{};

  // The rest is filled in when a judgement lists it. A hypothesis may set the side, where one
  // side's result shows the other to be wrong.
  std::string side{};  // unsharded, sharded or both
  Strings tensors{};   // the first is where it starts
  std::string layer{};
  bool allowed = false;             // by --allow
  std::set<std::string> further{};  // the tensors after the first, for looking them up

  [[nodiscard]] bool is_fault() const { return shardiff::is_fault(verdict_of(cause)); }
  [[nodiscard]] Basis rests_on() const {
    return basis.value_or(is_fault() ? Basis::recomputed : Basis::allowed);
  }
  [[nodiscard]] Finding found_in(std::string its_side, std::string tensor,
                                 std::string its_layer = "") const {
    Finding placed = *this;
    if (side.empty()) placed.side = std::move(its_side);
    placed.tensors = {std::move(tensor)};
    placed.layer = std::move(its_layer);
    return placed;
  }
};

// Evidence that a pass would need, and how to get it.
struct Missing {
  std::string what;
  std::string remedy;
};

struct Location {
  Index elements = 0;
  std::vector<Index> ranks;
  std::vector<Range> rows;  // runs, of the tensor as a matrix; at most the first few
  std::vector<Range> cols;
  std::string text;
  bool observed = false;  // the text ends with what the values match
};

// How one side stands on one result. With no finding and nothing unexplained, it is simply right.
struct Diagnosis {
  Score score;  // of a fault, the strict one; otherwise of what the finding leaves
  std::optional<Finding> finding{};
  bool unexplained = false;
  std::string observation{};  // of a defect that was pinned down, but has no cause's name
  std::optional<Location> location{};
  bool proven = false;               // beyond the worst-case bound
  std::optional<Score> strict{};     // where `score` is that of an allowance
  std::optional<Missing> missing{};  // if the error is too large for a pass, and proves no fault
  std::optional<Shape> shape{};      // of one rank's own result, if that is what was scored

  [[nodiscard]] bool faulty() const { return unexplained || (finding && finding->is_fault()); }
};

}  // namespace shardiff
