#include "weights.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "shardiff/judge/slice_order.hpp"

namespace shardiff {
namespace {

using How = PairedWeights::How;
constexpr std::size_t kRunsShown = 6;

// The name without that ending, if it has it.
std::optional<std::string> stem_of(const std::string& name, std::string_view ending) {
  return name.ends_with(ending) ? std::optional(name.substr(0, name.size() - ending.size()))
                                : std::nullopt;
}

// A gain may be stored less 1, as Gemma's is. If one side's is, gives how much that has rounded it.
std::optional<double> rounding_of_offset(const ShardSummary& own, const ShardSummary& theirs) {
  if (own.whole.empty() || own.whole.size() != theirs.whole.size()) return std::nullopt;
  const double offset = std::round(theirs.whole.front() - own.whole.front());
  const double unit = std::max(unit_of(own.dtype), unit_of(theirs.dtype));
  double most = 0;
  for (std::size_t i = 0; i < own.whole.size(); ++i)
    most = std::max(
        most, std::abs(theirs.whole[i] - own.whole[i] - offset) / (1 + std::abs(own.whole[i])));
  return std::abs(offset) == 1 && most <= unit ? std::optional(most) : std::nullopt;
}

// One row or column of a weight of the reference.
struct WeightLine {
  std::uint64_t hash;
  Index weight;
  std::size_t axis;
  Index number;
  auto operator<=>(const WeightLine&) const = default;
};

// Lines with equal hashes, as those of layers that were cloned, are taken in turn by each rank.
class LineFinder {
 public:
  void add(Index weight, const LineHashes& lines) {
    for (const std::size_t axis : {0U, 1U}) {
      for (Index number = 0; const std::uint64_t hash : lines.along[axis]) {
        if (hash != 0) lines_.push_back({hash, weight, axis, number});
        ++number;
      }
    }
  }
  void finish() { std::ranges::sort(lines_); }

  struct Found {
    std::vector<const WeightLine*> lines{};
    Index wanted = 0;  // those that are not zero
    bool is_in_doubt = false;
  };
  [[nodiscard]] Found find(Index rank, const std::vector<std::uint64_t>& hashes) {
    Found found;
    Index doubtful = 0;
    for (const std::uint64_t hash : hashes) {
      found.wanted += hash == 0 ? 0 : 1;
      const auto equal = std::ranges::equal_range(lines_, hash, {}, &WeightLine::hash);
      if (equal.empty()) continue;
      const Index turn = equal.size() > 1 ? taken_[{rank, hash}]++ : 0;
      found.lines.push_back(&equal[turn % std::ssize(equal)]);
      doubtful += equal.front().weight == equal.back().weight ? 0 : 1;
    }
    found.is_in_doubt = 2 * doubtful > found.wanted;
    return found;
  }

