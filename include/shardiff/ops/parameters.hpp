#pragma once

#include "shardiff/config/case.hpp"

// The parameters whose gradients clip and grad-sync work on.
namespace shardiff {

// --parameters, or a small model with --elements in all.
[[nodiscard]] std::vector<Parameter> model_parameters(const Case& config);
[[nodiscard]] double parameter_elements(const Case& config);

// Unless --parameters lists them, takes them from the tensors named PREFIX + NAME, each of which
// may stack many gradients along its first dimension. Returns the last of those.
Tensor fit_to_gradients(Case& config, const TensorMap& given, const std::string& prefix,
                        bool stacked);

}  // namespace shardiff
