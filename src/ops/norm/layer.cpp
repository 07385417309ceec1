#include "layer.hpp"

#include <cmath>

#include "shardiff/ops/norm/formula.hpp"

namespace shardiff {

NormLayer::NormLayer(Execution& run, NormKind kind, std::optional<NormSplit> split,
                     const Tensor& weight, const std::optional<Tensor>& bias)
    : run_(run),
      centred_(kind == NormKind::layernorm),
      split_(split),
      width_(weight.size()),
      dtype_(weight.dtype()) {
  const auto place = [&](const Tensor& tensor) {
    return split == NormSplit::hidden ? run.shard(tensor, 0) : run.replicate(tensor);
  };
  weight_ = place(run.loaded_weight(weight));
  if (bias) bias_ = place(*bias);
  store(tensors, "weight", weight_);
  store(tensors, "bias", bias_);
}

bool NormLayer::shares_rows() const {
  return split_ == NormSplit::hidden && !run_.injects(Cause::local_statistics);
}

float NormLayer::row_width(Index slot) const {
  return static_cast<float>(shares_rows() ? width_ : input_[slot].cols());
}

// Each rank's [2, rows] tensor of per-row numbers.
PerRank NormLayer::each_pair(const std::function<void(Index, Range, Out, Out)>& fill) const {
  return run_.each_rank([&](Index slot, Index) {
    const Index count = input_[slot].rows();
    std::vector<float> values(2 * count);
    run_.backend.for_each_batch(count, input_[slot].cols(), 1, [&](Range batch) {
      fill(slot, batch, output_span(values, batch),
           output_span(values, {count + batch.begin, batch.size}));
    });
    return Tensor::from(DType::fp32, {2, count}, values);
  });
}

// `moments` holds the means and m2s of each rank that shares the rows. They merge in rank order.
NormLayer::RowPair NormLayer::statistics(Index slot, const Tensor& moments) const {
  const Index count = input_[slot].rows();
  const auto values = moments.floats();
  // A planted epsilon is large enough to show in 16 bits on inputs of unit variance.
  const auto eps =
      static_cast<float>(run_.injects(Cause::wrong_epsilon) ? run_.fault_size(0.1) : run_[kEps]);
  RowPair result;
  for (Index row = 0; row < count; ++row) {
    Moments total{0, values[row], values[count + row]};
    total.count =
        shares_rows() ? static_cast<float>(chunk(width_, run_.ranks(), 0).size) : row_width(slot);
    for (Index rank = 1; shares_rows() && rank < run_.ranks(); ++rank) {
      const Index first = (2 * rank * count) + row;
      total = merged(total, {static_cast<float>(chunk(width_, run_.ranks(), rank).size),
                             values[first], values[first + count]});
    }
    result.first.push_back(total.mean);
    result.second.push_back(1.0F / std::sqrt((total.m2 / row_width(slot)) + eps));
  }
  return result;
}

Execution::RowBatch NormLayer::rows(Index slot, Range batch) const {
  Execution::RowBatch result{read_rows(input_[slot], batch), {}};
  result.rows = {span_of(result.x), span_of(statistics_[slot].first, batch),
                 span_of(statistics_[slot].second, batch), input_[slot].cols()};
  return result;
}

Tensor NormLayer::by_batches(Index slot, const std::function<void(Range, Out)>& fill) const {
  const Tensor& x = input_[slot];
  const TensorBuilder result(dtype_, x.shape());
  run_.backend.for_each_batch(x.rows(), x.cols(), 1, [&](Range batch) {
    std::vector<float> values(batch.size * x.cols());
    fill(batch, output_span(values));
    result.write(batch.begin * x.cols(), std::ssize(values), values.data());
  });
  return result.finish();
}

PerRank NormLayer::forward(const PerRank& input) {
  store(tensors, "input", input);
  input_ = run_.each_rank([&](Index slot, Index) { return run_.kernel_operand(input[slot]); });
  const NormStyle style = run_[kNormStyle];
  PerRank moments = each_pair([&](Index slot, Range batch, Out mean, Out m2) {
    const auto x = read_rows(input_[slot], batch);
    run_.backend.launch(RowMoments{span_of(x), mean, m2, input_[slot].cols(), centred_, style,
                                   dtype_, run_.square_dtype()});
  });
  if (shares_rows()) moments = run_.group.all_gather(moments, run_.group.everyone());
  for (Index slot = 0; slot < std::ssize(input_); ++slot)
    statistics_.push_back(statistics(slot, moments[slot]));

  PerRank output = run_.each_rank([&](Index slot, Index) {
    const auto weight = weight_[slot].floats();
    const auto bias = bias_.empty() ? std::vector<float>{} : bias_[slot].floats();
    return by_batches(slot, [&](Range batch, Out y) {
      run_.backend.launch(
          NormOutput{rows(slot, batch).rows, span_of(weight), span_of(bias), y, style, dtype_});
    });
  });
  if (!run_.injects(Cause::replicas_disagree)) output = run_.delivered(output);
  store(tensors, "output", output);
  return output;
}

void NormLayer::store_parameter_gradient(const std::string& name, const PerRank& sums) {
  const DType dtype = run_[kMainGrad].value_or(dtype_);
  PerRank gradient = converted(
      sums, split_ == NormSplit::tokens && run_[kReduceDtype] == DType::fp32 ? DType::fp32 : dtype);
  if (split_ == NormSplit::tokens) gradient = run_.sum_over_ranks(gradient);
  gradient = converted(gradient, dtype);
  store(tensors, name,
        run_.injects(Cause::replicas_disagree) ? run_.delivered(gradient) : gradient);
}

PerRank NormLayer::backward(const PerRank& grad_output) {
  store(tensors, "grad_output", grad_output);
  PerRank sums = each_pair([&](Index slot, Range batch, Out s1, Out s2) {
    const auto weight = weight_[slot].floats();
    const auto dy = read_rows(grad_output[slot], batch);
    run_.backend.launch(
        RowGradientSums{rows(slot, batch).rows, span_of(weight), span_of(dy), s1, s2});
  });
  if (shares_rows()) sums = run_.group.all_reduce(sums, {run_.group.everyone(), run_[kOrder]});

  PerRank grad_input = run_.each_rank([&](Index slot, Index) {
    const auto weight = weight_[slot].floats();
    const auto s = sums[slot].floats();
    return by_batches(slot, [&](Range batch, Out dx) {
      const auto dy = read_rows(grad_output[slot], batch);
      run_.backend.launch(NormGradInput{rows(slot, batch).rows, span_of(weight), span_of(dy),
                                        span_of(s, batch),
                                        span_of(s, {input_[slot].rows() + batch.begin, batch.size}),
                                        dx, row_width(slot), centred_});
    });
  });
  store(tensors, "grad_input", grad_input);
  store_parameter_gradient("grad_weight", run_.each_rank([&](Index slot, Index) {
    return run_.column_sums(grad_output[slot], [&](Range batch) { return rows(slot, batch); });
  }));
  if (!bias_.empty())
    store_parameter_gradient("grad_bias", run_.each_rank([&](Index slot, Index) {
      return run_.column_sums(grad_output[slot]);
    }));
  return grad_input;
}

std::vector<Operand> norm_parameters(const Case& config, const std::string& prefix, NormKind kind) {
  const double deviation = config[kUnitGain] ? 0 : 0.2;
  const Operand gain{.name = prefix + "weight",
                     .shape = {config[kHidden]},
                     .kind = Operand::Kind::offset,
                     .dtype = config[kDtype],
                     .deviation = deviation,
                     .mean = 1};
  if (kind == NormKind::rmsnorm) return {gain};
  Operand bias = gain;
  bias.name = prefix + "bias";
  bias.mean = 0;
  bias.optional = true;
  return {gain, bias};
}

FormulaPointer norm_formula(const Case& config, NormKind kind) {
  return shared_formula(NormFormula(kind == NormKind::layernorm, config[kEps]));
}

}  // namespace shardiff
