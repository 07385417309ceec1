#pragma once

#include <string>

#include "shardiff/backend/settings.hpp"

// Files of dot products that real tensor cores returned: tensors a, b, c and d = a . b + c.
namespace shardiff {

struct VectorCheck {
  std::string file;
  Index cases;
  Index matched;
};
[[nodiscard]] std::vector<VectorCheck> check_vectors(const std::string& folder);

// Returns how many files it wrote.
[[nodiscard]] Index record_vectors(const BackendSettings& settings, const std::string& folder);

}  // namespace shardiff
