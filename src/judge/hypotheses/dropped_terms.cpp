// A sum that lacks a run of its terms. Its errors are as spread out as noise, but they are the
// missing terms, so those can be found.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <span>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// The errors and the running sums of a few elements, each divided by the size of its sum.
class DroppedRunSearch {
 public:
  DroppedRunSearch(const Suspect& suspect, const Region& region)
      : n_(region.size()), errors_(suspect.values_in(region)) {
    const Reference reference = suspect.problem.reference(suspect.role.name, suspect.assumed);
    std::vector<Index> ends(reference.length + 1);
    std::iota(ends.begin(), ends.end(), 0);
    sums_ = reference.running_sums(region, ends);
    const Terms terms = reference.tile(region);
    for (Index i = 0; i < n_; ++i) {
      const double size = terms.sum_size(i);
      const double weight = size > 0 ? 1 / size : 0;
      errors_[i] = (errors_[i] - terms.value[i]) * weight;
      for (auto& sum : sums_) sum[i] *= weight;
    }
  }

  // Rounding errors have nothing to do with the terms, so leaving terms out only adds to them.
  // But terms of one sign are nearly a share of their sum, so they must also do better than a
  // factor.
  [[nodiscard]] bool clearly_mended_without(const std::vector<Range>& runs) const {
    const double* totals = sums_.back().data();
    const double beside_factor =
        misfit({}) - (square(dot(errors_.data(), totals, n_)) / dot(totals, totals, n_));
    return misfit(runs) < kLeftWithoutRun * misfit({}) &&
           (n_ == 1 || misfit(runs) < kLeftBesideFactor * beside_factor);
  }

  // Moves each end in turn to where it fits best, from three starts.
  [[nodiscard]] Range best_run() const {
    const Index length = std::ssize(sums_) - 1;
    std::vector<Range> runs{{0, 0}, {length, 0}, likeliest_run()};
    for (Range& run : runs) {
      for (int round = 0; round < 3; ++round) {
        run = best_of(length - run.begin, [&](Index size) { return Range{run.begin, size}; });
        run = best_of(run.end(), [&](Index size) { return Range{run.end() - size, size}; });
      }
    }
    return std::ranges::min(runs, {}, [&](Range run) { return misfit({&run, 1}); });
  }

 private:
  [[nodiscard]] double misfit(std::span<const Range> runs) const {
    return lane_sum(n_, [&](Index i) {
      double error = errors_[i];
      for (const Range run : runs) error += sums_[run.end()][i] - sums_[run.begin][i];
      return square(error);
    });
  }

  [[nodiscard]] Range best_of(Index longest, const auto& run_of_size) const {
    std::pair<double, Index> best{HUGE_VAL, 0};
    for (Index size = 0; size <= longest; ++size) {
      const Range run = run_of_size(size);
      best = std::min(best, {misfit({&run, 1}), size});
    }
    return run_of_size(best.second);
  }

  // The run in which leaving out each term alone gains the most in all. That is the best run if
  // the terms are uncorrelated.
  [[nodiscard]] Range likeliest_run() const {
    const double whole = misfit({});
    Range best;
    Range open;
    double best_gain = 0;
    double gain = 0;
    for (Index k = 0; k + 1 < std::ssize(sums_); ++k) {
      if (gain <= 0) std::tie(open, gain) = std::pair(Range{k, 0}, 0.0);
      const Range term{k, 1};
      gain += whole - misfit({&term, 1});
      ++open.size;
      if (gain > best_gain) std::tie(best, best_gain) = std::pair(open, gain);
    }
    return best;
  }

  Index n_;
  std::vector<double> errors_;
  RunningSums sums_;
};

