#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/mesh/layout.hpp"

// The tensor files that check and compare are given, and the flags that describe them.
namespace shardiff {

// Each NAME=VALUE in a list of the config.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> assignments(const Json& config,
                                                                           const std::string& key);
[[nodiscard]] Layouts layouts_from(const Json& config);

// The first file, and then the rest in numeric order.
[[nodiscard]] Strings in_rank_order(Strings files);

void require_ranks_within_limit(Index ranks);
[[nodiscard]] std::vector<TensorFile> read_all(const Strings& files, Strings& warnings);

}  // namespace shardiff
