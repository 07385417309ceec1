#pragma once

#include <functional>
#include <optional>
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
  Reference reference;  // under those assumptions
  // The most that correct code can be given, and its problem, with autocast's casts.
  Arithmetic lenient;
  Problem problem;
  std::vector<Cause> known;  // found in this side's earlier results

  // Every copy of the result against one reference.
  [[nodiscard]] Parts whole(const Reference& expected) const;
  [[nodiscard]] PartsUnder whole(const Problem& changed) const;
  // A rank's piece against the reference of that rank's own problem.
  [[nodiscard]] std::optional<Part> own_part(const Piece& piece, const Reference& local) const;

  // The worst part's score, if every part passes.
  [[nodiscard]] std::optional<Score> fits(const Parts& parts, const Arithmetic& arithmetic,
                                          std::optional<DType> overflow = {}) const;
  // The same under `lenient`: with inferred partial sums, and then with measured ones.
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
using Hypothesis = std::optional<Explanation> (*)(const Suspect& suspect);

[[nodiscard]] std::optional<Explanation> explained(const std::optional<Score>& score,
                                                   Finding finding);

// Correct code in other forms.
std::optional<Explanation> measured_partial_sums(const Suspect& suspect);
std::optional<Explanation> truncating_tensor_cores(const Suspect& suspect);
std::optional<Explanation> other_cast_placement(const Suspect& suspect);
std::optional<Explanation> narrow_slices(const Suspect& suspect);
std::optional<Explanation> rounded_tensor_norms(const Suspect& suspect);
std::optional<Explanation> fp8_accumulator(const Suspect& suspect);
std::optional<Explanation> follows_own_norm(const Suspect& suspect);
// Faults.
std::optional<Explanation> out_of_range(const Suspect& suspect);
std::optional<Explanation> missing_reduction(const Suspect& suspect);
std::optional<Explanation> one_rank_miscounted(const Suspect& suspect);
std::optional<Explanation> local_statistics(const Suspect& suspect);
std::optional<Explanation> miscounted_gradients(const Suspect& suspect);
std::optional<Explanation> bias_per_rank(const Suspect& suspect);
std::optional<Explanation> misplaced_shards(const Suspect& suspect);
std::optional<Explanation> dropped_terms(const Suspect& suspect);
std::optional<Explanation> other_variance(const Suspect& suspect);
std::optional<Explanation> customary_epsilon(const Suspect& suspect);
std::optional<Explanation> fitted_epsilon(const Suspect& suspect);
std::optional<Explanation> wrong_scale(const Suspect& suspect);
std::optional<Explanation> rounded_operands(const Suspect& suspect);
std::optional<Explanation> narrow_reduction(const Suspect& suspect);
std::optional<Explanation> replayed_accumulator(const Suspect& suspect);
std::optional<Explanation> narrow_accumulator(const Suspect& suspect);
std::optional<Explanation> long_running_norm(const Suspect& suspect);
std::optional<Explanation> noisy_operands(const Suspect& suspect);

// A wide allowance would also cover many defects. Rounding, unlike them, is spread over the whole
// tensor and is no product of a few rows and columns.
[[nodiscard]] bool looks_like_rounding(const Suspect& suspect, const Score& score);

// Tries them in order, known causes first. Nothing means that none fits.
[[nodiscard]] std::optional<Explanation> explain(const Suspect& suspect);

// Two faults can pass the strict model: a rank that is lost in a long 16-bit ring, and a 16-bit
// accumulator over a short sum. This says whether a pass should be searched for them.
[[nodiscard]] bool could_hide_fault(const Score& passed, const Arithmetic& strict);
[[nodiscard]] std::optional<Explanation> hidden_fault(const Suspect& suspect);

// "1/4" or "sqrt(2)" for a factor that counting ranks wrongly would give, within `slack`.
[[nodiscard]] std::optional<std::pair<double, std::string>> counting_factor(double factor,
                                                                            Index ranks,
                                                                            double slack);

}  // namespace shardiff
