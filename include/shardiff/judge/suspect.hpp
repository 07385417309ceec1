#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "shardiff/judge/diagnosis.hpp"
#include "shardiff/judge/standard.hpp"

namespace shardiff {

// Values that a hypothesis says should match a reference.
struct Part {
  Tensor actual;
  Reference reference;
};
using Parts = std::vector<Part>;
using PartsUnder = std::function<Parts(const Assumptions&)>;

// A result that failed the strict model, and the means to test hypotheses about it.
class Suspect : public Standard {
  // Only where there are casts: a copy for each of a model's gradients would cost their square.
  std::unique_ptr<const Problem> cast_problem_;

 public:
  Suspect(const Side& its_side, const Role& its_role, const Standard& standard, Tensor other_side,
          Score strict_score, Index sample);

  const Side& side;
  const Role& role;
  const Joined& held;
  Tensor counterpart;  // the unsharded result
  Score failed;
  const Problem& problem;  // the side's, with autocast's casts
  std::set<Cause> known;   // found in this side's earlier results

  // The operand that is added to every row, if there is one, and the problem with another or none.
  [[nodiscard]] std::optional<Tensor> addend() const;
  [[nodiscard]] std::string addend_name() const { return side.addend_of(role)->name; }
  [[nodiscard]] Problem with_addend(const std::optional<Tensor>& other) const;

  // Every copy of the result against one reference.
  [[nodiscard]] Parts whole(const Reference& expected) const;
  [[nodiscard]] PartsUnder whole(const Problem& changed) const;
  // A rank's piece against the reference of that rank's own problem.
  [[nodiscard]] std::optional<Part> own_part(const Chunk& piece, const Reference& local) const;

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
  // A few elements around the worst one, within the worst shard if one stands out.
  [[nodiscard]] Region window(Index elements) const;
  // The same within one shard. Without shards, number 0 is the whole result.
  [[nodiscard]] Region window_of_shard(std::size_t shard, Index elements) const;
  // The first copy's values there.
  [[nodiscard]] std::vector<double> values_in(const Region& region) const;
  [[nodiscard]] Part part_of_shard(std::size_t shard, const Reference& expected) const;

 private:
  Index sample_;
};

// For a finding that only permits more noise.
[[nodiscard]] std::optional<Diagnosis> allowed(const std::optional<Score>& score, Finding finding);
// For one that predicts the values. Both give nothing without a score.
[[nodiscard]] std::optional<Diagnosis> explained(const std::optional<Score>& score,
                                                 Finding finding);

}  // namespace shardiff
