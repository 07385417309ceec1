// The judge is given a formula that it has never seen: a table lookup, with an integer operand.
#include <cstring>

#include "cases.hpp"

namespace shardiff {
namespace {

class LookupFormula : public Formula {
 public:
  [[nodiscard]] std::string_view name() const override { return "lookup"; }
  [[nodiscard]] Strings result_names() const override { return {"found"}; }

  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override {
    using enum Role::Kind;
    const auto present = present_roles(
        {{"table", parameter, Phase::forward, {"entries", "features"}},
         {"keys", activation, Phase::forward, {"queries"}, {}, Role::Use::integer},
         {"found", result, Phase::forward, {"queries", "features"}, {"table", "keys"}}},
        tensors);
    require_matching_axes(present, tensors);
    return present;
  }

  [[nodiscard]] Reference reference(const Problem& problem, const std::string& /*result*/,
                                    const Assumptions& /*assumptions*/) const override {
    const Tensor found = looked_up(problem.operands.at("table"), problem.operands.at("keys"));
    Reference reference = rowwise_reference(
        found.shape(), [=](const Region& region) { return Terms{read_region(found, region)}; });
    reference.exact = true;
    return reference;
  }

  static Tensor looked_up(const Tensor& table, const Tensor& keys) {
    const Index width = table.cols();
    return by_position(table.dtype(), {keys.size(), width}, [&](Index at) {
      const auto entry = static_cast<Index>(keys.at(at / width));
      return static_cast<float>(table.at((entry * width) + (at % width)));
    });
  }
};

Tensor keys_from(Index first, Index count, Index step = 7) {
  return {DType::int64, {count}, [=](Index begin, Index size, std::byte* out) {
            for (Index i = 0; i < size; ++i) {
              const Index key = (first + begin + i) * step % 50;
              std::memcpy(out + (i * sizeof key), &key, sizeof key);
            }
          }};
}

TensorMap lookup_with(const Tensor& keys) {
  const Tensor table =
      by_position(DType::fp32, {50, 16}, [](Index at) { return std::sin(static_cast<float>(at)); });
  return {{"table", table}, {"keys", keys}, {"found", LookupFormula::looked_up(table, keys)}};
}

Evidence lookup_on_two_ranks() {
  return {.layers = {{.formula = shared_formula(LookupFormula{})}},
          .full = lookup_with(keys_from(0, 40)),
          .ranks = {lookup_with(keys_from(0, 20)), lookup_with(keys_from(20, 20))}};
}

}  // namespace

TEST_CASE("a formula needs no kernel and no hypotheses of its own") {
  Evidence evidence = lookup_on_two_ranks();
  CHECK(judge(evidence, {}, false).verdict == Verdict::identical);
  change_on_ranks(evidence, "found", [](Index, Index, float value) { return 2 * value; });
  CHECK(outcome_of(evidence) == "defect wrong-scale");
}

TEST_CASE("integer operands must be equal") {
  Evidence evidence = lookup_on_two_ranks();
  evidence.ranks[1] = lookup_with(keys_from(20, 20, 9));
  CHECK(outcome_of(evidence) == "defect inputs-differ");
}

TEST_CASE("axes with one name must have one size") {
  Evidence evidence = lookup_on_two_ranks();
  evidence.full["keys"] = keys_from(0, 39);
  CHECK_THROWS_AS(judge(evidence, {}, false), InputError);
}

}  // namespace shardiff
