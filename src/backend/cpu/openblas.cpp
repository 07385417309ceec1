#include "shardiff/backend/cpu/openblas.hpp"

#include <cblas.h>

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/memory.hpp"
#include "shardiff/numeric/parallel.hpp"

// OpenBLAS picks its kernels in these when it is loaded and unloaded, from OPENBLAS_CORETYPE.
// A build for a single processor has neither.
extern "C" {
[[gnu::weak]] void gotoblas_dynamic_init();
[[gnu::weak]] void gotoblas_dynamic_quit();
}

namespace shardiff {
namespace {

constexpr const char* kCoreVariable = "OPENBLAS_CORETYPE";

bool names_core(const Strings& cores, const std::string& core) {
  return std::ranges::count(cores, lower_case(core), lower_case) > 0;
}

// From best to worst. Empty if this OpenBLAS cannot switch.
Strings selectable_cores() {
  Strings cores;
#ifdef __x86_64__
  if (gotoblas_dynamic_init == nullptr) return cores;
  const auto add = [&](const char* core, bool runnable) {
    if (runnable) cores.emplace_back(core);
  };
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  add("SkylakeX", __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq"));
  add("Haswell", avx2);
  add("Zen", avx2);
  add("Sandybridge", __builtin_cpu_supports("avx"));
  add("Nehalem", __builtin_cpu_supports("sse4.2"));
  add("Prescott", __builtin_cpu_supports("sse3"));
#endif
  return cores;
}

void apply_blas_setting(const BlasSetting& setting) {
  if (lower_case(setting.core) != lower_case(openblas_get_corename())) {
    const char* given = std::getenv(kCoreVariable);
    const std::string before = given != nullptr ? given : "";
    setenv(kCoreVariable, setting.core.c_str(), 1);
    gotoblas_dynamic_quit();
    gotoblas_dynamic_init();
    std::ignore =
        given != nullptr ? setenv(kCoreVariable, before.c_str(), 1) : unsetenv(kCoreVariable);
  }
  openblas_set_num_threads(static_cast<int>(setting.threads));
}

template <class Real, class Routine>
void call_blas(Routine routine, const BlasProduct& p, const Real* a, const Real* b, Real* c) {
  if (std::max({p.m, p.n, p.k}) > std::numeric_limits<blasint>::max()) {
    throw Unsupported("OpenBLAS takes sizes up to {}", std::numeric_limits<blasint>::max());
  }
  require_room_for_blas();
  const auto m = static_cast<blasint>(p.m);
  const auto n = static_cast<blasint>(p.n);
  const auto k = static_cast<blasint>(p.k);
  routine(CblasRowMajor, p.a_transposed ? CblasTrans : CblasNoTrans,
          p.b_transposed ? CblasTrans : CblasNoTrans, m, n, k, Real{1}, a, p.a_transposed ? m : k,
          b, p.b_transposed ? k : n, p.accumulate ? Real{1} : Real{0}, c, n);
}

}  // namespace

BlasSetting current_blas_setting() { return {openblas_get_corename(), openblas_get_num_threads()}; }

std::string openblas_version() { return split(openblas_get_config(), ' ').at(1); }

Strings runnable_blas_cores() {
  Strings cores{openblas_get_corename()};
  for (const auto& core : selectable_cores()) {
    if (!names_core(cores, core)) cores.push_back(core);
  }
  return cores;
}

bool can_run_blas_core(const std::string& core) { return names_core(runnable_blas_cores(), core); }

bool user_chose_blas_core() {
  const char* given = std::getenv(kCoreVariable);
  return given != nullptr && *given != '\0';
}

void replace_fallback_blas_core() {
  // Prescott for Intel's processors, which some builds call Katmai, and Barcelona for AMD's.
  const Strings fallbacks{"Prescott", "Katmai", "Barcelona"};
  const Strings cores = selectable_cores();
  const bool has_avx = names_core(cores, "Sandybridge");
  if (has_avx && !user_chose_blas_core() && names_core(fallbacks, openblas_get_corename()))
    apply_blas_setting({cores.front(), openblas_get_num_threads()});
}

ScopedBlasSetting::ScopedBlasSetting(const BlasSetting& setting) : before_(current_blas_setting()) {
  // An unknown name would silently select another core, and an unrunnable one would crash.
  if (setting.core != before_.core && !can_run_blas_core(setting.core)) {
    throw Unsupported("this machine cannot run the OpenBLAS core '{}'. It has {}", setting.core,
                      joined(runnable_blas_cores(), ", "));
  }
  apply_blas_setting(setting);
}

ScopedBlasSetting::~ScopedBlasSetting() { apply_blas_setting(before_); }

void blas_multiply(const BlasProduct& product, const float* a, const float* b, float* c) {
  call_blas(cblas_sgemm, product, a, b, c);
}

void blas_multiply(const BlasProduct& product, const double* a, const double* b, double* c) {
  call_blas(cblas_dgemm, product, a, b, c);
}

void require_room_for_blas() {
  const double needed =
      140e6 * static_cast<double>(std::max<Index>(worker_count(), openblas_get_num_threads()));
  if (address_space_left() < needed) {
    throw MemoryError(
        "OpenBLAS needs {} of memory beyond the tensors: raise ulimit -v or -d, or lower "
        "SHARDIFF_THREADS and OPENBLAS_NUM_THREADS",
        byte_size(needed));
  }
}

}  // namespace shardiff
