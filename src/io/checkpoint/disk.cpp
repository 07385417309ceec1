// Folders on the disk, in which every path stays inside the one that was given.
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
fs::path resolved_in(const fs::path& top, const fs::path& folder, const std::string& name) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(folder / name, error);
  bool is_inside = !error && lies_in(target, top);
  for (fs::path above = folder; !error && above.has_relative_path(); above = above.parent_path())
    is_inside = is_inside ||
                (above.filename() == "snapshots" && lies_in(target, above.parent_path() / "blobs"));
  if (!is_inside)
    throw InputError("'{}' is a link that leads out of the folder. Copy the folder with cp -rL",
                     name);
  return target;
}

// Both paths are canonical.
Folder folder_on_disk(const fs::path& top, const fs::path& path) {
  std::error_code error;
  Folder folder;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::error_code ignored;
    if (!entry->is_directory(ignored)) {
      folder.names.push_back(entry->path().filename());
    } else if (const fs::path target = fs::canonical(*entry, ignored);
               !lies_in(path, target) || !lies_in(target, top)) {  // not a link back up
      folder.folders.push_back(entry->path().filename());
    }
  }
  if (error) throw InputError("{}: {}", path.filename().string(), error.message());
  for (Strings* names : {&folder.names, &folder.folders}) std::ranges::sort(*names, natural_less);
  folder.open = [top, path](const std::string& name) -> std::optional<Bytes> {
    const fs::path file = resolved_in(top, path, name);
    std::error_code ignored;
    return fs::is_regular_file(file, ignored) ? std::optional(map_file(file)) : std::nullopt;
  };
  folder.enter = [top, path](const std::string& name) {
    return folder_on_disk(top, resolved_in(top, path, name));
  };
  return folder;
}

Folder top_folder(const fs::path& path) {
  std::error_code error;
  const fs::path top = fs::canonical(path, error);
  if (error) throw InputError("{}", error.message());
  return folder_on_disk(top, top);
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
  std::ranges::copy_if(names(), std::back_inserter(found), [&](const std::string& name) {
    return name.ends_with(suffix) && !is_macos_sidecar(name);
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
  return is_index(fs::path(path).filename()) || fs::is_directory(path, ignored);
}

SavedModel read_saved_model(const std::string& path) {
  const Strings files{fs::path(path).filename()};
  if (!is_checkpoint(path))
    return {{{"", {.checkpoint = {open_tensor_file(path), ""}, .files = files}}}};
  try {
    if (fs::is_directory(path)) return parse_folder(top_folder(path));
    const Folder folder = top_folder(fs::absolute(path).parent_path());
    FolderReader reader(folder);
    Checkpoint checkpoint = read_indexed(reader, fs::path(path).filename());
    checkpoint.sources = reader.sources();
    return {{{"", {.checkpoint = std::move(checkpoint), .files = files}}}};
  } catch (const InputError& error) {
    throw InputError("cannot read {}: {}", path, error.what());
  }
}

}  // namespace shardiff
