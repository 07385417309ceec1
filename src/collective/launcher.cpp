#include "shardiff/collective/launcher.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <map>

#include "deadline.hpp"
#include "shardiff/collective/process_group.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// The two ends of a pipe that the ranks inherit. Unlike a file, it cannot be left behind.
constexpr std::array kPipeVariables{"SHARDIFF_PIPE_READ", "SHARDIFF_PIPE_WRITE"};

// The variables for the rank, the number of ranks and the rank within a node.
constexpr std::array<std::array<const char*, 3>, 4> kLaunchers{{
    {"SHARDIFF_RANK", "SHARDIFF_RANKS", "SHARDIFF_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
}};

std::optional<Index> integer_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? to_integer(value) : std::nullopt;
}

// NCCL refuses two ranks on one GPU unless each claims its own host and they talk over loopback.
void pose_as_separate_host(Index rank) {
  setenv("NCCL_HOSTID", fmt::format("shardiff-{}", rank).c_str(), 1);
  for (const auto& [name, value] : {std::pair{"NCCL_NET", "Socket"},
                                    {"NCCL_SOCKET_IFNAME", "lo"},
                                    {"NCCL_IB_DISABLE", "1"},
                                    {"NCCL_P2P_DISABLE", "1"},
                                    {"NCCL_SHM_DISABLE", "1"},
                                    {"NCCL_NVLS_ENABLE", "0"},
                                    {"NCCL_RAS_ENABLE", "0"},
                                    {"NCCL_MAX_NCHANNELS", "2"}}) {
    setenv(name, value, 0);
  }
}

pid_t start_rank(Strings arguments) {
  arguments.insert(arguments.begin(), "shardiff");
  std::vector<char*> argv;
  for (auto& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const pid_t child = fork();
  if (child < 0) throw BackendError("cannot start a rank: {}", std::strerror(errno));
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  execv("/proc/self/exe", argv.data());
  _exit(3);
}

// Ends the ranks that are left.
struct RunningRanks {
  std::map<pid_t, Index> ranks;
  ~RunningRanks() {
    for (const auto& [child, rank] : ranks) {
      kill(child, SIGTERM);
      kill(child, SIGCONT);
      waitpid(child, nullptr, 0);
    }
  }
};

}  // namespace

std::optional<Launch> current_launch() {
  for (const auto& [rank_name, ranks_name, local_name] : kLaunchers) {
    const auto rank = integer_variable(rank_name);
    const auto ranks = integer_variable(ranks_name);
    if (!rank || !ranks) continue;

    const Index local =
        integer_variable(local_name).value_or(integer_variable("SLURM_LOCALID").value_or(*rank));
    return Launch{*rank, *ranks, local};
  }
  return std::nullopt;
}

int launch_ranks(const Strings& arguments, Index ranks, bool share_one_gpu) {
  RunningRanks running;
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) throw BackendError("cannot make a pipe: {}", std::strerror(errno));
  for (const std::size_t end : {0U, 1U})
    setenv(kPipeVariables[end], std::to_string(ends[end]).c_str(), 1);
  setenv("SHARDIFF_RANKS", std::to_string(ranks).c_str(), 1);
  for (Index rank = 0; rank < ranks; ++rank) {
    setenv("SHARDIFF_RANK", std::to_string(rank).c_str(), 1);
    if (share_one_gpu) pose_as_separate_host(rank);
    running.ranks[start_rank(arguments)] = rank;
  }
  int verdict_status = 0;
  for (int status = 0; !running.ranks.empty();) {
    const auto ended = running.ranks.extract(wait(&status));
    if (ended.empty()) continue;
    if (WIFSIGNALED(status))
      throw BackendError("rank {} died ({}), so the others were ended", ended.mapped(),
                         strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == 2 || WEXITSTATUS(status) == 3)
      return WEXITSTATUS(status);  // an error, and it has said why
    if (ended.mapped() == 0) verdict_status = WEXITSTATUS(status);
  }
  return verdict_status;
}

std::optional<Launch> launch_of(Collective collective) {
  return collective == Collective::in_process ? std::nullopt : current_launch();
}

void share_from_first(const Launch& launch, std::span<std::byte> bytes, double timeout) {
  const auto end = integer_variable(kPipeVariables[launch.rank == 0 ? 1 : 0]);
  if (!end) return mpi_broadcast(bytes.data(), std::ssize(bytes), timeout);
  const Deadline deadline(timeout, "rank 0 to start");
  // A pipe keeps each short write together, so every other rank reads one whole copy.
  for (Index copy = 0; copy < (launch.rank == 0 ? launch.ranks - 1 : 1); ++copy) {
    const auto moved = launch.rank == 0 ? write(static_cast<int>(*end), bytes.data(), bytes.size())
                                        : read(static_cast<int>(*end), bytes.data(), bytes.size());
    if (moved != std::ssize(bytes))
      throw BackendError("rank {} cannot reach the others: {}", launch.rank, std::strerror(errno));
  }
}

}  // namespace shardiff
