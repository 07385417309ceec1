#include <fmt/format.h>

#include <cmath>

#include "shardiff/diagnose/suspect.hpp"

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

std::optional<Explanation> wrong_scale(const Suspect& suspect) {
  const Score unscaled = suspect.score_of(
      suspect.problem.reference(suspect.role.name, suspect.assumed), suspect.lenient);
  const double fitted = 1 + unscaled.slope;
  if (!std::isfinite(unscaled.rms) || std::abs(fitted) < 1e-9) return std::nullopt;
  const auto test = [&](double factor, const std::string& shown) {
    return explained(suspect.fits_leniently([&](const Assumptions& assumptions) {
      return suspect.whole(
          scaled(suspect.problem.reference(suspect.role.name, assumptions), factor));
    }),
                     {Cause::wrong_scale,
                      fmt::format("it is the right result times {}", shown),
                      {{"factor", factor}}});
  };
  if (const auto usual = counting_factor(fitted, suspect.side.rank_count, 0.05)) {
    if (auto found = test(usual->first, usual->second)) return found;
  }
  // Any factor fits one number, and nearly any fits a few.
  if (unscaled.judged < 8) return std::nullopt;
  const int digits = std::clamp(
      3 - static_cast<int>(std::floor(std::log10(std::min(std::abs(unscaled.slope), 1.0) + 1e-12))),
      3, 10);
  return test(fitted, fmt::format("{:.{}g}", fitted, digits));
}

}  // namespace shardiff
