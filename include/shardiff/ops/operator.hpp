#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/judge/evidence.hpp"
#include "shardiff/judge/formula.hpp"
#include "shardiff/mesh/layout.hpp"
#include "shardiff/ops/execution.hpp"
#include "shardiff/ops/operands.hpp"

namespace shardiff {

// What `run` needs to compute an operator itself.
struct OperatorKernel {
  // Elements of all operands and results, and multiply-adds.
  struct Cost {
    double elements;
    double work;
    double scratch_bytes = 0;  // for each element, in the fp32 copies that a GEMM works on
  };

  std::vector<Operand> (*operands)(const Case& config);
  // Takes the sizes from the tensors of --inputs, and returns the one that gives the dtype.
  Tensor (*fit_to_inputs)(Case& config, const TensorMap& given);
  // Unsharded is the one-rank case. Returns each hosted rank's operands and results.
  Ranks (*execute)(Execution& run, const TensorMap& operands);
  SideHints (*hints)(const Execution& run, const TensorMap& tensors) = nullptr;
  std::string (*sizes_text)(const Case& config);
  Cost (*cost)(const Case& config);
  // Refuses settings that do not go together, and fills in those that follow from others.
  void (*settle)(Case& config);
  // Settings that might make the bits equal, from the least intrusive to the most.
  std::vector<Json> (*remedies)(const Case& config);

  std::vector<Fault> faults;  // those that --inject can plant
  Options sizes;              // those that --shrink lowers
};

// What the commands need from an operator.
struct Operator {
  std::string_view name;
  Options options;  // all that it reads, besides run_options()
  std::vector<Layer> (*layers)(const Case& config);
  // Of the tensors whose shapes do not settle it.
  Layouts (*layouts)(const Case& config) = [](const Case&) { return Layouts{}; };
  // For check: brings the tensors from the forms in which people save them into the formula's.
  void (*arrange)(Evidence& evidence) = nullptr;
  Options assumed{};  // those that check must assume if they are not given
  Chain chain = Chain::none;
  std::optional<OperatorKernel> kernel{};  // without one, it is only for check

  // Throws InputError if there is none.
  [[nodiscard]] const OperatorKernel& runnable() const;
};

// Refuses a case that the operator cannot run, or that will not fit in memory.
[[nodiscard]] Case settled_case(const Operator& op, Case config);

struct SideRun {
  Ranks ranks;  // those that this process hosts
  std::vector<GemmRecord> gemms;
  SideHints hints;
};
[[nodiscard]] SideRun run_side(const Operator& op, const Case& config, RunSide side,
                               Backend& backend, Group& group, const TensorMap& operands);

}  // namespace shardiff
