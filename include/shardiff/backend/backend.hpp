#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/backend/kernels.hpp"
#include "shardiff/backend/settings.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {

enum class Pass : std::uint8_t { forward, grad_input, grad_weight };
template <>
inline Strings spellings<Pass>() {
  return {"forward", "grad_input", "grad_weight"};
}

// The name of the tensor that a pass computes.
[[nodiscard]] inline std::string result_of(Pass pass) {
  return pass == Pass::forward ? "output" : word_for(pass);
}

// The three products of a linear layer, on row-major matrices as PyTorch stores them:
//   forward      a = x [m, k]    b = w [n, k]
//   grad_input   a = dy [m, k]   b = w [k, n]
//   grad_weight  a = dy [k, m]   b = x [k, n]
// The result is [m, n], plus the bias or the addend, rounded once.
struct Gemm {
  Pass pass = Pass::forward;
  Tensor a;
  Tensor b;
  DType out = DType::fp32;
  GemmOptions options{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> addend{};

  [[nodiscard]] int a_k_dim() const { return pass == Pass::grad_weight ? 0 : 1; }
  [[nodiscard]] int b_k_dim() const { return pass == Pass::forward ? 1 : 0; }
  [[nodiscard]] Index m() const { return a.extent(1 - a_k_dim()); }
  [[nodiscard]] Index n() const { return b.extent(1 - b_k_dim()); }
  [[nodiscard]] Index k() const { return a.extent(a_k_dim()); }
  // The operands' type as the arithmetic sees it.
  [[nodiscard]] DType input_type() const {
    return a.dtype() == DType::fp32 && options.tf32 ? DType::tf32 : a.dtype();
  }
  // The bare product over part of k.
  [[nodiscard]] Gemm along_k(Range range) const;
};

// What computed a GEMM.
struct Algorithm {
  std::string name;  // as --algo takes it

  bool narrow_partials = false;  // split-K slices are added in the result's type
  Index splits = 1;
  std::array<std::uint64_t, 8> opaque{};  // cuBLASLt's own form, which has fields with no name
};

struct GemmResult {
  Tensor values;
  Algorithm algorithm;
};

struct Candidates {
  std::vector<Algorithm> algorithms;
  std::string default_choice;    // what `run`, and on a GPU PyTorch, would use
  std::string heuristic_choice;  // cuBLASLt's first suggestion
  Strings cut_off;
};

struct Attempt {
  enum class End : std::uint8_t {
    ran,
    refused,  // it does not support this GEMM after all
    failed,   // it started and reported an error
    fatal,    // it faulted or hung, and nothing more can run in that process
  };
  End end = End::ran;
  std::string reason;               // why it did not run
  std::optional<Algorithm> ran_as;  // where only running it shows which algorithm it is
  std::uint64_t fingerprint = 0;
  std::optional<double> microseconds;
  Strings problems;  // such as output that changes between runs
};

// One GEMM, ready to be run under many algorithms.
class GemmBench {
 public:
  virtual ~GemmBench() = default;
  // Runs none of them.
  [[nodiscard]] virtual Candidates enumerate(bool exhaustive) = 0;
  [[nodiscard]] virtual Attempt attempt(const Algorithm& algorithm, bool timed) = 0;
  [[nodiscard]] virtual Tensor last_result() = 0;
};

// Facts about the machine that can change bits. Never a host name, user name or path.
using Environment = std::vector<std::pair<std::string, std::string>>;

class Backend {
 public:
  virtual ~Backend() = default;
  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual Environment environment() const = 0;

  // No size is zero.
  [[nodiscard]] virtual GemmResult gemm(const Gemm& gemm) = 0;
  [[nodiscard]] virtual std::unique_ptr<GemmBench> bench(const Gemm& gemm) = 0;

  // The spans of a kernel point at host memory.
  virtual void launch(const Kernel& kernel) { run_on_host(kernel); }
  // Cuts rows into batches of a size that suits the backend, each a multiple of `multiple` rows.
  // The host works on several at once.
  virtual void for_each_batch(Index rows, Index cols, Index multiple,
                              const std::function<void(Range)>& work);
};

[[nodiscard]] bool runs_on_gpu(const BackendSettings& settings);
[[nodiscard]] std::unique_ptr<Backend> make_backend(const BackendSettings& settings);

// The algorithm that --algo pins for a pass, or nothing.
[[nodiscard]] std::string pinned_algorithm(const Gemm& gemm);

// Names a GEMM in --algo, as PASS:MxNxK.
[[nodiscard]] std::string gemm_key(Pass pass, Index m, Index n, Index k);

// Adds those of the named environment variables that are set.
void add_variables(Environment& environment, const Strings& names);

}  // namespace shardiff
