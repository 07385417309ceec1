#pragma once

#include "shardiff/backend/backend.hpp"

// A kernel that faults leaves its process unable to use the GPU, and one that hangs cannot be
// interrupted. So untried algorithms run in a worker process, which can be replaced.
namespace shardiff {

// The only argument of a worker. Its standard input is a socket to the process that started it.
inline constexpr const char* kWorkerArgument = "--gpu-worker";

// The case's backend, with a GPU's GEMMs sent to a worker. If that dies, or overruns --timeout,
// an attempt ends as fatal and any other call throws WorkerLost. The next call starts another.
[[nodiscard]] std::unique_ptr<Backend> make_isolated_backend(const BackendSettings& settings);

// Answers requests until the other process has gone.
void serve_as_worker();

}  // namespace shardiff
