#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

double given_epsilon(const Suspect& suspect) {
  return suspect.problem.formula_as<NormFormula>().eps;
}

// Gauss-Newton steps on the first rows of the result.
std::optional<double> fit_epsilon(const Suspect& suspect) {
  if (suspect.role.name == "grad_bias" || suspect.reference.cols() == 0) return std::nullopt;
  const Region region = suspect.reference.corner(std::max<Index>(16384, suspect.reference.cols()));
  TensorMap operands = suspect.problem.operands;
  for (const char* name : {"input", "grad_output"}) {
    if (suspect.reference.row_statistic && operands.contains(name))
      operands[name] = slice(operands[name].as_matrix(), 0, region.rows);
  }
  const Problem first_rows = suspect.problem.with(operands);
  const auto values = [&](double eps) {
    return first_rows.with(&NormFormula::eps, eps)
        .reference(suspect.role.name, suspect.assumed)
        .tile(region)
        .value;
  };
  const auto actual = read_region(suspect.held.tensor(), region);
  double eps = given_epsilon(suspect);
  for (int iteration = 0; iteration < 30; ++iteration) {
    const double step = std::max(eps * 1e-3, 1e-12);
    const auto here = values(eps);
    const auto there = values(eps + step);
    double along = 0;
    double power = 0;
    for (std::size_t i = 0; i < here.size(); ++i) {
      along += (there[i] - here[i]) * (actual[i] - here[i]);
      power += (there[i] - here[i]) * (there[i] - here[i]);
    }
    const double change = step * along / power;
    if (!std::isfinite(change)) return std::nullopt;
    eps = std::max(eps + change, eps / 16);
    if (std::abs(change) < 1e-7 * eps) break;
  }
  return eps;
}

// On rows with no variance a smaller epsilon only raises the noise, until anything would fit.
std::optional<Score> fits_sharply(const Suspect& suspect, const PartsUnder& parts) {
  auto score = suspect.fits_leniently(parts);
  if (score && !(score->relative_noise > 0 && score->relative_noise < kWeakPass)) score.reset();
  return score;
}

std::optional<Diagnosis> test_epsilon(const Suspect& suspect, double eps) {
  return explained(
      fits_sharply(suspect, suspect.whole(suspect.problem.with(&NormFormula::eps, eps))),
      {Cause::wrong_epsilon,
       fmt::format("it fits an epsilon of {:.3g}, not {:g}", eps, given_epsilon(suspect)),
       {{"eps", eps}}});
}

}  // namespace

std::optional<Diagnosis> other_variance(const Suspect& suspect) {
  if (suspect.role.name == "grad_bias") return std::nullopt;
  const auto fits_with = [&](NormFormula::Variance form) {
    return fits_sharply(suspect, suspect.whole(suspect.problem.with(&NormFormula::variance, form)));
  };
  const auto width = static_cast<double>(suspect.problem.operands.at("input").cols());
  if (const auto score = width > 1 ? fits_with(NormFormula::Variance::unbiased) : std::nullopt) {
    return explained(
        score,
        {Cause::wrong_scale,
         fmt::format("the variance is divided by {:g}, not {:g}, as torch.var does by default",
                     width - 1, width),
         {{"factor", std::sqrt(1 - (1 / width))}},
         "Divide the variance by the number of features: x.var(-1, correction=0)."});
  }
  return explained(fits_with(NormFormula::Variance::epsilon_outside),
                   {Cause::wrong_epsilon,
                    "epsilon is added after the square root, not under it",
                    {},
                    "Compute rsqrt(variance + eps), and not 1 / (sqrt(variance) + eps)."});
}

std::optional<Diagnosis> customary_epsilon(const Suspect& suspect) {
  const auto fitted = fit_epsilon(suspect);
  if (!fitted) return std::nullopt;
  // 2^-23 is what torch.nn.RMSNorm uses when it is given none.
  constexpr std::array kCustomary{0.0,  1e-12, 1e-8, 1e-7, 0x1p-23, 1e-6,
                                  1e-5, 1e-4,  1e-3, 1e-2, 1e-1};
  return test_epsilon(suspect, std::ranges::min(kCustomary, {}, [&](double eps) {
                        return std::abs(eps - *fitted);
                      }));
}

std::optional<Diagnosis> fitted_epsilon(const Suspect& suspect) {
  const auto fitted =
      suspect.failed.judged >= kFewestToSearch ? fit_epsilon(suspect) : std::nullopt;
  return fitted ? test_epsilon(suspect, *fitted) : std::nullopt;
}

}  // namespace shardiff
