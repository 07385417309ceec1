#include "shardiff/study/source_files.hpp"

#include <algorithm>
#include <filesystem>

#include "shardiff/io/checkpoint.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/privacy.hpp"

namespace shardiff {
namespace {

std::string hash_of_bytes(const Bytes& bytes) {
  return hash_of(bytes.as_tensor(DType::uint8, {bytes.size}, "a file"));
}

// That of a checkpoint covers the name and the bytes of every file that it is read from.
std::string file_hash(const std::string& path, const Report& report) {
  if (!is_checkpoint(path)) return hash_of_bytes(map_file(path));
  std::string listing;
  const SavedModel model = read_saved_model(path);
  const bool is_main_only = reads_main_part_only(report.config) && model.parts.contains("");
  for (const auto& [part, saved] : model.parts) {
    if (is_main_only && !part.empty()) break;
    for (const auto& [name, bytes] : saved.checkpoint.sources)
      listing += fmt::format("{} {}{}\n", hash_of_bytes(bytes), part, name);
  }
  return hash_of_bytes(bytes_holding(listing));
}

bool has_hash(const std::string& path, const std::string& hash, const Report& report) {
  try {
    return file_hash(path, report) == hash;
  } catch (const InputError&) {
    return false;  // a folder that was given only to look in
  }
}

}  // namespace

bool reads_main_part_only(const Json& config) { return config.value("main-only", true); }

void add_files(Report& report, const Strings& paths) {
  for (const auto& path : paths)
    report.files.push_back({public_path(path), file_hash(path, report)});
}

Strings locate_files(const Report& report, const std::string& report_path, const Strings& given) {
  namespace fs = std::filesystem;
  Strings found;
  for (const auto& file : report.files) {
    const fs::path recorded = file.path;
    Strings folders{".", fs::absolute(report_path).parent_path(),
                    fs::absolute(report_path).parent_path().parent_path()};
    Strings candidates;
    for (const auto& path : given) (fs::is_directory(path) ? folders : candidates).push_back(path);
    for (const fs::path folder : folders)
      candidates.insert(candidates.end(), {folder / recorded, folder / recorded.filename()});
    std::erase_if(candidates, [](const auto& path) {
      return !fs::is_regular_file(path) && !fs::is_directory(path);
    });
    // A checkpoint may have been given under another name.
    std::ranges::copy_if(given, std::back_inserter(candidates), [&](const std::string& path) {
      return report.command == "compare" && fs::is_directory(path) &&
             has_hash(path, file.hash, report);
    });
    if (candidates.empty())
      throw InputError("the report's file {} is not here. Say where it is with --files",
                       recorded.string());
    const auto same = std::ranges::find_if(
        candidates, [&](const auto& path) { return has_hash(path, file.hash, report); });
    if (same == candidates.end())
      throw InputError(
          "{} is not the file that the report was made from: its hash differs. Give the original "
          "with --files",
          candidates.front());
    found.push_back(*same);
  }
  return found;
}

}  // namespace shardiff