 private:
  std::vector<WeightLine> lines_;
  std::map<std::pair<Index, std::uint64_t>, Index> taken_;
};

// Such as layers.0.q+k+v.weight, or experts.*.weight for many.
std::string joint_name(const Strings& names) {
  std::vector<Strings> paths;
  std::string common = owner_of(names.front());
  for (const std::string& name : names) {
    paths.push_back(split(name, '.'));
    while (!is_inside(name, common)) common = owner_of(common);
  }
  Strings parts;
  for (std::size_t depth = 0; depth < paths.front().size(); ++depth) {
    Strings words;
    for (const Strings& path : paths) {
      if (path.size() != paths.front().size())
        return joined({common, "*"}, common.empty() ? "" : ".");
      if (std::ranges::count(words, path[depth]) == 0) words.push_back(path[depth]);
    }
    parts.push_back(words.size() > 3 ? "*" : joined(words, "+"));
  }
  return joined(parts, ".");
}

// An optimizer's state and a gradient's terms are kept by name, and cannot be added up.
void rename_records(StepGraph& graph,
                    const std::map<std::pair<Index, std::string>, std::string>& names,
                    const std::set<std::string>& fused) {
  const auto renamed = [&](Index rank, const std::string& name) {
    const auto found = names.find({rank, name});
    return found == names.end() ? name : found->second;
  };
  for (auto& unread : graph.unread) unread.name = renamed(unread.rank, unread.name);
  for (auto& term : graph.terms) term.name = renamed(term.rank, term.name);
  std::erase_if(graph.terms, [&](const GradientTerm& term) { return fused.contains(term.name); });
  for (auto& update : graph.optimizer_steps) {
    for (auto& group : update.groups) {
      for (const auto& name : std::exchange(group.parameters, {}))
        group.parameters.insert(renamed(update.rank, name));
    }
    for (const auto& [name, state] : std::exchange(update.states, {})) {
      if (!fused.contains(renamed(update.rank, name)))
        update.states[renamed(update.rank, name)] = state;
    }
  }
}

}  // namespace

WeightPairing::WeightPairing(const StepGraph& reference, const StepGraph& candidate)
    : reference_(reference), candidate_(candidate) {
  std::map<std::string, Index> numbers;
  for (const std::size_t side : {kReference, kCandidate}) {
    for (const ShardSummary& piece : (side == kReference ? reference : candidate).ends) {
      if (piece.kind != ShardSummary::Kind::parameter) continue;
      const Index next = std::ssize(weights_);
      const Index number =
          side == kReference ? numbers.try_emplace(piece.names.front(), next).first->second : next;
      if (number == next) weights_.push_back({side, piece.names, {}, number});
      weights_[number].pieces.push_back(&piece);
    }
  }
  pair_by_lines();
  // Flat shards, vectors, and matrices that are cut both ways show only in their sums.
  pair_where(std::nullopt, [&](Index own, Index /*theirs*/, bool is_same) {
    return is_same && !is_constant(weights_[own].first().sums);
  });
}

Index WeightPairing::group_of(Index weight) const {
  while (weights_[weight].group != weight) weight = weights_[weight].group;
  return weight;
}

void WeightPairing::join(Index own, Index theirs) {
  const auto [first, second] = std::minmax({group_of(own), group_of(theirs)});
  weights_[second].group = first;
  weights_[own].is_paired = weights_[theirs].is_paired = true;
}

std::map<Index, std::array<WeightPairing::Weights, 2>> WeightPairing::groups() const {
  std::map<Index, std::array<Weights, 2>> all;
  for (Index number = 0; number < std::ssize(weights_); ++number) {
    if (weights_[number].is_paired) all[group_of(number)][weights_[number].side].push_back(number);
  }
  return all;
}

// A piece that is cut one way keeps whole lines the other way. A few may be equal by chance.
void WeightPairing::pair_by_lines() {
  LineFinder finder;
  for (Index number = 0; number < std::ssize(weights_); ++number) {
    if (weights_[number].side != kReference) continue;
    for (const WeightedShard& each : distinct_starts(weights_[number].pieces).held) {
      const bool is_first_copy = weights_[number].pieces[each.replica_class] == each.piece;
      if (is_first_copy && !is_constant(each.sums)) finder.add(number, each.piece->lines);
    }
  }
  finder.finish();
  std::map<std::pair<Index, std::size_t>, std::set<const WeightLine*>> seen;
  for (Index number = 0; number < std::ssize(weights_); ++number) {
    Weight& own = weights_[number];
    const LineHashes& lines = own.first().lines;
    if (own.side != kCandidate || is_constant(own.first().sums)) continue;
    const std::array both{finder.find(own.first().rank, lines.along[0]),
                          finder.find(own.first().rank, lines.along[1])};
    const auto is_found = [](const auto& each) { return 2 * std::ssize(each.lines) > each.wanted; };
    const std::size_t axis = is_found(both[0]) ? 0 : 1;
    const auto& found = both[axis];
    if (!is_found(found)) continue;
    std::map<Index, Index> counts;
    for (const WeightLine* line : found.lines) ++counts[line->weight];
    const Index most = std::ranges::max(counts | std::views::values);
    std::vector<std::uint64_t> expected;
    std::vector<std::uint64_t> actual;
    Index turns = 0;
    const WeightLine* last = nullptr;
    for (const WeightLine* line : found.lines) {
      if (counts[line->weight] < std::min(most, 2 + (most / 200))) continue;
      const LineHashes& theirs = weights_[line->weight].first().lines;
      if (std::ranges::count(own.parts, line->weight) == 0) {
        own.parts.push_back(line->weight);
        join(line->weight, number);
        std::ranges::copy(theirs.along[line->axis], std::back_inserter(expected));
        if (line->axis != axis) own.how.insert(How::transposed);
        if (theirs.matrices != lines.matrices) own.how.insert(How::stacked);
      }
      const bool follows = last != nullptr && last->weight == line->weight;
      turns += !follows || (line->number < last->number) ? 1 : 0;
      last = line;
      actual.push_back(line->hash);
      seen[{line->weight, line->axis}].insert(line);
    }
    if (turns > std::ssize(own.parts) * lines.matrices) {
      own.how.insert(How::interleaved);
      own.order = order_of_slices(expected, actual, kRunsShown).value_or("");
    }
    if (found.is_in_doubt) own.how.insert(How::in_order);
    own.is_covered = std::ssize(found.lines) == found.wanted;
  }
  for (const auto& [key, lines] : seen) {
    const auto& all = weights_[key.first].first().lines.along[key.second];
    weights_[key.first].is_covered |=
        std::ssize(lines) >= std::ssize(all) - std::ranges::count(all, 0);
  }
  // One rank may have all of a fused weight's first part, and the next rank the second.
  std::map<std::pair<std::string, std::string>, Index> alike;
  for (Index number = 0; const Weight& own : weights_) {
    if (own.side == kCandidate && own.is_paired) {
      const std::string scope = owner_of(owner_of(weights_[own.parts.front()].names.front()));
      const Index first = alike.try_emplace({own.names.front(), scope}, number).first->second;
      if (without_numbers(weights_[weights_[first].parts.front()].names.front()) !=
          without_numbers(weights_[own.parts.front()].names.front()))
        join(first, number);
      for (std::string module = own.names.front(); !module.empty();)
        anchors_.try_emplace({own.first().rank, module = owner_of(module)}, number);
    }
    ++number;
  }
}

std::string WeightPairing::identity_of(Index rank, const std::string& module) const {
  std::string around = module;
  while (!around.empty() && !anchors_.contains({rank, around})) around = owner_of(around);
  if (around.empty()) return module;
  return fmt::format("{} {}", module, group_of(anchors_.at({rank, around})));
}

std::vector<WeightPairing::Weights> WeightPairing::unpaired(std::size_t side) const {
  // In the order of their first use, which two implementations share.
  const StepGraph& graph = side == kReference ? reference_ : candidate_;
  std::map<RankAndName, Index> first_calls;
  for (Index number = 0; const ModuleCall& call : graph.calls)
    first_calls.try_emplace({call.rank, call.module}, number++);
  std::map<std::string, std::pair<Index, Weights>> by_identity;
  for (Index number = 0; number < std::ssize(weights_); ++number) {
    const Weight& own = weights_[number];
    if (own.side != side || own.is_paired) continue;
    const std::string& name = own.names.front();
    const auto call = first_calls.find({own.first().rank, owner_of(name)});
    const Index time = call == first_calls.end() ? std::ssize(graph.calls) : call->second;
    by_identity
        .try_emplace(side == kReference ? name : identity_of(own.first().rank, name), time,
                     Weights{})
        .first->second.second.push_back(number);
  }
  std::vector<std::pair<Index, Weights>> timed;
  timed.reserve(by_identity.size());
  for (auto& entry : by_identity) timed.push_back(std::move(entry.second));
  std::ranges::sort(timed);
  std::vector<Weights> all;
  all.reserve(timed.size());
  for (auto& entry : timed) all.push_back(std::move(entry.second));
  return all;
}

Whole WeightPairing::whole_of(const Weights& weights) const {
  ShardList pieces;
  for (const Index each : weights)
    std::ranges::copy(weights_[each].pieces, std::back_inserter(pieces));
  return distinct_starts(pieces);
}

// Each of the reference's takes the first that has as many values, and for which that holds.
void WeightPairing::pair_where(std::optional<How> how, const PairTest& holds) {
  std::vector<std::pair<Weights, std::array<Whole, 2>>> others;
  for (const Weights& each : unpaired(kCandidate)) {
    const Whole distinct = whole_of(each);  // and shards of a constant look like copies
    others.push_back({each, {distinct, with_copies(distinct, 1)}});
  }
  for (const Weights& own : unpaired(kReference)) {
    const Whole whole = whole_of(own);
    const auto found = std::ranges::find_if(others, [&](const auto& other) {
      return !weights_[other.first.front()].is_paired &&
             std::ranges::any_of(other.second, [&](const Whole& theirs) {
               return std::abs(theirs.count - whole.count) < 0.5 &&
                      holds(own.front(), other.first.front(), same_start(whole.sums, theirs.sums));
             });
    });
    for (const Index theirs : found == others.end() ? Weights{} : found->first) {
      join(own.front(), theirs);
      if (how) weights_[theirs].how.insert(*how);
    }
  }
}

// They are fused and cut as their layers' weights are.
void WeightPairing::pair_biases() {
  std::array<std::map<RankAndName, Index>, 2> matrices;
  for (Index number = 0; const Weight& own : weights_) {
    if (const auto stem = stem_of(own.names.front(), "weight"); stem && own.is_paired)
      matrices[own.side][{own.first().rank, *stem}] = number;
    ++number;
  }
  std::map<Index, std::array<Weights, 2>> biases;
  for (Index number = 0; number < std::ssize(weights_); ++number) {
    Weight& own = weights_[number];
    const auto stem = stem_of(own.names.front(), "bias");
    if (own.is_paired || !stem) continue;
    const auto matrix = matrices[own.side].find({own.first().rank, *stem});
    if (matrix == matrices[own.side].end()) continue;
    biases[group_of(matrix->second)][own.side].push_back(number);
    const Weight& layer = weights_[matrix->second];
    // A constant does not show whether it was reordered with its layer's rows.
    if (layer.how.contains(How::interleaved) && layer.parts.size() == 1 &&
        is_constant(own.first().sums))
      own.how.insert(How::in_order);
  }
  for (const auto& [group, sides] : biases) {
    for (const Index own : sides[kReference]) {
      for (const Index theirs : sides[kCandidate]) join(own, theirs);
    }
    std::array<std::set<double>, 2> values{{{0}, {0}}};
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const Index each : sides[side])
        values[side].insert(weights_[each].first().whole.begin(),
                            weights_[each].first().whole.end());
    }
    for (const Index each : sides | std::views::join)
      weights_[each].is_covered = values[0] == values[1] && !weights_[each].first().whole.empty();
  }
}

