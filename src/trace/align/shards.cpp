#include "shards.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

void add_sums(EndSums& total, const EndSums& part, double weight) {
  for (std::size_t i = 0; i < kKeyClasses; ++i) total.by_key[i] += weight * part.by_key[i];
  for (std::size_t i = 0; i < kPositionClasses; ++i)
    total.by_position[i] += weight * part.by_position[i];
  total.totals.add(part.totals, weight);
}

Whole summed_up(std::vector<WeightedShard> held) {
  Whole whole{.held = std::move(held)};
  for (const auto& each : whole.held) {
    add_sums(whole.sums, each.sums, each.weight);
    whole.count += each.weight * static_cast<double>(each.piece->count);
  }
  return whole;
}

}  // namespace

double Whole::size() const {
  return std::max(distance(sums.by_key, sums.by_key, 0), std::sqrt(sums.totals.squares));
}

bool Whole::is_absent() const {
  return std::ranges::all_of(held, [](const auto& each) { return each.piece->absent; });
}

double distance(std::span<const double> a, std::span<const double> b, double factor_on_a) {
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += square((factor_on_a * a[i]) - b[i]);
  return std::isnan(squares) ? HUGE_VAL : std::sqrt(squares);
}

double best_factor(std::span<const double> a, std::span<const double> b) {
  const double squares = std::inner_product(a.begin(), a.end(), a.begin(), 0.0);
  return squares > 0 ? std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / squares : 0;
}

bool same_start(const EndSums& a, const EndSums& b) {
  const double tolerance = kStartLimit * std::max(a.totals.magnitudes, b.totals.magnitudes);
  return distance(a.by_key, b.by_key) <= tolerance &&
         std::abs(a.totals.magnitudes - b.totals.magnitudes) <= tolerance &&
         (a.totals.non_finite > 0) == (b.totals.non_finite > 0);
}

bool is_constant(const EndSums& sums) {
  return std::ranges::count_if(sums.by_key, [](double sum) { return sum != 0; }) <= 1;
}

Whole distinct_starts(const ShardList& starts) {
  // The same values give the same sums, but for the order in which threads add them.
  using Print = std::pair<Index, double>;
  std::map<Print, std::vector<std::size_t>> firsts;
  std::vector<WeightedShard> held;
  std::map<Index, double> copies;
  for (const ShardSummary* piece : starts) {
    auto& alike = firsts[{piece->count, piece->sums.totals.bits}];
    const double tolerance = kStartLimit * piece->sums.totals.magnitudes;
    const auto same = std::ranges::find_if(alike, [&](std::size_t other) {
      return distance(held[other].sums.by_position, piece->sums.by_position) <= tolerance;
    });
    const auto replica_class = static_cast<Index>(same == alike.end() ? held.size() : *same);
    if (same == alike.end()) alike.push_back(held.size());
    held.push_back({piece, piece->sums, 1, replica_class});
    ++copies[replica_class];
  }
  for (auto& each : held) each.weight = 1 / copies[each.replica_class];
  return summed_up(std::move(held));
}

Whole with_copies(Whole start, Index copies) {
  for (auto& each : start.held) each.weight = 1 / static_cast<double>(copies);
  return summed_up(std::move(start.held));
}

EndSums times(EndSums sums, double factor) {
  for (double& sum : sums.by_key) sum *= factor;
  for (double& sum : sums.by_position) sum *= factor;
  sums.totals.magnitudes *= std::abs(factor);
  for (const auto member : {&Totals::squares, &Totals::error_squares, &Totals::error_dot})
    sums.totals.*member *= square(factor);
  return sums;
}

Whole times(Whole whole, double factor) {
  for (auto& each : whole.held) each.sums = times(each.sums, factor);
  return summed_up(std::move(whole.held));
}

Whole add_up(const StepGraph& graph, const Whole& start, const ShardList& pieces, bool unclipped) {
  std::map<Index, const WeightedShard*> start_of;
  std::map<Index, double> shares;  // how many distinct shards have each replica_class
  for (const auto& each : start.held) {
    start_of[each.piece->start] = &each;
    shares[each.replica_class] += each.weight;
  }
  std::map<std::vector<Index>, EndSums> partial_sums;
  for (const ShardSummary* piece : pieces) {
    if (!piece->partial.empty()) add_sums(partial_sums[piece->partial], piece->sums, 1);
  }
  std::map<std::tuple<Index, Index, Index>, std::pair<Index, double>> runs;
  std::vector<WeightedShard> held;
  const auto run_of = [&](const ShardSummary* piece) -> auto& {
    const std::tuple run{start_of.at(piece->start)->replica_class, piece->first, piece->count};
    return runs.try_emplace(run, std::ssize(runs), 0).first->second;
  };
  for (const ShardSummary* piece : pieces) ++run_of(piece).second;
  for (const ShardSummary* piece : pieces) {
    const bool is_partial = std::ranges::count(piece->partial, graph.global_ranks[piece->rank]) > 0;
    const EndSums& sums = is_partial ? partial_sums[piece->partial] : piece->sums;
    const auto [replica_class, copies] = run_of(piece);
    held.push_back({piece, times(sums, piece->factor / (unclipped ? piece->clip : 1)),
                    shares[start_of.at(piece->start)->replica_class] / copies, replica_class});
  }
  return summed_up(std::move(held));
}

std::vector<std::vector<const WeightedShard*>> equal_classes(const Whole& whole, double tolerance) {
  std::map<Index, std::vector<std::size_t>> by_replica_class;
  std::vector<std::vector<const WeightedShard*>> classes;
  for (const auto& each : whole.held) {
    auto& alike = by_replica_class[each.replica_class];
    const auto same = std::ranges::find_if(alike, [&](std::size_t number) {
      const EndSums& other = classes[number].front()->sums;
      return distance(other.by_position, each.sums.by_position) <= tolerance &&
             distance(other.by_key, each.sums.by_key) <= tolerance;
    });
    if (same == alike.end()) {
      alike.push_back(classes.size());
      classes.push_back({&each});
    } else {
      classes[*same].push_back(&each);
    }
  }
  return classes;
}

ShardIndex::ShardIndex(const StepGraph& graph) {
  for (const auto& piece : graph.ends) {
    if (piece.kind == ShardSummary::Kind::state) continue;
    for (const auto& name : piece.names) starts_[name].push_back(&piece);
    if (piece.is_start()) continue;
    later_[{piece.start, piece.kind, piece.step}].push_back(&piece);
    if (!piece.absent) kinds_.emplace(piece.kind, piece.step);
  }
}

ShardList ShardIndex::later(const Whole& start, ShardSummary::Kind kind, Index step) const {
  ShardList pieces;
  for (const auto& each : start.held) {
    const auto found = later_.find({each.piece->start, kind, step});
    if (found != later_.end())
      pieces.insert(pieces.end(), found->second.begin(), found->second.end());
  }
  if (std::ranges::any_of(pieces, &ShardSummary::seen_by_optimizer))
    std::erase_if(pieces, [](const ShardSummary* piece) { return !piece->seen_by_optimizer; });
  // A rank that is only sent the new values may have no use for its own gradient.
  const auto is_copied_in = [](const ShardSummary* piece) { return piece->stepped_in.empty(); };
  if (!std::ranges::all_of(pieces, is_copied_in)) std::erase_if(pieces, is_copied_in);
  return pieces;
}

}  // namespace shardiff