// Every shard lacks the runs, or the worst does and each of the others lacks them or is right.
std::optional<Diagnosis> test_runs(const Suspect& suspect, const std::vector<Range>& runs,
                                   std::string which) {
  const auto without = [&](Assumptions assumptions) {
    assumptions.without = runs;
    return suspect.problem.reference(suspect.role.name, assumptions);
  };
  auto score = suspect.fits_leniently(
      [&](const Assumptions& assumptions) { return suspect.whole(without(assumptions)); });
  if (!score && suspect.failed.worst_shard >= 0) {
    Strings ranks;
    for (std::size_t shard = 0; shard < suspect.shards.ranges.size(); ++shard) {
      if (suspect.fits({suspect.part_of_shard(shard, suspect.reference)}, suspect.strict)) continue;
      score = suspect.fits_leniently([&](const Assumptions& assumptions) {
        return Parts{suspect.part_of_shard(shard, without(assumptions))};
      });
      if (!score) return std::nullopt;
      ranks.push_back(std::to_string(suspect.shards.ranks[shard]));
    }
    which += fmt::format(", on rank{} {}", ranks.size() == 1 ? "" : "s", listed(ranks, 4));
  }
  return explained(score, {Cause::dropped_terms,
                           "it matches a sum without " + which,
                           {{"first", static_cast<double>(runs.front().begin)},
                            {"terms", static_cast<double>(runs.front().size)}}});
}

std::optional<Diagnosis> one_run_dropped(const Suspect& suspect, const DroppedRunSearch& search) {
  const Range run = search.best_run();
  const Index length = suspect.reference.length;
  // A result of zeros has no one cause, and whole ranks' shares are a missing reduction.
  const auto& ends = suspect.assumed.rank_ends;
  const auto is_cut = [&](Index at) {
    return at == 0 || at == length || std::ranges::binary_search(ends, at);
  };
  const bool whole_shares = is_cut(run.begin) && is_cut(run.end());
  if (run.size == 0 || run.size == length || !search.clearly_mended_without({run}))
    return std::nullopt;
  if (whole_shares && !suspect.held.replicas_agree()) return std::nullopt;
  std::string which = fmt::format("terms {} to {}", run.begin, run.end() - 1);
  if (run.size == 1) which = fmt::format("term {}", run.begin);
  if (run.end() == length) which = "the last " + counted(run.size, "term");
  auto found = test_runs(suspect, {run}, fmt::format("{} of its {}", which, length));
  if (found && found->finding && whole_shares) {
    found->finding->cause = Cause::missing_reduction;
    found->finding->evidence += ", which are whole ranks' shares";
  }
  return found;
}

std::optional<Diagnosis> tails_dropped(const Suspect& suspect, const DroppedRunSearch& search) {
  const auto& ends = suspect.assumed.rank_ends;
  if (ends.size() < 2 || ends.back() != suspect.reference.length) return std::nullopt;
  // A few terms, a whole tile, or what is left over from whole tiles.
  std::set<Index> counts{1, 2, 3, 4};
  for (Index tile = 8; tile <= 256; tile *= 2) counts.insert({tile, ends.front() % tile});
  for (const Index count : counts) {
    if (count == 0 || count >= ends.front()) continue;
    std::vector<Range> runs;
    for (Index begin = 0; const Index end : ends) {
      const Index size = std::min(count, end - std::exchange(begin, end));
      runs.push_back({end - size, size});
    }
    if (!search.clearly_mended_without(runs)) continue;
    if (auto found = test_runs(suspect, runs,
                               fmt::format("the last {} on each rank", counted(count, "term"))))
      return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Diagnosis> dropped_terms(const Suspect& suspect) {
  constexpr Index kMostNumbers = Index{1} << 24;
  const Index length = suspect.reference.length;
  const Index elements = std::min<Index>(256, kMostNumbers / (length + 1));
  if (!suspect.reference.running_sums || length < 2 || elements < kFewestToSearch ||
      suspect.failed.independent < kFewestToSearch || !std::isfinite(suspect.failed.rms))
    return std::nullopt;
  const Region region = suspect.window(elements);
  if (region.size() < kFewestToSearch) return std::nullopt;
  const DroppedRunSearch search(suspect, region);
  auto found = one_run_dropped(suspect, search);
  return found ? found : tails_dropped(suspect, search);
}

}  // namespace shardiff
