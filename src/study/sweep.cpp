#include "shardiff/study/sweep.hpp"

#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/io/exit.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/json.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/report/reading.hpp"
#include "shardiff/study/planned_case.hpp"
#include "shardiff/study/summary.hpp"

namespace shardiff {
namespace {

// A JSON Lines file that one process appends whole lines to.
class ResultLog {
 public:
  explicit ResultLog(std::string path)
      : path_(std::move(path)), file_(std::fopen(path_.c_str(), "a+be"), std::fclose) {
    if (!file_) fail(errno);
    // Some cluster file systems have no locks. That is no reason to stop.
    if (flock(fileno(file_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
      throw InputError("another sweep is writing {}", path_);
    const Bytes bytes = map_descriptor(fileno(file_.get()), path_);
    // A kill may have left the last line unfinished.
    size_ = static_cast<Index>(bytes.text().rfind('\n') + 1);
    if (ftruncate(fileno(file_.get()), size_) != 0) fail(errno);
  }

  void append(const Report& report) {
    const std::string line = json_text(report_json(report)) + '\n';
    for (std::string_view rest = line; !rest.empty();) {
      const auto written = write(fileno(file_.get()), rest.data(), rest.size());
      if (written < 0) {
        const int reason = errno;
        std::ignore = ftruncate(fileno(file_.get()), size_);
        fail(reason);
      }
      rest.remove_prefix(static_cast<std::size_t>(written));
    }
    size_ += std::ssize(line);
  }

 private:
  [[noreturn]] void fail(int reason) const {
    throw InputError("cannot write {}: {}. Run the same command again to resume", path_,
                     std::strerror(reason));
  }

  std::string path_;
  FileHandle file_;
  Index size_ = 0;  // of its whole lines
};

void claim_folder(const Json& cases, Index count, const std::string& folder) {
  make_folder(folder);
  Json description = with_public_paths(cases);
  for (const char* key : kLibraryKeys) description["flags"].erase(key);
  description["flags"].erase("device");
  const Json manifest = {{"schema", kSchemaVersion}, {"cases", count}, {"plan", description}};
  const std::string path = folder + "/sweep.json";
  if (!std::filesystem::exists(path)) write_file(path, json_text(manifest, 1) + '\n');
  if (parse_json(read_text(path), path) != manifest)
    throw InputError("{} holds another sweep, with other settings. Give another --dir", folder);
}

// Otherwise a missing backend would be recorded for every case, and a resumed sweep skip them.
void require_backend(const Plan& plan, const Json& overrides) {
  std::ignore = make_backend(backend_settings(parse_case(overlaid(plan.settings(0), overrides))));
}

void run_share(Index count, const std::function<Report(Index)>& run, const std::string& folder,
               const std::string& file, SweepPart share) {
  ResultLog log(folder + '/' + file);
  std::vector<bool> done(count);
  for_each_report(folder, [&](const Report& report) {
    const Index number = report.number.value_or(-1);
    if (number < 0 || number >= count)
      throw InputError("{} holds a report that is no case of this sweep. Give another --dir",
                       folder);
    done[number] = true;
  });
  const Progress progress;
  const Index total = ceil_div(std::max<Index>(count - share.index, 0), share.count);
  for (Index number = share.index; number < count; number += share.count) {
    progress.update("case", (number / share.count) + 1, total);
    if (!done[number]) log.append(run(number));
  }
}

void run_share(const Plan& plan, const std::string& folder, const std::string& file,
               SweepPart share, const Json& overrides) {
  const auto run = [&](Index number) { return run_planned_case(plan, number, overrides); };
  run_share(plan.size(), run, folder, file, share);
}

// Forks before CUDA is started, which a child could not inherit.
void run_on_devices(const Plan& plan, const std::string& folder, const std::string& stem,
                    SweepPart part, const std::vector<Index>& devices) {
  require_room_for_blas();
  for (Index i = 0; i < std::ssize(devices); ++i) {
    const pid_t child = fork();
    if (child < 0)
      throw BackendError("cannot start a process for device {}: {}", devices[i],
                         std::strerror(errno));
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (i > 0) silence_progress();
    try {
      const Json device = {{"device", devices[i]}};
      require_backend(plan, device);
      run_share(plan, folder, fmt::format("{}-worker{}.jsonl", stem, i),
                {part.index + (i * part.count), part.count * std::ssize(devices)}, device);
    } catch (const std::exception& error) {
      exit_with_error(3, fmt::format("device {}: {}", devices[i], error.what()));
    }
    _exit(0);
  }
  bool failed = false;
  for (int status = 0; wait(&status) > 0;) failed = failed || status != 0;
  if (failed)
    throw BackendError(
        "the process for a device ended early. Run the same command again to resume");
}

}  // namespace

Report sweep(const Plan& plan, const std::string& folder, SweepPart part,
             const std::vector<Index>& devices) {
  std::ignore = sampled_cases(plan);
  if (devices.empty()) require_backend(plan, Json::object());
  claim_folder(plan.description(), plan.size(), folder);
  const std::string stem =
      part.count == 1 ? "results" : fmt::format("results-{}-of-{}", part.index + 1, part.count);
  if (devices.empty()) {
    run_share(plan, folder, stem + ".jsonl", part, Json::object());
  } else {
    run_on_devices(plan, folder, stem, part, devices);
  }
  SweepSummary summary;
  for_each_report(folder, [&](const Report& report) { summary.add(report); });
  Report report = summary.report();
  if (const Index missing = plan.size() - std::get<SweepBody>(report.body).cases; missing > 0)
    add_notes(report, {fmt::format("Other parts have {} to go.", counted(missing, "case"))});
  return report;
}

std::vector<Report> run_resumably(const Json& description, Index count,
                                  const std::function<Report(Index)>& run,
                                  const std::string& folder) {
  std::vector<Report> reports(count);
  const auto numbered = [&](Index number) {
    Report report = run(number);
    report.number = number;
    return report;
  };
  if (folder.empty() || count == 0) {
    const Progress progress;
    for (Index number = 0; number < count; ++number) {
      progress.update("case", number + 1, count);
      reports[number] = numbered(number);
    }
    return reports;
  }
  claim_folder(description, count, folder);
  run_share(count, numbered, folder, "results.jsonl", {});
  for_each_report(folder,
                  [&](const Report& report) { reports.at(report.number.value_or(0)) = report; });
  return reports;
}

std::optional<Index> planned_cases(const std::string& folder) {
  const std::string path = folder + "/sweep.json";
  if (std::error_code absent; !std::filesystem::exists(path, absent)) return std::nullopt;
  const Json manifest = parse_json(read_text(path), path);
  return manifest.contains("cases") ? to_integer(plain_text(manifest["cases"])) : std::nullopt;
}

}  // namespace shardiff
