#include "shardiff/backend/cpu/openblas.hpp"

#include <cstdlib>
#include <iostream>

#include "../support.hpp"

namespace shardiff {

TEST_CASE("OpenBLAS's fallback core gives way to the best one, unless the user chose it") {
  if (!can_run_blas_core("Sandybridge") || !can_run_blas_core("Prescott")) {
    std::cout << "SKIPPED the test of OpenBLAS's fallback: it needs AVX and a choice of cores\n";
    return;
  }
  const char* given = std::getenv("OPENBLAS_CORETYPE");
  const std::string before = given != nullptr ? given : "";
  const auto core_after = [](const char* start, const char* variable) {
    const ScopedBlasSetting as_if_detected({start, 1});
    setenv("OPENBLAS_CORETYPE", variable, 1);
    const std::string detected = current_blas_setting().core;
    replace_fallback_blas_core();
    return current_blas_setting().core == detected ? "kept" : current_blas_setting().core;
  };
  std::string best = can_run_blas_core("Haswell") ? "Haswell" : "Sandybridge";
  if (can_run_blas_core("SkylakeX")) best = "SkylakeX";

  CHECK(core_after("Prescott", "") == best);
  CHECK(core_after("Prescott", "Prescott") == "kept");
  CHECK(core_after("Sandybridge", "") == "kept");

  std::ignore = given != nullptr ? setenv("OPENBLAS_CORETYPE", before.c_str(), 1)
                                 : unsetenv("OPENBLAS_CORETYPE");
}

}  // namespace shardiff
