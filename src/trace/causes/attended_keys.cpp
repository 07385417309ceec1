#include "attended_keys.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>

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

double score_of(const HeadSlot& query, const HeadSlot& key) {
  return cosine_of(query.query(), key.key());
}

// Equal vectors are near each other in their first features. `last` is a score or a direction.
PointTree::Point point_of(HeadVector vector, double last = 0) {
  PointTree::Point point{};
  std::ranges::copy(vector.first(std::min(vector.size(), point.size() - 1)), point.begin());
  point.back() = last;
  return point;
}

PointTree::Point reach_of(double each, double last = HUGE_VAL) {
  PointTree::Point reach;
  reach.fill(each);
  reach.back() = last;
  return reach;
}

PointTree tree_of(const HeadSlots& slots, const auto& point) {
  std::vector<PointTree::Point> points(slots.size());
  std::ranges::transform(slots, points.begin(), point);
  return PointTree(std::move(points));
}

// A key's direction, by one number.
double key_direction(const HeadSlot& slot) {
  const HeadVector key = slot.key();
  return key.front() / length_of(key);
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

std::vector<float> in_reference_order(const Tensor& tensor, FeatureOrder order) {
  std::vector<float> own = tensor.floats();
  const Index size = tensor.cols();
  if (order == FeatureOrder::same || size % 2 != 0) return own;
  std::vector<float> moved(own.size());
  for (Index i = 0; i < std::ssize(own); ++i) {
    const Index feature = i % size;
    const Index other = i - feature + (feature / 2) + (feature % 2 * (size / 2));
    (order == FeatureOrder::neighbours ? moved[other] : moved[i]) =
        own[order == FeatureOrder::neighbours ? i : other];
  }
  return moved;
}

}  // namespace

AttentionOperands::AttentionOperands(const AttentionCall& attention, FeatureOrder order)
    : call(attention),
      queries(in_reference_order(call.queries, order)),
      keys(in_reference_order(call.keys, order)),
      values(call.values.floats()) {}

HeadVector HeadSlot::query() const { return vector_at(*this, in->call.queries, in->queries); }
HeadVector HeadSlot::key() const { return vector_at(*this, in->call.keys, in->keys); }
HeadVector HeadSlot::value() const { return vector_at(*this, in->call.values, in->values); }
Index HeadSlot::key_head() const {
  return head / (in->call.queries.extent(1) / in->call.keys.extent(1));
}

KeyFinder::KeyFinder(const Calls& own, const Calls& theirs, double noise, FeatureOrder order)
    : noise_(noise) {
  for (const auto* call : own) add_slots(own_.emplace_back(*call), call->keys, reference_keys_);
  for (const auto* call : theirs)
    add_slots(theirs_.emplace_back(*call, order), call->queries, candidate_queries_);
  by_value_ = tree_of(reference_keys_, [](const HeadSlot& slot) {
    return point_of(slot.value(), key_direction(slot));
  });
}

bool KeyFinder::are_equal(HeadVector a, HeadVector b) const {
  if (a.size() != b.size()) return false;
  double squares = 0;
  for (std::size_t i = 0; i < a.size(); ++i) squares += square(a[i] - b[i]);
  return std::sqrt(squares) <= noise_ * length_of(a);
}

bool KeyFinder::have_same_length(HeadVector a, HeadVector b) const {
  return a.size() == b.size() && std::abs(length_of(a) - length_of(b)) <= noise_ * length_of(a);
}

std::optional<HeadSlot> KeyFinder::with_value(
    HeadVector value, const std::function<bool(const HeadSlot&)>& also) const {
  const auto found =
      by_value_.first(point_of(value), reach_of(noise_ * length_of(value)), [&](Index item) {
        return are_equal(value, reference_keys_[item].value()) && also(reference_keys_[item]);
      });
  return found ? std::optional(reference_keys_[*found]) : std::nullopt;
}

// Unit vectors whose cosine is over 1 - noise are less than sqrt(2 noise) apart.
std::optional<HeadSlot> KeyFinder::in_line_of(const HeadSlot& query, const HeadSlot& key) const {
  const HeadVector value = key.value();
  const auto found =
      by_value_.first(point_of(value, key_direction(key)),
                      reach_of(noise_ * length_of(value), std::sqrt(2 * noise_)), [&](Index item) {
                        const HeadSlot& own = reference_keys_[item];
                        return own.in == query.in && own.sequence == query.sequence &&
                               own.head == query.key_head() && are_equal(value, own.value()) &&
                               cosine_of(own.key(), key.key()) > 1 - noise_;
                      });
  return found ? std::optional(reference_keys_[*found]) : std::nullopt;
}

