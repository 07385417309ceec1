#include "shardiff/judge/sum_reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/sums.hpp"
#include "sums_of_squares.hpp"

namespace shardiff {
namespace {

constexpr Index kPanelDepth = 256;

// Follows many sums term by term: the range of their partial sums, the error of adding them up
// in fp32 from first to last, and what each rank contributes.
class SumReplay {
 public:
  SumReplay(Index size, const Assumptions& assumptions)
      : assumptions_(assumptions),
        exact_(size),
        squares_(size),
        lowest_(size),
        highest_(size),
        drift_(size),
        rank_start_(size),
        rounded_total_(size),
        gains_(size),
        losses_(size),
        in_fp32_(size),
        across_ranks_(size) {}

  // Adds factor * terms[i] to sum first + i.
  SHARDIFF_VECTORISED void add(Index first, double factor, const double* terms, Index count) {
#pragma GCC ivdep
    for (Index i = 0; i < count; ++i) {
      const Index at = first + i;
      const double term = factor * terms[i];
      const double total = exact_[at] + term;
      exact_[at] = total;
      squares_[at] += term * term;
      lowest_[at] = std::min(lowest_[at], total);
      highest_[at] = std::max(highest_[at], total);
      in_fp32_[at] += static_cast<float>(term);
      drift_[at] = std::max(drift_[at], std::abs(double{in_fp32_[at]} - total));
    }
  }

  void terms_end_at(Index position) {
    const bool rank_ends = std::ranges::binary_search(assumptions_.rank_ends, position);
    if (assumptions_.accumulator_step > 0) step_accumulators(rank_ends);
    if (!rank_ends) return;
    const DType dtype = assumptions_.partial_dtype.value_or(DType::fp32);
    for (std::size_t i = 0; i < exact_.size(); ++i) {
      const double partial = exact_[i] - rank_start_[i];
      rank_start_[i] = exact_[i];
      (partial > 0 ? gains_ : losses_)[i] += std::abs(partial);
      if (!assumptions_.partial_dtype) continue;
      const float rounded = round_to(static_cast<float>(partial), dtype);
      rounded_total_[i] += rounded - partial;
      across_ranks_[i] = round_to(across_ranks_[i] + rounded, dtype);
      drift_[i] = std::max(drift_[i], std::abs(across_ranks_[i] - exact_[i]));
    }
  }

  [[nodiscard]] Terms finish() const {
    Terms terms{.value = exact_, .squares = squares_};
    for (std::size_t i = 0; i < exact_.size(); ++i) {
      terms.value[i] += rounded_total_[i];
      terms.span.push_back(square(highest_[i] - lowest_[i]));
      // A replay that overflowed says nothing about rounding.
      terms.wide.push_back(std::isfinite(drift_[i]) ? square(drift_[i]) : 0);
      if (assumptions_.overflow)
        terms.peak.push_back(std::max({highest_[i] - lowest_[i], gains_[i], losses_[i]}));
    }
    return terms;
  }

 private:
  // What the narrow accumulators have lost so far goes into rounded_total_.
  void step_accumulators(bool rank_ends) {
    if (++terms_since_step_ < assumptions_.accumulator_step && !rank_ends) return;
    terms_since_step_ = 0;
    earlier_loss_.resize(exact_.size());
    for (std::size_t i = 0; i < exact_.size(); ++i) {
      const double held = exact_[i] - rank_start_[i] + rounded_total_[i] - earlier_loss_[i];
      rounded_total_[i] += round_to(static_cast<float>(held), assumptions_.accumulator) - held;
      if (rank_ends) earlier_loss_[i] = rounded_total_[i];
    }
  }

