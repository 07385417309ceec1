// Buffers after a step, moving averages, and other state. None of it has keys, so a whole is
// compared by position, and shards by the sums that ignore their order.
#include <algorithm>
#include <numeric>

#include "../verdict.hpp"
#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using Role = ShardSummary::Role;
using StateName = std::pair<Role, std::string>;

double total_of(const EndSums& sums) {
  return std::accumulate(sums.by_position.begin(), sums.by_position.end(), 0.0);
}

double size_of_state(const ShardSummary& piece) {
  return std::max(distance(piece.sums.by_position, piece.sums.by_position, 0),
                  std::sqrt(piece.sums.totals.squares));
}

struct StateTotal {
  double count = 0;
  double sum = 0;
  Totals totals;

  void add(const ShardSummary& piece, double weight) {
    count += weight * static_cast<double>(piece.count);
    sum += weight * total_of(piece.sums);
    totals.add(piece.sums.totals, weight);
  }
  [[nodiscard]] double gap_to(const StateTotal& other) const {
    return std::max({std::abs(sum - other.sum) / std::sqrt(count),
                     std::abs(totals.magnitudes - other.totals.magnitudes) / std::sqrt(count),
                     std::abs(std::sqrt(totals.squares) - std::sqrt(other.totals.squares))});
  }
};

StateTotal without_copies(const ShardList& pieces, double limit) {
  StateTotal total;
  ShardList distinct;
  for (const ShardSummary* piece : pieces) {
    const auto is_copy = [&](const ShardSummary* other) {
      return other->count == piece->count &&
             distance(other->sums.by_position, piece->sums.by_position) <=
                 limit * size_of_state(*piece);
    };
    if (std::ranges::any_of(distinct, is_copy)) continue;
    distinct.push_back(piece);
    total.add(*piece, 1);
  }
  return total;
}

struct StateGap {
  double gap = HUGE_VAL;
  bool adds_up = false;
  bool replicas_differ = false;
  std::vector<Index> ranks{};
};

StateGap gap_between(const ShardList& own, const ShardList& theirs, double tolerance) {
  const ShardSummary& first = *own.front();
  const double limit = tolerance / std::max(size_of_state(first), tolerance);
  const StateTotal whole = without_copies(own, limit);
  const auto is_whole = [&](const ShardSummary* piece) {
    return static_cast<double>(piece->count) == whole.count && piece->count == first.count;
  };
  if (std::ranges::all_of(theirs, is_whole)) {
    StateGap found{0, true, without_copies(theirs, 2 * limit).count > whole.count};
    for (const ShardSummary* piece : theirs) {
      const bool is_alike =
          (piece->sums.totals.non_finite > 0) == (first.sums.totals.non_finite > 0);
      const double gap =
          is_alike ? distance(first.sums.by_position, piece->sums.by_position) : HUGE_VAL;
      if (gap > tolerance) found.ranks.push_back(piece->rank);
      found.gap = std::max(found.gap, gap);
    }
    return found;
  }
  // Shards with equal values look like copies.
  std::vector options{without_copies(theirs, limit)};
  for (std::size_t copies = 1; copies < theirs.size(); ++copies) {
    if (theirs.size() % copies != 0) continue;
    options.emplace_back();
    for (const ShardSummary* piece : theirs)
      options.back().add(*piece, 1 / static_cast<double>(copies));
  }
  StateGap found;
  for (const StateTotal& option : options) {
    const double gap = whole.gap_to(option);
    if (std::abs(option.count - whole.count) > 0.5 && gap > tolerance) continue;
    found = {std::min(found.gap, gap), true};
  }
  return found;
}

bool is_batch_norm(const StepGraph& graph, const std::string& module) {
  const auto call = std::ranges::find(graph.calls, module, &ModuleCall::module);
  return call != graph.calls.end() && call->settings.contains("training");
}

