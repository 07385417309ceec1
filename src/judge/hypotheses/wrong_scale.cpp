#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<std::pair<double, std::string>> counting_factor(double factor, Index ranks,
                                                              double slack) {
  const auto near = [&](double candidate) { return std::abs((factor / candidate) - 1) <= slack; };
  std::set<Index, std::greater<>> counts{2};
  for (const MeshAxis& group : possible_groups(ranks))
    counts.insert(std::max<Index>(group.size, 2));
  // Whole numbers first, so that 2 is not called sqrt(4).
  for (const bool root : {false, true}) {
    for (const Index count : counts) {
      const double n = root ? std::sqrt(static_cast<double>(count)) : static_cast<double>(count);
      const std::string text = root ? fmt::format("sqrt({})", count) : std::to_string(count);
      if (near(n)) return std::pair{n, text};
      if (near(1 / n)) return std::pair{1 / n, "1/" + text};
    }
  }
  return std::nullopt;
}

std::string factor_text(double factor) {
  const double distance = std::min(std::abs(factor - 1), 1.0) + 1e-12;
  return fmt::format("{:.{}g}", factor,
                     std::clamp(3 - static_cast<int>(std::floor(std::log10(distance))), 3, 10));
}

namespace {

// With `addend`, that is taken to be added after the scaling.
std::optional<Diagnosis> scaled_result(const Suspect& suspect,
                                       const std::optional<Tensor>& addend) {
  const auto with_factor = [&](double factor, const Assumptions& assumptions) {
    if (!addend) return scaled(suspect.problem.reference(suspect.role.name, assumptions), factor);
    const Problem undone =
        suspect.with_addend(scaled(*addend, static_cast<float>(1 / factor), DType::fp32));
    return scaled(undone.reference(suspect.role.name, assumptions), factor);
  };
  const Score unscaled = suspect.score_of(with_factor(1, suspect.assumed), suspect.lenient);
  double fitted = 1 + unscaled.slope;
  if (addend) {
    const Region corner = suspect.reference.corner(65536);
    auto bare = suspect.reference.tile(corner).value;
    auto actual = read_region(suspect.held.tensor(), corner);
    const auto offsets = read_region(*addend, {{0, 1}, corner.cols});
    for (Index i = 0; i < corner.size(); ++i) {
      bare[i] -= offsets[i % corner.cols.size];
      actual[i] -= offsets[i % corner.cols.size];
    }
    fitted = dot(bare.data(), actual.data(), corner.size()) /
             dot(bare.data(), bare.data(), corner.size());
  }
  if (!std::isfinite(unscaled.rms) || !(std::abs(fitted) > kZeroFactor)) return std::nullopt;
  const auto test = [&](double factor, const std::string& shown) {
    return explained(suspect.fits_leniently([&](const Assumptions& assumptions) {
      return suspect.whole(with_factor(factor, assumptions));
    }),
                     {Cause::wrong_scale,
                      fmt::format("it is the right result times {}{}", shown,
                                  addend ? ", before the " + suspect.addend_name() : ""),
                      {{"factor", factor}}});
  };
  if (const auto usual = counting_factor(fitted, suspect.side.rank_count, kCountSlack)) {
    if (auto found = test(usual->first, usual->second)) return found;
  }
  // Any factor fits one number, and nearly any fits a few. Scaling an exact result would also
  // bring back the noise that it does not have.
  const bool exact = suspect.reference.integral || suspect.reference.exact;
  if (unscaled.independent < kFewestToFit ||
      (exact && std::abs(fitted - 1) < 2 * unit_roundoff(suspect.strict.result)))
    return std::nullopt;
  return test(fitted, factor_text(fitted));
}

}  // namespace

std::optional<Diagnosis> wrong_scale(const Suspect& suspect) {
  auto found = scaled_result(suspect, std::nullopt);
  const auto addend = suspect.addend();
  return found || !addend ? found : scaled_result(suspect, addend);
}

std::optional<Diagnosis> scaled_shards(const Suspect& suspect) {
  if (suspect.failed.worst_shard < 0 || !suspect.held.replicas_agree()) return std::nullopt;
  const Reference reference = suspect.problem.reference(suspect.role.name, suspect.assumed);
  const auto slopes = suspect.score_of(reference, suspect.lenient).shard_slopes;
  std::optional<Score> worst;
  Strings accounts;
  Finding finding{Cause::wrong_scale, ""};
  for (std::size_t shard = 0; shard < slopes.size(); ++shard) {
    const auto with_factor = [&](double factor) {
      return [&, factor](const Assumptions& assumptions) {
        return Parts{suspect.part_of_shard(
            shard, scaled(suspect.problem.reference(suspect.role.name, assumptions), factor))};
      };
    };
    const bool is_worst = std::cmp_equal(shard, suspect.failed.worst_shard);
    if (!is_worst && suspect.fits_leniently(with_factor(1))) continue;
    const auto usual =
        counting_factor(1 + slopes[shard], suspect.side.rank_count, kCountSlackOfShard);
    const double factor = usual ? usual->first : 1 + slopes[shard];
    const auto score =
        std::abs(factor) > kZeroFactor ? suspect.fits_leniently(with_factor(factor)) : std::nullopt;
    // Nearly any factor fits a few numbers.
    if (!score || score->independent < kFewestToFit) return std::nullopt;
    const Index rank = suspect.shards.ranks[shard];
    accounts.push_back(
        fmt::format("{} on rank {}", usual ? usual->second : factor_text(factor), rank));
    if (!is_worst) continue;
    worst = score;
    finding.fit = {{"factor", factor}, {"rank", static_cast<double>(rank)}};
  }
  finding.evidence = "it is the right result times " + listed(accounts, 4);
  return explained(worst, finding);
}

}  // namespace shardiff
