#pragma once

#include <string>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

inline constexpr Index kMaxCases = 10'000'000;

// The cases of a config file: each entry of `cases`, at each point of `axes`, over the file's other
// keys. They are computed by number and never listed, so a plan of any size takes no memory.
class Plan {
 public:
  // `flags` override everything in the file; a flag that names an axis removes it.
  // The file's `inputs` are relative to its `folder`.
  Plan(const Json& file, Json flags, std::string folder = "");

  [[nodiscard]] Index size() const { return size_; }
  [[nodiscard]] Json settings(Index number) const;
  // Where a case lies: its value on each axis, and under "case" its label if there are several.
  [[nodiscard]] Json point(Index number) const;
  // Equal for plans with the same cases.
  [[nodiscard]] Json description() const;

 private:
  struct Axis {
    std::string key;
    Json values;  // a list, or null for the range below
    Index from = 0;
    Index step = 1;
    Index count = 0;
    [[nodiscard]] Json value(Index position) const;
  };
  static Axis parse_axis(const std::string& key, const Json& spec);
  [[nodiscard]] Index points() const { return size_ / std::ssize(cases_); }

  std::string folder_;
  Json base_;
  Json flags_;
  std::vector<Json> cases_;
  std::vector<Axis> axes_;
  Index size_ = 1;
};

}  // namespace shardiff
