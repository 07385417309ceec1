#include "shardiff/backend/cuda/cuda_backend.hpp"

#include <algorithm>
#include <filesystem>

#include "matmul.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// The classic call chooses for itself, so a pin that says more than "classic" can only be checked.
AlgoConfig run_classic_call(const Matmul& matmul, const std::string& pinned) {
  const Gemm& gemm = matmul.problem;
  const auto [status, used] = matmul.run_classic_and_identify();
  matmul.context.lt.check(
      status, fmt::format("multiply {} into {}", name_of(gemm.a.dtype()), name_of(gemm.out)));
  const Strings true_pins{"classic", algo_text({.classic = true, .id = used.id}), algo_text(used)};
  if (!pinned.empty() && std::ranges::count(true_pins, algo_text(parse_algo(pinned))) == 0) {
    throw Unsupported(
        "for {} the classic call runs {}, and cannot be made to run {}. Leave out 'classic,' to "
        "run that through cuBLASLt",
        gemm_key(gemm.pass, gemm.m(), gemm.n(), gemm.k()), algo_text(used), pinned);
  }
  return used;
}

class CudaBackend : public Backend {
 public:
  explicit CudaBackend(const BackendSettings& settings)
      : context_(CublasContext::open(settings.device, settings.libraries)) {}

  [[nodiscard]] std::string name() const override { return "cuda"; }

  [[nodiscard]] Environment environment() const override {
    Environment facts = context_.device.environment();
    facts.emplace_back("cublas", cublas_version(context_.lt));
    facts.emplace_back("cublas_workspace", std::to_string(context_.classic_workspace.size()));
    facts.emplace_back("cublaslt_workspace", std::to_string(context_.torch_lt_workspace));
    add_variables(facts, {"NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION",
                          "CUBLAS_EMULATION_STRATEGY", "CUBLASLT_HEURISTICS_LUT_FILE",
                          "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"});
    return facts;
  }

  GemmResult gemm(const Gemm& gemm) override {
    const Matmul matmul(context_, gemm);
    const std::string pinned = pinned_algorithm(gemm);
    std::optional<cublasLtMatmulAlgo_t> algo;
    if (pinned.empty()) {
      algo = matmul.torch_choice();
    } else if (const AlgoConfig config = parse_algo(pinned); !config.classic) {
      algo = matmul.rebuild(config);
    }
    constexpr unsigned char kNanByte = 0xff;  // so that unwritten output cannot pass
    matmul.prepare(kNanByte, !algo);
    if (algo)
      context_.lt.check(matmul.run(*algo, pinned.empty() ? context_.torch_lt_workspace
                                                         : context_.search_workspace.size()),
                        "run a GEMM");
    const AlgoConfig used =
        algo ? config_of(read_fields(context_.lt, *algo)) : run_classic_call(matmul, pinned);
    return {matmul.result(), described_algorithm(used, gemm.out)};
  }

  std::unique_ptr<GemmBench> bench(const Gemm& gemm) override {
    return make_cuda_bench(context_, gemm);
  }

  void launch(const Kernel& kernel) override { context_.device.launch_with_copies(kernel); }

  void for_each_batch(Index rows, Index cols, Index multiple,
                      const std::function<void(Range)>& work) override {
    constexpr Index kElements = Index{1} << 24;
    const Index batch = round_up(ceil_div(kElements, std::max<Index>(cols, 1)), multiple);
    for (Index begin = 0; begin < rows; begin += batch)
      work({begin, std::min(batch, rows - begin)});
  }

 private:
  CublasContext& context_;
};

Probe probe(const std::string& name, const std::function<std::string()>& describe) {
  try {
    return {name, true, describe()};
  } catch (const BackendError& error) {
    return {name, false, error.what()};
  }
}

}  // namespace

bool gpu_is_present() {
  const bool has_device_file = std::filesystem::exists("/dev/nvidiactl");
  try {
    const CUresult status = driver().cuInit(0);
    return status == CUDA_SUCCESS || (status != CUDA_ERROR_NO_DEVICE && has_device_file);
  } catch (const BackendError&) {
    return has_device_file;
  }
}

std::unique_ptr<Backend> make_cuda_backend(const BackendSettings& settings) {
  return std::make_unique<CudaBackend>(settings);
}

std::vector<Probe> probe_cuda(const LibraryPaths& paths) {
  return {probe("cuda",
                [] {
                  return fmt::format("{}; kernels built with CUDA {}.{}",
                                     counted(gpu_count(), "GPU"), CUDA_VERSION / 1000,
                                     CUDA_VERSION % 1000 / 10);
                }),
          probe("cublas",
                [&] {
                  std::ignore = cublas(paths);
                  return cublas_version(cublas_lt(paths));
                }),
          probe("nccl", [&] { return nccl_version(open_nccl(paths)); })};
}

Tensor tensor_core_dots_on_gpu(const BackendSettings& settings, DType input, const Tensor& a,
                               const Tensor& b, const Tensor& c) {
  Device& device = Device::open(settings.device);
  if (input != DType::fp16 && device.major() < 8)
    throw Unsupported("this GPU has no {} tensor cores", name_of(input));
  const DeviceMemory left(converted(a, DType::fp32));
  const DeviceMemory right(converted(b, DType::fp32));
  const DeviceMemory sums(converted(c, DType::fp32));
  TensorCoreDots dots{static_cast<const float*>(left.at()),
                      static_cast<const float*>(right.at()),
                      static_cast<float*>(sums.at()),
                      a.cols(),
                      input,
                      c.dtype()};
  constexpr unsigned kWarp = 32;
  device.launch("tensor_core_dots", c.size(), kWarp, &dots);
  return converted(sums.tensor(DType::fp32, c.shape()), c.dtype()).in_memory();
}

}  // namespace shardiff
