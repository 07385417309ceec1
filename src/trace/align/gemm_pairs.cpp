#include "shardiff/trace/gemm_pairs.hpp"

#include <algorithm>

#include "names.hpp"

namespace shardiff {
namespace {

// A module, a pass, the transposes, and how many such products came before in that call.
using GemmSite = std::tuple<std::string, bool, std::string, Index>;

std::vector<std::pair<GemmSite, GemmShape>> gemms_by_site(const StepGraph& graph) {
  std::vector<std::pair<GemmSite, GemmShape>> found;
  std::map<std::tuple<Index, Index, bool, std::string>, Index> earlier;
  for (const CapturedGemm& gemm : graph.gemms) {
    const std::string& transposes = gemm.shape.transposes;
    const Index number = earlier[{gemm.rank, gemm.call, gemm.is_backward, transposes}]++;
    const std::string module = gemm.call < 0 ? "" : graph.calls[gemm.call].module;
    found.push_back({{module, gemm.is_backward, transposes, number}, gemm.shape});
  }
  return found;
}

}  // namespace

std::vector<GemmPair> pair_gemms(const StepGraph& reference, StepGraph& candidate) {
  renumber_modules(reference, candidate);
  std::map<GemmSite, std::set<GemmShape, std::greater<>>> shards;
  for (const auto& [site, shape] : gemms_by_site(candidate)) shards[site].insert(shape);
  std::vector<GemmPair> pairs;
  std::set<GemmSite> seen;
  for (const auto& [site, whole] : gemms_by_site(reference)) {
    if (!seen.insert(site).second) continue;
    pairs.push_back(
        {std::get<0>(site), std::get<1>(site), whole, {shards[site].begin(), shards[site].end()}});
  }
  return pairs;
}

}  // namespace shardiff
