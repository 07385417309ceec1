// Groups the files that lie in one folder into checkpoints, and finds the one that a loader takes.
#include <algorithm>
#include <cctype>
#include <utility>

#include "formats.hpp"

namespace shardiff {
namespace {

// Even a run of equal floats has a byte in every few that text seldom has.
bool looks_like_text(const Bytes& bytes) {
  const std::string_view start = bytes.text().substr(0, 4096);
  const auto odd = std::ranges::count_if(
      start, [](unsigned char c) { return c >= 0x7f || (c < ' ' && std::isspace(c) == 0); });
  return start.find('\0') == std::string_view::npos && 10 * odd <= std::ssize(start);
}

std::set<std::string> names_in(const TensorFile& file) {
  std::set<std::string> names;
  for (const auto& entry : file.tensors) names.insert(entry.first);
  for (const auto* list : {&file.unreached, &file.unsupported}) {
    for (const auto& entry : *list) names.insert(entry.first);
  }
  return names;
}

class FileGrouper {
 public:
  FileGrouper(const Folder& folder, std::set<std::string>& used) : folder_(folder), used_(used) {}

  FolderParts run() && {
    add_distributed_checkpoint();
    for (const auto& name : folder_.names) {
      if (is_index(name)) add_index(name);
    }
    add_loose_files();
    if (!found_.main) choose_main_by_name();
    if (!found_.main) choose_main_by_kind();
    return std::move(found_);
  }

 private:
  // A reader's error is kept, since only that of the main part ends the comparison.
  void add(Strings files, const std::function<Checkpoint(FolderReader&)>& read) {
    FolderReader reader(folder_);
    SavedPart part{.files = std::move(files)};
    try {
      part.checkpoint = read(reader);
    } catch (const InputError& error) {
      part.problem = error.what();
    }
    part.checkpoint.sources = reader.sources();
    for (const auto& entry : reader.sources()) used_.insert(entry.first);
    used_.insert(part.files.begin(), part.files.end());
    if (!part.problem.empty() || !names_in(part.checkpoint.file).empty())
      found_.parts.push_back(std::move(part));
  }

  void add_distributed_checkpoint() {
    const FolderReader all(folder_);
    if (!all.ending_with(".metadata").empty()) {
      add(all.ending_with(".metadata"), read_distributed);
    } else if (!all.ending_with(".distcp").empty()) {
      add(all.ending_with(".distcp"), [](FolderReader&) -> Checkpoint {
        throw InputError(
            "it has .distcp files and no .metadata. Did the save finish, and was that hidden file "
            "copied?");
      });
    } else if (!all.ending_with("_model_states.pt").empty()) {
      add(all.ending_with("_states.pt"), read_zero);
    }
    if (!found_.parts.empty()) found_.main = 0;
  }

  // Saving a model in one file removes the shards of an earlier save, but leaves their index.
  void add_index(const std::string& name) {
    add({name}, [&](FolderReader& reader) {
      Checkpoint checkpoint = read_indexed(reader, name);
      const auto whole = loading_order(name.substr(0, name.find(".index")));
      const bool is_stale = whole && whole < loading_order(name) &&
                            reader.has(name.substr(0, name.find(".index"))) &&
                            checkpoint.file.tensors.empty() && checkpoint.file.unsupported.empty();
      return is_stale ? Checkpoint{} : checkpoint;
    });
  }

  [[nodiscard]] bool may_hold_tensors(const std::string& name) const {
    if (used_.contains(name) || never_holds_tensors(name)) return false;
    if (has_tensor_suffix(name) && !name.ends_with(".distcp")) return true;
    try {
      const auto bytes = folder_.open(name);
      // A rank with nothing to save leaves an empty file, or one of empty chunks.
      if (bytes && bytes->size > 0 && name.ends_with(".distcp"))
        return std::ranges::any_of(parse_tensor_file(*bytes).tensors,
                                   [](const auto& entry) { return entry.second.size() > 0; });
      return bytes && !looks_like_text(*bytes);
    } catch (const InputError&) {
      return true;  // and reading it says why it cannot be read
    }
  }

  [[nodiscard]] bool has_dtensors(const std::string& name) const {
    try {
      return !name.ends_with(".safetensors") && !FolderReader(folder_).tensors(name).parts.empty();
    } catch (const InputError&) {
      return false;
    }
  }

  // Shards go together, and so do the files of ranks: those whose names differ in their numbers.
  void add_loose_files() {
    Strings names;
    std::ranges::copy_if(folder_.names, std::back_inserter(names),
                         [&](const std::string& name) { return may_hold_tensors(name); });
    std::set<std::string> rank_sets;
    for (const auto& name : names) {
      if (!rank_sets.contains(rank_set_of(name)) && has_dtensors(name))
        rank_sets.insert(rank_set_of(name));
    }
    std::map<std::string, Strings> sets;
    for (const auto& name : names) {
      std::string set = rank_set_of(name);
      if (!rank_sets.contains(set)) {
        set = shard_set_of(name).value_or(name);
      } else if (set == name) {
        set.clear();  // ranks' files with no number, such as left.pt and right.pt, are one set
      }
      sets[set].push_back(name);
    }
    for (const auto& set : sets)
      add(set.second, [&](FolderReader& reader) { return read_unindexed(reader, set.second); });
  }

  void choose_main_by_name() {
    std::optional<int> first;
    for (std::size_t i = 0; i < found_.parts.size(); ++i) {
      const auto order = loading_order(found_.parts[i].files.front());
      if (!order || (first && first <= order)) continue;
      first = order;
      found_.main = i;
    }
  }

  // With no name that a library knows, the files of one kind are a model if no tensor is in two.
  void choose_main_by_kind() {
    for (const std::string_view kind : {".safetensors", ".pt", ".pth", ".bin", ".ckpt"}) {
      const auto is_candidate = [&](const SavedPart& part) {
        return part.files.front().ends_with(kind) && !is_training_state(part.files.front());
      };
      std::set<std::string> names;
      std::size_t count = 0;
      for (const auto& part : found_.parts) {
        if (!is_candidate(part)) continue;
        count += names_in(part.checkpoint.file).size();
        names.merge(names_in(part.checkpoint.file));
      }
      if (count == 0) continue;
      if (names.size() == count) join_as_main(is_candidate);
      return;
    }
  }

  void join_as_main(const std::function<bool(const SavedPart&)>& is_member) {
    std::optional<SavedPart> whole;
    for (SavedPart& part : std::exchange(found_.parts, {})) {
      if (!is_member(part)) {
        found_.parts.push_back(std::move(part));
      } else if (!whole) {
        whole = std::move(part);
      } else {
        whole->files.insert(whole->files.end(), part.files.begin(), part.files.end());
        if (whole->problem.empty()) whole->problem = part.problem;
        whole->checkpoint.file.add(std::move(part.checkpoint.file));
        whole->checkpoint.odd_replicas.merge(part.checkpoint.odd_replicas);
        whole->checkpoint.sources.merge(part.checkpoint.sources);
      }
    }
    found_.main = found_.parts.size();
    found_.parts.push_back(std::move(whole).value_or(SavedPart{}));
  }

  const Folder& folder_;
  std::set<std::string>& used_;
  FolderParts found_;
};

}  // namespace

FolderParts group_files(const Folder& folder, std::set<std::string>& used) {
  return FileGrouper(folder, used).run();
}

}  // namespace shardiff