void WeightPairing::pair_the_rest(const ModuleTest& share_a_tensor) {
  pair_biases();
  const auto are_used_alike = [&](Index own, Index theirs) {
    const Weight& other = weights_[theirs];
    return share_a_tensor(owner_of(weights_[own].names.front()),
                          identity_of(other.first().rank, owner_of(other.names.front())));
  };
  std::set<Index> renumbered;  // ranks, such as the later stages of a pipeline
  for (const Weight& other : weights_) {
    const std::string& name = other.names.front();
    const std::string& own =
        other.parts.size() == 1 ? weights_[other.parts.front()].names.front() : name;
    if (own != name && without_numbers(own) == without_numbers(name))
      renumbered.insert(other.first().rank);
  }
  pair_where(std::nullopt, [&](Index own, Index theirs, bool /*is_same*/) {
    const Weight& other = weights_[theirs];
    return weights_[own].names.front() == other.names.front() &&
           !renumbered.contains(other.first().rank);
  });
  pair_where(How::by_use, [&](Index own, Index theirs, bool is_same) {
    return is_same && are_used_alike(own, theirs);
  });
  pair_where(How::in_order, [](Index /*own*/, Index /*theirs*/, bool is_same) { return is_same; });
  pair_where(How::by_use, [&](Index own, Index theirs, bool /*is_same*/) {
    return weights_[own].first().shape.size() == weights_[theirs].first().shape.size() &&
           are_used_alike(own, theirs);
  });
  index_modules();
}

