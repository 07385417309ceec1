#pragma once

#include <map>
#include <string>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

struct TensorFile {
  TensorMap tensors;
  std::map<std::string, std::string> metadata;
  // Which storage a tensor views, and where. Equal strings mean shared storage.
  std::map<std::string, std::string> storage;
  // Tensors of a kind that cannot be read, such as complex or sparse ones, with the reason.
  std::map<std::string, std::string> unsupported;
  Strings warnings;
};

// A sound tensor of such a kind, where InputError means a damaged file.
class UnsupportedTensor : public InputError {
 public:
  using InputError::InputError;
};

// The name given to a tensor that is alone in a .npy or .pt file.
inline constexpr const char* kBareTensor = "tensor";

// Where a rank's tensors lie in a capture, or in the folder of --save.
[[nodiscard]] std::string rank_file(const std::string& folder, Index rank);

// The format is told from the contents, not from the file's name.
// An unsupported tensor is an error, unless patterns are given and it matches none.
[[nodiscard]] TensorFile read_tensor_file(const std::string& path, const Strings& only = {});
[[nodiscard]] TensorFile parse_tensor_file(const Bytes& bytes);

// One reader for each format.
[[nodiscard]] TensorFile parse_safetensors(const Bytes& bytes);
[[nodiscard]] Tensor parse_npy(const Bytes& bytes, Strings& warnings);
using Archive = std::map<std::string, Bytes>;
[[nodiscard]] Archive open_zip(const Bytes& bytes);
[[nodiscard]] TensorFile parse_npz(const Archive& archive);
[[nodiscard]] TensorFile parse_torch(const Archive& archive, const std::string& folder);

void encode_safetensors(const TensorFile& file, const std::function<void(std::string_view)>& write);
// By path. None is replaced until all have been written.
void write_safetensors(const std::map<std::string, TensorFile>& files);

}  // namespace shardiff
