#include "rows.hpp"

#include <algorithm>

#include "shardiff/numeric/progress.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

double real_error_of(const StepValue& value) {
  const Totals totals = value.totals();
  return totals.squares > 0 ? std::sqrt(totals.error_squares / totals.squares) : 0;
}

void add_real_error(const RowSums& whole, const Totals& own, double factor, double typical,
                    RealError& error) {
  const double errors = own.error_squares / square(factor);
  error.squares += whole.totals.squares;
  error.errors += errors;
  error.dot += own.error_dot / square(factor);
  error.overflowed += own.overflowed;
  error.bits += own.bits;
  const double size = std::max(std::sqrt(whole.totals.squares), typical);
  if (size > 0) error.worst_row = std::max(error.worst_row, std::sqrt(errors) / size);
}

// As a count of ranks or a loss scale is.
bool is_round(double factor) {
  const double large = std::max(factor, 1 / factor);
  return std::abs(large - std::round(large)) <= kTwinLimit * large;
}

bool has_direction(const StepValue& value) { return value.width() >= kFewestForDirection; }

// Goes through the rows of one value that have not been found yet.
class RowSearch {
 public:
  RowSearch(const StepValue& value, Match& match)
      : value_(value), match_(match), typical_(typical_row(value.rows)) {
    match.factors.assign(value.rows.size(), 0);
    match.holders.assign(value.rows.size(), -1);
    for (Index row = 0; row < std::ssize(value.rows); ++row) {
      // A row of zeros, as a padded token's gradient is, needs no counterpart in the backward pass.
      const bool is_blank =
          size_of(value.rows[row]) <= tolerance(row) && value.rows[row].totals.non_finite == 0;
      if ((!is_blank || !value.is_backward()) && value.is_shared(row)) match.missing.push_back(row);
    }
  }

  void look_in(const Assembly& assembly, std::optional<double> factor) {
    std::erase_if(match_.missing, [&](Index number) {
      const RowSums& row = value_.rows[number];
      const auto hit = assembly.index.find(
          key(number, assembly), factor ? tolerance(number) : free_tolerance(number), factor);
      if (!hit) return false;
      const Totals& other = assembly.rows[hit->row].totals;
      if ((other.non_finite > 0) != (row.totals.non_finite > 0) &&
          assembly.order == ColumnOrder::same_columns)
        return false;
      note(number, *hit, assembly);
      return true;
    });
  }

  // At a head with one logit and behind it, each row of a gradient is a multiple of every other, so
  // a row alone does not show its factor. The rows of one call share theirs, which is tried first.
  void look_for_multiples_in(const Assembly& assembly) {
    for (std::size_t call = 0; call < assembly.blocks.size(); ++call) {
      const auto factor = shared_factor(assembly);
      if (!factor) break;
      match_.shared_factors.push_back(*factor);
      look_in(assembly, factor);
    }
    if (has_direction(value_)) look_in(assembly, std::nullopt);
  }

  [[nodiscard]] double worst_row() const { return worst_row_; }

  void finish() const {
    match_.difference = sizes_ > 0 ? std::sqrt(distances_ / sizes_) : 0;
    const RealError& own = match_.errors[0];
    const double real = own.squares > 0 ? std::sqrt(real_distances_ / own.squares) : 0;
    match_.real_difference = real > kTwinLimit + (kStoredErrorNoise * own.relative()) ? real : 0;
    match_.is_partial = match_.found > 0 && 2 * in_sums_ > match_.found;
  }

 private:
  [[nodiscard]] double tolerance(Index row) const {
    return match_.limit * std::max(size_of(value_.rows[row]), typical_);
  }

  // With a free factor, a row that is smaller than the tolerance would match any other.
  [[nodiscard]] double free_tolerance(Index row) const {
    return std::min(tolerance(row), kLargestStepLimit * size_of(value_.rows[row]));
  }

  [[nodiscard]] RowKey key(Index row, const Assembly& assembly) const {
    return key_of(value_.rows[row], assembly.order, value_.width());
  }

  // Of several factors that fit the first missing row, the one that fits most of the next rows.
  // Among noisy rows, a factor would fit by chance.
  [[nodiscard]] std::optional<double> shared_factor(const Assembly& assembly) const {
    constexpr std::size_t kVoters = 16;
    if (match_.missing.empty() || match_.limit > kLargestTwinNoise) return std::nullopt;
    const Index first = match_.missing.front();
    const auto factors = assembly.index.multiples_of(key(first, assembly), free_tolerance(first));
    if (factors.empty() ||
        (has_direction(value_) &&
         factors.front() - factors.back() <= match_.factor_slack() * std::abs(factors.front())))
      return std::nullopt;
    const auto voters = std::span(match_.missing).first(std::min(kVoters, match_.missing.size()));
    std::optional<double> best;
    // The first row votes for every factor. Among narrow rows, a second may do so by chance.
    Index most_votes = has_direction(value_) ? 1 : 2;
    for (const double factor : factors) {
      const Index votes = std::ranges::count_if(voters, [&](Index row) {
        return assembly.index.contains(key(row, assembly), tolerance(row), factor);
      });
      if (votes <= most_votes) continue;
      best = factor;
      most_votes = votes;
    }
    return best;
  }

