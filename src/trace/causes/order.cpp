// A layout may put a parameter's values in any order, if the code around it knows. So another
// order is no fault in itself, but it explains a module whose result is wrong.
#include "../locate/slices.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

using Misplaced = why::MisplacedSlices;

struct Arrangement {
  std::optional<Misplaced> disorder;         // inside a rank's piece
  std::vector<Index> rank_order;             // of the shards, from the first slice to the last
  Index extent = 0;                          // of the dimension that is cut
  std::vector<std::vector<Index>> slices{};  // of each rank, in that dimension
  bool is_moved_uncut = false;
};

// In a dimension that no rank cuts.
std::optional<Misplaced> moved_slices(const StepGraph& reference,
                                      const SharedParameter& parameter) {
  const Margins whole = parameter.reference.first().margins();
  const double tolerance = kStartLimit * parameter.reference.sums.totals.magnitudes;
  for (std::size_t dim = 0; dim < whole.shape.size() && !whole.sums.empty(); ++dim) {
    const auto joined = joined_margin(parameter.candidate, whole.shape, dim);
    std::set<Index> moved;
    for (Index i = 0; i < std::ssize(joined); ++i) {
      if (std::abs(joined[i] - whole.along(dim)[i]) > tolerance) moved.insert(i);
    }
    if (moved.empty()) continue;
    if (whole.shape == Shape{whole.shape[0], whole.shape[0]} &&
        distance(joined, whole.along(1 - dim)) <= tolerance)
      return Misplaced{Misplaced::What::transposed};
    return Misplaced{
        Misplaced::What::moved, "", {selected_slices(reference, whole.shape, dim, moved)}};
  }
  return std::nullopt;
}

Arrangement arrangement_of(const StepGraph& reference, const SharedParameter& parameter) {
  if (!parameter.adds_up || parameter.reference.held.size() != 1) return {};
  const Margins whole = parameter.reference.first().margins();
  Arrangement arrangement{moved_slices(reference, parameter), {}};
  arrangement.is_moved_uncut = arrangement.disorder.has_value();
  std::map<Index, Index> first_holders;
  for (const auto& each : parameter.candidate.held) {
    auto map = locate_shard(whole, each.piece->margins());
    if (map) std::erase(map->indices, -1);
    if (!map || map->indices.empty()) continue;
    arrangement.extent = whole.shape[map->dim];
    arrangement.slices.push_back(map->indices);
    first_holders.emplace(std::ranges::min(map->indices), each.piece->rank);
    const auto late = std::ranges::adjacent_find(map->indices, std::greater{});
    if (late != map->indices.end() && !arrangement.disorder)
      arrangement.disorder =
          Misplaced{Misplaced::What::backwards,
                    "",
                    {selected_slices(reference, whole.shape, map->dim, {late[0]}),
                     selected_slices(reference, whole.shape, map->dim, {late[1]})},
                    {each.piece->rank}};
  }
  for (const auto& [first, rank] : first_holders) arrangement.rank_order.push_back(rank);
  return arrangement;
}

}  // namespace

std::optional<seen::MayBeFused> fused_weight_hint(const DiagnosisContext& context,
                                                  const std::string& module) {
  std::vector<std::pair<std::string, Arrangement>> matrices;
  for (const auto& parameter : context.parameters) {
    if (owner_of(owner_of(parameter.name)) == module && parameter.reference.held.size() == 1 &&
        parameter.reference.first().shape.size() == 2)
      matrices.emplace_back(parameter.name, arrangement_of(context.matcher.reference, parameter));
  }
  const auto is_one_run = [](const std::vector<Index>& slices) {
    return slices.back() - slices.front() + 1 == std::ssize(slices);
  };
  for (const auto& [name, own] : matrices) {
    for (const auto& [other_name, other] : matrices) {
      if (other.extent > 0 && own.extent == 2 * other.extent &&
          std::ranges::all_of(own.slices, is_one_run))
        return seen::MayBeFused{name, other_name};
    }
  }
  return std::nullopt;
}

