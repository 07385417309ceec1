#pragma once

#include <map>
#include <string>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/mesh/boxes.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

// A rank's part of a tensor whose whole is known, as a DTensor's is.
struct PartialTensor {
  Shape shape;
  std::vector<Box> boxes;
};

// Stands in `unreached` for tensors whose very names are unknown, as those of a missing file are.
inline const std::string kUnknownTensors = "*";

struct TensorFile {
  TensorMap tensors;
  std::map<std::string, std::string> metadata;
  // Which storage a tensor views, and where. Equal strings mean shared storage.
  std::map<std::string, std::string> storage;
  // Tensors of a kind that cannot be read, such as complex or sparse ones, with the reason.
  std::map<std::string, std::string> unsupported;
  // Data that is there, or should be, and could not be made a tensor. With the reason.
  std::map<std::string, std::string> unreached;
  std::map<std::string, PartialTensor> parts;
  std::map<std::string, std::string> numbers;  // outside any tensor, such as a saved loss
  Strings warnings;

  // Takes everything of `other`, with `prefix` before each name. A bare tensor is called `prefix`.
  void add(TensorFile other, const std::string& prefix = "");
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

// The format is told from the contents, not from the file's name. Several things that were saved
// to one open file are numbered from 0. A tensor that cannot be read whole is an error.
[[nodiscard]] TensorFile read_tensor_file(const std::string& path);
// The same, but such tensors are only listed.
[[nodiscard]] TensorFile open_tensor_file(const std::string& path);
// `depth` counts the files that this one is inside.
[[nodiscard]] TensorFile parse_tensor_file(const Bytes& bytes, int depth = 0);

// One reader for each format. Those that take `rest` leave in it what follows their data.
[[nodiscard]] TensorFile parse_safetensors(const Bytes& bytes);
[[nodiscard]] TensorFile parse_npy(Bytes& rest, int depth = 0);
[[nodiscard]] TensorFile parse_pickled(Bytes& rest, int depth = 0);
using Archive = std::map<std::string, Bytes>;
[[nodiscard]] Archive open_zip(const Bytes& bytes);
[[nodiscard]] std::vector<Bytes> split_zips(const Bytes& bytes);
[[nodiscard]] TensorFile parse_npz(const Archive& archive, int depth = 0);
[[nodiscard]] TensorFile parse_torch(const Archive& archive, const std::string& folder,
                                     int depth = 0);
// The one that holds data.pkl, with its slash. Nothing if torch.save did not write the archive.
[[nodiscard]] std::optional<std::string> torch_folder(const Archive& archive);

void encode_safetensors(const TensorFile& file, const std::function<void(std::string_view)>& write);
// By path. None is replaced until all have been written.
void write_safetensors(const std::map<std::string, TensorFile>& files);

}  // namespace shardiff
