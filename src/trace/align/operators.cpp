#include "operators.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

constexpr Index kLongestChainOfCopies = 64;

Index line_of(const StepGraph& graph, const StepNode& node) {
  const auto& stack = graph.stacks[node.stack];
  return stack.empty() ? -1 : stack.front();
}

bool is_single(const OperatorTotal& total) { return total.count == std::ssize(total.nodes); }

// Zeros agree with too much by chance, and so does a single number that is as round as a constant.
bool is_informative(const OperatorTotal& total) {
  return total.squares > 0 && std::isfinite(total.squares + total.sum) &&
         (!is_single(total) || static_cast<float>(total.sum) != total.sum);
}

double ratio_of(const OperatorTotal& total) {
  return std::abs(total.sum) / std::sqrt(total.squares);
}

double scale_of(const OperatorTotal& total) {
  return std::max(std::abs(total.sum), std::sqrt(total.squares));
}

bool are_near(std::complex<double> a, std::complex<double> b, double tolerance) {
  return !(std::abs(a - b) > tolerance);  // a flat buffer has NaN, and no known order
}

// A backward pass also computes from saved activations alone, and those results have no factor.
std::vector<bool> gradients_in(const StepGraph& graph) {
  std::vector<bool> is_gradient(graph.nodes.size());
  const auto hands_on = [&](Index input) {
    const auto& sums = graph.nodes[input].sums;
    return is_gradient[input] || (sums && element_count(sums->shape) == 1);  // as the loss's does
  };
  for (std::size_t number = 0; number < graph.nodes.size(); ++number) {
    const StepNode& node = graph.nodes[number];
    const bool is_inner =
        node.phase == StepNode::Phase::backward && node.kind == StepNode::Kind::result;
    is_gradient[number] = node.makes_gradient() && node.kind != StepNode::Kind::event &&
                          (!is_inner || std::ranges::any_of(node.inputs, hands_on));
  }
  return is_gradient;
}

// Shards lie side by side in the order of their ranks. With any other cut, the order is not known.
Agreement order_of(const OperatorTotal& total, const OperatorSums& wanted, double factor,
                   double tolerance) {
  const Shape& whole = wanted.shape;
  std::set<std::size_t> cuts;
  for (const OperatorSums* part : total.parts) {
    const Shape& shape = part->shape;
    if (shape.size() != whole.size()) return Agreement::unordered;
    for (std::size_t dim = 0; dim < whole.size(); ++dim) {
      if (shape[dim] != whole[dim]) cuts.insert(dim);
    }
  }
  if (cuts.size() > 1 || (!cuts.empty() && total.count != element_count(whole)))
    return Agreement::unordered;
  std::complex<double> wave;
  for (Index offset = 0; const OperatorSums* part : total.parts) {
    wave += cuts.empty() ? part->wave
                         : part->wave * wave_turn(whole.size() - 1 - *cuts.begin(), offset);
    offset += cuts.empty() ? 0 : part->shape[*cuts.begin()];
  }
  return are_near(wave / factor, wanted.wave, tolerance) ? Agreement::equal : Agreement::reordered;
}

}  // namespace

OperatorSites::OperatorSites(const StepGraph& graph, Index step)
    : graph_(graph), groups_(plausible_groups(graph)), places_(graph.nodes.size()) {
  // A line may use one operator several times in a call.
  std::map<std::tuple<Index, Index, Index, Code>, Index> repeats;
  std::map<std::tuple<std::string, Code, Index>, Index> sites;
  std::map<std::tuple<Index, std::string, Code, Index>, Index> in_any_layer;
  Index latest_call = -1;
  for (Index number = 0; number < std::ssize(graph.nodes); ++number) {
    const StepNode& node = graph.nodes[number];
    if (node.call >= 0 && node.phase == StepNode::Phase::forward) latest_call = node.call;
    if (node.step != step || !node.is_operator()) continue;
    const Code code{node.name, line_of(graph, node), node.phase};
    // Outside the model, each forward pass begins another call.
    const Index repeat = repeats[{node.rank, node.call, node.call < 0 ? latest_call : 0, code}]++;
    const std::string module = graph.module_of(node);
    const Index site = sites.try_emplace({module, code, repeat}, sites.size()).first->second;
    sites_.resize(sites.size());
    auto& uses = sites_[site][node.rank];
    Index& earlier =
        in_any_layer.try_emplace({node.rank, without_numbers(module), code, repeat}, -1)
            .first->second;
    places_[number] = {site, std::ssize(uses), uses.empty() ? earlier : -1, repeat};
    if (uses.empty()) earlier = number;
    uses.push_back(number);
    by_code_[{node.rank, code, repeat}].push_back(number);
  }
}

