#include "tensors.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "../context.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kVotingRows = 32;

// One tensor of the code, with its values in every call and on every rank.
struct TensorSlot {
  std::string module;  // on the candidate, its identity
  StepValue::Role role;
  std::string slot;
  std::vector<Index> values{};
  Index width = 0;
  Index rows = 0;
  bool is_result = false;  // of an outermost call

  [[nodiscard]] bool is_backward() const { return role >= StepValue::Role::grad_output; }
};

std::vector<TensorSlot> tensor_slots(const StepGraph& graph, const auto& module_of) {
  std::vector<TensorSlot> slots;
  std::map<std::tuple<std::string, StepValue::Role, std::string>, std::size_t> numbers;
  for (Index number = 0; const StepValue& value : graph.values) {
    const std::string module = module_of(value);
    const auto [entry, is_new] =
        numbers.try_emplace({module, value.role, value.slot}, slots.size());
    if (is_new) slots.push_back({module, value.role, value.slot});
    TensorSlot& slot = slots[entry->second];
    slot.values.push_back(number++);
    slot.width = value.width();
    slot.rows += std::ssize(value.rows);
    slot.is_result = graph.calls[value.call].parent < 0 && value.role == StepValue::Role::output;
  }
  return slots;
}

// The reference's rows of one width and pass. A row that several slots have is there once.
struct RowOwners {
  std::map<std::pair<float, float>, std::size_t> numbers;
  std::vector<RowKey> keys;
  std::vector<std::vector<Index>> slots;
  RowIndex index;
};

// A vocabulary may be padded with columns of zeros, which change no row's sums.
void cut_padding(StepValue& value, Index width) {
  if (value.width() <= width ||
      std::ranges::any_of(value.columns.subspan(width), [](double sum) { return sum != 0; }))
    return;
  value.columns = value.columns.first(width);
  value.shape.back() = width;
}

class TensorPairing {
 public:
  TensorPairing(const StepGraph& reference, StepGraph& candidate, WeightPairing& weights)
      : reference_(reference),
        candidate_(candidate),
        weights_(weights),
        own_(tensor_slots(reference,
                          [&](const StepValue& each) { return reference.module_of(each); })),
        theirs_(tensor_slots(candidate,
                             [&](const StepValue& each) {
                               return weights.identity_of(each.rank, candidate.module_of(each));
                             })),
        found_(own_.size()),
        chosen_(own_.size(), -1) {}

  void run() {
    find_by_rows();
    std::set<std::pair<std::string, std::string>> sharing;
    for (std::size_t own = 0; own < own_.size(); ++own) {
      for (const auto& [theirs, distance] : found_[own]) {
        if (own_[own].role == theirs_[theirs].role)
          sharing.emplace(own_[own].module, theirs_[theirs].module);
      }
    }
    weights_.pair_the_rest(
        [&](const auto& own, const auto& theirs) { return sharing.contains({own, theirs}); });
    for (const auto& each : weights_.owners()) owners_.emplace(each.reference, each);
    for (Index number = 0; const TensorSlot& slot : theirs_) {
      const StepValue& value = candidate_.values[slot.values.front()];
      const std::string& name = candidate_.module_of(value);
      if (weights_.module_for(value.rank, name) == name)
        by_name_.try_emplace({name, slot.role}, number);
      by_module_.emplace(slot.module, number++);
    }
    for (std::size_t own = 0; own < own_.size(); ++own)
      chosen_[own] = own_[own].is_result ? result_for(own) : tensor_for(own);
    // One module's result is often the next one's argument, and its parent's result.
    std::map<std::pair<Shape, float>, Index> by_rows;
    const auto rows_of = [&](std::size_t own) {
      const StepValue& value = reference_.values[own_[own].values.front()];
      return std::pair(value.shape,
                       static_cast<float>(value.totals().squares + value.rows.front().scattered));
    };
    for (std::size_t own = 0; own < own_.size(); ++own) {
      if (chosen_[own] >= 0) by_rows.try_emplace(rows_of(own), chosen_[own]);
    }
    for (std::size_t own = 0; own < own_.size(); ++own) {
      if (chosen_[own] < 0 && !own_[own].is_result && by_rows.contains(rows_of(own)))
        chosen_[own] = by_rows[rows_of(own)];
    }
    rewrite();
  }

