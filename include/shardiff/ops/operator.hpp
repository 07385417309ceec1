#pragma once

#include <string>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/mesh/layout.hpp"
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

// What the commands need from an operator.
struct Operator {
  // Elements of all operands and results, and multiply-adds.
  struct Cost {
    double elements;
    double work;
  };

  std::string_view name;
  std::vector<Operand> (*operands)(const Case& config);
  // Takes the sizes from the tensors of --inputs, and returns the one that gives the dtype.
  Tensor (*fit_to_inputs)(Case& config, const TensorMap& given);
  // Unsharded is the one-rank case. Returns each hosted rank's operands and results.
  Ranks (*execute)(Execution& run, const TensorMap& operands);
  std::vector<Stage> (*stages)(const Case& config);
  // Of the tensors whose shapes do not settle it.
  Layouts (*layouts)(const Case& config) = [](const Case&) { return Layouts{}; };
  std::string (*sizes)(const Case& config);
  Cost (*cost)(const Case& config);
  void (*validate)(const Case& config);
  // Settings that might make the bits equal, from the least intrusive to the most.
  std::vector<Json> (*remedies)(const Case& config);

  std::vector<Cause> faults;  // those that --inject can plant
  Strings size_keys;          // the settings that --shrink lowers
  Strings constant_keys;      // the settings that check must assume if they are not given
  bool linear = false;        // one linear layer: it takes fp8, and algos takes it
  bool layered = false;       // a chain of layers, whose activations may already differ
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

// Refuses a case that the operator cannot run, or that will not fit in memory.
void validate_case(const Case& config);

}  // namespace shardiff