const OperatorTotal& OperatorSites::total(Index site, const std::vector<Index>& ranks,
                                          Index use) const {
  const auto [entry, is_new] = totals_.try_emplace({site, ranks, use});
  OperatorTotal& total = entry->second;
  for (const Index rank : is_new ? std::span(ranks) : std::span<const Index>{}) {
    const auto uses = sites_[site].find(rank);
    if (uses == sites_[site].end() || use >= std::ssize(uses->second)) continue;
    for (const Index node : use == kEvery ? uses->second : std::vector{uses->second[use]}) {
      const auto& sums = graph_.nodes[node].sums;
      if (!sums) continue;
      total.nodes.push_back(node);
      total.parts.push_back(&*sums);
      total.sum += sums->sum;
      total.squares += sums->squares;
      total.count += element_count(sums->shape);
    }
  }
  return total;
}

std::vector<const OperatorTotal*> OperatorSites::totals_of(Index node) const {
  const auto [site, use, earlier, repeat] = places_[node];
  if (site < 0 || !graph_.nodes[node].sums) return {};
  const Index rank = graph_.nodes[node].rank;
  std::vector<const OperatorTotal*> totals;
  for (const Index which : {use, kEvery}) {
    if (which == kEvery && sites_[site].at(rank).size() == 1) break;
    totals.push_back(&total(site, {rank}, which));
    for (const auto& group : groups_) {
      if (std::ranges::count(group, rank) > 0) totals.push_back(&total(site, group, which));
    }
  }
  return totals;
}

std::vector<Index> OperatorSites::peers_of(Index node) const {
  const auto [site, use, earlier, repeat] = places_[node];
  // One line may receive activations on one rank, and gradients on another.
  if (site < 0 || graph_.nodes[node].kind == StepNode::Kind::collective) return {node};
  std::vector<Index> peers;
  for (const auto& [rank, uses] : sites_[site]) {
    if (use < std::ssize(uses)) peers.push_back(uses[use]);
  }
  return peers;
}

std::vector<Index> OperatorSites::with_same_code(Index node) const {
  constexpr Index kOnEachSide = 4;
  const StepNode& own = graph_.nodes[node];
  const auto found =
      by_code_.find({own.rank, {own.name, line_of(graph_, own), own.phase}, places_[node].repeat});
  if (found == by_code_.end()) return {};
  const auto& all = found->second;
  const Index place = std::ranges::lower_bound(all, node) - all.begin();
  return {all.begin() + std::max(place - kOnEachSide, Index{0}),
          all.begin() + std::min(place + kOnEachSide + 1, std::ssize(all))};
}

OperatorMatcher::OperatorMatcher(const StepGraph& reference, const StepGraph& candidate, Index step,
                                 double limit, std::vector<double> factors)
    : reference_(reference),
      candidate_(candidate),
      limit_(limit),
      factors_(std::move(factors)),
      is_gradient_(gradients_in(candidate)),
      sites_{OperatorSites(reference, step), OperatorSites(candidate, step)} {
  std::set<const OperatorTotal*> listed;
  for (Index node = 0; node < std::ssize(reference.nodes); ++node) {
    const auto totals = sites_[0].totals_of(node);
    const StepNode& own = reference.nodes[node];
    if (!totals.empty())
      by_module_[{reference.module_of(own), own.makes_gradient()}].push_back(node);
    for (const OperatorTotal* total : totals) {
      if (!is_informative(*total) || !listed.insert(total).second) continue;
      by_sum_.emplace(total->sum, total);
      by_ratio_.emplace(ratio_of(*total), total);
    }
  }
}

