#include "shardiff/study/verify.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "process_tree.hpp"
#include "shardiff/config/json.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using std::filesystem::path;
using VerifyClock = std::chrono::steady_clock;
constexpr std::string_view kLogName = "shardiff-output.log";

void tell_user(const std::string& text) {
  std::fputs(fmt::format("shardiff: {}\n", printable(text)).c_str(), stderr);
}

// Up to that many bytes.
void show_end_of(const path& log, std::uintmax_t size) {
  constexpr std::uintmax_t kMostBytes = 8000;
  constexpr Index kMostLines = 20;
  std::ifstream file(log, std::ios::binary);
  std::string text(std::min(size, kMostBytes), '\n');
  file.seekg(static_cast<std::streamoff>(size - text.size()));
  file.read(text.data(), std::ssize(text));
  std::ranges::replace(text, '\r', '\n');
  Strings lines = split(text, '\n');
  std::erase(lines, "");
  for (auto line = lines.end() - std::min(std::ssize(lines), kMostLines); line != lines.end();
       ++line)
    std::fputs(fmt::format("  | {}\n", printable(*line)).c_str(), stderr);
}

Json manifest_in(const path& file) {
  const TensorFile contents = read_tensor_file(file);
  if (!contents.metadata.contains("shardiff"))
    throw InputError("{} is not a capture. Give another --dir", file.string());
  return parse_json(contents.metadata.at("shardiff"), file.string());
}

// Each of a folder's files that is named as a rank's, with how many the capture should have.
std::map<path, Index> captures_in(const path& folder) {
  std::map<path, Index> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (name_matches("rank*.safetensors", entry.path().filename().string()))
      found[entry.path()] = manifest_in(entry.path()).at("world");
  }
  return found;
}

// The number that backward() was first called on, or NaN.
double first_loss(const Json& manifest) {
  const Json& losses = manifest.at("step").at("losses");
  return losses.empty() ? NAN : losses.front().at("twin").get<double>();
}

bool is_same_loss(double a, double b) { return std::abs(a - b) <= kSameSetting * std::abs(a); }

void remove_captures(const path& folder) {
  for (const auto& [file, world] : captures_in(folder)) std::filesystem::remove(file);
}

// Holds the code that the runs import, and what they tell each other. Only its owner can read it.
class WorkFolder {
 public:
  explicit WorkFolder(const VerifyPlan& plan) {
    const path parent = std::filesystem::absolute(plan.folder);
    if (parent.string().find(':') != std::string::npos)
      throw InputError("PYTHONPATH cannot hold {}, for its colon. Give another --dir",
                       parent.string());
    std::string name = parent / ".work-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw InputError("cannot write to {}: {}", plan.folder, std::strerror(errno));
    path_ = name;
  }
  ~WorkFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  path operator/(std::string_view name) const { return path_ / name; }

  // What a run has told under that name since the last time.
  [[nodiscard]] std::optional<std::string> take(std::string_view name) const {
    std::error_code absent;
    std::filesystem::rename(path_ / name, path_ / "taken", absent);
    if (absent) return std::nullopt;
    std::string text = read_text(path_ / "taken");
    std::filesystem::remove(path_ / "taken");
    return text;
  }

 private:
  path path_;
};

struct RunResult {
  Index ranks = 0;  // 0 without a whole capture
  std::string failure{};
  std::optional<Invocation> in_one_process{};
  // Of the log, when the first process raised an error. Its launcher says much more after that.
  std::optional<std::uintmax_t> telling_size{};
  bool has_joined = false;  // it took several ranks' batches as one
};

struct RunRole {
  std::string_view name;
  Index skip = 0;
  bool leads = false;
  Index follows = 0;
  bool in_turn = false;
  bool is_repeated = false;
};

class Verification {
 public:
  explicit Verification(const VerifyPlan& plan) : plan_(plan), work_(plan) {
    make_folder(work_ / "trail");
    make_folder(work_ / "python");
    write_file(work_ / "python/shardiff_capture.py", plan.package);
    write_file(work_ / "python/sitecustomize.py", plan.sitecustomize);
  }

