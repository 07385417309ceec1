// PyTorch's distributed checkpoint. A pickled .metadata lists each tensor's chunks, and says where
// in which file each one lies. Megatron's torch_dist is the same, with its layers stacked.
#include <algorithm>
#include <cctype>

#include "../torch_tensor.hpp"
#include "formats.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

struct StoredItem {
  std::string file;
  Index offset = 0;
  Index length = 0;
  bool is_transformed = false;
};

bool is_optimizer_state(const std::string& name) {
  return std::ranges::any_of(split(name, '.'), [](const std::string& part) {
    return part == "optim" || part.starts_with("optimizer") || part == "exp_avg" ||
           part == "exp_avg_sq" || part == "rng_state" || part.starts_with("rng_state/");
  });
}

class DistributedReader {
 public:
  explicit DistributedReader(FolderReader& folder) : folder_(folder) {}

  void add_metadata(const std::string& name) {
    Bytes bytes = folder_.bytes(name);
    require_header_within_limit(bytes.size);
    const Pickle pickle = parse_pickle(bytes);
    const auto& places = pickle.root->at("storage_data").items;
    for (std::size_t i = 0; i + 1 < places.size(); i += 2) {
      const PickleNode* offsets = places[i]->find("offset");
      const PickleNode& info = *places[i + 1];
      const PickleNode* transforms = info.find("transform_descriptors");
      items_[{places[i]->at("fqn").text, offsets != nullptr ? offsets->as_shape() : Shape{}}] = {
          info.at("relative_path").text, info.at("offset").as_integer(),
          info.at("length").as_integer(), transforms != nullptr && !transforms->items.empty()};
    }
    const auto& entries = pickle.root->at("state_dict_metadata").items;
    for (std::size_t i = 0; i + 1 < entries.size(); i += 2)
      add_entry(entries[i]->text, *entries[i + 1]);
  }

  Checkpoint finish() && {
    Checkpoint checkpoint{{}, "a PyTorch distributed checkpoint"};
    checkpoint.may_hold_state = true;
    TensorFile& file = checkpoint.file;
    for (const auto& [key, item] : items_) {
      const auto bounded = [](Index size) { return std::clamp<Index>(size, 0, Index{1} << 60); };
      Index& end = ends_of_objects_[item.file];
      if (objects_.contains(key.first))
        end = std::max(end, bounded(item.offset) + bounded(item.length));
    }
    for (const auto& name : objects_)
      attempt(name, file,
              [&] { file.add(parse_tensor_file(bytes_of_item(item_at(name, {}))), name); });
    for (const auto& each : tensors_)
      attempt(each.first, file, [&] { add_tensor(each.first, each.second, file); });
    for (const auto& [name, tensor] : file.tensors) {
      if (is_optimizer_state(name)) checkpoint.optimizer_state.insert(name);
    }
    for (const auto& [name, reason] : file.unreached) {
      if (is_optimizer_state(name)) checkpoint.optimizer_state.insert(name);
    }
    return checkpoint;
  }

 private:
  struct Entry {
    Shape shape;
    std::string dtype;
    std::vector<std::pair<Shape, Shape>> chunks;  // offsets and sizes
  };

  void add_entry(const std::string& name, const PickleNode& node) {
    if (node.function().ends_with("BytesStorageMetadata")) {
      objects_.insert(name);
      return;
    }
    const PickleNode& properties = node.at("properties");
    const PickleNode* dtype = properties.find("dtype");
    if (dtype == nullptr && properties.state != nullptr) dtype = &properties.state->item(0);
    // Ranks that save without coordination each list their own chunks, and all their replicas.
    Entry& entry = tensors_[name];
    entry.shape = node.at("size").as_shape();
    entry.dtype = dtype != nullptr ? dtype->text : "";
    const std::set<std::pair<Shape, Shape>> earlier(entry.chunks.begin(), entry.chunks.end());
    for (const PickleNode* chunk : node.at("chunks").items) {
      const std::pair box(chunk->at("offsets").as_shape(), chunk->at("sizes").as_shape());
      if (!earlier.contains(box)) entry.chunks.push_back(box);
    }
  }

  static void attempt(const std::string& name, TensorFile& file,
                      const std::function<void()>& read) {
    try {
      read();
    } catch (const UnsupportedTensor& reason) {
      file.unsupported[name] = reason.what();
    } catch (const IncompleteTensor& reason) {
      file.unreached[name] = reason.what();
    } catch (const InputError& error) {
      throw InputError("'{}': {}", name, error.what());
    }
  }

  [[nodiscard]] const StoredItem& item_at(const std::string& name, const Shape& offsets) const {
    const auto found = items_.find({name, offsets});
    if (found == items_.end())
      throw IncompleteTensor("no file has its chunk at {}", shape_text(offsets));
    if (found->second.is_transformed)
      throw IncompleteTensor("it was compressed or encrypted by an extension. Save it without one");
    return found->second;
  }

