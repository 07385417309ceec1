#include "shardiff/study/capture.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

Stage stage_from(const Json& layer) {
  const std::string kind = layer.at("kind");
  for (const Formula* formula :
       {&kLinearFormula, &kLayerNormFormula, &kRmsNormFormula, &kClipFormula}) {
    if (formula->name != kind) continue;
    const Constants constants{layer.value("eps", 0.0), layer.value("max_norm", 1.0),
                              parse_word<NormType>(layer.value("norm_type", "2"))};
    return {.name = layer.at("name"),
            .prefix = plain_text(layer.at("name")) + '/',
            .formula = formula,
            .constants = constants,
            .autocast = parse_dtype(layer.value("autocast", "fp64"))};
  }
  throw InputError("a captured layer is of the unknown kind '{}'. Use a newer shardiff", kind);
}

// ", such as a/full, a/sharded", for someone who gave their parent.
std::string captures_inside(const std::string& folder) {
  Strings inner;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (std::error_code ignored; std::filesystem::exists(rank_file(entry.path(), 0), ignored))
      inner.push_back(entry.path());
  }
  std::ranges::sort(inner);
  return inner.empty() ? "" : ", such as " + listed(inner, 2);
}

// `seen` holds the names of the layers that earlier ranks had.
void add_manifest(const Json& manifest, const std::string& path, std::size_t world,
                  std::set<std::string>& seen, Capture& capture) {
  if (manifest.at("format") > 1)
    throw InputError("{} is in a newer capture format. Use a newer shardiff", path);
  if (manifest.at("world") != world) {
    throw InputError(
        "{} is one of {} ranks, and its folder has {}. Did every rank finish, and in an empty "
        "folder?",
        path, plain_text(manifest["world"]), world);
  }
  for (const auto& layer : manifest.at("layers")) {
    if (seen.insert(layer.at("name")).second) capture.stages.push_back(stage_from(layer));
  }
  for (const auto& [name, layout] : manifest.at("layouts").items())
    capture.layouts[name] = parse_layout(layout);
  if (capture.stages.empty()) throw InputError("{} lists no layer. Capture it again", path);
  if (capture.ranks.empty()) {
    capture.settings = manifest.at("settings");
    capture.notes = manifest.value("notes", Strings{});
  }
}

}  // namespace

Strings capture_files(const std::string& folder) {
  if (!std::filesystem::is_directory(folder))
    throw InputError("{} is not a folder. Give the folders that capture() wrote", folder);
  Strings files;
  for (Index rank = 0; std::filesystem::exists(rank_file(folder, rank)); ++rank)
    files.push_back(rank_file(folder, rank));
  if (files.empty())
    throw InputError("{} has no rank0.safetensors. Give the folders that capture() wrote{}", folder,
                     captures_inside(folder));
  if (std::ssize(files) > kMaxRanks)
    throw InputError("{} has {} ranks; the limit is {}", folder, files.size(), kMaxRanks);
  return files;
}

Capture read_capture(const Strings& files) {
  Capture capture;
  std::set<std::string> seen;
  for (const auto& path : files) {
    TensorFile file = read_tensor_file(path);
    if (!file.metadata.contains("shardiff"))
      throw InputError(
          "{} was not written by capture(). For plain tensor files, use check OP FULL RANK...",
          path);
    try {
      add_manifest(parse_json(file.metadata["shardiff"], path), path, files.size(), seen, capture);
    } catch (const Json::exception& error) {
      throw InputError("the list of layers in {} is damaged ({}). Capture it again", path,
                       error.what());
    }
    capture.ranks.push_back(std::move(file.tensors));
  }
  return capture;
}

}  // namespace shardiff
