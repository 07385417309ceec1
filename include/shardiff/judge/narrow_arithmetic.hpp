#pragma once

#include <array>

#include "shardiff/judge/hypotheses.hpp"
#include "shardiff/judge/suspect.hpp"

// What the hypotheses of precision loss share.
namespace shardiff {

// From finest to coarsest.
inline constexpr std::array kNarrowTypes{DType::fp16, DType::bf16, DType::e4m3, DType::e5m2};

[[nodiscard]] inline Finding precision_finding(Cause cause, std::string evidence, DType dtype) {
  return {cause, std::move(evidence), {{"mantissa_bits", format_of(dtype).fraction_bits}}};
}

// The error must also be of about the size that the allowance predicts.
[[nodiscard]] inline std::optional<Score> fits_as_noise(const Suspect& suspect,
                                                        const Reference& reference,
                                                        const Arithmetic& arithmetic,
                                                        double least_rms) {
  auto score = suspect.fits(suspect.whole(reference), arithmetic);
  if (score && (score->dense_rms < least_rms || !looks_like_rounding(suspect, *score)))
    score.reset();
  return score;
}

// Narrow arithmetic scatters a result. It does not mostly scale it.
[[nodiscard]] inline bool is_mostly_scatter(const Score& score) {
  return std::abs(score.slope) <= score.rms * score.relative_noise / 2;
}

}  // namespace shardiff
