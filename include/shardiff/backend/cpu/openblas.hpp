#pragma once

#include <string>

#include "shardiff/numeric/text.hpp"

namespace shardiff {

// The two things that change OpenBLAS's bits for one shape.
struct BlasSetting {
  std::string core;
  Index threads = 1;
  bool operator==(const BlasSetting&) const = default;
};

[[nodiscard]] BlasSetting current_blas_setting();
[[nodiscard]] std::string openblas_version();

// The kernel sets whose instructions this processor has: the current one, then from best to worst.
[[nodiscard]] Strings runnable_blas_cores();
[[nodiscard]] bool can_run_blas_core(const std::string& core);

// Whether OPENBLAS_CORETYPE names a core.
[[nodiscard]] bool user_chose_blas_core();

// On a processor that it does not know, OpenBLAS falls back to kernels from before AVX, which are
// several times slower. This takes the best that can run in their place, unless the user chose.
void replace_fallback_blas_core();

// Switches OpenBLAS for the whole process while it lives. No product may be in flight.
class ScopedBlasSetting {
 public:
  explicit ScopedBlasSetting(const BlasSetting& setting);
  ~ScopedBlasSetting();
  ScopedBlasSetting(const ScopedBlasSetting&) = delete;
  ScopedBlasSetting& operator=(const ScopedBlasSetting&) = delete;

 private:
  BlasSetting before_;
};

// c = a b, or c += a b, for dense row-major matrices, each of which may be stored transposed.
struct BlasProduct {
  Index m;
  Index n;
  Index k;
  bool a_transposed;
  bool b_transposed;
  bool accumulate = false;
};
void blas_multiply(const BlasProduct& product, const float* a, const float* b, float* c);
void blas_multiply(const BlasProduct& product, const double* a, const double* b, double* c);

// OpenBLAS maps 128 MiB for each of its threads, and if it cannot, exits or retries forever. A
// product and a fork both wait for those threads, so this refuses a limit that starves them.
void require_room_for_blas();

}  // namespace shardiff
