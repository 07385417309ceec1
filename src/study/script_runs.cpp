#include "script_runs.hpp"

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <thread>

#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

using std::filesystem::path;
using VerifyClock = std::chrono::steady_clock;
constexpr std::string_view kLogName = "shardiff-output.log";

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

std::string description_of(const RunRole& role) {
  const std::string_view name = role.name == kCandidateRun ? "command" : role.name;
  if (role.is_plain) return fmt::format("the {} plainly, with no twins", name);
  if (role.in_turn) return fmt::format("the {} again, with the ranks' batches in turn", name);
  return fmt::format("the {}{}", name, role.follows_readers ? " again, to follow its reader" : "");
}

}  // namespace

void tell_user(const std::string& text) {
  std::fputs(fmt::format("shardiff: {}\n", printable(text)).c_str(), stderr);
}

Json manifest_in(const path& file) {
  const TensorFile contents = read_tensor_file(file);
  if (!contents.metadata.contains("shardiff"))
    throw InputError("{} is not a capture. Give another --dir", file.string());
  return parse_json(contents.metadata.at("shardiff"), file.string());
}

std::map<path, Index> captures_in(const path& folder) {
  std::map<path, Index> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (name_matches("rank*.safetensors", entry.path().filename().string()))
      found[entry.path()] = manifest_in(entry.path()).at("world");
  }
  return found;
}

void remove_captures(const path& folder) {
  for (const auto& [file, world] : captures_in(folder)) std::filesystem::remove(file);
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (name_matches("cublaslt-*.log", entry.path().filename().string()))
      std::filesystem::remove(entry);
  }
}

WorkFolder::WorkFolder(const std::string& parent) {
  const path absolute = std::filesystem::absolute(parent);
  if (absolute.string().find(':') != std::string::npos)
    throw InputError("PYTHONPATH cannot hold {}, for its colon. Give another --dir",
                     absolute.string());
  std::string name = absolute / ".work-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw InputError("cannot write to {}: {}", parent, std::strerror(errno));
  path_ = name;
}

WorkFolder::~WorkFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::optional<std::string> WorkFolder::take(std::string_view name) const {
  std::error_code absent;
  std::filesystem::rename(path_ / name, path_ / "taken", absent);
  if (absent) return std::nullopt;
  std::string text = read_text(path_ / "taken");
  std::filesystem::remove(path_ / "taken");
  return text;
}

ScriptRuns::ScriptRuns(const VerifyPlan& plan) : plan_(plan), work_(plan.folder) {
  make_folder(work_ / "python");
  write_file(work_ / "python/shardiff_capture.py", plan.package);
  write_file(work_ / "python/sitecustomize.py", plan.sitecustomize);
}

path ScriptRuns::log_of(std::string_view run) const {
  return path(plan_.folder_of(run)) / kLogName;
}

void ScriptRuns::show_failure(std::string_view run, const RunResult& result) const {
  show_end_of(log_of(run), result.telling_size.value_or(std::filesystem::file_size(log_of(run))));
}

void ScriptRuns::require(std::string_view run, const RunResult& result) const {
  if (result.ranks > 0) return;
  show_failure(run, result);
  throw InputError("the {} {}. Its output is in {}", run == kCandidateRun ? "command" : run,
                   result.failure, log_of(run).string());
}

void ScriptRuns::prepare(Invocation& invocation, const RunRole& role) const {
  Strings flags = plan_.flags;
  flags.push_back(fmt::format("--skip={}", role.skip));
  if (role.is_plain) flags.emplace_back("--plain");
  const Json job{{"folder", std::filesystem::absolute(plan_.folder_of(role.name))},
                 {"flags", flags},
                 {"leads", role.leads},
                 {"follows", role.follows},
                 {"in_turn", role.in_turn},
                 {"follows_readers", role.follows_readers},
                 {"splits_batch_norm", plan_.splits_batch_norm},
                 {"is_repeated", role.is_repeated}};
  write_file(work_ / "job.json", json_text(job));
  Variables& variables = invocation.environment;
  variables["SHARDIFF_VERIFY"] = work_ / "job.json";
  variables.emplace("PYTHONUNBUFFERED", "1");  // the processes are killed
  // cuBLASLt reads these, and puts its process's id in place of %i. The user's own come first.
  const path log = std::filesystem::absolute(plan_.folder_of(role.folder())) / "cublaslt-%i.log";
  if (std::getenv("CUBLASLT_LOG_FILE") == nullptr) {
    variables["CUBLASLT_LOG_MASK"] = "2";
    variables["CUBLASLT_LOG_FILE"] = log;
  }
  std::string& python_path = variables["PYTHONPATH"];
  const std::string own = work_ / "python";
  if (!python_path.starts_with(own))
    python_path = python_path.empty() ? own : own + ':' + python_path;
}

// Until the capture is saved or the command ends. Returns how it failed, or nothing.
std::string ScriptRuns::wait_for(ProcessTree& tree, const RunRole& role, RunResult& result) const {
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
    const auto size = std::filesystem::file_size(log_of(role.folder()));
    if (work_.take("raised") && !result.telling_size)
      result.telling_size = std::filesystem::file_size(log_of(role.folder()));
    if (std::exchange(logged, size) != size || progress) last_sign = VerifyClock::now();
    if (DeferredSignals::has_arrived()) return "was interrupted";
    if (const auto ended = work_.take("ended")) return *ended;
    if (status) return *status == 0 ? "" : fmt::format("failed with status {}", *status);
    if (std::chrono::duration<double>(VerifyClock::now() - last_sign).count() > plan_.patience)
      return fmt::format("made no step and no output for {:g} seconds, which --timeout sets",
                         plan_.patience);
  }
}

RunResult ScriptRuns::run(Invocation invocation, const RunRole& role) const {
  tell_user("running " + description_of(role));
  make_folder(plan_.folder_of(role.folder()));
  remove_captures(plan_.folder_of(role.folder()));
  if (role.leads) std::filesystem::remove_all(work_ / "trail");
  make_folder(work_ / "trail");
  prepare(invocation, role);
  write_file(log_of(role.folder()), "");
  RunResult result;
  {
    ProcessTree tree(invocation, std::filesystem::absolute(log_of(role.folder())));
    result.failure = wait_for(tree, role, result);
  }
  for (const char* name : {"ended", "progress", "raised"}) std::ignore = work_.take(name);
  result.has_joined = work_.take("joined").has_value();
  result.data_line = work_.take("made").value_or("");
  const auto files = captures_in(plan_.folder_of(role.folder()));
  if (result.failure.empty() && files.empty())
    result.failure =
        "ended before it trained or ran an nn.Module, or its Python ignores "
        "PYTHONPATH";
  if (result.failure.empty() && files.begin()->second != std::ssize(files))
    result.failure = "ended before all of its ranks had saved";
  if (result.failure.empty()) {
    result.ranks = std::ssize(files);
  } else {
    remove_captures(plan_.folder_of(role.folder()));
  }
  if (DeferredSignals::has_arrived()) throw InputError("interrupted");
  return result;
}

}  // namespace shardiff