Agreement OperatorMatcher::compare(const OperatorTotal& total, const OperatorTotal& wanted,
                                   double factor) const {
  const double tolerance = limit_ * std::max(scale_of(wanted), scale_of(total) / std::abs(factor));
  if (!(std::abs((total.sum / factor) - wanted.sum) <= tolerance)) return Agreement::none;
  const StepNode& first = reference_.nodes[wanted.nodes.front()];
  // A few noisy sums fit some operator by chance.
  const bool is_exact = limit_ <= kLargestTwinNoise;
  if (!is_exact &&
      reference_.operators[first.name] !=
          candidate_.operators[candidate_.nodes[total.nodes.front()].name] &&
      total.count != wanted.count)
    return Agreement::none;
  const bool is_one = wanted.nodes.size() == 1;
  const double norm = std::sqrt(wanted.squares);
  if (std::abs((std::sqrt(total.squares) / std::abs(factor)) - norm) <= limit_ * norm)
    return is_one ? order_of(total, *wanted.parts.front(), factor, tolerance)
                  : Agreement::unordered;
  // The squares of partial sums do not add up, but their other sums do.
  if (is_one && (total.nodes.size() == 1 || total.count <= wanted.count)) return Agreement::none;
  if (total.count > wanted.count * std::ssize(total.nodes)) return Agreement::none;
  // Equal parts in a forward pass are copies of a mean.
  const double as_copies = std::sqrt(total.squares * static_cast<double>(total.nodes.size()));
  if (is_one && !first.makes_gradient() && std::abs(as_copies - norm) <= kTwinLimit * norm)
    return Agreement::none;
  const auto is_whole = [&](const auto* part) {
    return part->shape == wanted.parts.front()->shape;
  };
  const Agreement order = is_one && std::ranges::all_of(total.parts, is_whole)
                              ? order_of(total, *wanted.parts.front(), factor, tolerance)
                              : Agreement::unordered;
  // Without the wave, one number is all the evidence.
  const bool is_enough =
      order == Agreement::equal || (is_exact && ratio_of(wanted) > kLeastTellingSum);
  return is_enough ? order : Agreement::none;
}

Agreement OperatorMatcher::compare(const OperatorTotal& total, const OperatorTotal& wanted) const {
  // Two replicas of x add up to the 2x in the derivative of its square.
  if (candidate_.nodes[total.nodes.front()].phase == StepNode::Phase::forward &&
      reference_.nodes[wanted.nodes.front()].makes_gradient())
    return Agreement::none;
  // With noise, or with any factor, one number fits too many others.
  const bool has_free_factor = is_gradient_[total.nodes.front()] && factors_.empty();
  if ((is_single(total) || is_single(wanted)) &&
      (limit_ > kLargestTwinNoise || has_free_factor || is_single(total) != is_single(wanted)))
    return Agreement::none;
  if (!is_gradient_[total.nodes.front()]) return compare(total, wanted, 1);
  Agreement best = Agreement::none;
  for (const double factor : factors_) best = std::max(best, compare(total, wanted, factor));
  return factors_.empty() ? compare(total, wanted, std::sqrt(total.squares / wanted.squares))
                          : best;
}

Agreement OperatorMatcher::search(Index node) const {
  const bool is_gradient = is_gradient_[node];
  Agreement best = Agreement::none;
  for (const OperatorTotal* total : sites_[1].totals_of(node)) {
    if (!is_informative(*total)) continue;
    const auto look = [&](const auto& index, double centre, double reach) {
      for (auto each = index.lower_bound(centre - reach);
           best != Agreement::equal && each != index.end() && each->first <= centre + reach; ++each)
        best = std::max(best, compare(*total, *each->second));
    };
    if (is_gradient && factors_.empty())
      look(by_ratio_, ratio_of(*total), 4 * limit_ * std::max(ratio_of(*total), 1.0));
    for (const double factor : is_gradient ? factors_ : std::vector{1.0})
      look(by_sum_, total->sum / factor, 4 * limit_ * scale_of(*total) / std::abs(factor));
  }
  return best == Agreement::unordered ? Agreement::equal : best;
}

