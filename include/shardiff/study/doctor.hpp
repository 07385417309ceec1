#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

struct DoctorRequest {
  Json settings;             // the backend to check, if only one, and its libraries
  std::string vectors;       // a folder of captured dot products to check the simulator against
  std::string record;        // a folder to capture them into, on a GPU
  std::string_view package;  // the recorder, as one file
};
[[nodiscard]] Report doctor(const DoctorRequest& request);

}  // namespace shardiff
