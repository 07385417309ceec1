#include "zero_partitions.hpp"

#include <algorithm>

#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

Tensor parameter_at(const Tensor& flat, Index first, Index count, const std::string& name) {
  if (first > flat.size() || count > flat.size() - first)
    throw InputError("its partitions end before '{}' does. Is a rank's file from another run?",
                     name);
  return slice(flat, 0, {first, count});
}

struct ExpertName {
  std::string layer;  // all before the number
  Index number = 0;
  std::string rest;
};

std::optional<ExpertName> expert_in(const std::string& name) {
  constexpr std::string_view kExperts = "deepspeed_experts.";
  constexpr Index kMostExperts = 1'000'000;
  const auto found = name.find(kExperts);
  if (found == std::string::npos) return std::nullopt;
  const auto first = found + kExperts.size();
  const auto end = std::min(name.find('.', first), name.size());
  const auto number = to_integer(name.substr(first, end - first));
  if (!number || *number < 0 || *number > kMostExperts) return std::nullopt;
  return ExpertName{name.substr(0, first), *number, name.substr(end)};
}

}  // namespace

Tensor end_to_end(const std::vector<Tensor>& parts) {
  std::vector<Tensor> flat;
  for (const Tensor& part : parts) {
    if (part.dtype() != parts.front().dtype())
      throw InputError("its partitions have different dtypes");
    if (part.size() > 0) flat.push_back(part.flattened());
  }
  return flat.empty() ? filled(DType::fp32, {0}, 0) : concatenate(flat, 0);
}

TensorMap cut_runs(const ZeroGroup& group, const std::vector<Tensor>& partitions) {
  const Tensor flat = end_to_end(partitions);
  TensorMap tensors;
  Index first = 0;
  for (const auto& [name, shape, padding] : group) {
    tensors[name] = parameter_at(flat, first, element_count(shape), name).reshaped(shape);
    first += element_count(shape) + std::clamp<Index>(padding, 0, flat.size());
  }
  if (flat.size() - first >= 2 * std::ssize(partitions))
    throw InputError("{} of a group's partitions belong to no parameter",
                     counted(flat.size() - first, "element"));
  return tensors;
}

std::optional<WholeParameters> cut_whole_parameters(const ZeroGroup& group,
                                                    const std::vector<Tensor>& weights,
                                                    const std::vector<Tensor>& state) {
  WholeParameters whole;
  Range run;
  for (std::size_t rank = 0; rank < state.size(); ++rank) {
    run = {run.end(), weights[rank].size()};
    const Tensor flat = state[rank].flattened();
    Index first = 0;
    Index taken = 0;
    for (const auto& [name, shape, padding] : group) {
      const Index count = element_count(shape);
      if (first < run.end() && run.begin < first + count) {
        if (count > flat.size() - taken) return std::nullopt;
        const Tensor own = slice(flat, 0, {taken, count}).reshaped(shape);
        const auto [copy, is_new] = whole.tensors.emplace(name, own);
        if (!is_new && !bitwise_equal(copy->second, own)) whole.unequal.push_back(name);
        taken += count;
      }
      first += count + std::clamp<Index>(padding, 0, run.end());
    }
    if (taken != flat.size()) return std::nullopt;
  }
  return whole;
}

TensorMap cut_equal_shares(const ZeroGroup& group, const std::vector<Tensor>& flats, Index& first) {
  TensorMap tensors;
  for (const auto& [name, shape, padding] : group) {
    const Index share = ceil_div(element_count(shape), std::ssize(flats));
    std::vector<Tensor> parts;
    parts.reserve(flats.size());
    for (const Tensor& flat : flats) parts.push_back(parameter_at(flat, first, share, name));
    tensors[name] = parameter_at(end_to_end(parts), 0, element_count(shape), name).reshaped(shape);
    first += share;
  }
  return tensors;
}

ZeroGroup with_global_experts(ZeroGroup group, Index expert_rank,
                              const std::vector<ZeroGroup>& all_groups) {
  std::map<std::string, Index> local_counts;
  for (const ZeroGroup& each : all_groups) {
    for (const auto& parameter : each) {
      if (const auto expert = expert_in(parameter.name))
        local_counts[expert->layer] = std::max(local_counts[expert->layer], expert->number + 1);
    }
  }
  for (auto& parameter : group) {
    const auto expert = expert_in(parameter.name);
    if (!expert) throw UnsupportedTensor("its expert's number is not in its name");
    const Index number = (expert_rank * local_counts[expert->layer]) + expert->number;
    parameter.name = fmt::format("{}{}{}", expert->layer, number, expert->rest);
  }
  return group;
}

}  // namespace shardiff
