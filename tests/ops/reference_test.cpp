#include "../support.hpp"
#include "ops/block/formula.hpp"
#include "ops/grad_sync/formula.hpp"
#include "shardiff/judge/formula.hpp"
#include "shardiff/ops/clip/formula.hpp"
#include "shardiff/ops/execution.hpp"
#include "shardiff/ops/linear/formula.hpp"
#include "shardiff/ops/norm/formula.hpp"

namespace shardiff {
namespace {

using Doubles = std::vector<double>;

Doubles values_of(const Problem& problem, const std::string& result,
                  const Assumptions& assumptions = {}) {
  const Reference reference = problem.reference(result, assumptions);
  return reference.tile({{0, reference.rows()}, {0, reference.cols()}}).value;
}

bool near(const Doubles& actual, const Doubles& expected, double tolerance = 1e-12) {
  return std::ranges::equal(actual, expected,
                            [=](double a, double e) { return std::abs(a - e) <= tolerance; });
}

// The gradient of sum(output * grad_output), by central differences.
Doubles finite_differences(const Problem& problem, const std::string& operand) {
  const Tensor& original = problem.operands.at(operand);
  const auto loss = [&](Index at, float value) {
    TensorMap operands = problem.operands;
    operands[operand] = with_element(original, at, value);
    double total = 0;
    for (Index i = 0; const double y : values_of(problem.with(operands), "output"))
      total += y * operands.at("grad_output").at(i++);
    return total;
  };
  Doubles gradient;
  for (Index at = 0; at < original.size(); ++at) {
    const auto above = static_cast<float>(original.at(at) + 1e-4);
    const auto below = static_cast<float>(original.at(at) - 1e-4);
    gradient.push_back((loss(at, above) - loss(at, below)) / (double{above} - double{below}));
  }
  return gradient;
}

}  // namespace

TEST_CASE("the linear reference on paper") {
  const Problem problem(shared_formula(LinearFormula{}), {{"input", fp32({1, 2}, {1, 2})},
                                                          {"weight", fp32({2, 2}, {3, 4, 5, 6})},
                                                          {"bias", fp32({2}, {10, 20})},
                                                          {"grad_output", fp32({1, 2}, {1, -1})}});
  for (const bool measured : {false, true}) {
    CHECK(values_of(problem, "output", {.measured = measured}) == Doubles{21, 37});
    CHECK(values_of(problem, "grad_input", {.measured = measured}) == Doubles{-2, -2});
    CHECK(values_of(problem, "grad_weight", {.measured = measured}) == Doubles{1, 2, -1, -2});
    CHECK(values_of(problem, "grad_bias", {.measured = measured}) == Doubles{1, -1});
  }
  CHECK(problem.reference("output", {}).tile({{0, 1}, {0, 1}}).squares == Doubles{9 + 64 + 100});
}

TEST_CASE("a large product's sums of squares are those of the plain replay, at any scale") {
  for (const float scale : {1.0F, 1e-38F, 1e30F}) {
    for (const bool one_tiny_row : {false, true}) {
      const Tensor drawn = normal(DType::fp32, {128, 400}, "x");
      const Tensor input = by_position(DType::fp32, {128, 400}, [&](Index at) {
        return static_cast<float>(drawn.at(at)) * scale * (one_tiny_row && at < 400 ? 1e-30F : 1);
      });
      const Problem problem(shared_formula(LinearFormula{}),
                            {{"input", input}, {"weight", normal(DType::fp32, {128, 400}, "w")}});
      const auto squares = [&](bool measured) {
        return problem.reference("output", {.measured = measured})
            .tile({{0, 128}, {0, 128}})
            .squares;
      };
      CHECK(std::ranges::equal(squares(false), squares(true), [](double fast, double plain) {
        return std::abs(fast - plain) <= 1e-5 * plain;
      }));
    }
  }
}

TEST_CASE("the norm references on paper") {
  const TensorMap operands{{"input", fp32({1, 2}, {1, 7})}, {"weight", fp32({2}, {2, 3})}};
  CHECK(near(values_of({shared_formula(NormFormula(true, 16)), operands}, "output"),
             {-2 * 0.6, 3 * 0.6}));  // 3 / sqrt(9 + 16)
  CHECK(near(values_of({shared_formula(NormFormula(false, 0)), operands}, "output"),
             {2 * 0.2, 3 * 1.4}));  // over sqrt(50 / 2)
}

TEST_CASE("the clip reference on paper") {
  const TensorMap operands{{"grad.a", fp32({2}, {3, -4})}, {"grad.b", fp32({1}, {12})}};
  CHECK(values_of({shared_formula(ClipFormula(1, NormType::one)), operands}, "total_norm") ==
        Doubles{19});
  CHECK(values_of({shared_formula(ClipFormula(1, NormType::two)), operands}, "total_norm") ==
        Doubles{13});
  CHECK(values_of({shared_formula(ClipFormula(1, NormType::infinity)), operands}, "total_norm") ==
        Doubles{12});
  CHECK(near(values_of({shared_formula(ClipFormula(6.5, NormType::two)), operands}, "clipped.a"),
             {1.5, -2}, 1e-6));
  CHECK(values_of({shared_formula(ClipFormula(20, NormType::two)), operands}, "clipped.a") ==
        Doubles{3, -4});
}

TEST_CASE("the average, residual and GELU references on paper") {
  CHECK(values_of({shared_formula(AverageFormula(2, 1)), {{"local.a", fp32({4, 1}, {1, 2, 3, 4})}}},
                  "grad.a") == Doubles{5});
  CHECK(values_of({shared_formula(ResidualFormula{}),
                   {{"input", fp32({1}, {1})}, {"branch", fp32({1}, {2})}}},
                  "output") == Doubles{3});
  CHECK(near(values_of({shared_formula(GeluFormula{}), {{"input", fp32({2}, {0, 1})}}}, "output"),
             {0, 0.8413447461}, 1e-9));
}

TEST_CASE("every gradient matches finite differences") {
  for (const FormulaPointer& formula :
       {shared_formula(LinearFormula{}), shared_formula(NormFormula(true, 0.1)),
        shared_formula(NormFormula(false, 0.1)), shared_formula(GeluFormula{})}) {
    const bool linear = formula->name() == "linear";
    const Index out = linear ? 4 : 5;
    const Problem problem(formula,
                          {{"input", normal(DType::fp32, {2, 3, 5}, "x")},
                           {"weight", normal(DType::fp32, linear ? Shape{4, 5} : Shape{5}, "w")},
                           {"bias", normal(DType::fp32, {out}, "b")},
                           {"grad_output", normal(DType::fp32, {2, 3, out}, "g")}});
    for (const auto& operand :
         formula->name() == "gelu" ? Strings{"input"} : Strings{"input", "weight", "bias"}) {
      INFO(formula->name() << ' ' << operand);
      CHECK(
          near(values_of(problem, "grad_" + operand), finite_differences(problem, operand), 1e-6));
    }
  }
}

}  // namespace shardiff
