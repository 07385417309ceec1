#include "torch_setup.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <filesystem>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/numeric/error.hpp"

// scripts/torch_setup.py, embedded by the build and ended by a zero byte.
extern "C" const char shardiff_torch_setup[];

namespace shardiff {
namespace {

Strings run_setup_script(std::string python) {
  std::string flag = "-c";
  std::string script = shardiff_torch_setup;
  std::array<char*, 4> argv{python.data(), flag.data(), script.data(), nullptr};
  const FileHandle output(std::tmpfile(), std::fclose);
  if (!output) throw BackendError("cannot make a temporary file: {}", std::strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(output.get()), STDOUT_FILENO);
  pid_t child = 0;
  const int failure = posix_spawnp(&child, python.c_str(), &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0)
    throw BackendError("--from-python: cannot run {}: {}", python, std::strerror(failure));
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0)
    throw BackendError("--from-python: {} cannot import torch", python);
  return split(map_descriptor(fileno(output.get()), "Python's output").text(), '\n');
}

const Strings& setup_lines(const std::string& python) {
  static const Strings lines = run_setup_script(python);
  return lines;
}

}  // namespace

std::string pytorchs_library(const std::string& python, const std::string& library) {
  for (const auto& line : setup_lines(python)) {
    const std::filesystem::path file = line.substr(std::min(line.find('/'), line.size()));
    if (file.filename().string().starts_with(library + ".so")) return file;
  }
  throw BackendError("--from-python: that PyTorch does not load {}.so. Is it a CUDA build?",
                     library);
}

LibraryPaths with_pytorchs_cublas(LibraryPaths paths) {
  if (paths.python.empty()) return paths;
  if (paths.cublas.empty()) paths.cublas = pytorchs_library(paths.python, "libcublasLt");
  for (const auto& line : setup_lines(paths.python)) {
    const auto size = to_integer(line.substr(line.find('=') + 1));
    if (line.starts_with("cublas_workspace=")) paths.cublas_workspace = size;
    if (line.starts_with("cublaslt_workspace=")) paths.cublaslt_workspace = size;
  }
  paths.python.clear();
  return paths;
}

}  // namespace shardiff
