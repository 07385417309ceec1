#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardiff/backend/backend.hpp"

// Split-K and epilogues for the backends that compute on the host.
namespace shardiff {

// Slices hold ceil(ceil(k / grain) / split_k) grains each; the last may be short.
[[nodiscard]] std::vector<Range> split_k_slices(Index k, const Schedule& schedule);

// Writes a bare product's [m, n] values, before any rounding to the result's type.
using ProductKernel = std::function<void(const Gemm& gemm, float* out)>;

// Adds the slices' products from first to last, then the bias or addend, and rounds.
// Unless the kernel accumulates in the schedule's type itself, a 16-bit accumulator is rounded
// after every 16 products.
[[nodiscard]] Tensor run_schedule(const Gemm& gemm, const Schedule& schedule,
                                  const ProductKernel& product, bool kernel_accumulates = false);

// The fields that differ from the default, such as "split-k=4,split-grain=8", or "serial".
[[nodiscard]] std::string schedule_text(const Schedule& schedule);
[[nodiscard]] Schedule parse_schedule(const std::string& text);
[[nodiscard]] Algorithm scheduled_algorithm(std::string name, const Schedule& schedule,
                                            const Gemm& gemm);

}  // namespace shardiff