// A copy that only some ranks make adds up to no whole. It agrees as far as its original does.
std::optional<Agreement> OperatorMatcher::agreement_of_copy(Index node, Index copies) const {
  const auto& own = candidate_.nodes[node].sums;
  if (!own || !(own->squares > 0)) return std::nullopt;
  const double tolerance = kTwinLimit * std::max(std::sqrt(own->squares), std::abs(own->sum));
  for (const Index input : operators_before(candidate_, node)) {
    const auto& other = candidate_.nodes[input].sums;
    if (!other || std::abs(other->sum - own->sum) > tolerance ||
        std::abs(std::sqrt(other->squares) - std::sqrt(own->squares)) > tolerance)
      continue;
    const bool has_moved =
        other->shape == own->shape && !are_near(other->wave, own->wave, tolerance);
    return std::min(agreement_of(input, copies + 1),
                    has_moved ? Agreement::reordered : Agreement::equal);
  }
  return std::nullopt;
}

Agreement OperatorMatcher::agreement_of(Index node, Index copies) const {
  if (const auto known = known_.find(node); known != known_.end()) return known->second;
  Agreement agreement = search(node);
  if (agreement == Agreement::none && copies < kLongestChainOfCopies)
    agreement = agreement_of_copy(node, copies).value_or(agreement);
  return known_[node] = agreement;
}

bool OperatorMatcher::agrees_with(Index node, Index reference_node) const {
  return any_pair(node, reference_node, [&](const auto& total, const auto& wanted) {
    return is_informative(total) && compare(total, wanted) != Agreement::none;
  });
}

bool OperatorMatcher::fits_size(Index node, Index reference_node) const {
  return any_pair(node, reference_node, [](const auto& total, const auto& wanted) {
    return total.count == wanted.count;
  });
}

std::optional<double> OperatorMatcher::factor_between(Index node, Index reference_node) const {
  double factor = 0;
  const bool is_found = any_pair(node, reference_node, [&](const auto& total, const auto& wanted) {
    if (!is_informative(total) || total.count != wanted.count) return false;
    factor = std::copysign(std::sqrt(total.squares / wanted.squares), total.sum * wanted.sum);
    const Agreement agreement = compare(total, wanted, factor);
    return agreement == Agreement::equal || agreement == Agreement::unordered;
  });
  if (!is_found) return std::nullopt;
  if (!is_gradient_[node]) return factor;
  return factors_.empty() ? std::nullopt : std::optional(factor / factors_.front());
}

bool OperatorMatcher::any_pair(Index node, Index reference_node, const PairTest& holds) const {
  const auto wanted = sites_[0].totals_of(reference_node);
  return std::ranges::any_of(sites_[1].totals_of(node), [&](const OperatorTotal* total) {
    return std::ranges::any_of(wanted, [&](const auto* each) { return holds(*total, *each); });
  });
}

const std::vector<Index>& OperatorMatcher::in_same_module(Index node) const {
  static const std::vector<Index> kNone;
  const StepNode& own = candidate_.nodes[node];
  const auto found = by_module_.find({candidate_.module_of(own), own.makes_gradient()});
  return found == by_module_.end() ? kNone : found->second;
}

std::vector<Index> OperatorMatcher::on_same_line(Index node) const {
  const Index line = line_of(candidate_, candidate_.nodes[node]);
  std::vector<Index> found;
  std::ranges::copy_if(in_same_module(node), std::back_inserter(found), [&](Index other) {
    const Index own = line_of(reference_, reference_.nodes[other]);
    return line >= 0 && own >= 0 && reference_.frames[own] == candidate_.frames[line];
  });
  return found;
}

}  // namespace shardiff
