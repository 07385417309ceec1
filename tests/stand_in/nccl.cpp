// Ranks pass their buffers through files, in the folder that the unique id names.
#include <fmt/format.h>
#include <nccl.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <thread>

#include "shardiff/collective/group.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "stand_in.hpp"

struct ncclComm {
  std::string prefix;
  int rank;
  int size;
  int calls = 0;
  std::map<int, int> messages{};
};

namespace stand_in {
namespace {

std::string await_file(const std::string& path) {
  while (!std::filesystem::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return shardiff::read_text(path);
}

shardiff::Strings exchange(ncclComm& team, std::string_view own) {
  const int call = team.calls++;
  shardiff::write_file(fmt::format("{}-{}-{}", team.prefix, call, team.rank), own);
  shardiff::Strings all;
  all.reserve(team.size);
  for (int rank = 0; rank < team.size; ++rank)
    all.push_back(await_file(fmt::format("{}-{}-{}", team.prefix, call, rank)));
  return all;
}

char* buffer(const void* device, std::size_t size) {
  return has_context()
             ? reinterpret_cast<char*>(host_memory(device, static_cast<std::int64_t>(size)))
             : nullptr;
}

// Writes `kept` elements of the sum, starting at `first`.
ncclResult_t reduce(const void* source, void* target, std::size_t count, std::size_t first,
                    std::size_t kept, ncclDataType_t type, ncclRedOp_t op, ncclComm& team) {
  const auto dtype = std::map<int, shardiff::DType>{{ncclFloat32, shardiff::DType::fp32},
                                                    {ncclFloat16, shardiff::DType::fp16},
                                                    {ncclBfloat16, shardiff::DType::bf16}}
                         .at(type);
  const auto width = static_cast<std::size_t>(bytes_of(dtype));
  const char* in = buffer(source, count * width);
  char* out = buffer(target, kept * width);
  if (in == nullptr || out == nullptr || op != ncclSum) return ncclInvalidArgument;
  if (fault("nccl-dies") && team.rank == 1) std::raise(SIGKILL);
  const auto all = exchange(team, {in, count * width});
  std::vector<shardiff::Tensor> terms;
  for (const auto& bytes : all) {
    terms.emplace_back(
        dtype, shardiff::Shape{static_cast<std::int64_t>(count)},
        std::shared_ptr<const std::byte>(reinterpret_cast<const std::byte*>(bytes.data()),
                                         [](const std::byte*) {}));
  }
  shardiff::pairwise_sum(terms).copy(static_cast<std::int64_t>(first),
                                     static_cast<std::int64_t>(kept),
                                     reinterpret_cast<std::byte*>(out));
  return ncclSuccess;
}

}  // namespace
}  // namespace stand_in

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
extern "C" {
ncclResult_t ncclGetVersion(int* version) { return *version = 22800, ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t) { return "a stand-in's error"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  (std::filesystem::temp_directory_path() / "nccl-XXXXXX")
      .string()
      .copy(id->internal, sizeof(id->internal) - 1);
  return mkdtemp(id->internal) != nullptr ? ncclSuccess : ncclSystemError;
}
ncclResult_t ncclCommInitRank(ncclComm_t* team, int size, ncclUniqueId id, int rank) {
  // The stand-in has two GPUs, and like NCCL takes more ranks only from different hosts.
  if (stand_in::fault("nccl-refuses") || (size > 2 && std::getenv("NCCL_HOSTID") == nullptr))
    return ncclInvalidUsage;
  *team = new ncclComm{std::string(id.internal) + "/world", rank, size};
  return stand_in::exchange(**team, "here").size() == static_cast<std::size_t>(size) &&
                 stand_in::has_context()
             ? ncclSuccess
             : ncclInvalidArgument;
}
ncclResult_t ncclCommSplit(ncclComm_t whole, int colour, int, ncclComm_t* team, ncclConfig_t*) {
  const auto colours = stand_in::exchange(*whole, std::to_string(colour));
  const auto among = [&](int ranks) {
    return static_cast<int>(
        std::count(colours.begin(), colours.begin() + ranks, std::to_string(colour)));
  };
  *team = new ncclComm{fmt::format("{}-split{}-{}", whole->prefix, whole->calls, colour),
                       among(whole->rank), among(whole->size)};
  return ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t team) { return delete team, ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t team) { return delete team, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = stand_in::fault("nccl-error") ? ncclRemoteError : ncclSuccess, ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t team, cudaStream_t) {
  return stand_in::reduce(source, target, count, 0, count, type, op, *team);
}
ncclResult_t ncclReduceScatter(const void* source, void* target, std::size_t count,
                               ncclDataType_t type, ncclRedOp_t op, ncclComm_t team, cudaStream_t) {
  return stand_in::reduce(source, target, count * team->size, count * team->rank, count, type, op,
                          *team);
}
ncclResult_t ncclAllGather(const void* source, void* target, std::size_t count, ncclDataType_t type,
                           ncclComm_t team, cudaStream_t) {
  const char* in = stand_in::buffer(source, count);
  char* out = stand_in::buffer(target, count * team->size);
  if (in == nullptr || out == nullptr || type != ncclUint8) return ncclInvalidArgument;
  for (const auto& part : stand_in::exchange(*team, {in, count})) out += part.copy(out, count);
  return ncclSuccess;
}
ncclResult_t ncclSend(const void* source, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t team, cudaStream_t) {
  const char* in = stand_in::buffer(source, count);
  if (in == nullptr || type != ncclUint8) return ncclInvalidArgument;
  shardiff::write_file(
      fmt::format("{}-from{}-to{}-{}", team->prefix, team->rank, peer, team->messages[peer]++),
      {in, count});
  return ncclSuccess;
}
ncclResult_t ncclRecv(void* target, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t team, cudaStream_t) {
  const std::string message = stand_in::await_file(
      fmt::format("{}-from{}-to{}-{}", team->prefix, peer, team->rank, team->messages[peer]++));
  char* out = stand_in::buffer(target, count);
  return out != nullptr && type == ncclUint8 && message.size() == count &&
                 message.copy(out, count) == count
             ? ncclSuccess
             : ncclInvalidArgument;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