// Any order of the parts may be meant. But this one has not worked in an earlier layer.
std::optional<StepCause> fused_order_cause(const DiagnosisContext& context, Culprit& culprit) {
  std::set<Strings> worked;
  for (const SharedParameter& parameter : context.parameters) {
    Strings wanted;
    for (const WeightedShard& each : parameter.reference.held) {
      if (each.piece->rank == 0) std::ranges::copy(each.piece->parts, std::back_inserter(wanted));
    }
    const Place scope = in_module(owner_of(owner_of(parameter.name)));
    const auto is_part = [&](const auto& name) {
      return culprit.fault.place == in_module(owner_of(name));
    };
    const bool is_here = culprit.fault.place == scope || std::ranges::any_of(wanted, is_part);
    for (const WeightedShard& each : parameter.candidate.held) {
      const Strings& parts = each.piece->parts;
      Strings kinds(parts.size());
      std::ranges::transform(parts, kinds.begin(),
                             [](const auto& name) { return without_numbers(name); });
      if (!is_here) worked.insert(kinds);
      if (!is_here || wanted.size() < 2 || parts.empty() || parts == wanted ||
          worked.contains(kinds))
        continue;
      culprit.fault.place = scope;
      return StepCause{Cause::shard_order, Basis::allowed,
                       why::FusedOrder{parameter.name, {parts, wanted}, each.piece->rank}};
    }
  }
  return std::nullopt;
}

std::optional<StepCause> order_cause(const DiagnosisContext& context, Culprit& culprit) {
  const std::string module = culprit.fault.place.module;
  std::vector<Arrangement> all;
  all.reserve(context.parameters.size());
  for (const auto& parameter : context.parameters)
    all.push_back(arrangement_of(context.matcher.reference, parameter));
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::string& name = context.parameters[i].name;
    const Arrangement& own = all[i];
    const bool is_swapped = !std::ranges::is_sorted(own.rank_order);
    // A shard's own result is right in any order, so the fault may show in the next module.
    const std::string scope = owner_of(owner_of(name));
    const bool is_near = owner_of(name) == module || scope == module ||
                         (scope == owner_of(module) && own.extent > 0);
    if (!is_near || (!own.disorder && !is_swapped)) continue;
    bool worked_before = false;
    bool another_is_in_order = false;
    std::set<bool> siblings_agree;
    for (std::size_t j = 0; j < all.size(); ++j) {
      const std::string& other = context.parameters[j].name;
      const bool is_same_kind = without_numbers(other) == without_numbers(name);
      const bool is_sibling = j != i && owner_of(owner_of(other)) == scope;
      worked_before = worked_before || (is_same_kind && j < i && all[j].slices == own.slices &&
                                        all[j].is_moved_uncut == own.is_moved_uncut &&
                                        all[j].rank_order == own.rank_order);
      if (own.extent == 0 || all[j].extent != own.extent ||
          all[j].rank_order.size() != own.rank_order.size())
        continue;
      if (is_sibling) siblings_agree.insert(all[j].slices == own.slices);
      another_is_in_order = another_is_in_order || ((is_same_kind || is_sibling) &&
                                                    std::ranges::is_sorted(all[j].rank_order));
    }
    const bool is_consistent = siblings_agree == std::set{true} && !own.is_moved_uncut;
    if (worked_before || is_consistent) continue;
    if (!own.disorder && !another_is_in_order) continue;
    Misplaced found =
        own.disorder.value_or(Misplaced{Misplaced::What::shards, "", {}, own.rank_order});
    found.parameter = name;
    // Shards on the wrong ranks are their own layer's fault, wherever that shows.
    if (!own.disorder) culprit.fault.place = in_module(owner_of(name));
    return StepCause{Cause::shard_order, Basis::allowed, std::move(found)};
  }
  return std::nullopt;
}

}  // namespace shardiff
