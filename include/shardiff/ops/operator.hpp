#pragma once

#include <string>
#include <vector>

#include "shardiff/diff/join.hpp"
#include "shardiff/ops/execution.hpp"
#include "shardiff/ops/formula.hpp"
#include "shardiff/ops/operands.hpp"

namespace shardiff {

// One step that is judged on its own inputs. Its tensors are named prefix + role.
struct Stage {
  std::string name;
  std::string prefix;
  const Formula* formula;
  Constants constants;
  char usual_split = '\0';       // the sharded axis, where the ranks' files do not show it
  bool optional = false;         // files may lack it
  Index averaged_over = 1;       // grad-sync's data-parallel ranks
  DType autocast = DType::fp64;  // a narrower type that the layer is known to compute in
};

struct Operator {
  std::string_view name;
  std::vector<Operand> (*operands)(const Case& config);
  // Unsharded is the one-rank case. Returns each hosted rank's operands and results.
  Ranks (*execute)(Execution& run, const TensorMap& operands);
  std::vector<Stage> (*stages)(const Case& config);
  std::string (*sizes)(const Case& config);
  // Elements of all operands and results, and multiply-adds.
  struct Cost {
    double elements;
    double work;
  };
  Cost (*cost)(const Case& config);
  std::vector<Cause> faults;  // those that --inject can plant
  void (*validate)(const Case& config) = nullptr;
  Layouts (*layouts)(const Case& config) = [](const Case&) {
    return Layouts{};
  };  // where shapes do not settle them
};

[[nodiscard]] Operator column_linear_operator();
[[nodiscard]] Operator row_linear_operator();
[[nodiscard]] Operator layernorm_operator();
[[nodiscard]] Operator rmsnorm_operator();
[[nodiscard]] Operator clip_operator();
[[nodiscard]] Operator grad_sync_operator();
[[nodiscard]] Operator block_operator();

[[nodiscard]] Strings operator_names();
[[nodiscard]] const Operator& find_operator(const std::string& name);
[[nodiscard]] bool is_linear(const Operator& op);

// Refuses a case that the operator cannot run, or that will not fit in memory.
void validate_case(const Case& config);

}  // namespace shardiff
