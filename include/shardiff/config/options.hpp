#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "shardiff/config/case.hpp"
#include "shardiff/config/json.hpp"

// The table of options: what each is called, what it means, and which field it sets.
namespace shardiff {

struct OptionInfo {
  std::string key;
  std::string group;
  std::string help;
  std::string value_name;  // empty for a switch
  std::string default_text;
  bool per_side = false;  // also takes the prefixes unsharded. and sharded.
};

[[nodiscard]] const std::vector<OptionInfo>& option_list();

struct Limits {
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
};

// One option bound to the field that it sets.
struct Field {
  std::string_view key;
  std::string_view help;
  std::string_view group;
  Limits limits;
  void* target;
  void (*parse)(const std::string& text, void* target);
  Json (*json)(const void* target);
  std::string (*value_name)();
};

[[nodiscard]] std::vector<Field> case_fields(Case& c);
[[nodiscard]] std::vector<Field> kernel_fields(KernelOptions& k);

}  // namespace shardiff