std::optional<HeadSlot> KeyFinder::with_key(HeadVector key) const {
  for (const HeadSlot& slot : reference_keys_) {
    const auto rotation = rotation_between(slot.key(), key, noise_);
    if (rotation && rotation->is_none) return slot;
  }
  return std::nullopt;
}

// Moves the missing keys that are among those `seen`, and keeps the rest of these as extra ones.
void KeyFinder::pair_up(const HeadSlots& seen, AttendedKeys& attended) const {
  PointTree tree = tree_of(seen, [&](const HeadSlot& key) {
    return point_of(key.value(), score_of(attended.theirs, key));
  });
  const auto partner_of = [&](const HeadSlot& own, bool same_score) {
    const HeadVector value = own.value();
    return tree.first(point_of(value, score_of(attended.own, own)),
                      reach_of(noise_ * length_of(value), same_score ? noise_ : HUGE_VAL),
                      [&](Index item) { return are_equal(value, seen[item].value()); });
  };
  // A value that is not there is looked for once, however often its token is repeated.
  std::unordered_set<std::string_view> absent;
  for (const bool same_score : {true, false}) {
    std::erase_if(attended.missing, [&](const HeadSlot& own) {
      const std::string_view bits(reinterpret_cast<const char*>(own.value().data()),
                                  own.value().size_bytes());
      if (absent.contains(bits)) return false;
      const auto found = partner_of(own, same_score);
      if (!found && (!same_score || !partner_of(own, false))) absent.insert(bits);
      if (!found) return false;
      tree.take(*found);
      (same_score ? attended.agreeing : attended.differing).push_back({own, seen[*found]});
      return true;
    });
  }
  for (Index item = 0; item < std::ssize(seen); ++item) {
    if (tree.has(item)) attended.extra.push_back(seen[item]);
  }
}

std::optional<AttendedKeys> KeyFinder::keys_of(const HeadSlot& query) const {
  std::vector<AttendedKeys> options;
  for (const HeadSlot& other : candidate_queries_) {
    if (const auto rotation = rotation_between(query.query(), other.query(), noise_))
      options.push_back({query, other, *rotation});
  }
  // A rotation of other pairs of features keeps only the length.
  for (const HeadSlot& other :
       options.empty() ? std::span(candidate_queries_) : std::span<const HeadSlot>{}) {
    if (have_same_length(query.query(), other.query()))
      options.push_back({query, other, {.has_other_pairs = true}});
  }
  if (options.empty()) return std::nullopt;
  std::ranges::stable_sort(options, {}, [&](const AttendedKeys& each) {
    return std::tuple(!each.rotation.is_none, each.rotation.misfit,
                      std::abs(each.theirs.token - query.token));
  });
  options.erase(options.begin() + std::min<Index>(std::ssize(options), kMostEqualQueries),
                options.end());
  const HeadSlots wanted = seen_by(query, own_);
  const auto merit = [&](const AttendedKeys& option, std::size_t shared, std::size_t seen,
                         bool agree) {
    return std::tuple(
        agree && shared == wanted.size() && shared == seen, option.rotation.is_none && shared > 0,
        static_cast<double>(shared) / static_cast<double>(wanted.size() + seen - shared + 1),
        option.rotation.is_none);
  };
  AttendedKeys best = options.front();
  std::tuple most{false, false, -1.0, false};
  for (AttendedKeys option : options) {
    const HeadSlots seen = seen_by(option.theirs, theirs_);
    if (merit(option, std::min(wanted.size(), seen.size()), seen.size(), true) <= most) continue;
    option.missing = wanted;
    pair_up(seen, option);
    const auto own =
        merit(option, wanted.size() - option.missing.size(), seen.size(), option.differing.empty());
    if (own <= most) continue;
    most = own;
    best = std::move(option);
  }
  // The other keys may be on other ranks, or in kernels that get a part of the queries.
  for (const AttendedKeys& option : options) {
    if (best.missing.empty() || option.theirs.in == best.theirs.in ||
        !are_equal(best.theirs.query(), option.theirs.query()))
      continue;
    AttendedKeys joined = best;
    pair_up(seen_by(option.theirs, theirs_), joined);
    if (joined.extra.size() == best.extra.size()) best = std::move(joined);
  }
  return best;
}

}  // namespace shardiff
