#include "shardiff/backend/schedule.hpp"

#include <algorithm>

#include "shardiff/config/settings.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr Index kProductsPerStep = 16;  // as a tensor core takes them

void add_into(float* total, const float* terms, Index count) {
  std::transform(total, total + count, terms, total, std::plus{});
}

void product_with_narrow_accumulator(const Gemm& gemm, DType accumulator,
                                     const ProductKernel& product, float* out) {
  const Index size = gemm.m() * gemm.n();
  const Buffer<float> step(size);
  std::fill_n(out, size, 0.0F);
  for (Index begin = 0; begin < gemm.k(); begin += kProductsPerStep) {
    product(gemm.along_k({begin, std::min(kProductsPerStep, gemm.k() - begin)}), step.data());
    add_into(out, step.data(), size);
    round_all(accumulator, out, size);
  }
}

Tensor finish_product(const Gemm& gemm, const float* product) {
  const std::vector<float> bias = gemm.bias ? gemm.bias->floats() : std::vector<float>{};
  const Index n = gemm.n();
  return Tensor::generate(gemm.out, {gemm.m(), n}, [&](Index begin, Index count, float* out) {
    if (gemm.addend) {
      gemm.addend->read(begin, count, out);
      add_into(out, product + begin, count);
    } else {
      std::copy_n(product + begin, count, out);
    }
    for (Index done = 0; gemm.bias && done < count;) {
      const Index col = (begin + done) % n;
      const Index run = std::min(n - col, count - done);
      add_into(out + done, bias.data() + col, run);
      done += run;
    }
  });
}

}  // namespace

std::vector<Range> split_k_slices(Index k, const Schedule& schedule) {
  const Index length = ceil_div(ceil_div(k, schedule.grain), schedule.split_k) * schedule.grain;
  std::vector<Range> slices;
  for (Index begin = 0; begin < k; begin += length)
    slices.push_back({begin, std::min(length, k - begin)});
  return slices;
}

Tensor run_schedule(const Gemm& gemm, const Schedule& schedule, const ProductKernel& product,
                    bool kernel_accumulates) {
  const auto slices = split_k_slices(gemm.k(), schedule);
  const Index size = gemm.m() * gemm.n();
  const Buffer<float> total(size);
  const Buffer<float> partial(slices.size() > 1 ? size : 0);
  for (const Range range : slices) {
    float* out = range.begin == 0 ? total.data() : partial.data();
    if (schedule.accumulate == DType::fp32 || kernel_accumulates) {
      product(gemm.along_k(range), out);
    } else {
      product_with_narrow_accumulator(gemm.along_k(range), schedule.accumulate, product, out);
    }
    if (slices.size() == 1) break;
    if (schedule.scheme == SplitScheme::output_type) round_all(gemm.out, out, size);
    if (range.begin > 0) add_into(total.data(), out, size);
    if (schedule.scheme == SplitScheme::in_place && range != slices.back())
      round_all(gemm.out, total.data(), size);
  }
  return finish_product(gemm, total.data());
}

std::string schedule_text(const Schedule& schedule) {
  const Schedule usual;
  Strings fields;
  if (schedule.split_k != usual.split_k)
    fields.push_back(fmt::format("split-k={}", schedule.split_k));
  if (schedule.grain != usual.grain)
    fields.push_back(fmt::format("split-grain={}", schedule.grain));
  if (schedule.scheme != usual.scheme)
    fields.push_back("split-scheme=" + word_for(schedule.scheme));
  if (schedule.remainder != usual.remainder)
    fields.push_back("remainder=" + word_for(schedule.remainder));
  if (schedule.k_block != usual.k_block)
    fields.push_back(fmt::format("k-block={}", schedule.k_block));
  if (schedule.accumulate != usual.accumulate)
    fields.push_back(fmt::format("accumulate={}", name_of(schedule.accumulate)));
  if (schedule.promote_every != usual.promote_every)
    fields.push_back(fmt::format("promote-every={}", schedule.promote_every));
  return fields.empty() ? "serial" : joined(fields, ",");
}

Schedule parse_schedule(const std::string& text) {
  Json settings = Json::object();
  for (const auto& field : split(text == "serial" ? "" : text, ',')) {
    const auto equals = field.find('=');
    if (equals == std::string::npos)
      throw InputError("--algo: '{}' is not a schedule. shardiff algos lists them", text);
    settings[field.substr(0, equals)] = field.substr(equals + 1);
  }
  const Options options = gemm_options();
  return gemm_settings(parse_case(options, normalise_settings(options, settings)), RunSide::sharded)
      .schedule;
}

Algorithm scheduled_algorithm(std::string name, const Schedule& schedule, const Gemm& gemm) {
  const Index splits = std::ssize(split_k_slices(gemm.k(), schedule));
  const bool narrow =
      splits > 1 && schedule.scheme != SplitScheme::compute_type && gemm.out != DType::fp32;
  return {std::move(name), narrow, splits};
}

}  // namespace shardiff
