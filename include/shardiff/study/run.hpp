#pragma once

#include <memory>
#include <string>

#include "shardiff/diagnose/judgement.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// A case with its backend, its ranks and any operands from a file.
class Experiment {
 public:
  // Refuses bad settings before any long work.
  explicit Experiment(const Json& settings);

  struct Execute {
    Evidence evidence;  // empty on every process but that of rank 0
    std::vector<GemmRecord> unsharded_gemms;
    std::vector<GemmRecord> sharded_gemms;
  };
  // Runs both sides of a variant of the case: another seed, or other kernel options.
  [[nodiscard]] Execute execute(const Case& variant) const;

  [[nodiscard]] const Case& config() const { return config_; }
  [[nodiscard]] const Operator& op() const { return op_; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] const TensorMap& given() const { return given_; }
  [[nodiscard]] bool reports() const { return group_->is_first(); }
  // With the settings as they were resolved, the environment and the sizes.
  [[nodiscard]] Json start_report(std::string_view command) const;

 private:
  TensorMap given_;
  Case config_;
  const Operator& op_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Group> group_;
};

struct RunRequest {
  std::string save;    // a folder for the tensors
  bool brief = false;  // one of many: no difference maps, and no search for remedies unless asked
};

// Null on every process but that of rank 0.
[[nodiscard]] Json run_case(const Json& settings, const RunRequest& request = {});

// Runs settings that might make the bits equal, and lists those that did.
[[nodiscard]] Json find_remedies(const Experiment& experiment, const Case& config,
                                 const Judgement& judgement);

// Wilson's 95% interval for a rate.
[[nodiscard]] std::pair<double, double> confidence_interval(Index events, Index trials);

// The report of the smallest case that fails as `report` does.
[[nodiscard]] Json shrink(const Json& report, const Json& given, const RunRequest& request);

// Adds the paths and hashes of the files that a report rests on.
void add_files(Json& report, const Strings& paths);
[[nodiscard]] std::string file_hash(const std::string& path);

}  // namespace shardiff
