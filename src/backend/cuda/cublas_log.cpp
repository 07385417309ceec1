#include "shardiff/backend/cuda/cublas_log.hpp"

#include <map>

#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// The value of `key=` in a message or in one of its bracketed groups. Empty if it is absent.
std::string_view logged_value_of(std::string_view text, std::string_view key) {
  const std::string marker = std::string(key) + '=';
  for (auto at = text.find(marker); at != std::string_view::npos; at = text.find(marker, at + 1)) {
    if (at > 0 && text[at - 1] != ' ' && text[at - 1] != '[') continue;
    const auto value = text.substr(at + marker.size());
    if (!value.starts_with('[')) return value.substr(0, value.find_first_of(" ]\r"));
    return value.find(']') == std::string_view::npos ? "" : value.substr(1, value.find(']') - 1);
  }
  return "";
}

Index logged_integer(std::string_view text, std::string_view key, Index fallback) {
  return to_integer(logged_value_of(text, key)).value_or(fallback);
}

// MATMUL_TILE_64x64 gives 64x64.
std::string logged_shape(std::string_view algo, std::string_view key) {
  const auto value = logged_value_of(algo, key);
  const auto shape = value.substr(value.rfind('_') + 1);
  return shape == "UNDEFINED" || shape == "AUTO" ? "" : std::string(shape);
}

std::string logged_type(std::string_view descriptor) {
  static const std::map<std::string_view, DType> types{
      {"R_16F", DType::fp16}, {"R_16BF", DType::bf16},    {"R_32F", DType::fp32},
      {"R_64F", DType::fp64}, {"R_8F_E4M3", DType::e4m3}, {"R_8F_E5M2", DType::e5m2}};
  const auto type = logged_value_of(descriptor, "type");
  return std::string(types.contains(type) ? name_of(types.at(type)) : type);
}

AlgoConfig logged_algo(std::string_view algo) {
  AlgoConfig config{.id = to_integer(logged_value_of(algo, "algoId")),
                    .tile = logged_shape(algo, "tile"),
                    .stages = logged_shape(algo, "stages"),
                    .split_k = logged_integer(algo, "numSplitsK", 1),
                    .swizzle = logged_integer(algo, "ctaSwizzling", 0),
                    .custom = logged_integer(algo, "customOption", 0),
                    .inner = logged_shape(algo, "innerShape"),
                    .cluster = logged_shape(algo, "clusterShape")};
  if (config.split_k == 0) config.split_k = 1;
  const auto scheme = logged_value_of(algo, "reductionScheme");
  if (scheme.ends_with("INPLACE")) config.scheme = SplitScheme::in_place;
  if (scheme.ends_with("COMPUTE_TYPE")) config.scheme = SplitScheme::compute_type;
  if (scheme.ends_with("OUTPUT_TYPE")) config.scheme = SplitScheme::output_type;
  return config;
}

bool is_matmul(std::string_view function) {
  return function.starts_with("cublasLt") && function.ends_with("Matmul");
}

}  // namespace

std::string LoggedGemm::problem() const {
  return fmt::format("{} {}x{}x{} {}{}{}{}{}", pass ? word_for(*pass) : "other", m, n, k,
                     input_type, output_type == input_type ? "" : " -> " + output_type,
                     compute_type == "COMPUTE_32F" ? "" : ' ' + compute_type, bias ? " + bias" : "",
                     batch > 1 ? fmt::format(" batch {}", batch) : "");
}

std::optional<LoggedGemm> parse_trace_message(std::string_view function, std::string_view message) {
  const auto a = logged_value_of(message, "Adesc");
  const auto d = logged_value_of(message, "Ddesc");
  const auto compute = logged_value_of(message, "computeDesc");
  const bool a_transposed = logged_value_of(compute, "transa") == "OP_T";
  const bool b_transposed = logged_value_of(compute, "transb") == "OP_T";
  LoggedGemm gemm{.m = logged_integer(d, "cols", 0),
                  .n = logged_integer(d, "rows", 0),
                  .k = logged_integer(a, a_transposed ? "rows" : "cols", 0),
                  .batch = logged_integer(d, "batchCount", 1),
                  .input_type = logged_type(a),
                  .output_type = logged_type(d),
                  .compute_type = std::string(logged_value_of(compute, "computeType")),
                  .bias = logged_value_of(compute, "epilogue").ends_with("BIAS"),
                  .algo = logged_algo(logged_value_of(message, "algo"))};
  if (!is_matmul(function) || gemm.m < 1 || gemm.n < 1 || gemm.k < 1 || !gemm.algo.id)
    return std::nullopt;
  gemm.algo.classic = function != "cublasLtMatmul";
  if (!b_transposed) gemm.pass = a_transposed ? Pass::forward : Pass::grad_input;
  if (b_transposed && !a_transposed) gemm.pass = Pass::grad_weight;
  return gemm;
}

CublasLog read_cublas_log(const std::string& path) {
  CublasLog log;
  std::map<std::string, std::size_t> seen;
  constexpr std::string_view kLevel = "][Trace][";
  for_each_line(path, [&](std::string_view line) {
    const auto level = line.find(kLevel);
    if (level == std::string::npos || line.find("[cublasLt]") == std::string::npos) return;
    const std::string_view rest = trimmed(line.substr(level + kLevel.size()));
    const auto function = rest.substr(0, rest.find(']'));
    const auto gemm = parse_trace_message(function, rest.substr(function.size()));
    if (!gemm) {
      log.damaged_lines += is_matmul(function) ? 1 : 0;
      return;
    }
    const auto [entry, is_new] =
        seen.try_emplace(gemm->problem() + algo_text(gemm->algo), log.gemms.size());
    if (is_new) {
      log.gemms.push_back(*gemm);
    } else {
      ++log.gemms[entry->second].calls;
    }
  });
  if (log.gemms.empty())
    throw InputError(
        "{} has no cuBLASLt matmul in it. Run the program with CUBLASLT_LOG_MASK=2 "
        "CUBLASLT_LOG_FILE=gemms.log",
        path);
  return log;
}

}  // namespace shardiff
