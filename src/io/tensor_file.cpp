#include "shardiff/io/tensor_file.hpp"

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

TensorFile parse_zip(const Bytes& bytes) {
  const Archive archive = open_zip(bytes);
  for (const auto& [name, member] : archive) {
    const std::string folder = name.substr(0, name.find('/') + 1);
    if (name == folder + "data.pkl") return parse_torch(archive, folder);
  }
  return parse_npz(archive);
}

}  // namespace

TensorFile parse_tensor_file(const Bytes& bytes) {
  const std::string_view start = bytes.text();
  if (start.empty()) throw InputError("the file is empty. Save or copy it again");
  if (start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06")) return parse_zip(bytes);
  if (start.starts_with("\x93NUMPY")) {
    TensorFile file;
    file.tensors[kBareTensor] = parse_npy(bytes, file.warnings);
    return file;
  }
  if (start.size() <= 8 || start[8] == '{') return parse_safetensors(bytes);
  if (start.starts_with('\x80')) {
    throw InputError(
        "it is a bare pickle, as PyTorch wrote before 1.6. Load it, and torch.save it again");
  }
  throw InputError("it is not a safetensors, .npy, .npz or torch.save file");
}

TensorFile read_tensor_file(const std::string& path, const Strings& only) {
  const Bytes bytes = map_file(path);
  try {
    TensorFile file = parse_tensor_file(bytes);
    for (const auto& [name, reason] : file.unsupported) {
      if (is_selected(only, name))
        throw InputError("tensor '{}': {}. compare --only can leave it out", name, reason);
    }
    for (auto& warning : file.warnings)
      warning = fmt::format("{}: {}", path.substr(path.rfind('/') + 1), warning);
    return file;
  } catch (const InputError& error) {
    throw InputError("cannot read {}: {}", path, error.what());
  }
}

std::string rank_file(const std::string& folder, Index rank) {
  return fmt::format("{}/rank{}.safetensors", folder, rank);
}

}  // namespace shardiff
