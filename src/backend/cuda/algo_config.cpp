#include "shardiff/backend/cuda/algo_config.hpp"

#include <algorithm>
#include <array>

#include "shardiff/config/values.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr std::array<std::pair<const char*, std::string AlgoConfig::*>, 4> kShapeFields{
    {{"tile", &AlgoConfig::tile},
     {"stages", &AlgoConfig::stages},
     {"inner", &AlgoConfig::inner},
     {"cluster", &AlgoConfig::cluster}}};
constexpr std::array<std::pair<const char*, Index AlgoConfig::*>, 4> kCountFields{
    {{"split-k", &AlgoConfig::split_k},
     {"swizzle", &AlgoConfig::swizzle},
     {"custom", &AlgoConfig::custom},
     {"scheduling", &AlgoConfig::scheduling}}};

void set_algo_field(AlgoConfig& config, const std::string& key, const std::string& value) {
  if (key == "id") return parse_value(value, config.id);
  if (key == "scheme") return parse_value(value, config.scheme);
  for (const auto& [name, field] : kShapeFields) {
    if (key == name) return parse_value(value, config.*field);
  }
  for (const auto& [name, field] : kCountFields) {
    if (key == name) return parse_value(value, config.*field);
  }
  throw InputError("'{}' is not a field of a cuBLASLt algorithm", key);
}

}  // namespace

std::string algo_text(const AlgoConfig& config) {
  const AlgoConfig usual;
  Strings fields;
  if (config.classic) fields.emplace_back("classic");
  if (config.id) fields.push_back(fmt::format("id={}", *config.id));
  for (const auto& [name, field] : kShapeFields) {
    if (!(config.*field).empty()) fields.push_back(fmt::format("{}={}", name, config.*field));
  }
  for (const auto& [name, field] : kCountFields) {
    if (config.*field != usual.*field) fields.push_back(fmt::format("{}={}", name, config.*field));
  }
  if (config.scheme) fields.push_back("scheme=" + word_for(*config.scheme));
  return joined(fields, ",");
}

bool is_cublas_algorithm(const std::string& text) {
  return text.starts_with("id=") || text.starts_with("classic");
}

AlgoConfig parse_algo(const std::string& text) {
  AlgoConfig config;
  try {
    if (!is_cublas_algorithm(text)) throw InputError("'{}' is not a cuBLAS algorithm", text);
    for (const auto& field : split(text, ',')) {
      config.classic = config.classic || field == "classic";
      if (field != "classic")
        set_algo_field(config, field.substr(0, field.find('=')), field.substr(field.find('=') + 1));
    }
  } catch (const InputError& error) {
    throw InputError("--algo: {}. shardiff algos lists them", error.what());
  }
  return config;
}

Algorithm described_algorithm(const AlgoConfig& config, DType out) {
  const Index splits = std::max<Index>(config.split_k, 1);
  const bool narrow =
      splits > 1 &&
      config.scheme.value_or(SplitScheme::compute_type) != SplitScheme::compute_type &&
      bytes_of(out) < 4;
  return {algo_text(config), narrow, splits};
}

// docs/simulator.md says where these rules come from.
std::optional<Schedule> known_schedule(const std::string& algo, const std::string& gpu, DType input,
                                       Index k) {
  const AlgoConfig config = parse_algo(algo);
  const Index id = config.id.value_or(-1);
  if (gpu != "h100" || config.split_k < 0 || config.scheduling != 0) return std::nullopt;
  Schedule schedule{.split_k = std::max<Index>(config.split_k, 1),
                    .scheme = config.scheme.value_or(SplitScheme::compute_type)};
  if (id == 16 && input == DType::fp32 && schedule.split_k == 1) return schedule;
  if (id == 66 && is_fp8(input) && schedule.split_k == 1 && config.stages == "128xAUTO")
    return Schedule{.promote_every = 128};
  if (!is_16_bit(input)) return std::nullopt;
  // It has been seen only with one term, where every schedule gives the same bits.
  if (id == 12 && k == 1) return Schedule{};
  if (id == 66 && config.stages == "64xAUTO") return schedule;

  constexpr std::array<std::string_view, 15> kMeasuredStages{
      "32x1", "32x2", "32x3", "32x4", "32x5", "32x6",  "32x10", "64x1",
      "64x2", "64x3", "64x4", "64x5", "64x6", "128x1", "128x2"};
  const bool cutlass = id == 21 || id == 23 || id == 24;
  if (!cutlass || std::ranges::count(kMeasuredStages, config.stages) == 0) return std::nullopt;
  schedule.remainder = Remainder::first;
  schedule.k_block = to_integer(split(config.stages, 'x').front()).value_or(0);
  schedule.grain = k % 64 == 0 ? 64 : 8;
  return schedule;
}

}  // namespace shardiff
