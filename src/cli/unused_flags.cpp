// A flag that nothing reads is accepted, so that one script can serve every operator and machine.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <set>

#include "command.hpp"
#include "shardiff/ops/registry.hpp"

namespace shardiff {
namespace {

std::string backend_in_use(const Case& config) {
  if (config[kBackend] != "auto") return config[kBackend];
  return config[kCollective] == Collective::nccl || runs_on_gpu(backend_settings(config)) ? "cuda"
                                                                                          : "cpu";
}

// `why_unused` is empty for an option that is used.
Strings warn(const Arguments& arguments,
             const std::function<std::string(const AnyOption&)>& why_unused) {
  std::map<std::string, Strings> by_reason;
  for (const AnyOption* option : all_options()) {
    for (const std::string prefix : {"", "unsharded.", "sharded."}) {
      const std::string key = prefix + std::string(option->key);
      if (arguments.settings.contains(key)) by_reason[why_unused(*option)].push_back("--" + key);
    }
  }
  by_reason.erase("");
  Strings warnings;
  for (const auto& [reason, flags] : by_reason) {
    warnings.push_back(fmt::format("{} changed nothing: {}.", joined(flags, ", "), reason));
    std::fputs(fmt::format("shardiff: warning: {}\n", printable(warnings.back())).c_str(), stderr);
  }
  return warnings;
}

}  // namespace

Strings warn_of_unused_flags(const Arguments& arguments, const std::vector<Case>& cases) {
  const bool runs_kernels = arguments.all.front() != "check";
  std::set<std::pair<std::string, std::string>> kinds;
  for (const auto& config : cases)
    kinds.emplace(config[kOp], runs_kernels ? backend_in_use(config) : "");
  const Operator& first = find_operator(kinds.begin()->first);
  const bool one_operator = kinds.begin()->first == kinds.rbegin()->first;
  return warn(arguments, [&](const AnyOption& option) -> std::string {
    const auto any_reads = [&](bool on_its_backend) {
      return std::ranges::any_of(kinds, [&](const auto& kind) {
        return is_read(option, find_operator(kind.first), on_its_backend ? kind.second : "");
      });
    };
    if (any_reads(true)) return "";
    if (any_reads(false))
      return fmt::format("the {} backend has no use for that", kinds.begin()->second);
    if (!one_operator) return "no operator of this config has a use for that";
    if (option.topic != Topic::sizes || !first.kernel)
      return fmt::format("{} has no use for that", first.name);
    Strings sizes;
    for (const AnyOption* size : first.kernel->sizes) sizes.emplace_back(size->key);
    return fmt::format("the sizes of {} are --{}", first.name, joined(sizes, ", --"));
  });
}

Strings warn_of_flags_beside_captures(const Arguments& arguments) {
  return warn(arguments, [](const AnyOption& option) {
    return option.topic == Topic::judgement ? "" : "a capture records its own";
  });
}

}  // namespace shardiff
