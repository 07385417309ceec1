#include "shardiff/backend/sim/sim_backend.hpp"

#include <algorithm>

#include "../host_bench.hpp"
#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/schedule.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// The stretches of one slice within which blocks are consecutive.
std::vector<Range> runs_along_k(Index k, const Schedule& schedule) {
  std::vector<Range> runs;
  const Index step = schedule.promote_every > 0 ? schedule.promote_every : k;
  Index begin = schedule.remainder == Remainder::first ? k % schedule.k_block : 0;
  if (begin > 0) runs.push_back({0, begin});
  for (; begin < k; begin += step) runs.push_back({begin, std::min(step, k - begin)});
  return runs;
}

Candidates schedule_candidates(const Gemm& gemm, bool exhaustive) {
  const std::vector<Index> usual_splits{2, 4, 8};
  const std::vector<Index> all_splits{2, 3, 4, 5, 6, 8, 12, 16, 32};
  Candidates found;
  found.default_choice = schedule_text(gemm.options.schedule);
  const auto add = [&](const Schedule& schedule) {
    const std::string name = schedule_text(schedule);
    if (std::ranges::count(found.algorithms, name, &Algorithm::name) == 0)
      found.algorithms.push_back(scheduled_algorithm(name, schedule, gemm));
  };
  add(gemm.options.schedule);
  add({});
  for (const Index k_block : {32, 64, 128}) {
    if (gemm.k() % k_block != 0) add({.remainder = Remainder::first, .k_block = k_block});
  }
  if (is_fp8(gemm.a.dtype())) add({.promote_every = 128});
  if (gemm.a.dtype() == DType::fp16 && exhaustive) add({.accumulate = DType::fp16});
  for (const Index splits : exhaustive ? all_splits : usual_splits) {
    for (const auto scheme :
         {SplitScheme::compute_type, SplitScheme::output_type, SplitScheme::in_place}) {
      const Schedule schedule{
          .split_k = splits, .grain = gemm.k() % 64 == 0 ? 64 : 8, .scheme = scheme};
      if (std::ssize(split_k_slices(gemm.k(), schedule)) == splits) add(schedule);
    }
  }
  if (!exhaustive)
    found.cut_off.emplace_back("split counts other than 2, 4 and 8, and fp16 accumulators");
  return found;
}

class SimBackend : public Backend {
 public:
  explicit SimBackend(std::string gpu) : gpu_(std::move(gpu)) {}

  [[nodiscard]] std::string name() const override { return "sim:" + gpu_; }
  [[nodiscard]] Environment environment() const override {
    return {{"device", "simulated " + gpu_}};
  }

  GemmResult gemm(const Gemm& gemm) override {
    const Schedule schedule = schedule_for(gemm);
    const Algorithm algorithm = scheduled_algorithm(schedule_text(schedule), schedule, gemm);
    const DType input = gemm.input_type();
    if (input == DType::fp32) return {run_schedule(gemm, schedule, ordered_product), algorithm};

    const bool tf32 = input == DType::tf32;
    // No GPU accumulates in bf16, or bf16 products in fp16: run_schedule rounds for those.
    const bool native =
        schedule.accumulate == DType::fp16 && (input == DType::fp16 || is_fp8(input));
    const TensorCore core = tensor_core(gpu_, input, native ? DType::fp16 : DType::fp32);
    const auto product = [&](const Gemm& part, float* out) {
      const auto a = widened_operand(part.a, tf32, part.a_k_dim() == 0);
      const auto b = widened_operand(part.b, tf32, part.b_k_dim() == 1);
      tensor_core_product(core,
                          {a.data(), b.data(), part.m(), part.n(), part.k(),
                           runs_along_k(part.k(), schedule), schedule.promote_every > 0},
                          out);
    };
    return {run_schedule(gemm, schedule, product, native), algorithm};
  }

  std::unique_ptr<GemmBench> bench(const Gemm& gemm) override {
    return host_bench(*this, gemm, false,
                      [gemm](bool exhaustive) { return schedule_candidates(gemm, exhaustive); });
  }

 private:
  [[nodiscard]] Schedule schedule_for(const Gemm& gemm) const {
    const std::string pinned = pinned_algorithm(gemm);
    if (pinned.empty()) return gemm.options.schedule;
    if (!is_cublas_algorithm(pinned)) return parse_schedule(pinned);
    const DType input = gemm.input_type();
    auto known = known_schedule(pinned, gpu_, input, gemm.k());
    if (!known)
      throw Unsupported("the schedule of {} on the {} in {} is not known", pinned, gpu_,
                        name_of(input));
    known->accumulate = gemm.options.schedule.accumulate;
    return *known;
  }

  std::string gpu_;
};

}  // namespace

std::vector<Schedule> plausible_schedules(Index splits, const Gemm& gemm) {
  std::vector<Schedule> schedules;
  const auto add = [&](Schedule schedule) {
    schedule.accumulate = gemm.options.schedule.accumulate;
    schedules.push_back(schedule);
    if (is_fp8(gemm.a.dtype())) schedules.emplace_back(schedule).promote_every = 128;
    for (const Index k_block : {32, 64, 128}) {
      schedule.remainder = Remainder::first;
      schedule.k_block = k_block;
      schedules.push_back(schedule);
    }
  };
  if (splits == 1) add({});
  for (const auto scheme :
       {SplitScheme::compute_type, SplitScheme::output_type, SplitScheme::in_place}) {
    for (const Index grain : {64, 8}) {
      if (splits > 1) add({.split_k = splits, .grain = grain, .scheme = scheme});
    }
  }
  return schedules;
}

std::string simulated_gpu_of(const BackendSettings& settings) {
  return settings.simulated() ? simulated_gpu_for(settings.name.substr(settings.name.find(':') + 1))
                              : "";
}

std::unique_ptr<Backend> make_sim_backend(const std::string& gpu) {
  return std::make_unique<SimBackend>(gpu);
}

}  // namespace shardiff