  Index terms_since_step_ = 0;
  std::vector<double> earlier_loss_;  // that of the ranks before this one
  const Assumptions& assumptions_;
  std::vector<double> exact_, squares_, lowest_, highest_, drift_, rank_start_, rounded_total_,
      gains_, losses_;
  std::vector<float> in_fp32_, across_ranks_;
};

// The block [rows, cols] of a factor as it is stored.
std::vector<double> stored_block(const Factor& factor, Range rows, Range cols) {
  return read_region(factor.matrix, factor.transposed ? Region{cols, rows} : Region{rows, cols});
}

bool is_left_out(Index term, const Assumptions& assumptions) {
  return std::ranges::any_of(assumptions.without,
                             [&](Range run) { return term >= run.begin && term < run.end(); });
}

// The left factor's block, with zeros for the terms that are left out.
std::vector<double> left_block(const Factor& a, Range rows, Range panel,
                               const Assumptions& assumptions) {
  auto block = stored_block(a, rows, panel);
  for (Index k = 0; k < panel.size && !assumptions.without.empty(); ++k) {
    if (!is_left_out(panel.begin + k, assumptions)) continue;
    for (Index i = 0; i < rows.size; ++i)
      block[a.transposed ? (k * rows.size) + i : (i * panel.size) + k] = 0;
  }
  return block;
}

SHARDIFF_VECTORISED void add_multiple(double factor, const double* terms, Index count,
                                      double* __restrict sums) {
  for (Index i = 0; i < count; ++i) sums[i] += factor * terms[i];
}

// Calls add(element, factor, terms) for each row of the region and each k, and then end(k + 1).
// Element `element + j` gets the term factor * terms[j].
void for_each_term(const Factor& a, const Factor& b, Index length, const Region& region,
                   const Assumptions& assumptions, const auto& add, const auto& end) {
  const Index rows = region.rows.size;
  const Index cols = region.cols.size;
  std::vector<double> right_row(cols);
  for (Index first = 0; first < length; first += kPanelDepth) {
    const Range panel{first, std::min(kPanelDepth, length - first)};
    const auto left = left_block(a, region.rows, panel, assumptions);
    const auto right = stored_block(b, panel, region.cols);
    for (Index k = 0; k < panel.size; ++k) {
      for (Index j = 0; j < cols; ++j)
        right_row[j] = right[b.transposed ? (j * panel.size) + k : (k * cols) + j];
      for (Index i = 0; i < rows; ++i)
        add(i * cols, left[a.transposed ? (k * rows) + i : (i * panel.size) + k], right_row.data());
      end(first + k + 1);
    }
  }
}

// Keeps a copy of `totals` for each of `ends` that has been reached.
void note_ends(Index reached, const std::vector<Index>& ends, const std::vector<double>& totals,
               RunningSums& sums) {
  while (sums.size() < ends.size() && ends[sums.size()] <= reached) sums.push_back(totals);
}

RunningSums running_products(const Factor& a, const Factor& b, const Region& region,
                             const std::vector<Index>& ends) {
  std::vector<double> totals(region.size());
  RunningSums sums;
  note_ends(0, ends, totals, sums);
  for_each_term(
      a, b, ends.back(), region, {},
      [&](Index element, double factor, const double* terms) {
        add_multiple(factor, terms, region.cols.size, &totals[element]);
      },
      [&](Index reached) { note_ends(reached, ends, totals, sums); });
  return sums;
}

RunningSums running_column_sums(const std::function<Terms(const Region&)>& terms_of, Range cols,
                                const std::vector<Index>& ends) {
  std::vector<double> totals(cols.size);
  RunningSums sums;
  note_ends(0, ends, totals, sums);
  const Index band = ceil_div(kGrain / 4, cols.size);
  for (Index first = 0; first < ends.back(); first += band) {
    const Range rows{first, std::min(band, ends.back() - first)};
    const auto terms = terms_of({rows, cols}).value;
    for (Index i = 0; i < rows.size; ++i) {
      add_multiple(1, &terms[i * cols.size], cols.size, totals.data());
      note_ends(first + i + 1, ends, totals, sums);
    }
  }
  return sums;
}

Terms multiply_tile(const Factor& a, const Factor& b, Index length, const Region& region,
                    const Assumptions& assumptions) {
  Terms terms{.value = std::vector<double>(region.size()),
              .squares = std::vector<double>(region.size())};
  for (Index k = 0; k < length; k += kPanelDepth) {
    const Range panel{k, std::min(kPanelDepth, length - k)};
    auto left = left_block(a, region.rows, panel, assumptions);
    auto right = stored_block(b, panel, region.cols);
    const BlasProduct product{region.rows.size, region.cols.size, panel.size,
                              a.transposed,     b.transposed,     true};
    blas_multiply(product, left.data(), right.data(), terms.value.data());
    add_squared_terms(product, left, right, terms.squares);
  }
  return terms;
}

Terms replay_tile(const Factor& a, const Factor& b, Index length, const Region& region,
                  const Assumptions& assumptions) {
  SumReplay replay(region.size(), assumptions);
  for_each_term(
      a, b, length, region, assumptions,
      [&](Index element, double factor, const double* terms) {
        replay.add(element, factor, terms, region.cols.size);
      },
      [&](Index reached) { replay.terms_end_at(reached); });
  return replay.finish();
}

// Any order of additions, on tensor cores or not, with split-K and casts in the compute type.
// The sum of the terms' magnitudes is at most sqrt(length * squares).
void add_sum_bound(Terms& terms, Index length, const Assumptions& assumptions) {
  constexpr double kOtherRoundings = 68;  // 32 slices and their additions, operands, addend, result
  const auto count = static_cast<double>(length + 1);
  const double roundings =
      (2 * static_cast<double>(assumptions.rank_ends.size())) + kOtherRoundings;
  const double unit = unit_roundoff(assumptions.compute);
  const double growth = std::expm1((4 * kFp32Unit * count) + (roundings * unit));
  const double underflow = (roundings + count) * smallest_normal(assumptions.compute) * unit;
  for (const double squares : terms.squares)
    terms.bound.push_back((growth * std::sqrt(count * squares)) + underflow);
}

bool holds_integers(const Tensor& tensor) {
  std::array<double, 64> values;
  for (Index begin = 0; begin < tensor.size(); begin += std::ssize(values)) {
    const Index count = std::min(std::ssize(values), tensor.size() - begin);
    tensor.read(begin, count, values.data());
    if (std::any_of(values.begin(), values.begin() + count,
                    [](double v) { return v != std::floor(v); }))
      return false;
  }
  return true;
}

SHARDIFF_VECTORISED void add_rows(const std::vector<double>& rows, bool squared, Index cols,
                                  std::vector<double>& total) {
  if (rows.empty()) return;
  total.resize(cols);
  for (Index first = 0; first < std::ssize(rows); first += cols) {
    for (Index j = 0; j < cols; ++j)
      total[j] += squared ? square(rows[first + j]) : rows[first + j];
  }
}

Terms sum_columns(const std::function<Terms(const Region&)>& terms_of, Index length, Range cols,
                  const Assumptions& assumptions) {
  Terms total{.value = std::vector<double>(cols.size), .squares = std::vector<double>(cols.size)};
  SumReplay replay(assumptions.measured ? cols.size : 0, assumptions);
  const Index band = ceil_div(kGrain / 4, cols.size);
  for (Index first = 0; first < length; first += band) {
    const Range rows{first, std::min(band, length - first)};
    Terms terms = terms_of({rows, cols});
    for (Index i = 0; i < rows.size && !assumptions.without.empty(); ++i) {
      if (is_left_out(first + i, assumptions))
        std::fill_n(&terms.value[i * cols.size], cols.size, 0);
    }
    for (const auto field : {&Terms::value, &Terms::wide, &Terms::narrow, &Terms::peak})
      add_rows(terms.*field, false, cols.size, total.*field);
    add_rows(terms.value, true, cols.size, total.squares);
    for (Index i = 0; assumptions.measured && i < rows.size; ++i) {
      replay.add(0, 1, &terms.value[i * cols.size], cols.size);
      replay.terms_end_at(first + i + 1);
    }
  }
  if (!assumptions.measured) return total;
  Terms measured = replay.finish();
  for (const auto field : {&Terms::wide, &Terms::narrow, &Terms::peak})
    add_rows(total.*field, false, cols.size, measured.*field);
  return measured;
}

}  // namespace

Reference product_reference(const Factor& a, const Factor& b, const std::optional<Tensor>& addend,
                            Shape shape, const Assumptions& assumptions) {
  const Index length = a.transposed ? a.matrix.rows() : a.matrix.cols();
  const bool bounded = assumptions.bound && !is_fp8(a.matrix.dtype());
  Reference reference{std::move(shape), [=](const Region& region) {
                        Terms terms = assumptions.measured
                                          ? replay_tile(a, b, length, region, assumptions)
                                          : multiply_tile(a, b, length, region, assumptions);
                        const auto offsets = addend ? read_region(*addend, {{0, 1}, region.cols})
                                                    : std::vector<double>{};
                        if (assumptions.rounded_before_addend)
                          round_all(assumptions.compute, terms.value.data(), region.size());
                        for (Index i = 0; addend && i < region.size(); ++i) {
                          terms.value[i] += offsets[i % region.cols.size];
                          terms.squares[i] += square(offsets[i % region.cols.size]);
                        }
                        if (bounded) add_sum_bound(terms, length, assumptions);
                        return terms;
                      }};
  // A replay's state should stay in cache; a dgemm needs large tiles to repay widening its
  // operands.
  reference.tile_rows = assumptions.measured ? 32 : 512;
  reference.tile_cols = assumptions.measured ? 128 : 512;
  reference.length = length;
  reference.product = true;
  reference.has_addend = addend.has_value();
  reference.running_sums = [=](const Region& region, const std::vector<Index>& ends) {
    return running_products(a, b, region, ends);
  };
  reference.integral =
      holds_integers(a.matrix) && holds_integers(b.matrix) && (!addend || holds_integers(*addend));
  reference.intermediate = "a partial sum";
  return reference;
}

Reference column_sum_reference(const std::function<Terms(const Region&)>& terms, Index length,
                               Index cols, const Assumptions& assumptions) {
  Reference reference{{cols}, [=](const Region& region) {
                        Terms total = sum_columns(terms, length, region.cols, assumptions);
                        if (assumptions.bound && total.narrow.empty())
                          add_sum_bound(total, length, assumptions);
                        return total;
                      }};
  reference.running_sums = [=](const Region& region, const std::vector<Index>& ends) {
    return running_column_sums(terms, region.cols, ends);
  };
  reference.tile_cols = std::max<Index>(512, kGrain / std::max<Index>(length, 4));
  reference.length = length;
  reference.intermediate = "a partial sum";
  return reference;
}

Reference column_sum_reference(const Tensor& matrix, const Assumptions& assumptions) {
  Reference reference =
      column_sum_reference([=](const Region& region) { return Terms{read_region(matrix, region)}; },
                           matrix.rows(), matrix.cols(), assumptions);
  reference.integral = holds_integers(matrix);
  return reference;
}

Reference stacked_sum_reference(const Tensor& stack, Index divisor,
                                const std::vector<double>& weights,
                                const Assumptions& assumptions) {
  const Tensor terms = stack.reshaped({stack.extent(0), stride_of(stack.shape(), 0)});
  const auto weighted = [=](const Region& region) {
    Terms part{read_region(terms, region)};
    for (Index i = 0; i < region.size(); ++i)
      part.value[i] *= weights[region.rows.begin + (i / region.cols.size)];
    return part;
  };
  const Reference sum =
      weights.empty() ? column_sum_reference(terms, assumptions)
                      : column_sum_reference(weighted, terms.rows(), terms.cols(), assumptions);
  Reference reference = scaled(sum, 1 / static_cast<double>(divisor));
  reference.tile = [tile = reference.tile](const Region& region) {
    Terms sums = tile(region);
    // Each term may be divided, and so rounded, before it is added.
    sums.narrow = sums.squares;
    return sums;
  };
  // NCCL's average multiplies by 1 / divisor, itself rounded.
  reference.shared_roundings = std::has_single_bit(static_cast<std::uint64_t>(divisor)) ? 0 : 2;
  return reference;
}

}  // namespace shardiff