class StateTest {
 public:
  StateTest(const MatchStatuses& statuses, const std::array<ShardIndex, 2>& pieces,
            const EndJudge& ends, Index step)
      : matcher_(statuses.matcher()),
        pieces_(pieces),
        ends_(ends),
        step_(step),
        factors_(loss_factors(statuses, step)) {
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const ShardSummary& piece : matcher_.side(side).ends) {
        const bool lasts = piece.role == Role::buffer && piece.step < step;
        if (piece.kind != ShardSummary::Kind::state || (piece.step != step && !lasts)) continue;
        const StateName name{piece.role, piece.names.front()};
        states_[side][name][piece.rank].push_back(&piece);
        const bool counts =
            piece.step == step && (side == kReference || piece.role == Role::buffer);
        if (counts && std::ranges::count(names_, name) == 0) names_.push_back(name);
      }
    }
  }

  Ends run(const StepOptions& options, StepJudgement& judgement) {
    std::map<Role, Strings> lacking;
    // Each rank then has running statistics of its own.
    const bool allows_local = is_allowed(options.judge, Cause::local_statistics);
    for (const StateName& name : names_) {
      const auto& [role, of] = name;
      if (!options.is_wanted(owner_of(of))) continue;
      if (role == Role::buffer && allows_local && is_batch_norm(matcher_.candidate, owner_of(of)))
        continue;
      const std::size_t count = role == Role::buffer ? 1 : most_on_a_rank(kReference, name);
      for (std::size_t number = 0; number < count; ++number) {
        if (role == Role::input) {
          test_input_gradient(name, number);
        } else if (!test(name, number) && role != Role::buffer) {
          lacking[role].push_back(shown(name, number));
        }
      }
    }
    if (lacking.contains(Role::average) && test_averages_together()) lacking.erase(Role::average);
    for (const auto& [role, names] : lacking)
      judgement.gaps.emplace_back(gap::UnmatchedOutputs{names});
    return std::move(comparisons_);
  }

 private:
  static std::string shown(const StateName& name, std::size_t number) {
    const auto& [role, of] = name;
    if (role == Role::carried) return "state." + std::to_string(number);
    if (role == Role::input) return "input." + std::to_string(number) + ".grad";
    if (of.empty()) return "averages";
    return role == Role::buffer ? of
                                : of + ".average" + (number > 0 ? std::to_string(number + 1) : "");
  }

  [[nodiscard]] std::size_t most_on_a_rank(std::size_t side, const StateName& name) {
    std::size_t most = 0;
    for (const auto& [rank, own] : states_[side][name]) most = std::max(most, own.size());
    return most;
  }

  // Each rank's. A buffer that has not changed has its first values.
  [[nodiscard]] ShardList held(std::size_t side, const StateName& name, std::size_t number) {
    std::map<Index, const ShardSummary*> by_rank;
    const bool is_buffer = name.first == Role::buffer;
    if (const auto starts = pieces_[side].starts().find(name.second);
        is_buffer && starts != pieces_[side].starts().end()) {
      for (const ShardSummary* piece : starts->second) by_rank[piece->rank] = piece;
    }
    for (const auto& [rank, own] : states_[side][name]) {
      if (number < own.size()) by_rank[rank] = is_buffer ? own.back() : own[number];
    }
    ShardList list;
    for (const auto& [rank, piece] : by_rank) list.push_back(piece);
    return list;
  }

  [[nodiscard]] Noise noise_before(const std::array<ShardList, 2>& pair) const {
    Noise noise = ends_.parameter_noise();
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const ShardSummary* piece : pair[side]) {
        noise.include(matcher_.noise(side).in(*piece));
        for (const Index source : side == kReference ? piece->from.values : std::vector<Index>{})
          noise.include(matcher_.match_of(source).noise);
      }
    }
    return noise;
  }

  // Returns whether the ranks have it. Their code may keep more of its kind than the reference's.
  bool test(const StateName& name, std::size_t number) {
    const ShardList own = held(kReference, name, number);
    std::optional<EndComparison> chosen;
    const std::size_t others = name.first == Role::buffer ? 1 : most_on_a_rank(kCandidate, name);
    for (std::size_t other = 0; other < others && !own.empty(); ++other) {
      const ShardList theirs = held(kCandidate, name, other);
      auto each = theirs.empty() ? std::nullopt : compare(name, number, {own, theirs});
      if (each && (!each->is_wrong() || (!chosen && other >= number))) chosen = std::move(each);
    }
    if (chosen) comparisons_.push_back(*chosen);
    return chosen.has_value();
  }

  // Where one side keeps them in a flat buffer. Each rank's are then taken as one tensor.
  bool test_averages_together() {
    std::array<std::map<Index, ShardSummary>, 2> joined;
    std::array<ShardList, 2> pair;
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const ShardSummary& piece : matcher_.side(side).ends) {
        if (piece.kind != ShardSummary::Kind::state || piece.role != Role::average ||
            piece.step != step_)
          continue;
        ShardSummary& all =
            joined[side]
                .try_emplace(piece.rank, ShardSummary{.rank = piece.rank, .dtype = piece.dtype})
                .first->second;
        all.count += piece.count;
        all.sums.totals.add(piece.sums.totals);
        all.sums.by_position[0] += total_of(piece.sums);
        // The norm is compared too. With its negative, the sums still add up to the total.
        all.sums.by_position[1] = std::sqrt(all.sums.totals.squares);
        all.sums.by_position[2] = -all.sums.by_position[1];
        all.inputs = piece.inputs;
      }
      for (const auto& [rank, all] : joined[side]) pair[side].push_back(&all);
    }
    const auto comparison = pair[1].empty() ? std::nullopt : compare({Role::average, ""}, 0, pair);
    if (comparison) comparisons_.push_back(*comparison);
    return comparison.has_value();
  }

  // The ranks' inputs that are this one, or else those that are its parts.
  [[nodiscard]] ShardList holders_of(const ShardSummary& own, const StateName& name) {
    const auto is_own = [&](double squares) {
      return std::abs(squares - own.input_squares) <= kLargestTwinNoise * own.input_squares;
    };
    ShardList copies;
    for (std::size_t number = 0; number < most_on_a_rank(kCandidate, name); ++number) {
      ShardList parts = held(kCandidate, name, number);
      std::set<double> distinct;
      for (const ShardSummary* piece : parts) {
        if (piece->count == own.count && is_own(piece->input_squares)) copies.push_back(piece);
        distinct.insert(piece->input_squares);
      }
      if (copies.empty() && is_own(std::accumulate(distinct.begin(), distinct.end(), 0.0)))
        return parts;
    }
    return copies;
  }

  // It may have the factor of a rank's loss. Ranks that each used a part of one input have terms of
  // its gradient. Whether the model itself gave them too little was tested at its boundary.
  void test_input_gradient(const StateName& name, std::size_t number) {
    const ShardList own = held(kReference, name, number);
    const ShardList theirs = own.size() == 1 ? holders_of(*own.front(), name) : ShardList{};
    if (theirs.empty() || factors_.empty()) return;
    std::optional<EndComparison> chosen;
    for (const double factor : {factors_.front(), 1.0}) {
      std::vector<ShardSummary> scaled;
      for (const ShardSummary* piece : theirs)
        scaled.emplace_back(*piece).sums = times(piece->sums, 1 / factor);
      ShardList pieces;
      for (const ShardSummary& piece : scaled) pieces.push_back(&piece);
      auto each = compare(name, number, {own, pieces});
      if (each && each->mismatch && each->mismatch->replicas_differ) return;
      if (each && (!chosen || !each->is_wrong())) chosen = std::move(each);
    }
    if (chosen) comparisons_.push_back(*chosen);
  }

  [[nodiscard]] std::optional<EndComparison> compare(const StateName& name, std::size_t number,
                                                     const std::array<ShardList, 2>& pair) const {
    const ShardSummary& first = *pair[0].front();
    const Totals& totals = first.sums.totals;
    const Noise noise = noise_before(pair);
    const double size = std::max(size_of_state(first), size_of_state(*pair[1].front()));
    const double error = std::sqrt(totals.error_squares);
    // An average moves by a small share of its parameter's update.
    const bool is_average = name.first == Role::average;
    const double tolerance =
        is_average
            ? (std::max(kExactAverage, noise.lost ? kEndGrowth * unit_of(first.dtype) : 0) * size) +
                  ends_.drift_of(name.second)
            : std::max({noise.limit(kRowGrowth, 0) * size, noise.lost ? kRowGrowth * error : 0,
                        matcher_.twin_error_beside(error, size)});
    const StateGap found = gap_between(pair[0], pair[1], tolerance);
    if (!found.adds_up) return std::nullopt;
    const double unit = std::max({size, tolerance, std::numeric_limits<double>::min()});
    const bool same_bits = std::abs(without_copies(pair[1], kTwinLimit).totals.bits -
                                    without_copies(pair[0], kTwinLimit).totals.bits) < 0.5;
    EndComparison comparison{{shown(name, number), ResultKind::state, step_ + 1,
                              same_bits ? Verdict::identical : Verdict::rounding, found.gap / unit,
                              tolerance / unit}};
    comparison.limit_on_values = comparison.result.limit;
    comparison.is_zero = size <= tolerance / kLargestStepLimit;
    if (!comparison.is_zero) comparison.result.tested = {tolerance / unit, found.gap / unit};
    for (const std::size_t side : {kReference, kCandidate}) {
      comparison.dtypes[side] = pair[side].front()->dtype;
      comparison.errors[side] = std::sqrt(pair[side].front()->sums.totals.error_squares) / unit;
      for (const ShardSummary* piece : pair[side]) {
        comparison.overflowed[side] += piece->sums.totals.overflowed;
        comparison.nodes[side].insert(comparison.nodes[side].end(), piece->inputs.begin(),
                                      piece->inputs.end());
      }
    }
    if (found.gap <= tolerance) return comparison;
    const Place place =
        name.first == Role::buffer ? in_module(owner_of(name.second)) : Place{Place::Kind::state};
    comparison.mismatch = {
        {place, comparison.result.name, StepPass::update, step_ + 1, found.ranks}};
    comparison.mismatch->fault.difference = comparison.result.difference;
    if (name.first == Role::input) {
      comparison.mismatch->fault.place = {Place::Kind::gradients};
      comparison.mismatch->fault.pass = StepPass::backward;
    }
    comparison.mismatch->replicas_differ = found.replicas_differ;
    comparison.result.verdict = Verdict::defect;
    return comparison;
  }

  const Matcher& matcher_;
  const std::array<ShardIndex, 2>& pieces_;
  const EndJudge& ends_;
  Index step_;
  std::vector<double> factors_;
  std::array<std::map<StateName, std::map<Index, ShardList>>, 2> states_;  // by rank, in order
  std::vector<StateName> names_;
  Ends comparisons_;
};

}  // namespace

Ends compare_states(const MatchStatuses& statuses, const std::array<ShardIndex, 2>& pieces,
                    const EndJudge& ends, Index step, const StepOptions& options,
                    StepJudgement& judgement) {
  if (!statuses.matcher().reference.has_states || !statuses.matcher().candidate.has_states)
    return {};
  return StateTest(statuses, pieces, ends, step).run(options, judgement);
}

}  // namespace shardiff