void WeightPairing::index_modules() {
  for (const auto& [group, sides] : groups()) {
    for (const Index theirs : sides[kCandidate]) {
      const Weight& other = weights_[theirs];
      for (std::string module = other.names.front(); !module.empty();) {
        module = owner_of(module);
        for (const Index own : sides[kReference]) {
          const std::string owner = owner_of(weights_[own].names.front());
          std::string& common =
              modules_.try_emplace({other.first().rank, module}, owner).first->second;
          while (!is_inside(owner, common) || (module.empty() && !common.empty()))
            common = owner_of(common);
        }
      }
    }
  }
}

std::string WeightPairing::module_for(Index rank, const std::string& module) const {
  const auto found = modules_.find({rank, module});
  if (found != modules_.end()) return found->second;
  return module.empty() ? "" : module_for(rank, owner_of(module));
}

bool WeightPairing::has_other_names() const {
  std::set<std::string> theirs;
  for (const Weight& each : weights_) {
    if (each.side == kCandidate) theirs.insert(each.names.begin(), each.names.end());
  }
  return std::ranges::any_of(weights_, [&](const Weight& own) {
    return own.side == kReference && own.is_paired &&
           std::ranges::none_of(own.names, [&](const auto& name) { return theirs.contains(name); });
  });
}

