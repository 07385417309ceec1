// Hypotheses that fit any activation or its gradient, from the sums of its rows.
#include "../locate/locate.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kSampledRows = 8;

RowKey minus(RowKey a, const RowKey& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] -= b[i];
  return a;
}

class RowTests {
 public:
  RowTests(const DiagnosisContext& context, Index value)
      : context_(context),
        matcher_(context.matcher),
        own_(matcher_.reference.values[value]),
        match_(matcher_.match_of(value)),
        missing_(context.statuses.missing_rows(value)),
        sample_(spread_over(missing_, kSampledRows)),
        typical_(typical_row(own_.rows)) {
    for (const auto& unmatched : matcher_.unmatched_rows_of(value)) {
      for (const Index row : unmatched.rows)
        unmatched_.push_back(&matcher_.candidate.values[unmatched.value].rows[row]);
    }
  }

  [[nodiscard]] std::optional<StepCause> cause() const {
    if (missing_.empty()) return std::nullopt;
    const bool all_zero = std::ranges::all_of(unmatched_, [](const RowSums* row) {
      return row->totals.magnitudes == 0 && row->totals.non_finite == 0;
    });
    if (all_zero) return lost_rows();
    // With more noise, a few sums fit too much by chance.
    if (match_.limit > kCoarseNoise) return std::nullopt;
    auto finding = wrong_sum();
    if (!finding) finding = repeated_bias();
    return finding || match_.limit > kLargestTwinNoise ? finding : other_columns();
  }

 private:
  [[nodiscard]] double tolerance(Index row) const {
    return match_.limit * std::max(size_of(own_.rows[row]), typical_);
  }
  [[nodiscard]] RowKey key(const RowSums& row,
                           ColumnOrder order = ColumnOrder::same_columns) const {
    return key_of(row, order, own_.width());
  }

  [[nodiscard]] StepCause lost_rows() const {
    const bool is_data = unmatched_.empty() && !own_.is_backward() && own_.from.values.empty();
    return {is_data ? Cause::inputs_differ : Cause::dropped_terms, Basis::recomputed,
            why::LostRows{std::ssize(missing_), std::ssize(own_.rows), unmatched_.empty()}};
  }

  [[nodiscard]] std::optional<StepCause> other_columns() const {
    std::vector<RowKey> keys;
    keys.reserve(unmatched_.size());
    for (const RowSums* row : unmatched_) keys.push_back(key(*row, ColumnOrder::any_order));
    const RowIndex index(std::move(keys));
    const bool all_found = std::ranges::all_of(sample_, [&](Index row) {
      return index
          .find(key(own_.rows[row], ColumnOrder::any_order), tolerance(row),
                own_.is_backward() ? match_.greatest_factor : 1)
          .has_value();
    });
    if (!all_found) return std::nullopt;
    return StepCause{Cause::shard_order, Basis::recomputed,
                     why::Reordered{why::Reordered::What::columns}};
  }

  // Whether the ranks have each row with `times` times a vector added.
  [[nodiscard]] bool is_shifted_by(std::span<const double> vector, Index times) const {
    RowKey shift{};
    for (std::size_t i = 0; i < vector.size(); ++i)
      shift[i % kColumnClasses] += static_cast<double>(times) * vector[i];
    std::vector<RowKey> keys;
    keys.reserve(unmatched_.size());
    for (const RowSums* row : unmatched_)
      keys.push_back(minus(key(*row, ColumnOrder::joined_in_order), shift));
    const RowIndex index(std::move(keys));
    return std::ranges::all_of(sample_, [&](Index row) {
      return distance(shift, shift, 0) > 8 * tolerance(row) &&
             index.contains(key(own_.rows[row], ColumnOrder::joined_in_order), tolerance(row), 1);
    });
  }

