#include <algorithm>
#include <set>

#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {
namespace {

// Other seeds must agree too: in 16 bits, two orders of addition often round alike by luck.
std::set<std::string> equal_results(const Experiment& experiment, Case variant,
                                    std::set<std::string> names) {
  for (Index trial = 0; trial < (variant[kInputs].empty() ? 3 : 1) && !names.empty();
       ++trial, variant.set(kSeed, variant[kSeed] + 1)) {
    const Evidence evidence = experiment.execute(variant).evidence;
    std::erase_if(names, [&](const std::string& name) {
      const Tensor& full = evidence.full.at(name);
      const Joined held = join(name, full.shape(), evidence.ranks, evidence.layouts);
      return !held.replicas_agree() || !bitwise_equal(full, held.tensor());
    });
  }
  return names;
}

}  // namespace

std::vector<RemedyEntry> find_remedies(const Experiment& experiment, const Case& config,
                                       const Judgement& judgement) {
  std::set<std::string> results;
  std::set<std::string> differing;
  for (const auto& tensor : judgement.tensors) {
    if (tensor.is_result) results.insert(tensor.name);
    if (tensor.is_result && tensor.verdict != Verdict::identical) differing.insert(tensor.name);
  }
  const Json before = settings_of(config);
  Json aligned = Json::object();
  for (const auto& [key, value] : before.items()) {
    if (key.starts_with("unsharded.")) aligned["sharded." + key.substr(key.find('.') + 1)] = value;
  }
  std::vector<RemedyEntry> remedies;
  std::size_t best = 0;
  std::vector<Json> tried{Json::object()};
  // The first attempt only gives the sharded side the unsharded options. The rest add to that.
  std::vector<Json> extras = experiment.op().runnable().remedies(config);
  extras.insert(extras.begin(), Json::object());
  for (const auto& extra : extras) {
    const Json change = overlaid(aligned, extra);
    if (std::ranges::count(tried, change) > 0) continue;
    tried.push_back(change);
    std::set<std::string> equal;
    try {
      const Case variant = settled_case(experiment.op(), parse_case(overlaid(before, change)));
      equal = equal_results(experiment, variant, results);
    } catch (const InputError&) {
      continue;  // this setting does not apply to these sizes
    } catch (const Unsupported&) {
      continue;
    }
    Strings mended;
    std::ranges::set_intersection(equal, differing, std::back_inserter(mended));
    if (mended.size() <= best) continue;
    best = mended.size();
    Strings flags;
    for (const auto& [key, value] : change.items())
      flags.push_back(value == true ? "--" + key : fmt::format("--{}={}", key, plain_text(value)));
    remedies.push_back({shell_command(flags), change, mended, equal == results});
    if (equal == results) break;
  }
  return remedies;
}

}  // namespace shardiff
