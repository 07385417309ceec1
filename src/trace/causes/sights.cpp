#include "sights.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// In the first layer, every use of one token has the same query but for its rotation.
constexpr std::size_t kMostEqualQueries = 64;

HeadVector vector_at(const HeadSlot& slot, const Tensor& like, const std::vector<float>& all) {
  const Index row = (((slot.sequence * like.extent(1)) + slot.head) * like.extent(2)) + slot.token;
  return std::span(all).subspan(row * like.cols(), like.cols());
}

void add_slots(const AttentionOperands& in, const Tensor& like, HeadSlots& slots) {
  for (Index row = 0; row < like.rows(); ++row) {
    const Index line = row / like.extent(2);
    slots.push_back({&in, line / like.extent(1), line % like.extent(1), row % like.extent(2)});
  }
}

double first_feature(const HeadSlot& slot) {
  const double first = slot.value().front();
  return std::isfinite(first) ? first : 0;
}

// Of slots that are sorted by their values' first feature, those that may have this value.
template <class Slots>
auto near_value(Slots& sorted, HeadVector value, double noise) {
  const double reach = noise * length_of(value);
  const auto first = std::ranges::lower_bound(sorted, value.front() - reach, {}, first_feature);
  return std::ranges::subrange(
      first,
      std::ranges::upper_bound(first, sorted.end(), value.front() + reach, {}, first_feature));
}

// Ring attention gives the same queries to one kernel after another, each with a part of the keys.
HeadSlots seen_by(const HeadSlot& query, const std::deque<AttentionOperands>& side) {
  const AttentionCall& own = query.in->call;
  HeadSlots seen;
  for (const auto& operands : side) {
    const AttentionCall& call = operands.call;
    HeadSlot same = query;
    same.in = &operands;
    if (call.call != own.call || call.first_sequence != own.first_sequence ||
        call.queries.shape() != own.queries.shape() ||
        (&call != &own && !std::ranges::equal(same.query(), query.query())))
      continue;
    for (const Index key : call.visible_to(same.sequence, same.head, same.token))
      seen.push_back({&operands, same.sequence, same.key_head(), key});
  }
  return seen;
}

}  // namespace

AttentionOperands::AttentionOperands(const AttentionCall& attention)
    : call(attention),
      queries(call.queries.floats()),
      keys(call.keys.floats()),
      values(call.values.floats()) {}

HeadVector HeadSlot::query() const { return vector_at(*this, in->call.queries, in->queries); }
HeadVector HeadSlot::key() const { return vector_at(*this, in->call.keys, in->keys); }
HeadVector HeadSlot::value() const { return vector_at(*this, in->call.values, in->values); }
Index HeadSlot::key_head() const {
  return head / (in->call.queries.extent(1) / in->call.keys.extent(1));
}

SightFinder::SightFinder(const Calls& own, const Calls& theirs, double noise) : noise_(noise) {
  for (const auto* call : own) add_slots(own_.emplace_back(*call), call->keys, own_keys_);
  for (const auto* call : theirs)
    add_slots(theirs_.emplace_back(*call), call->queries, their_queries_);
  std::ranges::stable_sort(own_keys_, {}, first_feature);
}

bool SightFinder::are_equal(HeadVector a, HeadVector b) const {
  if (a.size() != b.size()) return false;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += square(a[i] - b[i]);
  return std::sqrt(squares) <= noise_ * length_of(a);
}

HeadSlots SightFinder::with_value(HeadVector value) const {
  HeadSlots found;
  for (const HeadSlot& slot : near_value(own_keys_, value, noise_)) {
    if (are_equal(slot.value(), value)) found.push_back(slot);
  }
  return found;
}

HeadSlots SightFinder::with_key(HeadVector key) const {
  HeadSlots found;
  for (const HeadSlot& slot : own_keys_) {
    const auto rotation = rotation_between(slot.key(), key, noise_);
    if (rotation && rotation->is_none) found.push_back(slot);
  }
  return found;
}

// Moves the missing keys that are among those `seen`, and keeps the rest of these as extra ones.
void SightFinder::pair_up(HeadSlots seen, Sights& sights) const {
  std::ranges::stable_sort(seen, {}, first_feature);
  std::vector<bool> is_taken(seen.size());
  for (const bool same_score : {true, false}) {
    std::erase_if(sights.missing, [&](const HeadSlot& own) {
      const double score = cosine_of(sights.own.query(), own.key());
      for (const HeadSlot& other : near_value(seen, own.value(), noise_)) {
        const auto position = &other - seen.data();
        if (is_taken[position] || !are_equal(own.value(), other.value()) ||
            (same_score &&
             std::abs(cosine_of(sights.theirs.query(), other.key()) - score) > noise_))
          continue;
        is_taken[position] = true;
        (same_score ? sights.agreeing : sights.differing).push_back({own, other});
        return true;
      }
      return false;
    });
  }
  for (std::size_t i = 0; i < seen.size(); ++i) {
    if (!is_taken[i]) sights.extra.push_back(seen[i]);
  }
}

std::optional<Sights> SightFinder::sights_of(const HeadSlot& query) const {
  std::vector<Sights> options;
  for (const HeadSlot& other : their_queries_) {
    if (const auto rotation = rotation_between(query.query(), other.query(), noise_))
      options.push_back({query, other, *rotation});
  }
  if (options.empty()) return std::nullopt;
  std::ranges::stable_sort(options, {}, [](const Sights& each) {
    return std::pair(!each.rotation.is_none, each.rotation.misfit);
  });
  options.erase(options.begin() + std::min<Index>(std::ssize(options), kMostEqualQueries),
                options.end());
  const HeadSlots wanted = seen_by(query, own_);
  for (Sights& option : options) {
    option.missing = wanted;
    pair_up(seen_by(option.theirs, theirs_), option);
  }
  Sights best = *std::ranges::max_element(options, {}, [&](const Sights& each) {
    const auto shared = static_cast<double>(wanted.size() - each.missing.size());
    return std::tuple(
        each.sees_the_same() && each.differing.empty(), each.rotation.is_none && shared > 0,
        shared / static_cast<double>(wanted.size() + each.extra.size() + 1), each.rotation.is_none);
  });
  // The other keys may be on other ranks, or in kernels that get a part of the queries.
  for (const Sights& option : options) {
    if (best.missing.empty() || option.theirs.in == best.theirs.in ||
        !are_equal(best.theirs.query(), option.theirs.query()))
      continue;
    Sights joined = best;
    pair_up(seen_by(option.theirs, theirs_), joined);
    if (joined.extra.size() == best.extra.size()) best = std::move(joined);
  }
  return best;
}

}  // namespace shardiff
