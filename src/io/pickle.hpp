#pragma once

#include <deque>
#include <string>
#include <vector>

#include "shardiff/io/mapped_file.hpp"

namespace shardiff {

// A pickle as inert data. A call is recorded with its arguments, and never made.
struct PickleNode {
  enum class Kind : std::uint8_t {
    other,
    integer,
    real,
    text,
    sequence,
    dict,
    global,
    call,
    persistent
  };
  Kind kind = Kind::other;
  Index integer = 0;
  std::string text;  // a number, the start of a string, or a global's "module.name"
  Bytes bytes;       // all of a string
  // A sequence's items, a dict's keys and values in turn, or what was put into a call's result.
  std::vector<PickleNode*> items;
  bool keyed = false;  // `items` holds keys and values
  PickleNode* callee = nullptr;
  PickleNode* arguments = nullptr;  // of a call, or a persistent id
  PickleNode* state = nullptr;

  // A dict's value or an object's attribute, or null.
  [[nodiscard]] const PickleNode* find(std::string_view key) const;
  // These throw InputError if the node is not of that form.
  [[nodiscard]] const PickleNode& at(std::string_view key) const;
  [[nodiscard]] const PickleNode& item(std::size_t position) const;
  [[nodiscard]] const PickleNode& argument(std::size_t position) const;
  [[nodiscard]] Index as_integer() const;
  [[nodiscard]] Shape as_shape() const;  // of a tuple, a list or a torch.Size

  [[nodiscard]] bool is_persistent(std::string_view what) const {
    return kind == Kind::persistent && !arguments->items.empty() &&
           arguments->items.front()->text == what;
  }
  [[nodiscard]] std::string_view function() const {
    return callee == nullptr ? std::string_view() : callee->text;
  }
};

// Nodes can share children and form cycles, so they are owned together.
struct Pickle {
  std::deque<PickleNode> nodes;
  const PickleNode* root = nullptr;
};

// Protocols 2 to 5. Leaves in `rest` what follows the pickle.
[[nodiscard]] Pickle parse_pickle(Bytes& rest);

}  // namespace shardiff
