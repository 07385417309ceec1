#pragma once

#include "shardiff/backend/backend.hpp"

namespace shardiff {

// The simulated GPU that --backend sim:GPU asks for. Empty for another backend.
[[nodiscard]] std::string simulated_gpu_of(const BackendSettings& settings);
[[nodiscard]] std::unique_ptr<Backend> make_sim_backend(const std::string& gpu);

// The schedules worth trying against a real algorithm that cuts k into `splits` slices.
[[nodiscard]] std::vector<Schedule> plausible_schedules(Index splits, const Gemm& gemm);

}  // namespace shardiff
