#pragma once

#include <array>
#include <map>

#include "shardiff/config/option.hpp"

namespace shardiff {

enum class RunSide : std::uint8_t { unsharded, sharded };
template <>
inline Strings spellings<RunSide>() {
  return {"unsharded", "sharded"};
}
inline constexpr std::array kRunSides{RunSide::unsharded, RunSide::sharded};

// One experiment: the options that were given a value. Any other has its default.
class Case {
 public:
  template <class T>
  [[nodiscard]] const T& on(RunSide side, const Option<T>& option) const {
    return *std::any_cast<T>(&value_of(option, side));
  }
  // Of an option that the sides may set apart, the sharded side's.
  template <class T>
  [[nodiscard]] const T& operator[](const Option<T>& option) const {
    return on(RunSide::sharded, option);
  }
  template <class T>
  void set(const Option<T>& option, const std::type_identity_t<T>& value) {
    for (const RunSide side : kRunSides) set_value(option, side, value);
  }
  [[nodiscard]] bool has(const AnyOption& option) const {
    return values_.contains({&option, RunSide::sharded});
  }

  [[nodiscard]] const std::any& value_of(const AnyOption& option, RunSide side) const {
    const auto found = values_.find({&option, side});
    return found == values_.end() ? option.fallback : found->second;
  }
  void set_value(const AnyOption& option, RunSide side, std::any value) {
    values_[{&option, side}] = std::move(value);
  }

 private:
  std::map<std::pair<const AnyOption*, RunSide>, std::any> values_;
};

}  // namespace shardiff