  // For any module, whatever its class is called. The ranks that add up are one of the groups that
  // communicated, so their number divides that of all ranks.
  [[nodiscard]] std::optional<StepCause> repeated_bias() const {
    if (own_.role != StepValue::Role::output) return std::nullopt;
    const Index all_ranks = matcher_.candidate.rank_count();
    for (const auto& parameter : context_.parameters) {
      if (parameter.reference.count != static_cast<double>(own_.width()) ||
          !is_inside(owner_of(parameter.name), matcher_.reference.module_of(own_)))
        continue;
      const Whole bias =
          context_.wholes(parameter, ShardSummary::Kind::update, context_.step - 1)[0];
      for (Index ranks = 2; bias.held.size() == 1 && ranks <= all_ranks; ++ranks) {
        if (all_ranks % ranks == 0 && is_shifted_by(bias.first().whole, ranks - 1))
          return StepCause{Cause::bias_per_rank, Basis::recomputed, why::RepeatedBias{ranks}};
      }
    }
    return std::nullopt;
  }

  // Where two values add up to this one, as at a residual connection, their rows' sums do too.
  [[nodiscard]] std::optional<StepCause> wrong_sum() const {
    const auto& values = matcher_.reference.values;
    for (const Index a : own_.is_backward() ? std::vector<Index>{} : own_.from.values) {
      for (const Index b : own_.from.values) {
        if (a == b || values[a].shape != own_.shape || values[b].shape != own_.shape) continue;
        const bool adds_up = std::ranges::all_of(sample_, [&](Index row) {
          return distance(minus(key(own_.rows[row]), key(values[a].rows[row])),
                          key(values[b].rows[row])) <= tolerance(row);
        });
        if (!adds_up) continue;
        if (auto finding = wrong_summand(values[a], values[b])) return finding;
      }
    }
    return std::nullopt;
  }

  // Takes the `right` summand off the unmatched rows, and looks at what is left.
  [[nodiscard]] std::optional<StepCause> wrong_summand(const StepValue& right,
                                                       const StepValue& other) const {
    std::vector<RowKey> keys;
    keys.reserve(other.rows.size());
    for (const auto& row : other.rows) keys.push_back(key(row));
    const RowIndex index(keys);
    std::vector<double> factors;
    std::size_t moved = 0;
    for (const Index row : sample_) {
      for (const RowSums* other_row : unmatched_) {
        const RowKey rest = minus(key(*other_row), key(right.rows[row]));
        const double factor = best_factor(keys[row], rest);
        if (distance(keys[row], rest, factor) <= tolerance(row)) {
          factors.push_back(factor);
          break;
        }
        if (index.contains(rest, tolerance(row), 1)) {
          ++moved;
          break;
        }
      }
    }
    const std::string name = tensor_name(matcher_.reference, other);
    if (moved == sample_.size())
      return StepCause{Cause::shard_order, Basis::recomputed,
                       why::Reordered{why::Reordered::What::summand, name}};
    if (factors.size() < sample_.size()) return std::nullopt;
    const auto [least, greatest] = std::ranges::minmax(factors);
    if (greatest - least > kSameWeight * std::max(std::abs(greatest), 1.0)) return std::nullopt;
    if (std::abs(greatest) <= kSameWeight)
      return StepCause{Cause::dropped_terms, Basis::recomputed, why::DroppedSummand{name}};
    return StepCause{Cause::wrong_scale, Basis::recomputed,
                     why::Scaled{why::Scaled::What::summand, greatest, name}};
  }

  const DiagnosisContext& context_;
  const Matcher& matcher_;
  const StepValue& own_;
  const Match& match_;
  std::vector<Index> missing_;
  std::vector<Index> sample_;
  double typical_;
  std::vector<const RowSums*> unmatched_;
};

}  // namespace

std::optional<StepCause> rows_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (!culprit.value || culprit.fault.place.kind == Place::Kind::loss) return std::nullopt;
  return RowTests(context, *culprit.value).cause();
}

}  // namespace shardiff
