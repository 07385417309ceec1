// A file of cuBLASLt's log, as it was written or as it was pasted.
#include "shardiff/backend/cuda/cublas_log.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// Whether `line` continues a record that was wrapped. A record is complete after beta=, or after
// algo=[...] unless the fields of the workspace follow.
bool continues_record(std::string_view record, std::string_view line) {
  constexpr std::size_t kLongestRecord = 8192;
  constexpr auto kAbsent = std::string_view::npos;
  const bool has_beta = record.find(" beta=") != kAbsent && !record.ends_with(" beta=");
  if (record.empty() || has_beta || record.size() > kLongestRecord) return false;
  const auto algo = record.find(" algo=[");
  return algo == kAbsent || record.find(']', algo) != record.size() - 1 ||
         line.starts_with("workSp");
}

// A line was broken either at a space, which may be lost, or in the middle of a field.
bool breaks_between_fields(std::string_view record, std::string_view line) {
  const auto last = record.substr(record.find_last_of(" [") + 1);
  const auto* const key_end =
      std::ranges::find_if(line, [](unsigned char c) { return std::isalnum(c) == 0; });
  const bool starts_with_key = key_end != line.begin() && key_end != line.end() && *key_end == '=';
  return starts_with_key && !last.ends_with('=') &&
         last.find_first_of("=]") != std::string_view::npos;
}

// Calls `use` with what follows [Trace][ in each record, joined into one line.
void for_each_trace(const std::string& path, const std::function<void(std::string_view)>& use) {
  constexpr std::string_view kLevel = "][Trace][";
  std::string record;
  for_each_line(path, [&](std::string_view line) {
    line = trimmed(line);
    if (line.ends_with('\\')) line = trimmed(line.substr(0, line.size() - 1));
    if (line.empty()) return;
    const bool starts_record = line.find("[cublasLt]") != std::string_view::npos;
    if (!starts_record && continues_record(record, line)) {
      record.append(breaks_between_fields(record, line) ? " " : "").append(line);
      return;
    }
    if (!record.empty()) use(record);
    const auto level = starts_record ? line.find(kLevel) : std::string_view::npos;
    record = level == std::string_view::npos ? "" : line.substr(level + kLevel.size());
  });
  if (!record.empty()) use(record);
}

// A linear layer's forward pass is a plain product with a transposed weight. Its gradients have
// the transposes of many other products, so they are named only beside that forward pass. fp8 is
// multiplied in one layout whatever the pass, and batches are attention's.
void name_passes(std::vector<LoggedGemm>& gemms) {
  const auto is_plain = [](const LoggedGemm& gemm) {
    const Strings types{"fp16", "bf16", "fp32", "fp64"};
    return gemm.batch == 1 && std::ranges::count(types, gemm.input_type) > 0 &&
           std::ranges::none_of(gemm.settings, [](const std::string& setting) {
             return setting.find(".order=") != std::string::npos;
           });
  };
  std::set<Shape> layers;  // tokens, in, out
  for (auto& gemm : gemms) {
    if (!gemm.pass && is_plain(gemm) && gemm.transposes == "TN") gemm.pass = Pass::forward;
    if (gemm.pass == Pass::forward && gemm.transposes == "TN")
      layers.insert({gemm.m, gemm.k, gemm.n});
  }
  for (auto& gemm : gemms) {
    if (gemm.pass || !is_plain(gemm)) continue;
    if (gemm.transposes == "NN" && layers.contains({gemm.m, gemm.n, gemm.k}))
      gemm.pass = Pass::grad_input;
    if (gemm.transposes == "NT" && layers.contains({gemm.k, gemm.n, gemm.m}))
      gemm.pass = Pass::grad_weight;
  }
}

}  // namespace

CublasLog read_cublas_log(const std::string& path) {
  CublasLog log;
  std::map<std::string, std::size_t> seen;
  for_each_trace(path, [&](std::string_view record) {
    const auto function = record.substr(0, record.find(']'));
    const auto gemm =
        parse_trace_message(function, record.substr(std::min(function.size() + 1, record.size())));
    if (!gemm) {
      log.damaged_lines += is_matmul(function) ? 1 : 0;
      return;
    }
    const auto [entry, is_new] =
        seen.try_emplace(fmt::format("{} {} {} {}", gemm->shape(), gemm->arithmetic(),
                                     gemm->algorithm(), gemm->sm_count),
                         log.gemms.size());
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
  name_passes(log.gemms);
  return log;
}

}  // namespace shardiff
