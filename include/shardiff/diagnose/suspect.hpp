#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "shardiff/diagnose/side.hpp"

namespace shardiff {

// Values that a hypothesis says should match a reference.
struct Part {
  Tensor actual;
  Reference reference;
};
using Parts = std::vector<Part>;
using PartsUnder = std::function<Parts(const Assumptions&)>;

// A result that failed the strict model, and the means to test hypotheses about it.
class Suspect {
  // Only where there are casts: a copy for each of a model's gradients would cost their square.
  std::unique_ptr<const Problem> cast_problem_;

 public:
  Suspect(const Side& its_side, const Role& its_role, Tensor other_side, Score strict_score,
          const JudgeOptions& options);

  const Side& side;
  const Role& role;
  const Joined& held;
  Tensor counterpart;  // the unsharded result
  Score failed;
  Split split;
  Arithmetic strict;
  Assumptions assumed;
  Reference reference;     // under those assumptions
  Arithmetic lenient;      // the most that correct code can be given
  const Problem& problem;  // the side's, with autocast's casts
  std::set<Cause> known;   // found in this side's earlier results

  // Every copy of the result against one reference.
  [[nodiscard]] Parts whole(const Reference& expected) const;
  [[nodiscard]] PartsUnder whole(const Problem& changed) const;
  // A rank's piece against the reference of that rank's own problem.
  [[nodiscard]] std::optional<Part> own_part(const Piece& piece, const Reference& local) const;

  // The worst part's score, if every part passes.
  [[nodiscard]] std::optional<Score> fits(const Parts& parts, const Arithmetic& arithmetic,
                                          std::optional<DType> overflow = {}) const;
  // The same with inferred partial sums, and then with measured ones.
  [[nodiscard]] std::optional<Score> fits_either_way(const PartsUnder& parts,
                                                     Assumptions assumptions,
                                                     const Arithmetic& arithmetic) const;
  [[nodiscard]] std::optional<Score> fits_leniently(const PartsUnder& parts) const;
  [[nodiscard]] Score score_of(const Reference& expected, const Arithmetic& arithmetic) const;

  [[nodiscard]] Problem with_cast_operands(Cast cast) const;
  [[nodiscard]] bool may_use_tensor_cores() const;
  [[nodiscard]] bool has_fp8_operands() const;
  // The most slices that split-K, or micro-batching, is believed to cut a rank's sum into.
  [[nodiscard]] Index most_slices() const;

 private:
  Index sample_;
};

// What explains a result. With no finding, correct arithmetic does and nothing need be said.
struct Explanation {
  std::optional<Finding> finding;
  Score score;                // of what remains
  std::string observation{};  // of a defect that was pinned down, but has no cause's name
};

[[nodiscard]] std::optional<Explanation> explained(const std::optional<Score>& score,
                                                   Finding finding);

}  // namespace shardiff