 private:
  // The candidate's rows vote, since it may compute only a few of the reference's.
  void find_by_rows() {
    std::map<std::pair<Index, bool>, RowOwners> all;
    for (Index number = 0; number < std::ssize(own_); ++number) {
      for (const Index each : own_[number].values) {
        const StepValue& value = reference_.values[each];
        RowOwners& rows = all[{value.width(), value.is_backward()}];
        for (const RowSums& row : value.step == 0 ? value.rows : value.rows.first(0)) {
          const auto [entry, is_new] = rows.numbers.try_emplace(
              {static_cast<float>(row.scattered), static_cast<float>(row.totals.squares)},
              rows.keys.size());
          if (is_new) {
            rows.keys.push_back(key_of(row, ColumnOrder::same_columns, value.width()));
            rows.slots.emplace_back();
          }
          auto& slots = rows.slots[entry->second];
          if (slots.empty() || slots.back() != number) slots.push_back(number);
        }
      }
    }
    for (auto& [kind, rows] : all) rows.index = RowIndex(std::move(rows.keys));
    for (Index number = 0; number < std::ssize(theirs_); ++number) {
      const auto rows = all.find({theirs_[number].width, theirs_[number].is_backward()});
      if (rows != all.end()) vote(number, rows->second);
    }
  }

  void vote(Index number, const RowOwners& rows) {
    const TensorSlot& slot = theirs_[number];
    std::vector<const RowSums*> voters;
    for (const Index each : slot.values) {
      const StepValue& value = candidate_.values[each];
      for (Index row = 0; value.step == 0 && row < std::ssize(value.rows); ++row) {
        if (value.is_shared(row) && size_of(value.rows[row]) > 0)
          voters.push_back(&value.rows[row]);
      }
    }
    const bool is_wide = slot.width > static_cast<Index>(kColumnClasses);
    if (slot.is_backward() && !is_wide) return;
    const std::size_t stride = (voters.size() / kVotingRows) + 1;
    std::map<Index, std::vector<double>> distances;
    for (std::size_t i = 0; i < voters.size(); i += stride) {
      const double size = size_of(*voters[i]);
      const auto hit = rows.index.find(key_of(*voters[i], ColumnOrder::same_columns, slot.width),
                                       (is_wide ? kSameTensor : kCoarseNoise) * size,
                                       slot.is_backward() ? std::nullopt : std::optional(1.0));
      if (!hit) continue;
      for (const Index own : rows.slots[hit->row]) distances[own].push_back(hit->distance / size);
    }
    for (auto& [own, each] : distances) {
      std::ranges::sort(each);
      if (4 * each.size() * stride >= voters.size()) found_[own][number] = each[each.size() / 2];
    }
  }

  // Of those that are about as near as the nearest.
  [[nodiscard]] Index best_found(std::size_t own, const auto& is_allowed) const {
    double nearest = HUGE_VAL;
    for (const auto& [theirs, distance] : found_[own]) {
      if (is_allowed(theirs_[theirs])) nearest = std::min(nearest, distance);
    }
    const auto [first, last] = owners_.equal_range(own_[own].module);
    Index best = -1;
    std::tuple<bool, bool, Index> most;
    for (const auto& [theirs, distance] : found_[own]) {
      const TensorSlot& other = theirs_[theirs];
      const auto is_owner = [&](const auto& each) { return each.second.candidate == other.module; };
      const std::tuple merit{std::any_of(first, last, is_owner), other.role == own_[own].role,
                             other.rows};
      if (!is_allowed(other) || distance > (2 * nearest) + kTwinLimit ||
          (best >= 0 && merit <= most))
        continue;
      best = theirs;
      most = merit;
    }
    return best;
  }

