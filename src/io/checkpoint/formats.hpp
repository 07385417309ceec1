#pragma once

#include "file_names.hpp"
#include "shardiff/io/checkpoint.hpp"

// One reader for each kind of folder.
namespace shardiff {

// Opens each file once, and keeps the list of those that were read.
class FolderReader {
 public:
  explicit FolderReader(const Folder& folder) : folder_(folder) {}

  [[nodiscard]] const Strings& names() const { return folder_.names; }
  [[nodiscard]] bool has(const std::string& name) const;
  [[nodiscard]] Strings ending_with(std::string_view suffix) const;
  // Nothing if it is not there. Throws InputError for a name that leads out of the folder.
  [[nodiscard]] std::optional<Bytes> find(const std::string& name);
  [[nodiscard]] Bytes bytes(const std::string& name);
  [[nodiscard]] TensorFile tensors(const std::string& name);
  [[nodiscard]] const std::map<std::string, Bytes>& sources() const { return sources_; }

 private:
  const Folder& folder_;
  std::map<std::string, Bytes> sources_;
};

void require_inside_folder(const std::string& name);

// What lies in one folder, without those below it.
struct FolderParts {
  std::vector<SavedPart> parts;
  std::optional<std::size_t> main;  // the part that a loader takes
};
// Leaves out the files in `used`, and adds those that it reads.
[[nodiscard]] FolderParts group_files(const Folder& folder, std::set<std::string>& used);

[[nodiscard]] Checkpoint read_indexed(FolderReader& folder, const std::string& index);
[[nodiscard]] Checkpoint read_unindexed(FolderReader& folder, const Strings& files);
[[nodiscard]] Checkpoint read_distributed(FolderReader& folder);
[[nodiscard]] Checkpoint read_zero(FolderReader& folder);

// Megatron stacks a tensor of every layer into one.
void unstack_layers(Checkpoint& checkpoint);

// Adds the whole tensor, or why there is none.
void add_assembled(const std::string& name, PartialTensor part, TensorFile& file);

}  // namespace shardiff
