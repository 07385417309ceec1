// One message of cuBLASLt's log, as a GEMM.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "shardiff/backend/cuda/cublas_log.hpp"

namespace shardiff {
namespace {

// The KEY=VALUE pairs of a message or of one of its bracketed groups. Each is taken out as it is
// understood, so that what is left over is known.
class LoggedFields {
 public:
  explicit LoggedFields(std::string_view text) {
    std::string key;
    for (std::size_t begin = 0; begin < text.size();) {
      std::size_t end = begin;
      int depth = 0;
      for (; end < text.size() && (depth > 0 || text[end] != ' '); ++end)
        depth += static_cast<int>(text[end] == '[') - static_cast<int>(text[end] == ']');
      if (depth > 0) break;  // it was cut short
      const std::string_view word = text.substr(begin, end - begin);
      begin = end + 1;
      if (const auto equals = word.find('='); equals != std::string_view::npos) {
        key = word.substr(0, equals);
        values_[key] = word.substr(equals + 1);
      } else if (word == "|" || (!key.empty() && values_[key].ends_with('|'))) {
        values_[key] += word;  // a mask is printed as X | Y
      }
    }
  }

  // Empty if it is absent.
  std::string take(const std::string& key) {
    const auto entry = values_.extract(key);
    return entry ? entry.mapped() : "";
  }
  Index take_integer(const std::string& key, Index fallback) {
    return to_integer(take(key)).value_or(fallback);
  }
  LoggedFields take_group(const std::string& key) {
    const std::string text = take(key);
    return LoggedFields(text.starts_with('[') ? text.substr(1, text.size() - 2) : "");
  }
  void drop(const Strings& keys) {
    for (const auto& key : keys) values_.erase(key);
  }
  void drop_if_equal(const std::string& key, const std::string& usual) {
    if (const auto entry = values_.find(key); entry != values_.end() && entry->second == usual)
      values_.erase(entry);
  }

  // An address differs from run to run, so only its presence counts.
  void add_rest(const std::string& prefix, Strings& settings) const {
    for (const auto& [key, value] : values_) {
      const bool address = lower_case(value).starts_with("0x");
      if (value.starts_with('[')) {
        LoggedFields(value.substr(1, value.size() - 2)).add_rest(prefix + key + '.', settings);
      } else if (lower_case(value) != "0x0") {
        settings.push_back(prefix + key + (address ? "" : '=' + value));
      }
    }
  }