  // One that no rank has whole, or that is far off, is known by the weights of its module.
  [[nodiscard]] Index tensor_for(std::size_t number) const {
    const TensorSlot& own = own_[number];
    if (const Index best = best_found(number, [](const auto&) { return true; }); best >= 0)
      return best;
    const auto [first, last] = owners_.equal_range(own.module);
    const StepValue& value = reference_.values[own.values.front()];
    const Index before = own.values.front() - 1;
    // A module's other arguments and results need not mean the same.
    if (before >= 0 && reference_.values[before].call == value.call &&
        reference_.values[before].role == own.role)
      return -1;
    for (auto owner = first; owner != last; ++owner) {
      if (!owner->second.are_alone && own.role != StepValue::Role::input) continue;
      const auto [begin, end] = by_module_.equal_range(owner->second.candidate);
      const auto found = std::find_if(begin, end, [&](const auto& each) {
        return theirs_[each.second].role == own.role && may_make(theirs_[each.second], own);
      });
      if (found != end) return found->second;
    }
    const auto namesake = by_name_.find({own.module, own.role});
    return namesake != by_name_.end() && theirs_[namesake->second].width == own.width &&
                   first == last
               ? namesake->second
               : -1;
  }

  [[nodiscard]] bool may_make(const TensorSlot& part, const TensorSlot& whole) const {
    return part.width * candidate_.rank_count() >= whole.width && part.width < 2 * whole.width;
  }

  // What the model returns stands only for what the other returns, however right an earlier tensor
  // is. The exception is one that goes on to make probabilities of its logits.
  [[nodiscard]] Index result_for(std::size_t number) const {
    const TensorSlot& own = own_[number];
    const auto is_result = [](const TensorSlot& each) { return each.is_result; };
    if (const Index best = best_found(number, is_result); best >= 0) return best;
    std::set<Index> claimed;
    for (std::size_t other = 0; other < own_.size(); ++other)
      claimed.insert(own_[other].is_result ? best_found(other, is_result) : -1);
    const auto is_as_wide = [&](const TensorSlot& each) {
      return each.is_result && each.width == own.width;
    };
    const auto is_wider = [&](const TensorSlot& each) {
      return each.is_result && each.width > own.width;
    };
    const bool is_main = own.width > 1 && &*std::ranges::find_if(own_, is_as_wide) == &own &&
                         std::ranges::none_of(own_, is_wider);
    Index best = -1;
    for (Index other = 0; is_main && other < std::ssize(theirs_); ++other) {
      const TensorSlot& theirs = theirs_[other];
      if (theirs.is_result && !claimed.contains(other) && may_make(theirs, own) &&
          (best < 0 || theirs.width == own.width || theirs_[best].width != own.width))
        best = other;
    }
    if (best >= 0) return softmax_node(best) < 0 ? best : logits_under(best, tensor_for(number));
    // The candidate may return fewer things.
    const auto last = std::ranges::find_if(theirs_ | std::views::reverse, is_result);
    const bool has_no_more = last != theirs_.rend() && claimed.contains(theirs_.rend() - last - 1);
    return has_no_more ? tensor_for(number) : -1;
  }

  [[nodiscard]] const StepValue& first_of(Index slot) const {
    return candidate_.values[theirs_[slot].values.front()];
  }
  [[nodiscard]] const std::string& operator_at(Index node) const {
    return candidate_.operators[candidate_.nodes[node].name];
  }
  // The operator that made a node's values, before any cast.
  [[nodiscard]] Index maker_of(Index node) const {
    for (auto makers = operators_before(candidate_, node); makers.size() == 1;
         makers = operators_before(candidate_, makers.front())) {
      if (operator_at(makers.front()) != "aten::_to_copy") return makers.front();
    }
    return -1;
  }
  [[nodiscard]] Index softmax_node(Index slot) const {
    const Index maker = maker_of(first_of(slot).node);
    return maker >= 0 && operator_at(maker).ends_with("softmax") ? maker : -1;
  }

