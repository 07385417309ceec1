#include "names.hpp"

#include <utility>

#include "shards.hpp"

namespace shardiff {
namespace {

// How one rank's names become the reference's.
class Renumbering {
 public:
  // Two names that differ at most in their numbers belong to the same weights.
  void learn(const std::string& own, const std::string& original) {
    const Strings from = split(own, '.');
    const Strings to = split(original, '.');
    std::string list;
    for (std::size_t i = 0; i < from.size() && i < to.size(); list += from[i++] + '.') {
      const auto number = to_integer(from[i]);
      const auto other = to_integer(to[i]);
      if (number && other) offsets_[list].insert(*other - *number);
      if (from[i] != to[i]) parts_[list + from[i]] = to[i];
    }
  }

  // Gains and activations have no weights to be known by, so they move with their neighbours.
  void apply(std::string& name) const {
    Strings parts = split(name, '.');
    std::string list;
    bool has_changed = false;
    for (std::string& part : parts) {
      const std::string own = part;
      const auto offsets = offsets_.find(list);
      const auto number = to_integer(own);
      if (const auto known = parts_.find(list + own); known != parts_.end()) {
        part = known->second;
      } else if (number && offsets != offsets_.end() && offsets->second.size() == 1 &&
                 *offsets->second.begin() != 0) {
        part = std::to_string(*number + *offsets->second.begin());
      }
      has_changed = has_changed || part != own;
      list += own + '.';
    }
    if (has_changed) name = joined(parts, ".");
  }

  void apply(OptimizerStep& update) const {
    const auto renamed = [&](std::string name) {
      apply(name);
      return name;
    };
    for (auto& group : update.groups) {
      for (const auto& name : std::exchange(group.parameters, {}))
        group.parameters.insert(renamed(name));
    }
    for (const auto& [name, state] : std::exchange(update.states, {}))
      update.states[renamed(name)] = state;
  }

 private:
  std::map<std::string, std::string> parts_;        // by the name up to that part
  std::map<std::string, std::set<Index>> offsets_;  // by the name of the list
};

}  // namespace

void renumber_modules(const StepGraph& reference, StepGraph& candidate) {
  std::set<std::string> held;
  for (const auto& piece : candidate.ends) held.insert(piece.names.begin(), piece.names.end());
  bool lacks_names = false;
  std::multimap<std::pair<std::string, double>, const ShardSummary*> by_content;
  for (const auto& piece : reference.ends) {
    if (piece.kind != ShardSummary::Kind::parameter) continue;
    lacks_names = lacks_names || !held.contains(piece.names.front());
    if (!is_constant(piece.sums))
      by_content.emplace(std::pair(without_numbers(piece.names.front()), piece.sums.totals.bits),
                         &piece);
  }
  if (!lacks_names) return;
  std::vector<Renumbering> ranks(candidate.rank_count());
  for (const auto& piece : candidate.ends) {
    if (piece.kind != ShardSummary::Kind::parameter) continue;
    const std::pair key(without_numbers(piece.names.front()), piece.sums.totals.bits);
    if (by_content.count(key) != 1) continue;
    const ShardSummary& original = *by_content.find(key)->second;
    if (same_start(original.sums, piece.sums))
      ranks[piece.rank].learn(piece.names.front(), original.names.front());
  }
  for (auto& call : candidate.calls) ranks[call.rank].apply(call.module);
  for (auto& unread : candidate.unread) ranks[unread.rank].apply(unread.name);
  for (auto& term : candidate.terms) ranks[term.rank].apply(term.name);
  for (auto& update : candidate.optimizer_steps) ranks[update.rank].apply(update);
  for (auto& event : candidate.events) {
    if (event.module) ranks[event.rank].apply(*event.module);
  }
  for (auto& piece : candidate.ends) {
    for (auto& name : piece.names) ranks[piece.rank].apply(name);
  }
}

}  // namespace shardiff