  std::optional<Missing> record() {
    if (plan_.reference_skip) {
      require(kReferenceRun, run(given_reference(), {kReferenceRun, *plan_.reference_skip}));
      require(kCandidateRun, run({plan_.command}, {kCandidateRun, plan_.skip}));
      return std::nullopt;
    }
    const RunResult candidate = run({plan_.command}, {kCandidateRun, plan_.skip, true});
    require(kCandidateRun, candidate);
    const bool is_repeated = !plan_.reference && candidate.ranks == 1;
    const auto reference =
        plan_.reference || is_repeated ? given_reference() : candidate.in_one_process;
    if (!reference)
      return Missing{"The script starts its own ranks, so it is not known how to run it on one",
                     "Give that command with --reference, as in 'python train.py --devices 1'."};
    RunRole role{kReferenceRun, plan_.skip, false, candidate.ranks, false, is_repeated};
    RunResult result = run(*reference, role);
    if (result.ranks == 0 && result.has_joined) {
      role.in_turn = true;
      result = run(*reference, role);
    }
    if (plan_.reference || is_repeated) require(kReferenceRun, result);
    if (result.ranks > 0 && has_loss_that_grows(*reference, role))
      return Missing{
          "The loss is no mean over the samples that it is given, so one process cannot "
          "simply take the batches of all ranks as one",
          "Give a --reference whose own batch size is that of all ranks together."};
    if (result.ranks > 0) return std::nullopt;
    show_failure(kReferenceRun, result);
    return Missing{"With the same arguments in one process, the script " + result.failure,
                   "Give a command that runs unsharded with --reference, as in 'python train.py "
                   "--tp 1'."};
  }

 private:
  [[nodiscard]] path log_of(std::string_view run) const {
    return path(plan_.folder_of(run)) / kLogName;
  }

  [[nodiscard]] Invocation given_reference() const {
    return {plan_.reference ? Strings{"/bin/sh", "-c", *plan_.reference} : plan_.command};
  }

  // A loss that divides by a flag's batch size grows with the batch that the reference was given.
  // One that the ranks divide by their number looks the same, until it is run on rank 0's batch.
  [[nodiscard]] bool has_loss_that_grows(const Invocation& reference, RunRole role) const {
    const auto manifest_of = [&](std::string_view run) {
      return manifest_in(rank_file(plan_.folder_of(run), 0));
    };
    const Json whole = manifest_of(kReferenceRun);
    const double times = whole.value("launch", Json::object()).value("enlarged", 1.0);
    if (times < 2) return false;
    double mean = 0;
    for (const auto& [file, world] : captures_in(plan_.folder_of(kCandidateRun)))
      mean += first_loss(manifest_in(file)) / static_cast<double>(world);
    if (!is_same_loss(first_loss(whole), times * mean)) return false;
    if (!is_same_loss(plan_.wrong_factor().value_or(0), 1 / times)) return false;
    const path folder = plan_.folder_of(kReferenceRun);
    std::filesystem::rename(rank_file(folder, 0), work_ / "whole");
    role.in_turn = true;
    const bool grows =
        run(reference, role).ranks > 0 && is_same_loss(first_loss(manifest_of(kReferenceRun)),
                                                       first_loss(manifest_of(kCandidateRun)));
    remove_captures(folder);
    if (!grows) std::filesystem::rename(work_ / "whole", rank_file(folder, 0));
    return grows;
  }

  void show_failure(std::string_view run, const RunResult& result) const {
    show_end_of(log_of(run), result.telling_size.value_or(std::filesystem::file_size(log_of(run))));
  }

  void require(std::string_view run, const RunResult& result) const {
    if (result.ranks > 0) return;
    show_failure(run, result);
    throw InputError("the {} {}. Its output is in {}", run == kCandidateRun ? "command" : run,
                     result.failure, log_of(run).string());
  }

