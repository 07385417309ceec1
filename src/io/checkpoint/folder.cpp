// Goes through a folder and all below it, and names every part that has tensors.
#include <algorithm>

#include "formats.hpp"

namespace shardiff {
namespace {

constexpr Index kMostEntries = 20'000;
constexpr int kDeepestFolder = 16;

std::string first_line(FolderReader& folder, const std::string& name) {
  return std::string(trimmed(folder.bytes(name).text().substr(0, 256)));
}

// The folder of the latest step, where a text file names one.
std::optional<std::string> latest_step(const Folder& folder) {
  FolderReader reader(folder);
  if (reader.has("latest")) return first_line(reader, "latest");
  if (!reader.has("latest_checkpointed_iteration.txt")) return std::nullopt;
  const std::string step = first_line(reader, "latest_checkpointed_iteration.txt");
  const auto number = to_integer(step);
  return number ? fmt::format("iter_{:07}", *number) : step;
}

// Of a model's folder in Hugging Face's cache: the revision that from_pretrained() would load.
std::optional<Folder> cached_snapshot(const Folder& folder, Strings& notes) {
  for (const char* name : {"blobs", "snapshots"}) {
    if (std::ranges::count(folder.folders, name) == 0) return std::nullopt;
  }
  const Folder snapshots = folder.enter("snapshots");
  FolderReader reader(folder);
  if (!reader.find("refs/main") && snapshots.folders.size() != 1)
    throw InputError("it is a cache with no revision 'main'. Give a folder inside its snapshots");
  const std::string revision =
      reader.find("refs/main") ? first_line(reader, "refs/main") : snapshots.folders.front();
  require_inside_folder(revision);
  if (snapshots.folders.size() > 1)
    notes.push_back(fmt::format("Of a cache's {} revisions, only main ({:.12}) was read.",
                                snapshots.folders.size(), revision));
  return snapshots.enter(revision);
}

// Where a folder lies below the one that was given.
struct FolderPlace {
  std::string path;    // empty, or with a slash at its end
  std::string prefix;  // of its parts' names: the path without the latest step or the snapshot
  int depth = 0;
  bool is_earlier_step = false;
  bool holds_state = false;  // as Accelerate's optimizer_0/ does
  std::string step{};        // its name, if it is the latest step of the folder above

  [[nodiscard]] FolderPlace below(const std::string& name) const {
    return {path + name + '/', prefix + name + '/', depth + 1, is_earlier_step,
            is_training_state(name)};
  }
};

class FolderWalk {
 public:
  SavedModel run(const Folder& folder) && {
    visit(folder, {}, {});
    const auto is_read = [](const auto& entry) { return entry.second.problem.empty(); };
    const auto main = model_.parts.find("");
    if (main != model_.parts.end() && !is_read(*main)) throw InputError("{}", main->second.problem);
    if (std::ranges::any_of(model_.parts, is_read)) return std::move(model_);
    if (!model_.parts.empty()) throw InputError("{}", model_.parts.begin()->second.problem);
    if (FolderReader(folder).has("sweep.json"))
      throw InputError("it is a sweep's folder. Use shardiff diff");
    throw InputError(
        "it has no .metadata, index, DeepSpeed states or tensor files. Give the folder that holds "
        "them");
  }

 private:
  // `used` has the files that an index in a folder above has named.
  void visit(const Folder& folder, const FolderPlace& place, std::set<std::string> used) {
    const Index entries = std::ssize(folder.folders) + std::ssize(folder.names) -
                          std::ranges::count_if(folder.names, never_holds_tensors);
    if (entries_ + entries > kMostEntries || place.depth > kDeepestFolder)
      throw InputError("the limits are {} files and folders that may hold tensors, {} deep",
                       kMostEntries, kDeepestFolder);
    entries_ += entries;
    if (const auto snapshot = cached_snapshot(folder, model_.notes))
      return visit(*snapshot, {place.path, place.prefix, place.depth + 1}, {});
    const auto step = place.step.empty() ? latest_step(folder) : std::nullopt;
    if (step) {
      require_inside_folder(*step);
      FolderPlace inner = place.below(*step);
      inner.prefix = place.prefix;
      inner.step = *step;
      visit(folder.enter(*step), inner, {});
    }
    add_parts(group_files(folder, used), place, step.has_value());
    for (const auto& name : folder.folders) {
      if (name == step || is_tool_folder(name)) continue;
      FolderPlace inner = place.below(name);
      inner.is_earlier_step |= step && without_numbers(name) == without_numbers(*step);
      visit_below(folder, name, inner, used);
    }
  }

  void visit_below(const Folder& folder, const std::string& name, const FolderPlace& place,
                   const std::set<std::string>& used) {
    std::set<std::string> used_there;
    for (const auto& file : used) {
      if (file.starts_with(name + '/')) used_there.insert(file.substr(name.size() + 1));
    }
    try {
      visit(folder.enter(name), place, std::move(used_there));
    } catch (const InputError& error) {
      add(place.prefix, {.files = {place.path}, .problem = error.what()});
    }
  }

  void add_parts(FolderParts own, const FolderPlace& place, bool follows_step) {
    // The latest step, if there is one, has taken the folder's name.
    const bool has_step = follows_step && model_.parts.contains(place.prefix);
    // A distributed checkpoint's files have no telling name, and its export is called a model.
    const bool is_plain = own.main && !has_step && !own.parts[*own.main].checkpoint.may_hold_state;
    const std::string main_file = is_plain ? own.parts[*own.main].files[0] : "model";
    for (std::size_t i = 0; i < own.parts.size(); ++i) {
      SavedPart& part = own.parts[i];
      const std::string first = part.files.front();
      const bool is_main = own.main == i && !has_step;
      std::string name = is_main ? place.prefix : place.prefix + stem_of(first) + '/';
      if (!is_main && model_.parts.contains(name)) name = place.prefix + first + '/';
      if (!is_main && (own.main || has_step) && is_named_as_copy(first, main_file))
        part.copy_of = place.prefix;
      part.is_state = is_training_state(first) || place.holds_state;
      part.is_export = is_export(first) || is_export(place.path + first);
      part.is_earlier_step = place.is_earlier_step;
      if (!place.step.empty()) part.checkpoint.format += ", " + place.step;
      for (auto& file : part.files) file.insert(0, place.path);
      add(name, std::move(part));
    }
  }

  // A file and a folder may have one name, as ema.pt and ema/ do.
  void add(std::string name, SavedPart part) {
    while (model_.parts.contains(name)) name.insert(name.size() - 1, "+");
    model_.parts[name] = std::move(part);
  }

  SavedModel model_;
  Index entries_ = 0;
};

}  // namespace

SavedModel parse_folder(const Folder& folder) { return FolderWalk().run(folder); }

}  // namespace shardiff