  void note(Index number, const RowHit& hit, const Assembly& assembly) {
    const RowSums& row = value_.rows[number];
    match_.factors[number] = hit.factor;
    const auto& holders = assembly.block_of(hit.row).values;
    match_.holders[number] = holders.front();
    if (assembly.is_sum && match_.summands.empty()) match_.summands = holders;
    ++match_.found;
    // A small row's factor is mostly noise.
    if (size_of(row) >= typical_ / 2) {
      match_.least_factor = has_factor_ ? std::min(match_.least_factor, hit.factor) : hit.factor;
      match_.greatest_factor =
          has_factor_ ? std::max(match_.greatest_factor, hit.factor) : hit.factor;
      has_factor_ = true;
    }
    distances_ += square(hit.distance);
    sizes_ += square(size_of(row));
    if (typical_ > 0)
      worst_row_ = std::max(worst_row_, hit.distance / std::max(size_of(row), typical_));
    note_real_difference(row, assembly.rows[hit.row], hit, assembly.order);
    in_sums_ += assembly.is_sum ? 1 : 0;
    add_real_error(row, row.totals, 1, typical_, match_.errors[0]);
    add_real_error(row, assembly.rows[hit.row].totals, hit.factor, typical_, match_.errors[1]);
  }

  // The squares of sums over disjoint columns add up to about the squares of the elements.
  void note_real_difference(const RowSums& own, const RowSums& other, const RowHit& hit,
                            ColumnOrder order) {
    if (order == ColumnOrder::any_order) {
      real_distances_ += square(std::sqrt(own.totals.error_squares) -
                                (std::sqrt(other.totals.error_squares) / std::abs(hit.factor)));
      return;
    }
    for (std::size_t i = 0; i < kColumnClasses; ++i)
      real_distances_ += square(own.by_column[i] + own.errors[i] -
                                ((other.by_column[i] + other.errors[i]) / hit.factor));
  }

  const StepValue& value_;
  Match& match_;
  double typical_;
  double distances_ = 0;
  double real_distances_ = 0;
  double sizes_ = 0;
  double worst_row_ = 0;
  Index in_sums_ = 0;
  bool has_factor_ = false;
};

}  // namespace

double typical_row(std::span<const RowSums> rows) {
  std::vector<double> sizes;
  for (const auto& row : rows) {
    if (size_of(row) > 0) sizes.push_back(size_of(row));
  }
  if (sizes.empty()) return 0;
  const auto middle = sizes.begin() + (std::ssize(sizes) / 2);
  std::ranges::nth_element(sizes, middle);
  return *middle;
}

Matcher::Matcher(const StepGraph& reference_steps, const StepGraph& candidate_steps)
    : reference(reference_steps),
      candidate(candidate_steps),
      groups_(plausible_groups(candidate)),
      coarsest_unit_(coarsest_unit(reference)),
      in_reference_(slots_of(reference)),
      in_candidate_(slots_of(candidate)),
      // A comparison takes in every rank of the candidate, but only its own of the reference.
      noise_{NoiseSources(reference, candidate,
                          [&](const StepValue&) {
                            return reference.rank_count() == 1 || !reference.has_twins;
                          }),
             NoiseSources(candidate, reference,
                          [&](const StepValue& value) {
                            return in_reference_.contains(slot_of(candidate, value));
                          })},
      matches_(reference.values.size()) {
  for (const auto& event : reference.events) {
    if (event.kind == StepEvent::Kind::kink && event.module && !reference.has_twins)
      with_kinks_.insert(*event.module);
  }
}

double Matcher::twin_error_beside(double error, double size) const {
  const bool is_ill_conditioned = has_twins() && error > kIllConditioned * coarsest_unit_ * size;
  return is_ill_conditioned ? twin_error_at_most(error, coarsest_unit_) : 0;
}

Matcher::Slots Matcher::slots_of(const StepGraph& graph) {
  Slots slots;
  for (Index number = 0; const auto& value : graph.values)
    slots[slot_of(graph, value)].push_back(number++);
  return slots;
}

Matcher::Slot Matcher::slot_of(const StepGraph& graph, const StepValue& value) {
  return {value.step, graph.module_of(value), value.role};
}

const std::vector<Index>& Matcher::counterparts(Index value) const {
  static const std::vector<Index> kNone;
  const auto found = in_candidate_.find(slot_of(reference, reference.values[value]));
  return found == in_candidate_.end() ? kNone : found->second;
}

bool Matcher::candidate_ran(const StepValue& value, StepValue::Role role) const {
  return in_candidate_.contains({value.step, reference.module_of(value), role});
}

Assemblies& Matcher::assemblies_for(Index value) const {
  const StepValue& own = reference.values[value];
  return assemblies_
      .try_emplace({slot_of(reference, own), own.width()}, candidate, groups_, counterparts(value),
                   own.width())
      .first->second;
}