  // That slot, if the result is its softmax over each row and nothing more. Otherwise -1.
  [[nodiscard]] Index logits_under(Index result, Index logits) const {
    const Index softmax = softmax_node(result);
    if (logits < 0 || maker_of(softmax) != maker_of(first_of(logits).node)) return -1;
    const auto width = static_cast<double>(theirs_[result].width);
    const auto is_of_row = [&](const RowSums& made, const RowSums& given) {
      const auto sum_of = [](const RowSums& row) {
        return std::accumulate(row.by_column.begin(), row.by_column.end(), 0.0);
      };
      if (!operator_at(softmax).ends_with("log_softmax"))
        return std::abs(sum_of(made) - 1) <= kCoarseNoise;
      // It takes one number from every element, which leaves their variance.
      const auto variance_of = [&](const RowSums& row) {
        return row.totals.squares - (sum_of(row) * sum_of(row) / width);
      };
      return std::abs(variance_of(made) - variance_of(given)) <= kSameSetting * made.totals.squares;
    };
    return std::ranges::equal(first_of(result).rows, first_of(logits).rows, is_of_row) ? logits
                                                                                       : -1;
  }

  void rewrite() {
    std::vector<std::pair<Index, Index>> copies;  // a value, and the reference's slot
    for (Index own = 0; own < std::ssize(own_); ++own) {
      for (const Index value :
           chosen_[own] < 0 ? std::vector<Index>{} : theirs_[chosen_[own]].values)
        copies.emplace_back(value, own);
    }
    std::ranges::sort(copies);
    std::vector<Index> kept(copies.size());
    std::ranges::transform(copies, kept.begin(), &std::pair<Index, Index>::first);
    keep_values(candidate_, kept);
    for (ModuleCall& call : candidate_.calls)
      call.module = weights_.module_for(call.rank, call.module);
    for (StepEvent& event : candidate_.events) {
      if (event.module) event.module = weights_.module_for(event.rank, *event.module);
    }
    std::map<std::pair<Index, std::string>, Index> stand_ins;
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const TensorSlot& slot = own_[copies[i].second];
      StepValue& value = candidate_.values[i];
      value.role = slot.role;
      value.slot = slot.slot;
      cut_padding(value, slot.width);
      if (candidate_.module_of(value) == slot.module) continue;
      const auto [entry, is_new] =
          stand_ins.try_emplace({value.call, slot.module}, candidate_.calls.size());
      const Index stack = candidate_.calls[value.call].stack;
      if (is_new)
        candidate_.calls.push_back(
            {.rank = value.rank, .module = slot.module, .parent = value.call, .stack = stack});
      value.call = entry->second;
    }
    find_ancestries(candidate_);
  }

  const StepGraph& reference_;
  StepGraph& candidate_;
  WeightPairing& weights_;
  std::vector<TensorSlot> own_;
  std::vector<TensorSlot> theirs_;
  std::vector<std::map<Index, double>> found_;  // for each of `own_`: slots, with their distance
  std::vector<Index> chosen_;
  std::multimap<std::string, WeightPairing::Owners> owners_;
  std::multimap<std::string, Index> by_module_;
  // The first slots of the modules that have the reference's name, and its weights.
  std::map<std::pair<std::string, StepValue::Role>, Index> by_name_;
};

}  // namespace

void keep_values(StepGraph& graph, const std::vector<Index>& kept) {
  for (const StepValue& value : graph.values) graph.nodes[value.node].record = -1;
  std::vector<StepValue> values;
  for (const Index number : kept) {
    Index& record = graph.nodes[graph.values[number].node].record;
    if (record < 0) record = std::ssize(values);
    values.push_back(graph.values[number]);
  }
  graph.values = std::move(values);
  for (AttentionCall& call : graph.attentions)
    call.after = std::ranges::lower_bound(kept, call.after) - kept.begin();
  find_ancestries(graph);
}

void pair_tensors(const StepGraph& reference, StepGraph& candidate, WeightPairing& weights) {
  TensorPairing(reference, candidate, weights).run();
}

}  // namespace shardiff
