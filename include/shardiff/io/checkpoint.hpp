#pragma once

#include <set>

#include "shardiff/io/tensor_file.hpp"

// A model that was saved as several files, read as whole tensors that stay on the disk.
namespace shardiff {

struct Checkpoint {
  TensorFile file;
  std::string format;                                 // empty for a plain file
  bool ties_weights = false;                          // it says that a tied weight may be left out
  std::set<std::string> optimizer_state{};            // the tensors that are not the model's
  bool may_hold_state = false;                        // the format is one for resuming training
  std::map<std::string, std::string> odd_replicas{};  // which ranks saved other bits of a tensor
  std::map<std::string, Bytes> sources{};  // every file that was read, by its name inside
};

// The files of a folder. Every name is relative to it, and stays inside it.
struct Folder {
  Strings names;  // of its own files, in natural order
  std::function<std::optional<Bytes>(const std::string&)> open;
  std::function<Folder(const std::string&)> enter;
};

[[nodiscard]] bool is_checkpoint(const std::string& path);
// Of a folder or a Hugging Face index. A plain file is read as it is.
[[nodiscard]] Checkpoint read_checkpoint(const std::string& path);
[[nodiscard]] Checkpoint parse_checkpoint(const Folder& folder);

// Of files that each rank saved: DTensors are joined, and any other tensor is a replica.
[[nodiscard]] Checkpoint join_ranks(std::vector<TensorFile> ranks, const Strings& names);

}  // namespace shardiff
