// Tells what kind of checkpoint a folder is, and keeps every path inside it.
#include <algorithm>
#include <filesystem>

#include "formats.hpp"

namespace shardiff {
namespace {

namespace fs = std::filesystem;

bool lies_in(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

// A link may not lead out either, but for those of Hugging Face's cache to its own blobs.
fs::path resolved_in(const fs::path& folder, const std::string& name) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(folder / name, error);
  bool is_inside = !error && lies_in(target, folder);
  for (fs::path above = folder; !error && above.has_relative_path(); above = above.parent_path())
    is_inside = is_inside ||
                (above.filename() == "snapshots" && lies_in(target, above.parent_path() / "blobs"));
  if (!is_inside)
    throw InputError("'{}' is a link that leads out of the folder. Copy the folder with cp -rL",
                     name);
  return target;
}

Folder folder_on_disk(const fs::path& path) {
  std::error_code error;
  const fs::path root = fs::canonical(path, error);
  Folder folder;
  for (fs::directory_iterator entry(root, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    if (std::error_code ignored; !entry->is_directory(ignored))
      folder.names.push_back(entry->path().filename());
  }
  if (error) throw InputError("{}: {}", path.filename().string(), error.message());
  std::ranges::sort(folder.names, natural_less);
  folder.open = [root](const std::string& name) -> std::optional<Bytes> {
    const fs::path file = resolved_in(root, name);
    std::error_code ignored;
    return fs::is_regular_file(file, ignored) ? std::optional(map_file(file)) : std::nullopt;
  };
  folder.enter = [root](const std::string& name) {
    return folder_on_disk(resolved_in(root, name));
  };
  return folder;
}

// The folder of the latest step, where a text file names one.
std::optional<std::string> latest_step(FolderReader& folder) {
  const auto line = [&](const char* name) {
    return std::string(trimmed(folder.bytes(name).text().substr(0, 256)));
  };
  if (folder.has("latest")) return line("latest");
  if (!folder.has("latest_checkpointed_iteration.txt")) return std::nullopt;
  const std::string step = line("latest_checkpointed_iteration.txt");
  const auto number = to_integer(step);
  return number ? fmt::format("iter_{:07}", *number) : step;
}

Checkpoint read_by_kind(FolderReader& folder) {
  if (!folder.ending_with(".metadata").empty()) return read_distributed(folder);
  if (!folder.ending_with(".distcp").empty())
    throw InputError(
        "it has .distcp files and no .metadata. Did the save finish, and was that hidden file "
        "copied?");
  if (!folder.ending_with("_model_states.pt").empty()) return read_zero(folder);
  for (const std::string_view kind : {".safetensors.index.json", ".bin.index.json"}) {
    const Strings indexes = folder.ending_with(kind);
    if (indexes.size() > 1)
      throw InputError("it has several indexes. Give one of {}", listed(indexes, 3));
    if (!indexes.empty()) return read_indexed(folder, indexes.front());
  }
  for (const char* name : {"model.safetensors", "pytorch_model.bin"}) {
    if (folder.has(name)) return read_unindexed(folder, {name});
  }
  for (const std::string_view kind : {".safetensors", ".pt", ".pth", ".bin"}) {
    if (const Strings files = folder.ending_with(kind); !files.empty())
      return read_unindexed(folder, files);
  }
  if (folder.has("sweep.json")) throw InputError("it is a sweep's folder. Use shardiff diff");
  throw InputError(
      "it has no .metadata, index, DeepSpeed states or tensor files. Give the folder that holds "
      "them");
}

Checkpoint parse_from(const Folder& folder, bool follows_latest) {
  FolderReader reader(folder);
  if (const auto step = follows_latest ? latest_step(reader) : std::nullopt) {
    require_inside_folder(*step);
    Checkpoint checkpoint = parse_from(folder.enter(*step), false);
    checkpoint.format += ", " + *step;
    return checkpoint;
  }
  Checkpoint checkpoint = read_by_kind(reader);
  Strings unread;
  for (const std::string_view kind : {".safetensors", ".pt", ".pth", ".bin"}) {
    for (const auto& name : reader.ending_with(kind)) {
      if (!reader.sources().contains(name) && !checkpoint.file.unreached.contains(name))
        unread.push_back(name);
    }
  }
  if (!unread.empty())
    checkpoint.file.warnings.push_back(fmt::format(
        "Other files lie beside {}, and were not read: {}.", checkpoint.format, listed(unread, 3)));
  checkpoint.sources = reader.sources();
  return checkpoint;
}

}  // namespace

void require_inside_folder(const std::string& name) {
  const fs::path path = name;
  if (name.empty() || name.find('\0') != std::string::npos || path.is_absolute() ||
      std::ranges::count(path, fs::path("..")) > 0)
    throw InputError("it names the file '{:.200}', which leads out of the folder", name);
}

bool FolderReader::has(const std::string& name) const {
  return std::ranges::count(names(), name) > 0;
}

Strings FolderReader::ending_with(std::string_view suffix) const {
  Strings found;
  // macOS leaves a "._" file beside each one that it copies to another disk.
  std::ranges::copy_if(names(), std::back_inserter(found), [&](const std::string& name) {
    return name.ends_with(suffix) && !name.starts_with("._");
  });
  return found;
}

std::optional<Bytes> FolderReader::find(const std::string& name) {
  if (const auto known = sources_.find(name); known != sources_.end()) return known->second;
  require_inside_folder(name);
  auto found = folder_.open(name);
  if (found) sources_[name] = *found;
  return found;
}

Bytes FolderReader::bytes(const std::string& name) {
  const auto found = find(name);
  if (!found) throw InputError("its file {} is missing", name);
  return *found;
}

TensorFile FolderReader::tensors(const std::string& name) {
  const Bytes all = bytes(name);
  try {
    return parse_tensor_file(all);
  } catch (const InputError& error) {
    throw InputError("{}: {}", name, error.what());
  }
}

bool is_checkpoint(const std::string& path) {
  std::error_code ignored;
  return path.ends_with(kIndexSuffix) || fs::is_directory(path, ignored);
}

Checkpoint parse_checkpoint(const Folder& folder) { return parse_from(folder, true); }

Checkpoint read_checkpoint(const std::string& path) {
  if (!is_checkpoint(path)) return {open_tensor_file(path), ""};
  try {
    if (fs::is_directory(path)) return parse_checkpoint(folder_on_disk(path));
    const Folder folder = folder_on_disk(fs::absolute(path).parent_path());
    FolderReader reader(folder);
    Checkpoint checkpoint = read_indexed(reader, fs::path(path).filename());
    checkpoint.sources = reader.sources();
    return checkpoint;
  } catch (const InputError& error) {
    throw InputError("cannot read {}: {}", path, error.what());
  }
}

}  // namespace shardiff
