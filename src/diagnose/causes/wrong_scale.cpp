#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<std::pair<double, std::string>> counting_factor(double factor, Index ranks,
                                                              double slack) {
  const auto near = [&](double candidate) { return std::abs((factor / candidate) - 1) <= slack; };
  for (Index count = std::max<Index>(ranks, 2); count > 1; --count) {
    if (ranks % count != 0 && count != 2) continue;
    const auto n = static_cast<double>(count);
    if (near(n)) return std::pair{n, fmt::format("{}", count)};
    if (near(1 / n)) return std::pair{1 / n, fmt::format("1/{}", count)};
    if (near(std::sqrt(n))) return std::pair{std::sqrt(n), fmt::format("sqrt({})", count)};
    if (near(1 / std::sqrt(n)))
      return std::pair{1 / std::sqrt(n), fmt::format("1/sqrt({})", count)};
  }
  return std::nullopt;
}

namespace {

// With `bias`, that is taken to be added after the scaling.
std::optional<Explanation> scaled_result(const Suspect& suspect,
                                         const std::optional<Tensor>& bias) {
  const auto with_factor = [&](double factor, const Assumptions& assumptions) {
    TensorMap operands = suspect.problem.operands;
    if (bias) operands["bias"] = scaled(*bias, static_cast<float>(1 / factor), DType::fp32);
    return scaled((bias ? suspect.problem.with(operands) : suspect.problem)
                      .reference(suspect.role.name, assumptions),
                  factor);
  };
  const Score unscaled = suspect.score_of(with_factor(1, suspect.assumed), suspect.lenient);
  double fitted = 1 + unscaled.slope;
  if (bias) {
    const Region corner = suspect.reference.corner(65536);
    auto bare = suspect.reference.tile(corner).value;
    auto actual = read_region(suspect.held.tensor(), corner);
    const auto offsets = read_region(*bias, {{0, 1}, corner.cols});
    for (Index i = 0; i < corner.size(); ++i) {
      bare[i] -= offsets[i % corner.cols.size];
      actual[i] -= offsets[i % corner.cols.size];
    }
    fitted = dot(bare.data(), actual.data(), corner.size()) /
             dot(bare.data(), bare.data(), corner.size());
  }
  if (!std::isfinite(unscaled.rms) || !(std::abs(fitted) > 1e-9)) return std::nullopt;
  const auto test = [&](double factor, const std::string& shown) {
    return explained(
        suspect.fits_leniently([&](const Assumptions& assumptions) {
          return suspect.whole(with_factor(factor, assumptions));
        }),
        {Cause::wrong_scale,
         fmt::format("it is the right result times {}{}", shown, bias ? ", before the bias" : ""),
         {{"factor", factor}}});
  };
  if (const auto usual = counting_factor(fitted, suspect.side.rank_count, 0.05)) {
    if (auto found = test(usual->first, usual->second)) return found;
  }
  // Any factor fits one number, and nearly any fits a few. Scaling an exact result would also
  // bring back the noise that it does not have.
  const bool exact = suspect.reference.integral || suspect.reference.exact;
  if (unscaled.independent < 8 ||
      (exact && std::abs(fitted - 1) < 2 * unit_roundoff(suspect.strict.result)))
    return std::nullopt;
  const int digits = std::clamp(
      3 - static_cast<int>(std::floor(std::log10(std::min(std::abs(fitted - 1), 1.0) + 1e-12))), 3,
      10);
  return test(fitted, fmt::format("{:.{}g}", fitted, digits));
}

}  // namespace

std::optional<Explanation> wrong_scale(const Suspect& suspect) {
  auto found = scaled_result(suspect, std::nullopt);
  const auto bias = suspect.role.name == "output" ? suspect.problem.find("bias") : std::nullopt;
  return found || !bias ? found : scaled_result(suspect, bias);
}

}  // namespace shardiff
