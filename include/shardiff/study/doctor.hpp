#pragma once

#include <string>

#include "shardiff/report/report.hpp"

namespace shardiff {

struct DoctorRequest {
  Json settings;        // the backend to check, if only one, and its libraries
  std::string vectors;  // a folder of captured dot products to check the simulator against
  std::string record;   // a folder to capture them into, on a GPU
};
[[nodiscard]] Json doctor(const DoctorRequest& request);

struct VectorCheck {
  std::string file;
  Index cases;
  Index matched;
};
[[nodiscard]] std::vector<VectorCheck> check_vectors(const std::string& folder);

// Returns how many files it wrote.
[[nodiscard]] Index record_vectors(const Case& config, const std::string& folder);

}  // namespace shardiff
