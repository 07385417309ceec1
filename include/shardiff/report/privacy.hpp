#pragma once

#include <set>
#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/report/bodies.hpp"

// People post reports in public, so none holds a host name, a user name, a home path or a
// token's id.
namespace shardiff {

// A path without anything that could name its owner: of an absolute one, the last two parts.
[[nodiscard]] std::string public_path(const std::string& path);
// A message with each of its paths treated so.
[[nodiscard]] std::string public_text(const std::string& message);

// Settings, at any depth, with the paths under `inputs` treated so.
[[nodiscard]] Json with_public_paths(Json json, bool holds_paths = false);

// The largest logit or gradient of a row lies in some token's column. So tensors with an extent
// among `vocabulary` lose every index, location and map.
void hide_token_ids(const std::set<Index>& vocabulary, JudgedBody& body);

}  // namespace shardiff
