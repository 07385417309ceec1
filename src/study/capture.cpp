#include "shardiff/study/capture.hpp"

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

}  // namespace

Strings capture_files(const std::string& folder) {
  if (!std::filesystem::is_directory(folder))
    throw InputError("'{}' is neither an operator nor a folder.{}", folder,
                     suggestion(folder, operator_names()));
  Strings files;
  for (Index rank = 0; std::filesystem::exists(rank_file(folder, rank)); ++rank)
    files.push_back(rank_file(folder, rank));
  if (files.empty())
    throw InputError("{} has no rank0.safetensors. Give the folders that capture() wrote", folder);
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
    const Json manifest = parse_json(file.metadata["shardiff"], path);
    if (manifest.at("format") > 1)
      throw InputError("{} is in a newer capture format. Use a newer shardiff", path);
    if (manifest.at("world") != files.size()) {
      throw InputError(
          "{} is one of {} ranks, and its folder has {}. Did every rank finish, and in an empty "
          "folder?",
          path, plain_text(manifest["world"]), files.size());
    }
    for (const auto& layer : manifest.at("layers")) {
      if (seen.insert(layer.at("name")).second) capture.stages.push_back(stage_from(layer));
    }
    for (const auto& [name, layout] : manifest.at("layouts").items())
      capture.layouts[name] = parse_layout(layout);
    if (capture.ranks.empty()) {
      capture.settings = manifest.at("settings");
      capture.notes = manifest.value("notes", Strings{});
    }
    capture.ranks.push_back(std::move(file.tensors));
  }
  return capture;
}

}  // namespace shardiff
