#pragma once

#include "shardiff/backend/settings.hpp"

// What --from-python learns from PyTorch. It is asked once in a process. None of this needs CUDA.
namespace shardiff {

// The file of `library`, such as libnccl, that this Python's PyTorch loads.
[[nodiscard]] std::string pytorchs_library(const std::string& python, const std::string& library);

// With the cuBLAS and the workspace sizes of `paths.python`, if there is one, in its place.
[[nodiscard]] LibraryPaths with_pytorchs_cublas(LibraryPaths paths);

}  // namespace shardiff