 private:
  std::map<std::string, std::string> values_;
};

std::string logged_type(const std::string& type) {
  static const std::map<std::string, DType> types{
      {"R_16F", DType::fp16}, {"R_16BF", DType::bf16},    {"R_32F", DType::fp32},
      {"R_64F", DType::fp64}, {"R_8F_E4M3", DType::e4m3}, {"R_8F_E5M2", DType::e5m2}};
  return types.contains(type) ? std::string(name_of(types.at(type))) : type;
}

struct LoggedMatrix {
  std::string type;
  Index rows;
  Index cols;
  Index batch;
};

// Strides can only change bits through the choice of algorithm, which is logged too.
LoggedMatrix take_matrix(LoggedFields& message, const std::string& name, Strings& settings) {
  LoggedFields fields = message.take_group(name + "desc");
  LoggedMatrix matrix{logged_type(fields.take("type")), fields.take_integer("rows", 0),
                      fields.take_integer("cols", 0), fields.take_integer("batchCount", 1)};
  fields.drop({"ld", "stridedBatchOffset"});
  fields.add_rest(name + '.', settings);
  message.drop({name});
  return matrix;
}

// An epilogue with a bias or a gradient belongs to one pass.
std::optional<Pass> pass_of_epilogue(std::string_view epilogue) {
  if (epilogue.ends_with("BIAS")) return Pass::forward;
  if (epilogue.starts_with("EPILOGUE_DGELU") || epilogue.starts_with("EPILOGUE_DRELU"))
    return Pass::grad_input;
  return epilogue.starts_with("EPILOGUE_BGRAD") ? std::optional(Pass::grad_weight) : std::nullopt;
}

void take_operation(LoggedFields operation, LoggedGemm& gemm) {
  for (const char* key : {"transa", "transb"}) {
    const std::string op = operation.take(key);
    gemm.transposes += op.empty() ? "N" : op.substr(op.find('_') + 1);
  }
  gemm.compute_type = operation.take("computeType");
  gemm.sm_count = operation.take_integer("smCountTarget", 0);
  const std::string epilogue = operation.take("epilogue");
  gemm.pass = pass_of_epilogue(epilogue);
  gemm.bias = epilogue.ends_with("BIAS");
  if (!epilogue.empty() && epilogue != "EPILOGUE_BIAS" && epilogue != "EPILOGUE_DEFAULT")
    gemm.settings.push_back("epilogue=" + epilogue);
  operation.drop_if_equal("scaleType", gemm.compute_type.starts_with("COMPUTE_")
                                           ? "R_" + gemm.compute_type.substr(8, 3)
                                           : "");
  operation.drop({"biasPointer", "biasBatchStride", "epilogueAuxPointer", "epilogueAuxLd",
                  "epilogueAuxBatchStride"});
  operation.add_rest("", gemm.settings);
}

// MATMUL_TILE_64x64 gives 64x64.
std::string logged_shape(const std::string& value) {
  const std::string shape = value.substr(value.rfind('_') + 1);
  return shape == "UNDEFINED" || shape == "AUTO" ? "" : shape;
}

void take_algorithm(LoggedFields algo, LoggedGemm& gemm) {
  const auto take_count = [&](const std::string& key) {
    const std::string value = algo.take(key);
    if (!value.empty() && !to_integer(value)) gemm.unknown_algo_fields.push_back(key + '=' + value);
    return to_integer(value).value_or(0);
  };
  gemm.algo = {.id = to_integer(algo.take("algoId")),
               .tile = logged_shape(algo.take("tile")),
               .stages = logged_shape(algo.take("stages")),
               .split_k = take_count("numSplitsK"),
               .swizzle = take_count("ctaSwizzling"),
               .custom = take_count("customOption"),
               .inner = logged_shape(algo.take("innerShape")),
               .cluster = logged_shape(algo.take("clusterShape")),
               .scheduling = take_count("schedulingMode")};
  if (gemm.algo.split_k == 0) gemm.algo.split_k = 1;
  static const std::map<std::string, SplitScheme> schemes{
      {"REDUCTION_SCHEME_INPLACE", SplitScheme::in_place},
      {"REDUCTION_SCHEME_COMPUTE_TYPE", SplitScheme::compute_type},
      {"REDUCTION_SCHEME_OUTPUT_TYPE", SplitScheme::output_type}};
  algo.drop_if_equal("reductionScheme", "REDUCTION_SCHEME_NONE");
  if (const std::string scheme = algo.take("reductionScheme"); schemes.contains(scheme)) {
    gemm.algo.scheme = schemes.at(scheme);
  } else if (!scheme.empty()) {
    gemm.unknown_algo_fields.push_back("reductionScheme=" + scheme);
  }
  algo.add_rest("", gemm.unknown_algo_fields);
}

}  // namespace

std::string LoggedGemm::shape() const {
  return fmt::format("{}x{}x{} {} {}", m, n, k, batch, transposes);
}

std::string LoggedGemm::arithmetic() const {
  Strings parts{input_type};
  if (output_type != input_type) parts.push_back("-> " + output_type);
  if (compute_type != "COMPUTE_32F") parts.push_back(compute_type);
  if (bias) parts.emplace_back("+ bias");
  parts.insert(parts.end(), settings.begin(), settings.end());
  return joined(parts, " ");
}

std::string LoggedGemm::problem() const {
  return fmt::format("{} {}x{}x{} {}{}", pass ? word_for(*pass) : transposes, m, n, k, arithmetic(),
                     batch > 1 ? fmt::format(" batch {}", batch) : "");
}

std::string LoggedGemm::algorithm() const {
  Strings fields = unknown_algo_fields;
  fields.insert(fields.begin(), algo_text(algo));
  return joined(fields, ",");
}

std::optional<LoggedGemm> parse_descriptors(std::string_view message) {
  LoggedFields fields(message);
  LoggedGemm gemm;
  const LoggedMatrix a = take_matrix(fields, "A", gemm.settings);
  const LoggedMatrix b = take_matrix(fields, "B", gemm.settings);
  const LoggedMatrix d = take_matrix(fields, "D", gemm.settings);
  const std::string beta = fields.take("beta");
  const bool reads_c = !beta.empty() && to_real(beta) != 0.0;
  Strings unused;
  const LoggedMatrix c = take_matrix(fields, "C", reads_c ? gemm.settings : unused);
  if (!b.type.empty() && b.type != a.type) gemm.settings.push_back("B.type=" + b.type);
  if (reads_c && !c.type.empty() && c.type != d.type) gemm.settings.push_back("C.type=" + c.type);
  if (reads_c) gemm.settings.push_back("beta=" + beta);
  const std::string operation = fields.take("computeDesc") + fields.take("operationDesc");
  if (!operation.starts_with('[')) return std::nullopt;
  take_operation(LoggedFields(operation.substr(1, operation.size() - 2)), gemm);
  fields.drop({"algo", "workSpace", "workSpaceSizeInBytes", "outOfPlace", "stream", "lightHandle",
               "result"});
  fields.add_rest("", gemm.settings);
  gemm.m = d.cols;
  gemm.n = d.rows;
  gemm.k = gemm.transposes.starts_with('N') ? a.cols : a.rows;
  gemm.batch = d.batch;
  gemm.input_type = a.type;
  gemm.output_type = d.type;
  return std::min({gemm.m, gemm.n, gemm.k}) < 1 ? std::nullopt : std::optional(gemm);
}

bool is_matmul(std::string_view function) {
  return function.starts_with("cublasLt") && function.ends_with("Matmul");
}

std::optional<LoggedGemm> parse_trace_message(std::string_view function, std::string_view message) {
  auto gemm = is_matmul(function) ? parse_descriptors(message) : std::nullopt;
  if (!gemm) return std::nullopt;
  take_algorithm(LoggedFields(message).take_group("algo"), *gemm);
  gemm->algo.classic = function != "cublasLtMatmul";
  return gemm->algo.id ? gemm : std::nullopt;
}

}  // namespace shardiff
