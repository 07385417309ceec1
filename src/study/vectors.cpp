#include "vectors.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

VectorCheck check_vector_file(const std::filesystem::path& path) {
  TensorFile file = read_tensor_file(path);
  const auto has = [&](const char* name) { return file.tensors.contains(name); };
  if (!has("a") || !has("b") || !has("c") || !has("d") || !file.metadata.contains("gpu") ||
      !file.metadata.contains("input")) {
    throw InputError(
        "{} is not a file of dot products: it needs a, b, c and d, and gpu and input in its "
        "metadata",
        path.string());
  }
  const Tensor& d = file.tensors["d"];
  const auto k = static_cast<std::size_t>(file.tensors["a"].cols());
  if (file.tensors["a"].shape() != file.tensors["b"].shape() ||
      file.tensors["a"].rows() != d.size() || file.tensors["c"].size() != d.size()) {
    throw InputError("{}: the shapes of a, b, c and d do not fit together", path.string());
  }
  TensorCore core = tensor_core(simulated_gpu_for(file.metadata["gpu"]),
                                parse_dtype(file.metadata["input"]), d.dtype());
  if (file.metadata["path"] == "via_fp16" && !core.via_fp16)
    core = {core.input, core.accumulator, 32, 25, 23, -133, true};
  core.block = static_cast<int>(
      std::clamp<Index>(to_integer(file.metadata["block"]).value_or(core.block), 1, core.block));
  const auto a = file.tensors["a"].floats();
  const auto b = file.tensors["b"].floats();
  const auto c = file.tensors["c"].floats();
  const auto captured = d.floats();
  VectorCheck check{path.filename(), d.size(), 0};
  for (std::size_t i = 0; i < c.size(); ++i) {
    const float modelled =
        tensor_core_dot(core, {a.data() + (i * k), k}, {b.data() + (i * k), k}, c[i]);
    const bool both_nan = std::isnan(modelled) && std::isnan(captured[i]);
    check.matched +=
        both_nan || same_bits<std::uint32_t>(modelled) == same_bits<std::uint32_t>(captured[i]) ? 1
                                                                                                : 0;
  }
  return check;
}

// What the public captures lack, a quarter each: long chains, c of either sign and any size,
// subnormal operands, and terms of one sign.
Tensor probing_values(DType dtype, const Shape& shape, const std::string& name) {
  const RandomStream stream(0, name);
  const Index per_case = element_count(shape) / shape.front();
  return Tensor::generate(dtype, shape, [&](Index begin, Index count, float* out) {
    stream.normal(begin, count, out);
    for (Index i = 0; i < count; ++i) {
      const Index kind = (begin + i) / per_case % 4;
      if (kind == 1 && name == "c")
        out[i] = std::ldexp(out[i], static_cast<int>(stream.below(13, begin + i)));
      if (kind == 2 && name != "b") out[i] *= static_cast<float>(smallest_normal(dtype));
      if (kind == 3) out[i] = std::abs(out[i]);
    }
  });
}

}  // namespace

std::vector<VectorCheck> check_vectors(const std::string& folder) {
  std::vector<VectorCheck> checks;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".safetensors")
      checks.push_back(check_vector_file(entry.path()));
  }
  if (checks.empty()) throw InputError("--vectors: {} has no .safetensors file", folder);
  std::ranges::sort(checks, {}, &VectorCheck::file);
  return checks;
}

Index record_vectors(const BackendSettings& settings, const std::string& folder) {
  const Environment environment = make_cuda_backend(settings)->environment();
  const std::map<std::string, std::string> facts(environment.begin(), environment.end());
  const std::string gpu = simulated_gpu_for_capability(facts.at("compute_capability"));
  make_folder(folder);
  constexpr Index kCases = 256;
  std::map<std::string, TensorFile> files;
  for (const auto& [input, output] : {std::pair{DType::fp16, DType::fp32},
                                      {DType::fp16, DType::fp16},
                                      {DType::bf16, DType::fp32},
                                      {DType::tf32, DType::fp32}}) {
    for (const Index k : {16, 256}) {
      if (gpu == "v100" && input != DType::fp16) continue;
      TensorFile file{.tensors = {{"a", probing_values(input, {kCases, k}, "a")},
                                  {"b", probing_values(input, {kCases, k}, "b")},
                                  {"c", probing_values(output, {kCases}, "c")}},
                      .metadata = {{"gpu", gpu},
                                   {"device", facts.at("device")},
                                   {"input", std::string(name_of(input))},
                                   {"output", std::string(name_of(output))},
                                   {"path", "block"}}};
      // wmma's tf32 is reported to compile to instructions of four products.
      if (input == DType::tf32) file.metadata["block"] = "4";
      file.tensors["d"] = tensor_core_dots_on_gpu(settings, input, file.tensors["a"],
                                                  file.tensors["b"], file.tensors["c"]);
      files[fmt::format("{}/{}-{}-{}-k{}.safetensors", folder, gpu, name_of(input), name_of(output),
                        k)] = file;
    }
  }
  write_safetensors(files);
  return std::ssize(files);
}

}  // namespace shardiff
