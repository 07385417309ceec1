// Calls cuBLAS and cuBLASLt as PyTorch's linear layer does. docs/gpus.md lists the routes.
#include "matmul.hpp"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <map>
#include <numeric>

#include "logger.hpp"
#include "shardiff/numeric/error.hpp"
#include "torch_setup.hpp"

namespace shardiff {
namespace {

constexpr Index kGuardBytes = 4096;  // a multiple of 256, so that the output stays aligned
constexpr Index kKibibyte = 1024;
constexpr Index kMebibyte = kKibibyte * kKibibyte;

Index classic_workspace_size(int major) {
  const char* given = std::getenv("CUBLAS_WORKSPACE_CONFIG");  // :KiB:count, one or more times
  const Strings numbers = split(given != nullptr ? given : "", ':');
  if (numbers.size() < 3) return major >= 9 ? 32 * kMebibyte : 8'519'680;
  Index total = 0;
  for (std::size_t i = 1; i + 1 < numbers.size(); i += 2)
    total +=
        to_integer(numbers[i]).value_or(0) * to_integer(numbers[i + 1]).value_or(0) * kKibibyte;
  return total;
}

// PyTorch keeps both workspaces in one buffer of the classic size, unless it is told not to.
Index lt_workspace_size(const LibraryPaths& paths, Index classic) {
  const char* given = std::getenv("CUBLASLT_WORKSPACE_SIZE");
  const Index wanted = paths.cublaslt_workspace.value_or(
      to_integer(given != nullptr ? given : "").value_or(kKibibyte) * kKibibyte);
  const char* unified = std::getenv("TORCH_CUBLASLT_UNIFIED_WORKSPACE");
  return unified != nullptr && std::string_view(unified) == "0" ? wanted
                                                                : std::min(wanted, classic);
}

// cuBLASLt multiplies fp8 only in the forward layout, so the operands are transposed into it.
Gemm in_supported_form(Gemm gemm) {
  const bool fp8 = is_fp8(gemm.a.dtype());
  if (gemm.bias)
    gemm.bias = converted(*gemm.bias, fp8 && !is_16_bit(gemm.out) ? DType::bf16 : gemm.out);
  if (!fp8) return gemm;
  if (gemm.a_k_dim() == 0) gemm.a = transposed(gemm.a);
  if (gemm.b_k_dim() == 0) gemm.b = transposed(gemm.b);
  gemm.pass = Pass::forward;
  return gemm;
}

// alpha or beta, in the scale type.
std::uint32_t scalar_bits(float value, cudaDataType_t scale) {
  return scale == CUDA_R_16F ? Fp16::encode(value) : same_bits<std::uint32_t>(value);
}

}  // namespace

CublasContext& CublasContext::open(Index ordinal, const LibraryPaths& paths) {
  // Never destroyed: at exit the driver may be gone before static objects are.
  static auto& opened = *new std::map<Index, CublasContext>;
  Device& device = Device::open(ordinal);
  if (opened.contains(ordinal)) return opened.at(ordinal);
  const LibraryPaths resolved = with_pytorchs_cublas(paths);
  CublasContext context{device, cublas_lt(paths), cublas(paths)};
  const CublasLt& lt = context.lt;
  listen_to_logger(lt);
  lt.check(lt.cublasLtCreate(&context.lt_handle), "start cuBLASLt (is it newer than the driver?)");
  lt.check(context.classic.cublasCreate(&context.classic_handle), "start");
  context.classic_workspace =
      DeviceMemory(resolved.cublas_workspace.value_or(classic_workspace_size(device.major())));
  context.torch_lt_workspace = lt_workspace_size(resolved, context.classic_workspace.size());
  context.search_workspace = DeviceMemory(std::max(256 * kMebibyte, context.torch_lt_workspace));
  lt.check(context.classic.cublasSetWorkspace(
               context.classic_handle, context.classic_workspace.at(),
               static_cast<std::size_t>(context.classic_workspace.size())),
           "set its workspace");
  return opened.emplace(ordinal, context).first->second;
}

Matmul::Matmul(CublasContext& cublas, const Gemm& gemm)
    : context(cublas),
      problem(in_supported_form(gemm)),
      shape(problem),
      a_(problem.b),
      b_(problem.a),
      bias_(problem.bias ? DeviceMemory(*problem.bias) : DeviceMemory()),
      output_(output_bytes() + (2 * kGuardBytes)),
      descriptors_(context.lt, shape, bias_.at()) {
  if (shape.sm_count > context.device.sm_count())
    throw InputError("--sm-count is {}, and this GPU has {}", shape.sm_count,
                     counted(context.device.sm_count(), "multiprocessor"));
}

std::vector<cublasLtMatmulAlgo_t> Matmul::heuristic(Index workspace, std::uint32_t scheme_mask,
                                                    int count) const {
  const auto preference =
      make_preference(context.lt, static_cast<std::uint64_t>(workspace), scheme_mask);
  std::vector<cublasLtMatmulHeuristicResult_t> results(count);
  int found = 0;
  const auto status = context.lt.cublasLtMatmulAlgoGetHeuristic(
      context.lt_handle, descriptors_.operation.get(), descriptors_.a.get(), descriptors_.b.get(),
      descriptors_.d.get(), descriptors_.d.get(), preference.get(), count, results.data(), &found);
  // It calls some shapes invalid that the classic call takes, such as a weight of one row.
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
  context.lt.check(status, "suggest an algorithm");
  std::vector<cublasLtMatmulAlgo_t> algos;
  for (int i = 0; i < found; ++i) {
    if (results[i].state == CUBLAS_STATUS_SUCCESS) algos.push_back(results[i].algo);
  }
  return algos;
}

std::optional<cublasLtMatmulAlgo_t> Matmul::initialised(std::int32_t id) const {
  cublasLtMatmulAlgo_t algo{};
  const auto status =
      context.lt.cublasLtMatmulAlgoInit(context.lt_handle, shape.compute, shape.scale, shape.in,
                                        shape.in, shape.out, shape.out, id, &algo);
  return status == CUBLAS_STATUS_SUCCESS ? std::optional(algo) : std::nullopt;
}

bool Matmul::supports(const cublasLtMatmulAlgo_t& algo) const {
  cublasLtMatmulHeuristicResult_t result{};
  forget_logged_error();
  const auto status = context.lt.cublasLtMatmulAlgoCheck(
      context.lt_handle, descriptors_.operation.get(), descriptors_.a.get(), descriptors_.b.get(),
      descriptors_.d.get(), descriptors_.d.get(), &algo, &result);
  return status == CUBLAS_STATUS_SUCCESS &&
         std::cmp_less_equal(result.workspaceSize, context.search_workspace.size());
}

std::optional<cublasLtMatmulAlgo_t> Matmul::torch_choice() const {
  const GemmOptions& options = problem.options;
  const bool fp8 = is_fp8(problem.a.dtype());
  // PyTorch honours a ban on split-K only through cuBLASLt.
  const bool no_split = !options.allow_split_k && is_16_bit(problem.a.dtype());
  const bool required = fp8 || no_split;
  if (!required && !options.prefer_cublaslt && !(problem.bias && shape.k > 1 && shape.m > 1))
    return std::nullopt;
  std::uint32_t mask = CUBLASLT_REDUCTION_SCHEME_MASK;
  if (!options.reduced_precision_reduction && is_16_bit(problem.a.dtype()))
    mask = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  if (no_split) mask = CUBLASLT_REDUCTION_SCHEME_NONE;
  const auto algos = heuristic(context.torch_lt_workspace, mask, 1);
  if (algos.empty() && required) {
    throw Unsupported(
        "cuBLASLt has no algorithm for {} x {} x {} in {} on this GPU{}{}", shape.n, shape.m,
        shape.k, name_of(problem.a.dtype()), logged_reason(),
        fp8 ? ". fp8 needs compute capability 8.9, sizes that are multiples of 16, and e4m3" : "");
  }
  return algos.empty() ? std::nullopt : std::optional(algos.front());
}

cublasLtMatmulAlgo_t Matmul::rebuild(const AlgoConfig& config) const {
  // The heuristic's own copy also has the fields that the header does not name.
  for (const auto& suggested :
       heuristic(context.search_workspace.size(), CUBLASLT_REDUCTION_SCHEME_MASK, 32)) {
    if (algo_text(config_of(read_fields(context.lt, suggested))) == algo_text(config))
      return suggested;
  }
  const AlgoFields fields = fields_of(config);
  forget_logged_error();
  auto algo = initialised(fields.id);
  if (!algo || !write_fields(context.lt, fields, *algo) || !supports(*algo)) {
    throw Unsupported("cuBLASLt cannot run {} for {}{}. Pin it for one pass, as --algo PASS@ALGO",
                      algo_text(config), gemm_key(problem.pass, shape.n, shape.m, shape.k),
                      logged_reason());
  }
  return *algo;
}

void Matmul::prepare(unsigned char poison, bool classic) const {
  output_.fill(poison);
  // The classic call has no bias: PyTorch copies it into the output, and adds to that.
  std::optional<Tensor> start = problem.addend;
  if (classic && problem.bias)
    start = strided(problem.bias->in_memory(), {shape.n, shape.m}, {0, 1}, 0);
  if (start)
    output_.upload(converted(*start, problem.out).in_memory().data().get(),
                   {kGuardBytes, output_bytes()});
}

cublasStatus_t Matmul::run(const cublasLtMatmulAlgo_t& algo, Index workspace) const {
  const auto alpha = scalar_bits(1, shape.scale);
  const auto beta = scalar_bits(problem.addend ? 1 : 0, shape.scale);
  void* d = output_.at(kGuardBytes);
  forget_logged_error();
  return context.lt.cublasLtMatmul(
      context.lt_handle, descriptors_.operation.get(), &alpha, a_.at(), descriptors_.a.get(),
      b_.at(), descriptors_.b.get(), &beta, d, descriptors_.d.get(), d, descriptors_.d.get(), &algo,
      context.search_workspace.at(), static_cast<std::size_t>(workspace), nullptr);
}

cublasStatus_t Matmul::run_classic() const {
  if (is_fp8(problem.a.dtype()) || std::max({shape.m, shape.n, shape.k}) > INT_MAX)
    return CUBLAS_STATUS_NOT_SUPPORTED;
  const Cublas& blas = context.classic;
  unsigned mode = shape.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? CUBLAS_TF32_TENSOR_OP_MATH
                                                                : CUBLAS_DEFAULT_MATH;
  if (!problem.options.reduced_precision_reduction && shape.in != CUDA_R_32F)
    mode |= CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  context.lt.check(blas.cublasSetMathMode(context.classic_handle, static_cast<cublasMath_t>(mode)),
                   "set its math mode");
  context.lt.check(blas.cublasSetSmCountTarget(context.classic_handle, shape.sm_count),
                   "plan for that many multiprocessors");
  const auto m = static_cast<int>(shape.m);
  const auto n = static_cast<int>(shape.n);
  const auto k = static_cast<int>(shape.k);
  const auto lda = static_cast<int>(shape.lda);
  const auto ldb = static_cast<int>(shape.ldb);
  const float one = 1;
  const float kept = problem.addend || problem.bias ? 1 : 0;
  if (shape.in == CUDA_R_32F && shape.out == CUDA_R_32F) {
    return blas.cublasSgemm(context.classic_handle, shape.a_op, shape.b_op, m, n, k, &one,
                            static_cast<const float*>(a_.at()), lda,
                            static_cast<const float*>(b_.at()), ldb, &kept,
                            static_cast<float*>(output_.at(kGuardBytes)), m);
  }
  const auto alpha = scalar_bits(one, shape.scale);
  const auto beta = scalar_bits(kept, shape.scale);
  return blas.gemm_ex(context.classic_handle, shape.a_op, shape.b_op, m, n, k, &alpha, a_.at(),
                      shape.in, lda, b_.at(), shape.in, ldb, &beta, output_.at(kGuardBytes),
                      shape.out, m, shape.compute, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
}

std::pair<cublasStatus_t, AlgoConfig> Matmul::run_classic_and_identify() const {
  cublasStatus_t status{};
  AlgoConfig config =
      traced_algorithm(context.lt, [&] { status = run_classic(); }).value_or(AlgoConfig{});
  config.classic = true;
  return {status, config};
}

Tensor Matmul::result() const {
  return output_.tensor(problem.out, {shape.n, shape.m}, kGuardBytes);
}

std::uint64_t Matmul::fingerprint() const {
  const Index words = output_bytes() / 4;
  std::vector<std::uint64_t> sums(ceil_div(words, kClipChunk) + 1);
  const Index chunk_count = std::ssize(sums) - 1;
  const DeviceMemory device_sums(chunk_count * 8);
  Fingerprint kernel{{static_cast<const std::uint32_t*>(output_.at(kGuardBytes)), words},
                     {static_cast<std::uint64_t*>(device_sums.at()), chunk_count}};
  context.device.launch(Fingerprint::kName, chunk_count, Fingerprint::kLanes, &kernel);
  device_sums.download(sums.data(), {0, device_sums.size()});
  output_.download(&sums.back(), {kGuardBytes + (4 * words), output_bytes() % 4});
  return std::accumulate(sums.begin(), sums.end(), std::uint64_t{0});
}

bool Matmul::guards_hold(unsigned char poison) const {
  std::vector<unsigned char> guards(2 * kGuardBytes);
  output_.download(guards.data(), {0, kGuardBytes});
  output_.download(&guards[kGuardBytes], {kGuardBytes + output_bytes(), kGuardBytes});
  return std::ranges::count(guards, poison) == std::ssize(guards);
}

}  // namespace shardiff
