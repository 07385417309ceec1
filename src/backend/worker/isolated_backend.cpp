// The side that asks: a backend whose work is done by a worker.
#include <cmath>
#include <set>

#include "../cuda/torch_setup.hpp"
#include "process.hpp"
#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr double kNoDeadline = HUGE_VAL;

[[noreturn]] void throw_reply(Reply reply, const std::string& message) {
  if (reply == Reply::bad_input) throw InputError("{}", message);
  if (reply == Reply::out_of_memory) throw MemoryError("{}", message);
  if (reply == Reply::unsupported) throw Unsupported("{}", message);
  throw BackendError("{}", message);
}

class IsolatedBackend : public Backend {
 public:
  explicit IsolatedBackend(const BackendSettings& settings)
      : device_(settings.device),
        libraries_(with_pytorchs_cublas(settings.libraries)),
        timeout_(settings.timeout) {
    start();
  }

  [[nodiscard]] std::string name() const override { return "cuda"; }
  [[nodiscard]] Environment environment() const override { return environment_; }

  GemmResult gemm(const Gemm& gemm) override {
    start();
    try {
      return ask<GemmResult>(deadline_for(gemm), Request::gemm, gemm);
    } catch (const Unsupported&) {
      throw;
    } catch (const BackendError& error) {
      stop();
      throw WorkerLost("{}", error.what());
    }
  }

  std::unique_ptr<GemmBench> bench(const Gemm& gemm) override {
    return std::make_unique<Bench>(*this, gemm);
  }

 private:
  // Keeps its GEMM, to give it to each new worker.
  class Bench : public GemmBench {
   public:
    Bench(IsolatedBackend& backend, Gemm gemm)
        : backend_(backend), gemm_(std::move(gemm)), number_(backend.next_bench_++) {}
    ~Bench() override { backend_.unused_.push_back(number_); }
    Bench(const Bench&) = delete;
    Bench& operator=(const Bench&) = delete;

    Candidates enumerate(bool exhaustive) override {
      backend_.load(number_, gemm_);
      return backend_.ask<Candidates>(kNoDeadline, Request::enumerate, number_, exhaustive);
    }

    Attempt attempt(const Algorithm& algorithm, bool timed) override {
      backend_.load(number_, gemm_);
      try {
        auto attempt = backend_.ask<Attempt>(backend_.deadline_for(gemm_), Request::attempt,
                                             number_, algorithm, timed);
        if (attempt.end == Attempt::End::fatal) backend_.stop();
        return attempt;
      } catch (const WorkerLost& error) {
        return {.end = Attempt::End::fatal, .reason = error.what()};
      }
    }

    Tensor last_result() override {
      return backend_.ask<Tensor>(kNoDeadline, Request::result, number_);
    }

   private:
    IsolatedBackend& backend_;
    Gemm gemm_;
    Index number_;
  };

  // A large GEMM gets longer: its few launches take a fraction of this on any GPU.
  [[nodiscard]] double deadline_for(const Gemm& gemm) const {
    constexpr double kMultiplyAddsASecond = 1e10;
    return timeout_ + (static_cast<double>(gemm.a.size()) * static_cast<double>(gemm.n()) /
                       kMultiplyAddsASecond);
  }

  template <class Answer>
  Answer ask(double seconds, Request request, const auto&... arguments) {
    const Channel channel = worker_->channel();
    try {
      channel.send(request);
      (channel.send(arguments), ...);
      if (!channel.ready_within(seconds)) {
        stop();
        throw WorkerLost("it did not finish in {:.3g} s. If it is only slow, raise --timeout",
                         seconds);
      }
      if (const auto reply = channel.receive<Reply>(); reply != Reply::done)
        throw_reply(reply, channel.receive<std::string>());
      if constexpr (!std::is_void_v<Answer>) return channel.receive<Answer>();
    } catch (const Channel::Closed&) {
      const std::string how = worker_->end();
      stop();
      throw WorkerLost("the process that used the GPU died ({})", how);
    }
  }

  void start() {
    if (worker_) return;
    worker_ = std::make_unique<WorkerProcess>();
    try {
      environment_ = ask<Environment>(kNoDeadline, Request::open, device_, libraries_);
    } catch (const BackendError& error) {
      stop();
      // The GPU worked before, so what was found on it is still worth reporting.
      if (!environment_.empty()) throw WorkerLost("the GPU did not come back: {}", error.what());
      throw;
    }
  }

  void stop() {
    worker_.reset();
    loaded_.clear();
  }

  void load(Index number, const Gemm& gemm) {
    start();
    for (const Index unused : std::exchange(unused_, {})) {
      if (loaded_.erase(unused) > 0) ask<void>(kNoDeadline, Request::unload, unused);
    }
    if (loaded_.contains(number)) return;
    ask<void>(kNoDeadline, Request::load, number, gemm);
    loaded_.insert(number);
  }

  Index device_;
  LibraryPaths libraries_;
  double timeout_;
  Environment environment_;
  std::unique_ptr<WorkerProcess> worker_;
  Index next_bench_ = 0;
  std::set<Index> loaded_;     // the benches that this worker holds
  std::vector<Index> unused_;  // those that it can let go
};

}  // namespace

std::unique_ptr<Backend> make_isolated_backend(const BackendSettings& settings) {
  return runs_on_gpu(settings) ? std::make_unique<IsolatedBackend>(settings)
                               : make_backend(settings);
}

}  // namespace shardiff
