#pragma once

#include <filesystem>

#include "process_tree.hpp"
#include "shardiff/config/json.hpp"
#include "shardiff/study/verify.hpp"

// Runs a user's command with the recorder in it.
namespace shardiff {

struct RunRole {
  std::string_view name;
  Index skip = 0;
  bool leads = false;
  Index follows = 0;
  bool in_turn = false;
  bool is_repeated = false;
  bool follows_readers = false;
  bool is_plain = false;

  // Below that of verify.
  [[nodiscard]] std::string folder() const {
    return std::string(name) + (is_plain ? "/plain" : "");
  }
};

struct RunResult {
  Index ranks = 0;  // 0 without a whole capture
  std::string failure{};
  std::optional<Invocation> in_one_process{};
  // Of the log, when the first process raised an error. Its launcher says much more after that.
  std::optional<std::uintmax_t> telling_size{};
  bool has_joined = false;  // it took several ranks' batches as one
  std::string data_line{};  // where a reader made the first batch
};

// Holds the code that the runs import, and what they tell each other. Only its owner can read it.
class WorkFolder {
 public:
  explicit WorkFolder(const std::string& parent);
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }
  // What a run has told under that name since the last time.
  [[nodiscard]] std::optional<std::string> take(std::string_view name) const;

 private:
  std::filesystem::path path_;
};

class ScriptRuns {
 public:
  explicit ScriptRuns(const VerifyPlan& plan);

  [[nodiscard]] RunResult run(Invocation invocation, const RunRole& role) const;
  // Throws unless it gave a whole capture.
  void require(std::string_view run, const RunResult& result) const;
  void show_failure(std::string_view run, const RunResult& result) const;
  [[nodiscard]] const WorkFolder& work() const { return work_; }

 private:
  [[nodiscard]] std::filesystem::path log_of(std::string_view run) const;
  void prepare(Invocation& invocation, const RunRole& role) const;
  std::string wait_for(ProcessTree& tree, const RunRole& role, RunResult& result) const;

  const VerifyPlan& plan_;
  WorkFolder work_;
};

void tell_user(const std::string& text);
[[nodiscard]] Json manifest_in(const std::filesystem::path& file);
// Each of a folder's files that is named as a rank's, with how many the capture should have.
[[nodiscard]] std::map<std::filesystem::path, Index> captures_in(
    const std::filesystem::path& folder);
void remove_captures(const std::filesystem::path& folder);

}  // namespace shardiff
