#include "shardiff/study/given_files.hpp"

#include <algorithm>
#include <cctype>

#include "shardiff/mesh/layout.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

void require_ranks_within_limit(Index ranks) {
  if (ranks > kMaxRanks) throw InputError("{} ranks were given; the limit is {}", ranks, kMaxRanks);
}

std::vector<TensorFile> read_all(const Strings& files, Strings& warnings) {
  require_ranks_within_limit(std::ssize(files) - 1);
  std::vector<TensorFile> read;
  for (const auto& path : files) {
    read.push_back(read_tensor_file(path));
    warnings.insert(warnings.end(), read.back().warnings.begin(), read.back().warnings.end());
  }
  return read;
}

std::vector<std::pair<std::string, std::string>> assignments(const Json& config,
                                                             const std::string& key) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string item : config.value(key, Json::array())) {
    const auto equals = key == "layout" ? item.rfind('=') : item.find('=');
    if (equals == std::string::npos || equals == 0)
      throw InputError("--{} takes NAME=VALUE, not '{}'", key, item);
    pairs.emplace_back(item.substr(0, equals), item.substr(equals + 1));
  }
  return pairs;
}

Layouts layouts_from(const Json& config) {
  const Mesh mesh = parse_mesh(config.value("mesh", ""));
  Layouts layouts;
  for (const auto& [name, layout] : assignments(config, "layout"))
    layouts[name] = parse_layout(layout, mesh);
  return layouts;
}

Strings in_rank_order(Strings files) {
  // Only names that differ in nothing but digits have an order of their own.
  const auto stem = [](std::string name) {
    std::erase_if(name, [](unsigned char c) { return std::isdigit(c) != 0; });
    return name;
  };
  if (files.size() > 2 && std::all_of(files.begin() + 1, files.end(), [&](const auto& name) {
        return stem(name) == stem(files[1]);
      })) {
    std::stable_sort(files.begin() + 1, files.end(), natural_less);
  }
  return files;
}

}  // namespace shardiff
