#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <array>
#include <climits>
#include <exception>
#include <map>

#include "deadline.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/collective/process_group.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

void check_mpi(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> reason{};
  int length = 0;
  MPI_Error_string(status, reason.data(), &length);
  throw BackendError("{} failed: {}", call, reason.data());
}

int mpi_count(Index count) {
  if (count > INT_MAX)
    throw Unsupported("MPI takes at most {} elements at once, not {}", INT_MAX, count);
  return static_cast<int>(count);
}

class MpiSession {
 public:
  explicit MpiSession(double timeout) : timeout_(timeout) {
    const Deadline deadline(timeout, "the other MPI ranks to start");
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
              "MPI_Init_thread");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (provided < MPI_THREAD_SERIALIZED)
      throw BackendError("this MPI library cannot be called from a second thread");
  }
  // After a failure, waiting for the other ranks could take forever. Leaving makes mpirun end them.
  ~MpiSession() {
    if (std::uncaught_exceptions() > 0) return;
    // The other ranks wait here for as long as rank 0 takes to judge.
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    std::optional<Deadline> deadline;
    if (rank == 0) deadline.emplace(timeout_, "the other MPI ranks to finish");
    MPI_Finalize();
  }
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

 private:
  double timeout_;
};

// MPI has no 16-bit floats, so its own algorithms are given this addition.
template <class Codec>
// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature
void add_minifloats(void* in, void* in_out, int* count, MPI_Datatype* /*unused*/) {
  const auto* terms = static_cast<const typename Codec::Storage*>(in);
  auto* totals = static_cast<typename Codec::Storage*>(in_out);
  for (int i = 0; i < *count; ++i)
    totals[i] = Codec::encode(Codec::decode(terms[i]) + Codec::decode(totals[i]));
}

class MpiGroup : public ProcessGroup {
 public:
  MpiGroup(const Launch& launch, double timeout)
      : ProcessGroup(launch.rank, launch.ranks, timeout), session_(timeout) {
    int ranks = 0;
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks != launch.ranks)
      throw BackendError(
          "MPI sees {} of {} ranks: start shardiff with the mpirun that it was built for", ranks,
          launch.ranks);
    for (const auto& [dtype, add] : {std::pair{DType::fp16, &add_minifloats<Fp16>},
                                     {DType::bf16, &add_minifloats<Bf16>},
                                     {DType::e4m3, &add_minifloats<E4m3>},
                                     {DType::e5m2, &add_minifloats<E5m2>}}) {
      check_mpi(MPI_Op_create(add, 1, &sums_[dtype]), "MPI_Op_create");
    }
  }

  [[nodiscard]] Environment environment() const override {
    Environment facts{{"mpi", mpi_version().value_or("")}};
    add_variables(facts, {"OMPI_MCA_coll_tuned_use_dynamic_rules",
                          "OMPI_MCA_coll_tuned_allreduce_algorithm"});
    return facts;
  }

 private:
  void exchange(Exchange kind, const MeshAxis& axis, const Tensor& in, std::byte* out,
                Index out_count) override {
    MPI_Comm comm = communicator(axis);
    MPI_Datatype narrow_type = bytes_of(in.dtype()) == 2 ? MPI_UINT16_T : MPI_UINT8_T;
    MPI_Datatype type = in.dtype() == DType::fp32 ? MPI_FLOAT : narrow_type;
    const void* source = in.data().get();
    if (kind == Exchange::all_gather) {
      check_mpi(
          MPI_Allgather(source, mpi_count(in.size()), type, out, mpi_count(in.size()), type, comm),
          "MPI_Allgather");
    } else if (kind == Exchange::all_reduce) {
      check_mpi(MPI_Allreduce(source, out, mpi_count(out_count), type, sums_.at(in.dtype()), comm),
                "MPI_Allreduce");
    } else {
      check_mpi(MPI_Reduce_scatter_block(source, out, mpi_count(out_count), type,
                                         sums_.at(in.dtype()), comm),
                "MPI_Reduce_scatter_block");
    }
  }

  void send_to_first(const std::byte* bytes, Index size) override {
    for (const Range part : chunks(size, ceil_div(size, INT_MAX))) {
      check_mpi(MPI_Send(bytes + part.begin, mpi_count(part.size), MPI_BYTE, 0, 0, MPI_COMM_WORLD),
                "MPI_Send");
    }
  }

  void receive_from(Index rank, std::byte* bytes, Index size) override {
    for (const Range part : chunks(size, ceil_div(size, INT_MAX))) {
      check_mpi(MPI_Recv(bytes + part.begin, mpi_count(part.size), MPI_BYTE, mpi_count(rank), 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE),
                "MPI_Recv");
    }
  }

  MPI_Comm communicator(const MeshAxis& axis) {
    if (axis.size == size()) return MPI_COMM_WORLD;
    const auto [entry, is_new] = communicators_.try_emplace(axis.grouping());
    if (is_new)
      check_mpi(MPI_Comm_split(MPI_COMM_WORLD, mpi_count(axis.leader(own_rank())),
                               mpi_count(own_rank()), &entry->second),
                "MPI_Comm_split");
    return entry->second;
  }

  MpiSession session_;
  std::map<DType, MPI_Op> sums_{{DType::fp32, MPI_SUM}};
  std::map<std::pair<Index, Index>, MPI_Comm> communicators_;
};

}  // namespace

std::unique_ptr<Group> make_mpi_group(Index ranks, const BackendSettings& settings) {
  const auto launch = current_launch();
  if (!launch)
    throw InputError("--collective mpi needs a launcher: mpirun -n {} shardiff run ...", ranks);
  return std::make_unique<MpiGroup>(*launch, settings.timeout);
}

void mpi_broadcast(std::byte* bytes, Index size, double timeout) {
  const MpiSession session(timeout);
  const Deadline deadline(timeout, "rank 0's NCCL id");
  check_mpi(MPI_Bcast(bytes, mpi_count(size), MPI_BYTE, 0, MPI_COMM_WORLD), "MPI_Bcast");
}

std::optional<std::string> mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  // What follows the version can name the host that built the library.
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace shardiff
