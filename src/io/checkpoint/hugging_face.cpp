// Folders of safetensors or torch.save files: with an index, without one, or one for each rank.
#include <algorithm>
#include <utility>

#include "formats.hpp"
#include "shardiff/config/json.hpp"

namespace shardiff {
namespace {

// Sorted JSON, since the ordered kind takes quadratic time over many tensors.
nlohmann::json json_in(std::string_view text, const std::string& name) {
  require_header_within_limit(text.size());
  auto json = nlohmann::json::parse(text, nullptr, false);
  if (!json.is_object()) throw InputError("{} is not a JSON object", name);
  return json;
}

// transformers saves a tied weight once, and ties unless the configuration says otherwise.
bool ties_weights(FolderReader& folder) {
  if (!folder.has("config.json")) return false;
  // Python writes Infinity and NaN into it, which JSON does not have, so it is only searched.
  const Bytes config = folder.bytes("config.json");
  const std::string_view text = config.text();
  constexpr std::string_view kKey = "\"tie_word_embeddings\"";
  const auto at = text.rfind(kKey);
  const auto value =
      at == std::string_view::npos ? at : text.find_first_not_of(": \t\r\n", at + kKey.size());
  return value == std::string_view::npos || text[value] != 'f';
}

// PyTorch's writer for Hugging Face may leave each rank's part, with its offsets in the header.
// The whole's shape is not stored, so it is as far as any part reaches.
void take_parts(TensorFile& file, const std::string& name,
                std::map<std::string, PartialTensor>& parts) {
  const auto info = file.metadata.find("DCP_SHARDING_INFO");
  if (info == file.metadata.end()) return;
  const auto offsets_by_name = json_in(info->second, name + "'s sharding");
  for (const auto& [tensor_name, tensor] : std::exchange(file.tensors, {})) {
    Shape offsets;
    try {
      offsets = offsets_by_name.at(tensor_name).at("saved_offsets").get<Shape>();
    } catch (const nlohmann::json::exception&) {
      throw InputError("{} has no offsets for '{}'", name, tensor_name);
    }
    std::ignore = element_count(offsets);
    if (offsets.size() != tensor.shape().size() ||
        std::ranges::any_of(offsets, [](Index at) { return at > Index{1} << 48; }))
      throw InputError("{} has wrong offsets for '{}'", name, tensor_name);
    PartialTensor& part = parts[tensor_name];
    part.shape.resize(offsets.size());
    for (std::size_t dim = 0; dim < offsets.size(); ++dim)
      part.shape[dim] = std::max(part.shape[dim], offsets[dim] + tensor.shape()[dim]);
    part.boxes.push_back({offsets, tensor});
  }
}

Checkpoint merged(std::vector<TensorFile> files, const Strings& names, FolderReader& folder) {
  const bool is_hugging_face =
      folder.has("config.json") || std::ranges::any_of(names, [](const std::string& name) {
        return loading_order(name) || shard_set_of(name);
      });
  Checkpoint checkpoint{{},
                        is_hugging_face ? "a Hugging Face folder" : "a folder of tensor files",
                        ties_weights(folder)};
  std::map<std::string, PartialTensor> parts;
  for (std::size_t i = 0; i < files.size(); ++i) {
    if (files[i].metadata.contains("shardiff"))
      throw InputError("it is a capture. Use shardiff check");
    take_parts(files[i], names[i], parts);
    for (const auto& entry : files[i].tensors) {
      if (checkpoint.file.tensors.contains(entry.first))
        throw InputError(
            "{} and an earlier file both have '{}'. If they are ranks, give them as files after "
            "the expected side",
            names[i], entry.first);
    }
    checkpoint.file.add(std::move(files[i]));
  }
  for (auto& [name, part] : parts) add_assembled(name, std::move(part), checkpoint.file);
  return checkpoint;
}

std::vector<TensorFile> read_each(FolderReader& folder, const Strings& names) {
  std::vector<TensorFile> files;
  files.reserve(names.size());
  for (const auto& name : names) files.push_back(folder.tensors(name));
  return files;
}

// Such as model-00002-of-00003.safetensors, where no index lists them.
void note_missing_files(const Strings& names, TensorFile& file) {
  const std::string& first = names.front();
  const auto of = first.rfind("-of-");
  const auto total = of == std::string::npos
                         ? std::nullopt
                         : to_integer(first.substr(of + 4, first.find('.', of) - of - 4));
  if (total && *total > std::ssize(names) && !first.starts_with("shard-"))
    file.unreached[kUnknownTensors] =
        fmt::format("only {} of its {} files are there", names.size(), *total);
}

}  // namespace

Checkpoint read_indexed(FolderReader& folder, const std::string& index) {
  const auto json = json_in(folder.bytes(index).text(), index);
  const auto map = json.find("weight_map");
  if (map == json.end() || !map->is_object() ||
      !std::ranges::all_of(*map, [](const auto& file) { return file.is_string(); }))
    throw InputError("{} has no weight_map from names to files", index);
  std::set<std::string> present;
  for (const auto& file : *map) {
    if (folder.find(file.get<std::string>())) present.insert(file.get<std::string>());
  }
  const Strings names(present.begin(), present.end());
  Checkpoint checkpoint = merged(read_each(folder, names), names, folder);
  TensorFile& all = checkpoint.file;
  for (const auto& [name, entry] : map->items()) {
    const auto file = entry.get<std::string>();
    if (!all.tensors.contains(name) && !all.unsupported.contains(name))
      all.unreached.emplace(
          name, fmt::format(fmt::runtime(present.contains(file)
                                             ? "the index says that {} has it, and it has not"
                                             : "its file {} is missing"),
                            file));
  }
  return checkpoint;
}

Checkpoint read_unindexed(FolderReader& folder, const Strings& files) {
  std::vector<TensorFile> read = read_each(folder, files);
  if (std::ranges::any_of(read, [](const TensorFile& file) { return !file.parts.empty(); }))
    return join_ranks(std::move(read), files);
  Checkpoint checkpoint = merged(std::move(read), files, folder);
  note_missing_files(files, checkpoint.file);
  return checkpoint;
}

}  // namespace shardiff
