#include "shardiff/backend/cuda/libraries.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <set>

#include "logger.hpp"
#include "shardiff/numeric/error.hpp"
#include "torch_setup.hpp"

namespace shardiff {
namespace {

// Where pip and conda put NVIDIA's libraries, in the environment whose bin/ holds this program.
// They come before the system's, as they do for that environment's PyTorch.
std::vector<std::filesystem::path> environment_folders() {
  namespace fs = std::filesystem;
  const auto entries = [](const fs::path& folder) {
    std::error_code absent;
    return std::set<fs::path>(fs::directory_iterator(folder, absent), fs::directory_iterator());
  };
  std::error_code unknown;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", unknown).parent_path().parent_path();
  std::vector<fs::path> folders;
  for (const auto& python : entries(prefix / "lib")) {
    if (!python.filename().string().starts_with("python3")) continue;
    for (const char* site : {"site-packages", "dist-packages"}) {
      // ~/.local is shared by every Python, and only one of them has this package.
      if (!fs::exists(python / site / "shardiff", unknown)) continue;
      for (const auto& package : entries(python / site / "nvidia"))
        folders.push_back(package / "lib");
    }
  }
  if (fs::exists(prefix / "conda-meta", unknown)) folders.push_back(prefix / "lib");
  return folders;
}

// `given` is the library itself, its companion or their folder.
Strings library_candidates(const std::string& stem, const Strings& versions,
                           const std::string& given, const std::string& python) {
  const std::string name = stem + ".so";
  Strings candidates;
  if (given.empty() && !python.empty()) return {pytorchs_library(python, stem)};
  const std::filesystem::path path = given.empty() ? "" : std::filesystem::absolute(given);
  if (!given.empty() && !std::filesystem::is_directory(path)) {
    const std::string file = path.filename();
    const auto suffix = file.find(".so");
    return {path.parent_path() /
            (suffix == std::string::npos || stem == "libnccl" ? file : stem + file.substr(suffix))};
  }
  for (const auto& version : given.empty() ? versions : Strings{}) {
    for (const auto& folder : environment_folders()) {
      if (std::error_code absent; std::filesystem::exists(folder / (name + version), absent))
        candidates.push_back(folder / (name + version));
    }
  }
  for (const auto& version : versions) candidates.push_back(path / (name + version));
  for (std::size_t i = 0; given.empty() && i < versions.size(); ++i)
    candidates.push_back("/usr/local/cuda/lib64/" + name + versions[i]);
  return candidates;
}

// A library that is newer than the driver cannot run, so the driver's own version comes first.
Strings cublas_versions() {
  int version = 0;
  try {
    driver().cuDriverGetVersion(&version);
  } catch (const BackendError&) {
    version = 0;  // without a driver any version can still be inspected
  }
  return version > 0 && version < 13000 ? Strings{".12", ".13"} : Strings{".13", ".12"};
}

SharedLibrary open_cublas_part(const std::string& stem, const LibraryPaths& paths) {
  return {stem, library_candidates(stem, cublas_versions(), paths.cublas, paths.python),
          "Give --from-python PYTHON or --cublas PATH"};
}

}  // namespace

SharedLibrary::SharedLibrary(std::string what, const Strings& candidates, std::string_view advice)
    : what_(std::move(what)) {
  std::string reason;
  for (const auto& candidate : candidates) {
    handle_ = dlopen(candidate.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    const char* error = dlerror();
    if (reason.empty() && error != nullptr) reason = error;
  }
  throw BackendError("cannot load {}: {}. {}", what_, reason, advice);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr)
    throw BackendError("{} has no {}: it is too old, or another library", what_, name);
  return address;
}

void Driver::check(CUresult status, std::string_view doing) const {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  cuGetErrorString(status, &reason);
  throw BackendError("CUDA could not {}: {} (error {})", doing,
                     reason != nullptr ? reason : "no reason given", static_cast<int>(status));
}

std::string CublasLt::describe(cublasStatus_t status) const {
  return cublasLtGetStatusName(status) + logged_reason();
}

void CublasLt::check(cublasStatus_t status, std::string_view doing) const {
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
    throw Unsupported("cuBLAS cannot {} on this GPU: {}", doing, describe(status));
  if (status != CUBLAS_STATUS_SUCCESS)
    throw BackendError("cuBLAS could not {}: {}", doing, describe(status));
  forget_logged_error();
}

const Driver& driver() {
  static const Driver loaded{
      {"the NVIDIA driver", {"libcuda.so.1"}, "Without a GPU, use --backend cpu or sim:GPU"}};
  return loaded;
}

const CublasLt& cublas_lt(const LibraryPaths& paths) {
  static const CublasLt loaded{open_cublas_part("libcublasLt", paths)};
  return loaded;
}

const Cublas& cublas(const LibraryPaths& paths) {
  // Loaded first, so that libcublas binds to this file and not to another on the search path.
  std::ignore = cublas_lt(paths);
  static const Cublas loaded{open_cublas_part("libcublas", paths)};
  return loaded;
}

SharedLibrary open_nccl(const LibraryPaths& paths) {
  return {"libnccl", library_candidates("libnccl", {".2"}, paths.nccl, paths.python),
          "Give --from-python PYTHON or --nccl PATH"};
}

std::string cublas_version(const CublasLt& lt) {
  const std::size_t version = lt.cublasLtGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string nccl_version(const SharedLibrary& nccl) {
  int version = 0;
  reinterpret_cast<int (*)(int*)>(nccl.symbol("ncclGetVersion"))(&version);
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace shardiff
