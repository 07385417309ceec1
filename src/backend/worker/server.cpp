// The worker's side: it runs what it is sent on the CUDA backend.
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "channel.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

class WorkerServer {
 public:
  // The arguments are read whole before any work, so that an error leaves the channel in step.
  void answer_one_request() {
    try {
      answer(channel_.receive<Request>());
    } catch (const InputError& error) {
      reply(Reply::bad_input, std::string(error.what()));
    } catch (const MemoryError& error) {
      reply(Reply::out_of_memory, std::string(error.what()));
    } catch (const Unsupported& error) {
      reply(Reply::unsupported, std::string(error.what()));
    } catch (const BackendError& error) {
      reply(Reply::failed, std::string(error.what()));
    }
  }

 private:
  void reply(Reply kind, const auto&... values) const {
    channel_.send(kind);
    (channel_.send(values), ...);
  }

  void answer(Request request) {
    if (request == Request::open) {
      BackendSettings settings;
      settings.device = channel_.receive<Index>();
      settings.libraries = channel_.receive<LibraryPaths>();
      backend_ = make_cuda_backend(settings);
      return reply(Reply::done, backend_->environment());
    }
    if (request == Request::gemm)
      return reply(Reply::done, backend_->gemm(channel_.receive<Gemm>()));
    auto& bench = benches_[channel_.receive<Index>()];
    if (request == Request::enumerate)
      return reply(Reply::done, bench->enumerate(channel_.receive<bool>()));
    if (request == Request::result) return reply(Reply::done, bench->last_result());
    if (request == Request::attempt) {
      const auto algorithm = channel_.receive<Algorithm>();
      return reply(Reply::done, bench->attempt(algorithm, channel_.receive<bool>()));
    }
    bench = request == Request::load ? backend_->bench(channel_.receive<Gemm>()) : nullptr;
    reply(Reply::done);
  }

  Channel channel_{STDIN_FILENO};
  std::unique_ptr<Backend> backend_;
  std::map<Index, std::unique_ptr<GemmBench>> benches_;
};

}  // namespace

void serve_as_worker() {
  // A worker that hangs would not notice that the socket has closed.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Ctrl-C reaches both processes, and the other one answers it.
  for (const int number : {SIGINT, SIGHUP}) std::signal(number, SIG_IGN);
  WorkerServer server;
  try {
    while (true) server.answer_one_request();
  } catch (const Channel::Closed&) {
    return;
  }
}

}  // namespace shardiff
