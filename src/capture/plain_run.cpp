// Reads the probes of a rank's plain run, which lie in a folder beside its capture.
#include <filesystem>
#include <utility>

#include "read_graph.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

std::vector<Sketch> sketches_in(const TensorMap& tensors, std::size_t count) {
  std::vector<Sketch> sketches(count);
  if (count == 0) return sketches;
  const auto found = tensors.find("/probes");
  if (found == tensors.end() || found->second.dtype() != DType::fp64 ||
      std::cmp_not_equal(found->second.byte_count(), count * sizeof(Sketch)))
    throw InputError("/probes has the wrong dtype or size");
  found->second.copy(0, found->second.size(), reinterpret_cast<std::byte*>(sketches.data()));
  return sketches;
}

void add_plain_run(StepGraph& graph, const Json& step, const std::string& capture_file) {
  const std::filesystem::path own = capture_file;
  const std::string path = own.parent_path() / "plain" / own.filename();
  if (!step.contains("probes") || !std::filesystem::exists(path)) return;
  TensorFile file = read_tensor_file(path);
  const Json manifest = parse_json(file.metadata["shardiff"], path);
  if (manifest.at("plain_run_of") != step["probes"].at("id")) return;  // of an earlier capture
  const auto counts = manifest.at("counts").get<std::vector<Index>>();
  if (counts.size() != step["probes"].at("entries").size())
    throw InputError("{} has other tensors than its capture", path);
  const auto sketches = sketches_in(file.tensors, counts.size());
  const auto probes = std::span(graph.probes).last(counts.size());
  for (std::size_t number = 0; number < counts.size(); ++number) {
    if (counts[number] == probes[number].count) probes[number].plain = sketches[number];
  }
  ++graph.plain_ranks;
}

}  // namespace shardiff