  void prepare(Invocation& invocation, const RunRole& role) const {
    Strings flags = plan_.flags;
    flags.push_back(fmt::format("--skip={}", role.skip));
    const Json job{{"folder", std::filesystem::absolute(plan_.folder_of(role.name))},
                   {"flags", flags},
                   {"leads", role.leads},
                   {"follows", role.follows},
                   {"in_turn", role.in_turn},
                   {"splits_batch_norm", plan_.splits_batch_norm},
                   {"is_repeated", role.is_repeated}};
    write_file(work_ / "job.json", json_text(job));
    Variables& variables = invocation.environment;
    variables["SHARDIFF_VERIFY"] = work_ / "job.json";
    variables.emplace("PYTHONUNBUFFERED", "1");  // the processes are killed
    std::string& python_path = variables["PYTHONPATH"];
    const std::string own = work_ / "python";
    if (!python_path.starts_with(own))
      python_path = python_path.empty() ? own : own + ':' + python_path;
  }

  // Until the capture is saved or the command ends. Returns how it failed, or nothing.
  std::string wait_for(ProcessTree& tree, const RunRole& role, RunResult& result) const {
    auto last_sign = VerifyClock::now();
    for (std::uintmax_t logged = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      const auto status = tree.status();
      if (const auto text = work_.take("command")) {
        const Json command = parse_json(*text, "the command of rank 0");
        result.in_one_process = {command.at("words"), command.at("environment"),
                                 command.at("folder")};
      }
      const auto progress = work_.take("progress");
      if (progress) tell_user(fmt::format("  {}: {}", role.name, *progress));
      const auto size = std::filesystem::file_size(log_of(role.name));
      if (work_.take("raised") && !result.telling_size)
        result.telling_size = std::filesystem::file_size(log_of(role.name));
      if (std::exchange(logged, size) != size || progress) last_sign = VerifyClock::now();
      if (DeferredSignals::has_arrived()) return "was interrupted";
      if (const auto ended = work_.take("ended")) return *ended;
      if (status) return *status == 0 ? "" : fmt::format("failed with status {}", *status);
      if (std::chrono::duration<double>(VerifyClock::now() - last_sign).count() > plan_.patience)
        return fmt::format("made no step and no output for {:g} seconds, which --timeout sets",
                           plan_.patience);
    }
  }

  [[nodiscard]] RunResult run(Invocation invocation, const RunRole& role) const {
    const std::string how = role.in_turn ? " again, with the ranks' batches in turn" : "";
    tell_user(
        fmt::format("running the {}{}", role.name == kCandidateRun ? "command" : role.name, how));
    prepare(invocation, role);
    write_file(log_of(role.name), "");
    RunResult result;
    {
      ProcessTree tree(invocation, std::filesystem::absolute(log_of(role.name)));
      result.failure = wait_for(tree, role, result);
    }
    for (const char* name : {"ended", "progress", "raised"}) std::ignore = work_.take(name);
    result.has_joined = work_.take("joined").has_value();
    const auto files = captures_in(plan_.folder_of(role.name));
    if (result.failure.empty() && files.empty())
      result.failure =
          "ended before it trained or ran an nn.Module, or its Python ignores "
          "PYTHONPATH";
    if (result.failure.empty() && files.begin()->second != std::ssize(files))
      result.failure = "ended before all of its ranks had saved";
    if (result.failure.empty()) {
      result.ranks = std::ssize(files);
    } else {
      remove_captures(plan_.folder_of(role.name));
    }
    if (DeferredSignals::has_arrived()) throw InputError("interrupted");
    return result;
  }

  const VerifyPlan& plan_;
  WorkFolder work_;
};

}  // namespace

std::string VerifyPlan::folder_of(std::string_view run) const { return path(folder) / run; }

std::optional<Missing> record_both(const VerifyPlan& plan) {
  make_folder(plan.folder);
  // It lasts as long as this process. Some cluster file systems have no locks.
  const int lock = open(plan.folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw InputError("another verify is using {}. Give each its own --dir", plan.folder);
  for (const auto run : {kCandidateRun, kReferenceRun}) {
    make_folder(plan.folder_of(run));
    remove_captures(plan.folder_of(run));
  }
  tell_user(fmt::format(
      "{} will hold your weights and samples. The script runs its first steps twice, and writes "
      "whatever it would in them.",
      plan.folder));
  const DeferredSignals signals;
  return Verification(plan).record();
}

}  // namespace shardiff
