#pragma once

#include <memory>

#include "shardiff/judge/judgement.hpp"
#include "shardiff/ops/operator.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// A case with its backend, its ranks and any operands from a file.
class Experiment {
 public:
  // Refuses bad settings before any long work.
  explicit Experiment(const Json& settings, std::unique_ptr<Backend> (*backend_for)(
                                                const BackendSettings&) = make_backend);

  struct Run {
    Evidence evidence;  // empty on every process but that of rank 0
    std::vector<GemmRecord> unsharded_gemms;
    std::vector<GemmRecord> sharded_gemms;
  };
  // Runs both sides of a variant of the case: another seed, or other kernel options.
  [[nodiscard]] Run execute(const Case& variant) const;

  [[nodiscard]] const Case& config() const { return config_; }
  [[nodiscard]] const Operator& op() const { return op_; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  [[nodiscard]] const TensorMap& given() const { return given_; }
  [[nodiscard]] bool reports() const { return group_->is_first(); }
  // With the settings as they were resolved, the environment and the sizes.
  [[nodiscard]] Report start_report(std::string_view command) const;

 private:
  TensorMap given_;
  Case config_;
  const Operator& op_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Group> group_;
};

}  // namespace shardiff
