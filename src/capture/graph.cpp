#include "shardiff/capture/graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numbers>
#include <numeric>

namespace shardiff {

void Totals::add(const Totals& other, double weight) {
  for (const auto member :
       {&Totals::magnitudes, &Totals::squares, &Totals::error_squares, &Totals::error_dot,
        &Totals::non_finite, &Totals::overflowed, &Totals::bits})
    this->*member += weight * (other.*member);
}

Totals StepValue::totals() const {
  Totals all;
  for (const auto& row : rows) all.add(row.totals);
  return all;
}

std::span<const double> Margins::along(std::size_t dim) const {
  if (sums.empty() || dim >= shape.size()) return {};
  const auto before = std::span(shape).first(dim);
  return sums.subspan(std::reduce(before.begin(), before.end()), shape[dim]);
}

std::vector<Index> AttentionCall::visible_to(Index sequence, Index head, Index query) const {
  const auto count = static_cast<double>(keys.extent(2));
  std::vector<double> runs(visible_runs.size());
  if (!runs.empty()) visible_runs.read(0, visible_runs.size(), runs.data());
  const auto is = [](double stored, Index wanted) { return stored == static_cast<double>(wanted); };
  std::vector<Index> visible;
  for (auto run = runs.begin(); run != runs.end(); run += visible_runs.cols()) {
    if (!is(run[2], query) || (run[0] >= 0 && !is(run[0], sequence)) ||
        (run[1] >= 0 && !is(run[1], head)))
      continue;
    const auto end = static_cast<Index>(std::clamp(run[4], 0.0, count));
    for (auto key = static_cast<Index>(std::clamp(run[3], 0.0, count)); key < end; ++key)
      visible.push_back(key);
  }
  return visible;
}

Index StepGraph::step_count() const {
  Index count = 1;
  for (const auto& value : values) count = std::max(count, value.step + 1);
  for (const auto& end : ends) count = std::max(count, end.step + 1);
  return count;
}

NodeLists StepGraph::users() const {
  NodeLists all(nodes.size());
  for (Index number = 0; number < std::ssize(nodes); ++number) {
    for (const Index input : nodes[number].inputs) all[input].push_back(number);
  }
  return all;
}

std::vector<SourceFrame> StepGraph::frames_of(Index stack) const {
  std::vector<SourceFrame> found;
  for (const Index frame : stacks[stack]) found.push_back(frames[frame]);
  return found;
}

bool StepGraph::has_event(StepEvent::Kind kind, Index step) const {
  return std::ranges::any_of(
      events, [&](const StepEvent& event) { return event.kind == kind && event.step == step; });
}

const StepEvent* StepGraph::event_in(const Ancestry& from, StepEvent::Kind kind) const {
  const Index number = from.events[static_cast<std::size_t>(kind)];
  return number == 0 ? nullptr : &events[number - 1];
}

void StepGraph::add_events(const Ancestry& from, Ancestry& to) const {
  constexpr auto kCast = static_cast<std::size_t>(StepEvent::Kind::cast);
  const auto coarseness = [&](Index number) {
    return std::pair(number == 0 ? 0 : unit_of(events[number - 1].dtype), number);
  };
  for (std::size_t kind = 0; kind < to.events.size(); ++kind) {
    Index& own = to.events[kind];
    const Index other = from.events[kind];
    const bool has_two_casts = kind == kCast && own > 0 && other > 0 && own != other;
    own = has_two_casts ? std::ranges::max(own, other, {}, coarseness) : std::max(own, other);
  }
  to.has_collective = to.has_collective || from.has_collective;
}

std::complex<double> wave_turn(std::size_t dimensions_after, Index offset) {
  constexpr Index kPeriod = 65521;
  constexpr std::array<Index, 6> kFrequencies{25027, 27139, 17557, 9277, 14653, 21911};
  const Index turn = offset % kPeriod * kFrequencies[dimensions_after % kFrequencies.size()];
  return std::polar(1.0, 2 * std::numbers::pi * static_cast<double>(turn % kPeriod) / kPeriod);
}

double unit_of(const std::string& dtype) {
  if (dtype.starts_with("float8"))
    return unit_roundoff(dtype.starts_with("float8_e4") ? DType::e4m3 : DType::e5m2);
  constexpr std::array<std::pair<std::string_view, DType>, 4> kKnown{{{"float64", DType::fp64},
                                                                      {"float32", DType::fp32},
                                                                      {"float16", DType::fp16},
                                                                      {"bfloat16", DType::bf16}}};
  for (const auto& [name, known] : kKnown) {
    if (name == dtype) return unit_roundoff(known);
  }
  return 0;
}

std::string owner_of(const std::string& name) {
  const auto dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

bool is_inside(const std::string& module, const std::string& outer) {
  return outer.empty() || (module + '.').starts_with(outer + '.');
}

std::string shown_name(const std::string& module) { return module.empty() ? "model" : module; }

std::string tensor_name(const StepGraph& graph, const StepValue& value) {
  constexpr std::array kRoles{"input", "output", "grad_output", "grad_input"};
  const bool is_first = value.slot.empty() || value.slot == "0";
  return fmt::format("{}/{}{}", shown_name(graph.module_of(value)),
                     kRoles[static_cast<std::size_t>(value.role)],
                     is_first ? "" : '.' + value.slot);
}

}  // namespace shardiff
