#pragma once

#include <deque>
#include <string>
#include <vector>

#include "shardiff/io/mapped_file.hpp"

namespace shardiff {

// A pickle as inert data. A call is recorded with its arguments, and never made.
struct PickleNode {
  enum class Kind : std::uint8_t { other, integer, text, sequence, dict, global, call, persistent };
  Kind kind = Kind::other;
  Index integer = 0;
  std::string text;  // a string, or a global's "module.name"
  // A sequence's items, a dict's keys and values in turn, or what was put into a call's result.
  std::vector<PickleNode*> items;
  bool keyed = false;  // `items` holds keys and values
  PickleNode* callee = nullptr;
  PickleNode* arguments = nullptr;  // of a call, or a persistent id
  PickleNode* state = nullptr;
};

// Nodes can share children and form cycles, so they are owned together.
struct Pickle {
  std::deque<PickleNode> nodes;
  const PickleNode* root = nullptr;
};

// Protocols 2 to 5.
[[nodiscard]] Pickle parse_pickle(const Bytes& bytes);

}  // namespace shardiff
