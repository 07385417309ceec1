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

// Files that hold one set of tensors: a model, an adapter, an optimizer's state or an array.
struct SavedPart {
  Checkpoint checkpoint{};
  Strings files{};        // that stand for it, by their paths in the folder
  std::string problem{};  // why it cannot be read, if so
  // These follow from its name alone.
  std::optional<std::string> copy_of{};  // the part whose weights it should have, in another form
  bool is_state = false;
  bool is_export = false;        // for another framework
  bool is_earlier_step = false;  // beside the one that the folder names as its latest
};

// Every file that may hold tensors is in one part. A part's name stands before those of its
// tensors: "" for what a loader takes from the folder, and else such as "optimizer/" or "unet/".
struct SavedModel {
  std::map<std::string, SavedPart> parts;
  Strings notes{};
};

// The files of a folder. Every name is relative to it, and stays inside it.
struct Folder {
  Strings names;  // of its own files, in natural order
  Strings folders;
  std::function<std::optional<Bytes>(const std::string&)> open;
  std::function<Folder(const std::string&)> enter;
};

[[nodiscard]] bool is_checkpoint(const std::string& path);
// Of a folder or a Hugging Face index. A plain file is read as it is.
[[nodiscard]] SavedModel read_saved_model(const std::string& path);
[[nodiscard]] SavedModel parse_folder(const Folder& folder);

// Of files that each rank saved: DTensors are joined, and any other tensor is a replica.
[[nodiscard]] Checkpoint join_ranks(std::vector<TensorFile> ranks, const Strings& names);

}  // namespace shardiff
