#include "shardiff/ops/operator.hpp"

#include "formula.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

enum class ReduceOp : std::uint8_t { sum, mean };
template <>
inline Strings spellings<ReduceOp>() {
  return {"sum", "mean"};
}

namespace {

const Option<ReduceOp> kReduce{"reduce", Topic::formula, ReduceOp::sum,
                               "What an all-reduce computes"};

std::vector<Layer> all_reduce_layers(const Case& c) {
  return {{.formula = shared_formula(AllReduceFormula(c[kReduce] == ReduceOp::mean)),
           .usual_split = "ranks"}};
}

void arrange_terms(Evidence& evidence) {
  const auto output = find_tensor(evidence.full, "output");
  if (!output) return;  // the judge says which names it needs
  if (output->size() == 0) throw InputError("'output' is empty, so there is nothing to judge");
  stack_terms(evidence, "input", *output);
  // The unsharded result may be another all-reduce's, which also rounded after each term.
  if (const auto terms = find_tensor(evidence.full, "input"))
    evidence.unsharded.roundings["output"] = terms->extent(0) - 1;
}

std::vector<Operand> all_reduce_operands(const Case& c) {
  return {{.name = "input",
           .shape = {c[kRanks], c[kElements]},
           .kind = Operand::Kind::activation,
           .dtype = c[kDtype],
           .deviation = c[kScale],
           .density = 96 / static_cast<double>(c[kRanks])}};
}

Tensor fit_all_reduce(Case& c, const TensorMap& given) {
  Tensor input = required_input(given, "input");
  take_size(c, kRanks, input.rows());
  take_size(c, kElements, input.cols());
  return input;
}

// One rank alone adds all the terms in fp32, and rounds once.
Ranks execute_all_reduce(Execution& run, const TensorMap& operands) {
  const Tensor& input = operands.at("input");
  const PerRank terms = run.shard(input, 0);
  const PerRank sums = run.ranks() == 1
                           ? PerRank{run.column_sums(input)}
                           : run.sum_over_ranks(run.each_rank([&](Index slot, Index rank) {
                               const Tensor term = terms[slot].flattened();
                               return run.injects(Cause::double_count) && rank == 1
                                          ? scaled(term, 2, term.dtype())
                                          : term;
                             }));
  const float divisor = run[kReduce] == ReduceOp::mean ? static_cast<float>(input.rows()) : 1;
  const PerRank results = run.each_rank([&](Index slot, Index) {
    return mapped(sums[slot], input.dtype(), [=](float* values, Index count) {
      for (Index i = 0; i < count; ++i) values[i] /= divisor;
    });
  });
  Ranks ranks;
  store(ranks, "input", terms);
  store(ranks, "output", run.delivered(results));
  return ranks;
}

OperatorKernel::Cost all_reduce_cost(const Case& c) {
  const double elements = static_cast<double>(c[kElements]) * static_cast<double>(c[kRanks] + 4);
  return {elements, 100 * elements};
}

}  // namespace

Operator all_reduce_operator() {
  using enum Cause;
  const OperatorKernel kernel{
      .operands = all_reduce_operands,
      .fit_to_inputs = fit_all_reduce,
      .execute = execute_all_reduce,
      .sizes_text =
          [](const Case& c) {
            return fmt::format("{} of {}", word_for(c[kReduce]), counted(c[kElements], "element"));
          },
      .cost = all_reduce_cost,
      .settle = [](Case&) {},
      .remedies =
          [](const Case&) {
            return std::vector<Json>(1, {{"reduce-dtype", "fp32"}, {"order", "sequential"}});
          },
      .faults = {{missing_reduction},
                 {wrong_scale},
                 {double_count},
                 {replicas_disagree},
                 {low_precision_reduction}},
      .sizes = {&kElements, &kRanks}};
  return {.name = "all-reduce",
          .options = merged({{&kElements, &kReduce}, sum_options()}),
          .layers = all_reduce_layers,
          .arrange = arrange_terms,
          .assumed = {&kReduce},
          .kernel = kernel};
}

}  // namespace shardiff
