#include "context.hpp"

namespace shardiff {

const SharedParameter& DiagnosisContext::parameter(const std::string& name) const {
  return *std::ranges::find(parameters, name, &SharedParameter::name);
}

std::array<Whole, 2> DiagnosisContext::wholes(const SharedParameter& parameter,
                                              ShardSummary::Kind kind, Index in_step,
                                              bool unclipped) const {
  if (in_step < 0) return {parameter.reference, parameter.candidate};
  return {add_up(matcher.reference, parameter.reference,
                 pieces[0].later(parameter.reference, kind, in_step), unclipped),
          add_up(matcher.candidate, parameter.candidate,
                 pieces[1].later(parameter.candidate, kind, in_step), unclipped)};
}

std::vector<Index> spread_over(const std::vector<Index>& numbers, std::size_t most) {
  if (numbers.size() <= most) return numbers;
  std::vector<Index> some(most);
  for (std::size_t i = 0; i < most; ++i) some[i] = numbers[i * (numbers.size() - 1) / (most - 1)];
  return some;
}

}  // namespace shardiff