  [[nodiscard]] Bytes file_of(const StoredItem& item) {
    const auto file = folder_.find(item.file);
    if (!file) throw IncompleteTensor("its file {} is missing", item.file);
    return *file;
  }

  [[nodiscard]] Bytes bytes_of_item(const StoredItem& item) {
    return file_of(item).part(item.offset, item.length, item.file);
  }

  // In the safetensors form, a file has its objects first, and then one block of all its tensors.
  [[nodiscard]] const TensorFile* safetensors_of(const StoredItem& item) {
    const auto [known, is_new] = blocks_.try_emplace(item.file);
    if (is_new) {
      const Bytes rest = file_of(item).from(ends_of_objects_[item.file], item.file);
      if (rest.size > 8 && rest.text()[8] == '{' && !rest.text().starts_with("PK\x03\x04"))
        known->second = parse_safetensors(rest);
    }
    const std::optional<TensorFile>& block = known->second;
    return block ? &*block : nullptr;
  }

  [[nodiscard]] Tensor chunk_of(const std::string& name, const StoredItem& item) {
    const TensorFile* block = safetensors_of(item);
    const TensorFile saved =
        block != nullptr ? TensorFile{} : parse_tensor_file(bytes_of_item(item));
    const TensorFile& file = block != nullptr ? *block : saved;
    const std::string key = block != nullptr ? name : kBareTensor;
    if (file.unsupported.contains(key)) throw UnsupportedTensor("{}", file.unsupported.at(key));
    if (!file.tensors.contains(key))
      throw IncompleteTensor("{} does not have its chunk", item.file);
    return file.tensors.at(key);
  }

  void add_tensor(const std::string& name, const Entry& entry, TensorFile& file) {
    const DType dtype = torch_dtype(entry.dtype);
    PartialTensor part{entry.shape, {{Shape(entry.shape.size()), filled(dtype, {0}, 0)}}};
    for (const auto& [offsets, sizes] : entry.chunks) {
      if (element_count(sizes) == 0) continue;
      try {
        const Tensor chunk = chunk_of(name, item_at(name, offsets));
        // Megatron saves a layer's chunk without the axis on which the layers are stacked.
        if (chunk.size() != element_count(sizes))
          throw IncompleteTensor("what is stored is {}", shape_text(chunk.shape()));
        part.boxes.push_back({offsets, chunk.reshaped(sizes)});
      } catch (const IncompleteTensor& reason) {
        throw IncompleteTensor("chunk {}: {}", box_text(offsets, sizes), reason.what());
      }
    }
    add_assembled(name, std::move(part), file);
  }

  FolderReader& folder_;
  std::map<std::pair<std::string, Shape>, StoredItem> items_;
  std::map<std::string, Entry> tensors_;
  std::set<std::string> objects_;
  std::map<std::string, Index> ends_of_objects_;
  std::map<std::string, std::optional<TensorFile>> blocks_;
};

}  // namespace

void unstack_layers(Checkpoint& checkpoint) {
  constexpr std::string_view kLayers = "layers.";
  constexpr Index kMostLayers = 10'000;
  TensorMap& tensors = checkpoint.file.tensors;
  for (const auto& [name, tensor] : TensorMap(tensors)) {
    const auto found = ('.' + name).find('.' + std::string(kLayers));
    const auto at = found + kLayers.size();
    if (found == std::string::npos || std::isdigit(static_cast<unsigned char>(name[at])) != 0 ||
        tensor.dimensions() == 0 || tensor.extent(0) > kMostLayers || tensor.size() == 0)
      continue;
    tensors.erase(name);
    const bool is_state = checkpoint.optimizer_state.erase(name) > 0;
    for (Index layer = 0; layer < tensor.extent(0); ++layer) {
      const std::string own = fmt::format("{}{}.{}", name.substr(0, at), layer, name.substr(at));
      tensors[own] =
          slice(tensor, 0, {layer, 1}).reshaped({tensor.shape().begin() + 1, tensor.shape().end()});
      if (is_state) checkpoint.optimizer_state.insert(own);
    }
  }
}

Checkpoint read_distributed(FolderReader& folder) {
  DistributedReader reader(folder);
  for (const auto& name :
       folder.has(".metadata") ? Strings{".metadata"} : folder.ending_with(".metadata")) {
    try {
      reader.add_metadata(name);
    } catch (const InputError& error) {
      throw InputError("{}: {}", name, error.what());
    }
  }
  Checkpoint checkpoint = std::move(reader).finish();
  if (folder.has("metadata.json") &&
      folder.bytes("metadata.json").text().find("sharded_backend") != std::string_view::npos) {
    checkpoint.format = "a Megatron checkpoint";
    if (folder.has("common.pt")) checkpoint.file.add(folder.tensors("common.pt"));
    unstack_layers(checkpoint);
  }
  return checkpoint;
}

}  // namespace shardiff
