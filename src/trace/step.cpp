#include "shardiff/trace/step.hpp"

#include <algorithm>
#include <numeric>

namespace shardiff {

void Totals::add(const Totals& other, double weight) {
  for (const auto member :
       {&Totals::magnitudes, &Totals::squares, &Totals::error_squares, &Totals::error_dot,
        &Totals::non_finite, &Totals::overflowed, &Totals::bits})
    this->*member += weight * (other.*member);
}

std::span<const double> Margins::along(std::size_t dim) const {
  if (sums.empty()) return {};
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

Index Steps::step_count() const {
  Index count = 1;
  for (const auto& value : values) count = std::max(count, value.step + 1);
  for (const auto& end : ends) count = std::max(count, end.step + 1);
  return count;
}

const StepEvent* Steps::event_in(const Ancestry& from, StepEvent::Kind kind) const {
  const auto found =
      std::ranges::find(from.events, kind, [&](Index event) { return events[event].kind; });
  return found == from.events.end() ? nullptr : &events[*found];
}

double unit_of(const std::string& dtype) {
  if (dtype.starts_with("float8"))
    return unit_roundoff(dtype.starts_with("float8_e4") ? DType::e4m3 : DType::e5m2);
  const std::array kKnown{"float64", "float32", "float16", "bfloat16"};
  return std::ranges::count(kKnown, dtype) > 0 ? unit_roundoff(parse_dtype(dtype)) : 0;
}

std::string owner_of(const std::string& parameter) {
  const auto dot = parameter.rfind('.');
  return dot == std::string::npos ? "" : parameter.substr(0, dot);
}

}  // namespace shardiff
