#include "shardiff/io/tensor_file.hpp"

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr int kDeepestFile = 3;

bool is_zip(std::string_view start) {
  return start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06");
}

// Each call of np.save, torch.save or pickle.dump on an open file adds one item.
std::vector<TensorFile> parse_items(Bytes rest, int depth) {
  std::vector<TensorFile> items;
  const Index size = rest.size;
  while (rest.size > 0 && !is_zip(rest.text())) {
    if (rest.text().starts_with("\x93NUMPY")) {
      items.push_back(parse_npy(rest, depth));
    } else if (rest.text().starts_with('\x80')) {
      items.push_back(parse_pickled(rest, depth));
    } else if (items.empty()) {
      throw InputError("it is not a safetensors, .npy, .npz, pickle or torch.save file");
    } else {
      throw InputError("its last {} bytes, from offset {}, are of no known format", rest.size,
                       size - rest.size);
    }
  }
  for (const Bytes& zip : split_zips(rest)) {
    const Archive archive = open_zip(zip);
    const auto folder = torch_folder(archive);
    items.push_back(folder ? parse_torch(archive, *folder, depth) : parse_npz(archive, depth));
  }
  return items;
}

}  // namespace

void TensorFile::add(TensorFile other, const std::string& prefix) {
  const auto name_of_part = [&](const std::string& name) {
    if (prefix.empty()) return name;
    return name == kBareTensor ? prefix : prefix + '.' + name;
  };
  for (auto& [name, tensor] : other.tensors) {
    if (!tensors.emplace(name_of_part(name), std::move(tensor)).second)
      throw InputError("it has two tensors called '{}'", name_of_part(name));
  }
  for (auto& [name, part] : other.parts) parts[name_of_part(name)] = std::move(part);
  for (const auto list : {&TensorFile::unsupported, &TensorFile::unreached, &TensorFile::numbers}) {
    for (auto& [name, text] : other.*list) (this->*list)[name_of_part(name)] = std::move(text);
  }
  // Each file numbers its storages from zero.
  const std::string origin = std::to_string(tensors.size()) + ':';
  for (const auto& [name, place] : other.storage) storage[name_of_part(name)] = origin + place;
  warnings.insert(warnings.end(), other.warnings.begin(), other.warnings.end());
}

TensorFile parse_tensor_file(const Bytes& bytes, int depth) {
  const std::string_view start = bytes.text();
  if (start.empty()) throw InputError("the file is empty. Save or copy it again");
  if (depth > kDeepestFile)
    throw InputError("it has files inside files, over {} deep", kDeepestFile);
  const bool has_magic = is_zip(start) || start.starts_with("\x93NUMPY");
  const bool is_short = start.size() <= 8 && !start.starts_with('\x80');
  if (!has_magic && (is_short || (start.size() > 8 && start[8] == '{')))
    return parse_safetensors(bytes);
  std::vector<TensorFile> items = parse_items(bytes, depth);
  if (items.size() == 1) return std::move(items.front());
  TensorFile file;
  for (std::size_t i = 0; i < items.size(); ++i) file.add(std::move(items[i]), std::to_string(i));
  return file;
}

TensorFile open_tensor_file(const std::string& path) {
  const Bytes bytes = map_file(path);
  try {
    TensorFile file = parse_tensor_file(bytes);
    for (auto& warning : file.warnings)
      warning = fmt::format("{}: {}", path.substr(path.rfind('/') + 1), warning);
    return file;
  } catch (const InputError& error) {
    throw InputError("cannot read {}: {}", path, error.what());
  }
}

TensorFile read_tensor_file(const std::string& path) {
  TensorFile file = open_tensor_file(path);
  for (const auto& entry : file.parts)
    file.unsupported[entry.first] = "it is a DTensor. Save its to_local()";
  for (const auto* list : {&file.unsupported, &file.unreached}) {
    if (!list->empty())
      throw InputError("cannot read {}: tensor '{}': {}", path, list->begin()->first,
                       list->begin()->second);
  }
  return file;
}

std::string rank_file(const std::string& folder, Index rank) {
  return fmt::format("{}/rank{}.safetensors", folder, rank);
}

}  // namespace shardiff