std::vector<WeightPairing::Owners> WeightPairing::owners() const {
  // A module that has further matrices does more than its counterpart.
  std::array<std::map<std::string, std::set<Index>>, 2> matrices;
  for (Index number = 0; const Weight& own : weights_) {
    const Index group = group_of(number++);
    for (const std::string& name : own.first().shape.size() > 1 ? own.names : Strings{})
      matrices[own.side][own.side == kReference ? owner_of(name)
                                                : identity_of(own.first().rank, owner_of(name))]
          .insert(group);
  }
  std::vector<Owners> all;
  for (const auto& [group, sides] : groups()) {
    std::array<std::set<std::string>, 2> modules;
    bool is_fused = sides[kReference].size() > 1;
    for (const Index own : sides[kReference]) {
      for (const std::string& name : weights_[own].names)
        modules[kReference].insert(owner_of(name));
    }
    for (const Index theirs : sides[kCandidate]) {
      const Weight& other = weights_[theirs];
      for (const std::string& name : other.names)
        modules[kCandidate].insert(identity_of(other.first().rank, owner_of(name)));
      is_fused = is_fused || other.how.contains(How::interleaved);
    }
    is_fused = is_fused || modules[kCandidate].size() > modules[kReference].size();
    for (const std::string& own : modules[kReference]) {
      for (const std::string& theirs : modules[kCandidate]) {
        if (matrices[kReference][own] == matrices[kCandidate][theirs])
          all.push_back({own, theirs, !is_fused});
      }
    }
  }
  return all;
}

std::vector<PairedWeights> WeightPairing::rename(StepGraph& reference, StepGraph& candidate,
                                                 bool trains) const {
  const std::array graphs{&reference, &candidate};
  std::array<std::map<RankAndName, std::string>, 2> names;
  std::set<std::string> fused;
  std::vector<PairedWeights> mapping;
  for (const auto& [group, sides] : groups()) {
    PairedWeights& entry = mapping.emplace_back();
    std::set<How> how;
    bool is_covered = !trains;
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const Index number : sides[side]) {
        const Weight& own = weights_[number];
        if (std::ranges::count(entry.names[side], own.names.front()) == 0)
          entry.names[side].push_back(own.names.front());
        how.insert(own.how.begin(), own.how.end());
        if (entry.order.empty()) entry.order = own.order;
        is_covered =
            is_covered && own.is_covered && own.first().holds == weights_[group].first().holds;
      }
    }
    const auto rounding =
        rounding_of_offset(weights_[group].first(), weights_[sides[kCandidate].front()].first());
    if (rounding) {
      how.insert(How::offset);
      if (trains) how.insert(How::in_order);  // since its values give its gradient's keys
      candidate.weight_rounding = std::max(candidate.weight_rounding, *rounding);
    }
    const Whole theirs = whole_of(sides[kCandidate]);
    const bool is_joint = sides[kReference].size() > 1;
    if (is_joint) how.insert(How::fused);
    if (entry.names[kCandidate].size() > weights_[group].names.size()) how.insert(How::split);
    if (theirs.count > whole_of(sides[kReference]).count + 0.5) how.insert(How::padded);
    entry.how = {how.begin(), how.end()};
    entry.name = joint_name(entry.names[kReference]);
    if (is_joint || how.contains(How::split)) fused.insert(entry.name);
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const Index number : sides[side]) {
        for (const ShardSummary* piece : weights_[number].pieces) {
          ShardSummary& own = graphs[side]->ends[piece - graphs[side]->ends.data()];
          for (const std::string& name : own.names) names[side][{own.rank, name}] = entry.name;
          for (const Index part : side == kReference ? Weights{number} : weights_[number].parts)
            own.parts.push_back(weights_[part].names.front());
          own.names = is_joint ? Strings{entry.name} : weights_[group].names;
          own.agrees_by_content = rounding || (is_covered && how.contains(How::padded));
        }
      }
    }
  }
  for (const std::size_t side : {kReference, kCandidate})
    rename_records(*graphs[side], names[side], fused);
  return mapping;
}

}  // namespace shardiff
