#include "logger.hpp"

#include <cstdlib>
#include <utility>

#include "shardiff/backend/cuda/cublas_log.hpp"

namespace shardiff {
namespace {

// These two levels have the same numbers as their bits in a mask.
constexpr int kErrorLevel = 1;
constexpr int kTraceLevel = 2;

// The callback takes no argument of ours.
thread_local std::string last_logged_error;
thread_local std::optional<LoggedGemm> last_traced;

void note_logged(int level, const char* function, const char* message) {
  if (level == kErrorLevel) {
    // The first is the reason. Those that follow only pass it on.
    if (last_logged_error.empty()) last_logged_error = trimmed(message);
  } else if (auto gemm = parse_trace_message(function, message)) {
    last_traced = std::move(gemm);
  }
}

}  // namespace

void listen_to_logger(const CublasLt& lt) {
  // Besides calling back, the logger would print to standard output.
  if (std::getenv("CUBLASLT_LOG_FILE") == nullptr)
    lt.check(lt.cublasLtLoggerOpenFile("/dev/null"), "redirect its log");
  lt.check(lt.cublasLtLoggerSetCallback(note_logged), "set its logger");
  lt.check(lt.cublasLtLoggerSetMask(kErrorLevel), "turn its log on");
}

std::string logged_reason() {
  return last_logged_error.empty() ? "" : " (" + std::exchange(last_logged_error, "") + ')';
}

void forget_logged_error() { last_logged_error.clear(); }

std::optional<AlgoConfig> traced_algorithm(const CublasLt& lt, const std::function<void()>& call) {
  last_traced.reset();
  lt.check(lt.cublasLtLoggerSetMask(kErrorLevel | kTraceLevel), "turn its trace on");
  call();
  // Left on, formatting the trace would be counted in the timings. No check: it would drop the
  // text of the call's error.
  lt.cublasLtLoggerSetMask(kErrorLevel);
  return last_traced ? std::optional(last_traced->algo) : std::nullopt;
}

}  // namespace shardiff
