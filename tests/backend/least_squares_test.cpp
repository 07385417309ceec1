#include "shardiff/backend/cpu/least_squares.hpp"

#include "../support.hpp"

namespace shardiff {

TEST_CASE("least squares fits a line to three points") {
  // The best line through (-1, 0), (0, 0) and (1, 3) is 1 + 1.5 x. It misses by 0.5, 1 and 0.5.
  const std::vector<double> heights{0, 0, 3};
  const auto fit = least_squares({1, 1, 1, -1, 0, 1}, heights, 1e-12).value_or(LeastSquares{});
  REQUIRE(fit.weights.size() == 2);
  CHECK(std::abs(fit.weights[0] - 1) < 1e-14);
  CHECK(std::abs(fit.weights[1] - 1.5) < 1e-14);
  CHECK(std::abs(fit.misfit - 1.5) < 1e-14);
  CHECK(std::abs(fit.variances[0] - (1.0 / 3)) < 1e-14);
  CHECK(std::abs(fit.variances[1] - 0.5) < 1e-14);
}

TEST_CASE("least squares refuses terms that are alike, or as many as the elements") {
  const std::vector<double> result{1, 2, 4};
  CHECK(!least_squares({1, 2, 3, 2, 4, 6}, result, 1e-12));
  CHECK(!least_squares({1, 0, 0, 0, 1, 0, 0, 0, 1}, result, 1e-12));
}

}  // namespace shardiff
