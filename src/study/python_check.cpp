#include "python_check.hpp"

#include <chrono>
#include <thread>

#include "script_runs.hpp"
#include "shardiff/capture/capture.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/study/check.hpp"

namespace shardiff {
namespace {

// The last line of its output if it fails, and otherwise nothing.
std::optional<std::string> run_self_check(const std::string& python, const WorkFolder& work) {
  const Invocation invocation{
      .words = {python, "-c",
                "import shardiff_capture, shardiff.launch.self_check as check; check.main('.')"},
      .folder = work / ""};
  write_file(work / "log", "");
  try {
    ProcessTree tree(invocation, work / "log");
    while (!tree.status()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (tree.status() == 0) return std::nullopt;
  } catch (const InputError& error) {
    return error.what();
  }
  Strings lines = split(read_text(work / "log"), '\n');
  std::erase(lines, "");
  return lines.empty() ? "it ended with no message" : lines.back();
}

CheckEntry judge_self_check(const WorkFolder& work) {
  const StepJudgement step = judge_capture_files(
      {capture_files(work / "first").front(), capture_files(work / "second").front()},
      {{"unsharded-files", 1}});
  if (!is_pass(step.verdict))
    return {"capture", "failed", "two captures of one step are " + word_for(step.verdict)};
  return {"capture", "ok",
          fmt::format("two captures of one step agree, in {}",
                      counted(step.gradients.compared, "gradient"))};
}

}  // namespace

std::vector<CheckEntry> check_python(const std::string& python, std::string_view package) {
  const WorkFolder work(std::filesystem::temp_directory_path());
  write_file(work / "shardiff_capture.py", package);
  const auto failure = run_self_check(
      python.find('/') == std::string::npos ? python : std::filesystem::absolute(python).string(),
      work);
  const Json versions = parse_json(work.take("versions").value_or("{}"), "the versions");
  if (!versions.contains("python"))
    return {{"python", "missing", failure.value_or(python + " is no Python")}};
  std::vector<CheckEntry> checks{
      {"python", "found", fmt::format("{}, as {}", plain_text(versions["python"]), python)}};
  for (const char* name : {"torch", "triton"})
    checks.push_back({name, versions.contains(name) ? "found" : "missing",
                      versions.value(name, "not in that Python. --from-python names another")});
  if (versions.contains("torch"))
    checks.push_back(failure ? CheckEntry{"capture", "failed", *failure} : judge_self_check(work));
  return checks;
}

}  // namespace shardiff
