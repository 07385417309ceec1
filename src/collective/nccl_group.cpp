#include <nccl.h>

#include <map>

#include "deadline.hpp"
#include "shardiff/backend/cuda/device.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/collective/process_group.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

struct Nccl {
  SharedLibrary library;
  SHARDIFF_IMPORT(ncclGetErrorString);
  SHARDIFF_IMPORT(ncclGetUniqueId);
  SHARDIFF_IMPORT(ncclCommInitRank);
  SHARDIFF_IMPORT(ncclCommGetAsyncError);
  SHARDIFF_IMPORT(ncclCommAbort);
  SHARDIFF_IMPORT(ncclCommDestroy);
  SHARDIFF_IMPORT(ncclAllReduce);
  SHARDIFF_IMPORT(ncclReduceScatter);
  SHARDIFF_IMPORT(ncclAllGather);
  SHARDIFF_IMPORT(ncclSend);
  SHARDIFF_IMPORT(ncclRecv);

  void check(ncclResult_t status, std::string_view doing) const {
    if (status == ncclSuccess) return;
    if (status == ncclInvalidUsage)
      throw Unsupported("NCCL refuses to {}: {}. NCCL_DEBUG=WARN says why", doing,
                        ncclGetErrorString(status));
    throw BackendError("NCCL could not {}: {}. NCCL_DEBUG=WARN says why", doing,
                       ncclGetErrorString(status));
  }
};

ncclDataType_t nccl_type(DType dtype) {
  if (is_fp8(dtype))
    throw Unsupported("NCCL sums in fp8 are not offered: give another --reduce-dtype");
  if (dtype == DType::fp32) return ncclFloat32;
  return dtype == DType::fp16 ? ncclFloat16 : ncclBfloat16;
}

// NCCL's calls block here, which every version supports alike. A Deadline bounds each of them.
class NcclGroup : public ProcessGroup {
 public:
  NcclGroup(const BackendSettings& settings, const Launch& launch)
      : ProcessGroup(launch.rank, launch.ranks, settings.timeout),
        device_(Device::open(settings.device)),
        nccl_{open_nccl(settings.libraries)} {
    ncclUniqueId id{};
    if (launch.rank == 0) nccl_.check(nccl_.ncclGetUniqueId(&id), "make an id");
    share_from_first(launch, std::as_writable_bytes(std::span(&id, 1)), timeout());
    const Deadline deadline(timeout(), "NCCL to connect the ranks");
    nccl_.check(nccl_.ncclCommInitRank(&world_, static_cast<int>(launch.ranks), id,
                                       static_cast<int>(launch.rank)),
                "connect the ranks");
  }

  // After a failure the other ranks may never answer, and exiting releases everything anyway.
  ~NcclGroup() override {
    if (aborted_ || std::uncaught_exceptions() > 0) return;
    // The other ranks wait here for as long as rank 0 takes to judge.
    std::optional<Deadline> deadline;
    if (own_rank() == 0) deadline.emplace(timeout(), "NCCL to finish");
    for (const auto& [grouping, comm] : communicators_) nccl_.ncclCommDestroy(comm);
    nccl_.ncclCommDestroy(world_);
  }

  [[nodiscard]] Environment environment() const override {
    Environment facts{{"nccl", nccl_version(nccl_.library)}};
    add_variables(facts, {"NCCL_ALGO", "NCCL_PROTO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS",
                          "NCCL_MIN_CTAS", "NCCL_MAX_CTAS", "NCCL_BUFFSIZE", "NCCL_NTHREADS",
                          "NCCL_THREAD_THRESHOLDS", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE",
                          "NCCL_PAT_ENABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE",
                          "NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "NCCL_TUNER_PLUGIN"});
    return facts;
  }

 private:
  ncclComm_t communicator(const MeshAxis& axis) {
    if (axis.size == size()) return world_;
    if (!communicators_.contains(axis.grouping())) {
      // Looked up only here, since NCCL before 2.18 lacks it and most runs do not need it.
      const auto split_world =
          reinterpret_cast<decltype(&::ncclCommSplit)>(nccl_.library.symbol("ncclCommSplit"));
      ncclComm_t comm = nullptr;
      nccl_.check(split_world(world_, static_cast<int>(axis.leader(own_rank())),
                              static_cast<int>(own_rank()), &comm, nullptr),
                  "split the ranks into groups");
      communicators_[axis.grouping()] = comm;
    }
    return communicators_.at(axis.grouping());
  }

  void finish(ncclResult_t started, ncclComm_t comm) {
    nccl_.check(started, "start a collective");
    CUresult status{};
    while ((status = driver().cuStreamQuery(nullptr)) == CUDA_ERROR_NOT_READY) {
      ncclResult_t failure = ncclSuccess;
      nccl_.check(nccl_.ncclCommGetAsyncError(comm, &failure), "report on a collective");
      // Otherwise freeing the buffers would wait for a kernel that never ends.
      if (failure != ncclSuccess) aborted_ = nccl_.ncclCommAbort(comm) == ncclSuccess;
      nccl_.check(failure, "finish a collective");
      std::this_thread::yield();
    }
    driver().check(status, "finish a collective");
  }

  void exchange(Exchange kind, const MeshAxis& axis, const Tensor& in, std::byte* out,
                Index out_count) override {
    device_.make_current();  // an overlapped reduction runs on a thread of its own
    ncclComm_t comm = communicator(axis);
    const DeviceMemory source(in);
    const DeviceMemory target(out_count * bytes_of(in.dtype()));
    if (kind == Exchange::all_gather) {
      finish(nccl_.ncclAllGather(source.at(), target.at(), static_cast<std::size_t>(source.size()),
                                 ncclUint8, comm, nullptr),
             comm);
    } else {
      const auto reduce =
          kind == Exchange::all_reduce ? nccl_.ncclAllReduce : nccl_.ncclReduceScatter;
      finish(reduce(source.at(), target.at(), static_cast<std::size_t>(out_count),
                    nccl_type(in.dtype()), ncclSum, comm, nullptr),
             comm);
    }
    target.download(out, {0, target.size()});
  }

  void send_to_first(const std::byte* bytes, Index size) override {
    const DeviceMemory memory(size);
    memory.upload(bytes, {0, size});
    finish(
        nccl_.ncclSend(memory.at(), static_cast<std::size_t>(size), ncclUint8, 0, world_, nullptr),
        world_);
  }

  void receive_from(Index rank, std::byte* bytes, Index size) override {
    const DeviceMemory memory(size);
    finish(nccl_.ncclRecv(memory.at(), static_cast<std::size_t>(size), ncclUint8,
                          static_cast<int>(rank), world_, nullptr),
           world_);
    memory.download(bytes, {0, size});
  }

  Device& device_;
  Nccl nccl_;
  bool aborted_ = false;
  ncclComm_t world_ = nullptr;
  std::map<std::pair<Index, Index>, ncclComm_t> communicators_;
};

}  // namespace

std::unique_ptr<Group> make_nccl_group(const BackendSettings& settings) {
  const auto launch = current_launch();
  if (!launch) throw InputError("--collective nccl runs one case at a time, with shardiff run");
  return std::make_unique<NcclGroup>(settings, *launch);
}

}  // namespace shardiff
