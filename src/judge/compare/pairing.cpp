#include "pairing.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "contents.hpp"

namespace shardiff {
namespace {

using NameSet = std::set<std::string>;
using NameRule = std::pair<std::string, std::string>;

NameSet all_names(const TensorFile& file) {
  NameSet names;
  for (const auto& entry : file.tensors) names.insert(entry.first);
  for (const auto& entry : file.unreached) names.insert(entry.first);
  for (const auto& entry : file.unsupported) names.insert(entry.first);
  return names;
}

// Each * takes the shortest text after which the next part of the pattern follows.
std::optional<std::string> apply_rule(const NameRule& rule, std::string_view name) {
  const Strings from = split(rule.first + ' ', '*');
  const Strings to = split(rule.second + ' ', '*');
  if (from.size() != to.size())
    throw InputError("--name {}={} needs as many * on both sides", rule.first, rule.second);
  if (!name.starts_with(from.front())) return std::nullopt;
  name.remove_prefix(from.front().size());
  std::string result = to.front();
  for (std::size_t part = 1; part < from.size(); ++part) {
    const auto at = part + 1 == from.size() ? name.rfind(from[part]) : name.find(from[part]);
    if (at == std::string_view::npos) return std::nullopt;
    result += std::string(name.substr(0, at)) + to[part];
    name.remove_prefix(at + from[part].size());
  }
  return name.empty() ? std::optional(result) : std::nullopt;
}

// What is left of two names without the dotted parts that both end with.
NameRule prefixes_of(const NameRule& names) {
  Strings a = split(names.first, '.');
  Strings b = split(names.second, '.');
  while (!a.empty() && !b.empty() && a.back() == b.back()) {
    a.pop_back();
    b.pop_back();
  }
  return {joined(a, ".") + (a.empty() ? "" : "."), joined(b, ".") + (b.empty() ? "" : ".")};
}

// A name with its layer and expert numbers taken out, and those numbers.
std::pair<std::string, std::string> kind_and_numbers(const std::string& name) {
  Strings parts = split(name, '.');
  std::string numbers;
  for (auto& part : parts) {
    if (!part.empty() && part.find_first_not_of("0123456789") == std::string::npos)
      numbers += std::exchange(part, "#") + '.';
  }
  return {joined(parts, "."), numbers};
}

class NamePairer {
 public:
  NamePairer(const TensorFile& expected, const TensorFile& actual)
      : tensors_{&expected.tensors, &actual.tensors},
        free_{all_names(expected), all_names(actual)} {}

  std::map<std::string, std::string> run(const CompareOptions& options) && {
    for (const NameRule& rule : options.names) {
      const std::size_t before = pairs_.size();
      for (const auto& name : NameSet(free_[0])) {
        if (const auto other = apply_rule(rule, name)) pair(name, *other);
      }
      if (pairs_.size() == before)
        throw InputError("--name {}={} pairs no tensors. The expected side's name comes first",
                         rule.first, rule.second);
    }
    for (const auto& name : NameSet(free_[0])) pair(name, name);
    if (free_[0].empty() || free_[1].empty()) return std::move(pairs_);
    // Contents alone would pair two layers that were exchanged, and hide that. So rules go first.
    const std::vector<NameRule> equal = with_equal_contents();
    follow_prefixes(equal);
    follow_kinds(equal);
    for (const auto& [own, other] : equal) pair(own, other);
    follow_modules();
    return std::move(pairs_);
  }

 private:
  void pair(const std::string& own, const std::string& other) {
    if (!free_[0].contains(own) || !free_[1].contains(other)) return;
    pairs_[own] = other;
    free_[1].erase(other);
    free_[0].erase(own);
  }

  [[nodiscard]] TensorMap free_tensors(std::size_t side) const {
    TensorMap tensors;
    for (const auto& [name, tensor] : *tensors_[side]) {
      if (free_[side].contains(name) && !is_uniform(tensor)) tensors[name] = tensor;
    }
    return tensors;
  }

  [[nodiscard]] std::vector<NameRule> with_equal_contents() const {
    const TensorMap own = free_tensors(0);
    const TensorMap others = free_tensors(1);
    const ContentIndex index(others, own);
    std::vector<NameRule> equal;
    for (const auto& [name, tensor] : own) {
      for (const auto& other : index.find_likely(tensor)) equal.emplace_back(name, other);
    }
    return equal;
  }

  // As when one side was saved under "model." or "module.".
  void follow_prefixes(const std::vector<NameRule>& equal) {
    std::map<NameRule, std::size_t> counts;
    for (const NameRule& names : equal) ++counts[prefixes_of(names)];
    for (const auto& [prefixes, count] : counts) {
      if (3 * count < equal.size()) continue;
      for (const auto& name : NameSet(free_[0])) {
        if (name.starts_with(prefixes.first))
          pair(name, prefixes.second + name.substr(prefixes.first.size()));
      }
    }
  }

  // If the layers have the same numbers on both sides, one pair of a kind gives all the others.
  void follow_kinds(const std::vector<NameRule>& equal) {
    std::array<std::map<std::string, std::map<std::string, std::string>>, 2> kinds;
    for (const std::size_t side : {0U, 1U}) {
      for (const auto& name : free_[side]) {
        const auto [kind, numbers] = kind_and_numbers(name);
        kinds[side][kind][numbers] = name;
      }
    }
    std::map<NameRule, Index> counts;
    for (const auto& [own, other] : equal)
      --counts[{kind_and_numbers(own).first, kind_and_numbers(other).first}];
    std::vector<std::pair<NameRule, Index>> likeliest(counts.begin(), counts.end());
    std::ranges::stable_sort(likeliest, {}, &std::pair<NameRule, Index>::second);
    for (const auto& [rule, count] : likeliest) {
      const auto& own = kinds[0][rule.first];
      auto& others = kinds[1][rule.second];
      if (!std::ranges::equal(own | std::views::keys, others | std::views::keys)) continue;
      for (const auto& [numbers, name] : own) pair(name, others[numbers]);
    }
  }

  // A bias of zeros has no contents to be known by, but it goes with its module's weight.
  void follow_modules() {
    const auto module_of_name = [](const std::string& name) {
      return name.substr(0, name.rfind('.') + 1);
    };
    std::map<std::string, std::string> modules;
    for (const auto& [own, other] : pairs_) modules[module_of_name(own)] = module_of_name(other);
    for (const auto& name : NameSet(free_[0])) {
      const auto module = modules.find(module_of_name(name));
      if (module != modules.end()) pair(name, module->second + name.substr(module->first.size()));
    }
  }

  std::array<const TensorMap*, 2> tensors_;
  std::array<NameSet, 2> free_;
  std::map<std::string, std::string> pairs_;
};

}  // namespace

std::map<std::string, std::string> pair_names(const TensorFile& expected, const TensorFile& actual,
                                              const CompareOptions& options) {
  return NamePairer(expected, actual).run(options);
}

}  // namespace shardiff
