#pragma once

#include <deque>
#include <functional>

#include "rotation.hpp"
#include "shardiff/capture/graph.hpp"
#include "shardiff/numeric/point_tree.hpp"

// What one query of an attention kernel sees, and how that compares with the other side's. A key
// is known by the value that goes with it, which no position changes.
namespace shardiff {

// How the candidate orders the features of a query or a key. A port reorders them with its weights,
// if it rotates neighbours where the reference rotates a feature of each half, or the other way.
enum class FeatureOrder : std::uint8_t { same, neighbours, halves };

struct AttentionOperands {
  explicit AttentionOperands(const AttentionCall& attention,
                             FeatureOrder order = FeatureOrder::same);

  const AttentionCall& call;
  std::vector<float> queries;
  std::vector<float> keys;
  std::vector<float> values;
};

// One head of one token, among the queries or among the keys.
struct HeadSlot {
  const AttentionOperands* in = nullptr;
  Index sequence = 0;
  Index head = 0;
  Index token = 0;

  [[nodiscard]] HeadVector query() const;
  [[nodiscard]] HeadVector key() const;
  [[nodiscard]] HeadVector value() const;
  // Of a query: the head whose keys it reads.
  [[nodiscard]] Index key_head() const;
};

using HeadSlots = std::vector<HeadSlot>;

// The reference's query beside the candidate's.
struct AttendedKeys {
  HeadSlot own;
  HeadSlot theirs;
  Rotation rotation;                                // from the one to the other
  std::vector<std::array<HeadSlot, 2>> agreeing{};  // keys that both see, with the same score
  std::vector<std::array<HeadSlot, 2>> differing{};
  HeadSlots missing{};
  HeadSlots extra{};

  [[nodiscard]] bool sees_the_same() const { return missing.empty() && extra.empty(); }
};

class KeyFinder {
 public:
  using Calls = std::vector<const AttentionCall*>;
  KeyFinder(const Calls& own, const Calls& theirs, double noise, FeatureOrder order);

  [[nodiscard]] const std::deque<AttentionOperands>& own() const { return own_; }
  // Nothing if no rank has that query, in any rotation.
  [[nodiscard]] std::optional<AttendedKeys> keys_of(const HeadSlot& query) const;
  // The first of the reference's keys that has the same value, or that points the same way.
  [[nodiscard]] std::optional<HeadSlot> with_value(
      HeadVector value, const std::function<bool(const HeadSlot&)>& also = [](const HeadSlot&) {
        return true;
      }) const;
  [[nodiscard]] std::optional<HeadSlot> with_key(HeadVector key) const;
  // The first with this key's value and direction, in the sequence and head that one of the
  // reference's queries reads.
  [[nodiscard]] std::optional<HeadSlot> in_line_of(const HeadSlot& query,
                                                   const HeadSlot& key) const;
  [[nodiscard]] bool are_equal(HeadVector a, HeadVector b) const;
  [[nodiscard]] bool have_same_length(HeadVector a, HeadVector b) const;

 private:
  void pair_up(const HeadSlots& seen, AttendedKeys& attended) const;

  std::deque<AttentionOperands> own_;
  std::deque<AttentionOperands> theirs_;
  HeadSlots reference_keys_;
  PointTree by_value_{{}};  // of those keys
  HeadSlots candidate_queries_;
  double noise_;
};

}  // namespace shardiff