const Matcher::CandidateFacts& Matcher::facts_of(Index value) const {
  const auto [entry, is_new] = facts_.try_emplace(slot_of(reference, reference.values[value]));
  CandidateFacts& facts = entry->second;
  if (!is_new) return facts;
  for (const Index other : counterparts(value)) {
    const StepValue& theirs = candidate.values[other];
    if (unit_of(theirs.dtype) >= unit_of(facts.dtype)) facts.dtype = theirs.dtype;
    facts.noise.include(noise_[kCandidate].in(theirs));
    candidate.add_events(theirs.from, facts.from);
  }
  return facts;
}

const StepEvent* Matcher::event_before(Index value, StepEvent::Kind kind, std::size_t which) const {
  return side(which).event_in(
      which == kReference ? reference.values[value].from : facts_of(value).from, kind);
}

const StepEvent* Matcher::event_before(Index value, StepEvent::Kind kind) const {
  const StepEvent* event = event_before(value, kind, kReference);
  return event != nullptr ? event : event_before(value, kind, kCandidate);
}

bool Matcher::follows_collective(Index value, std::size_t which) const {
  return (which == kReference ? reference.values[value].from : facts_of(value).from).has_collective;
}

Noise Matcher::noise_before(Index value, const Noise& parameters) const {
  const StepValue& own = reference.values[value];
  Noise noise = noise_[kReference].in(own);
  noise.include(parameters);
  for (const Index source : own.from.values) noise.include(matches_[source].noise);
  noise.include(facts_of(value).noise);
  return noise;
}

// A rank's loss may be scaled for its share, and every gradient then has that factor.
double Matcher::usual_factor(const StepValue& value) const {
  for (const Index source : value.from.values) {
    const Match& before = matches_[source];
    if (reference.values[source].is_backward() && before.found > 0 && !before.is_uneven())
      return (before.least_factor + before.greatest_factor) / 2;
  }
  return 1;
}

// Where rounding has entered, a ReLU's input near zero may have either sign. The gradient of its
// row is then another.
bool Matcher::may_have_flipped(Index value) const {
  const StepValue& own = reference.values[value];
  const Match& match = matches_[value];
  const double expected = match.limit * static_cast<double>(own.width() * match.found);
  if (!own.is_backward() || !match.noise.lost || match.missing.empty() ||
      static_cast<double>(match.missing.size()) >
          std::min(2 + expected, static_cast<double>(match.found)))
    return false;
  const Index parent = reference.calls[own.call].parent;
  const bool is_result = own.role == StepValue::Role::grad_input || parent < 0;
  return event_before(value, StepEvent::Kind::kink) != nullptr ||
         event_before(value, StepEvent::Kind::flipped) != nullptr ||
         with_kinks_.contains(reference.calls[is_result ? own.call : parent].module);
}

void Matcher::match_value(Index number, const Noise& parameters) {
  const StepValue& value = reference.values[number];
  Match& match = matches_[number];
  match.noise = noise_before(number, parameters);
  const double real_error = real_error_of(value);
  match.limit = std::max(match.noise.limit(kRowGrowth, real_error),
                         std::min(twin_error_beside(real_error, 1), kLargestTwinNoise));
  Assemblies& assemblies = assemblies_for(number);
  match.comparable = assemblies.at(0) != nullptr;
  if (!match.comparable) return;
  match.errors[0].dtype = value.dtype;
  match.errors[1].dtype = facts_of(number).dtype;
  RowSearch search(value, match);
  const auto in_each_assembly = [&](const auto& look) {
    for (std::size_t i = 0; !match.missing.empty() && assemblies.at(i) != nullptr; ++i) {
      if (assemblies.at(i)->is_usable(match.limit)) look(*assemblies.at(i));
    }
  };
  const double usual = value.is_backward() ? usual_factor(value) : 1;
  const auto look_for_usual = [&](const Assembly& assembly) { search.look_in(assembly, usual); };
  in_each_assembly(look_for_usual);
  if (has_direction(value) || value.is_backward())
    in_each_assembly([&](const Assembly& assembly) { search.look_for_multiples_in(assembly); });
  if (may_have_flipped(number)) {
    match.limit = kLargestStepLimit;
    in_each_assembly(look_for_usual);
    if (match.missing.empty()) match.noise.include({search.worst_row() / kEndGrowth});
  }
  search.finish();
  // Twins that agree again have shown that nothing was lost, unless it is in their factors.
  if (match.missing.empty() && match.found > 0 && match.difference <= kTwinLimit && has_twins() &&
      is_round(match.least_factor) && is_round(match.greatest_factor))
    match.noise = {};
  if (2 * match.found > std::ssize(match.missing)) match.noise.include({match.difference});
}

void Matcher::match_step(Index step, const Noise& parameters) {
  std::vector<Index> numbers;
  for (auto place = in_reference_.lower_bound({step, "", {}});
       place != in_reference_.end() && std::get<0>(place->first) == step; ++place)
    numbers.insert(numbers.end(), place->second.begin(), place->second.end());
  std::ranges::sort(numbers);
  const Progress progress;
  for (Index done = 0; const Index number : numbers) {
    progress.update("matching tensor", done++, std::ssize(numbers));
    match_value(number, parameters);
  }
}

}  // namespace shardiff
