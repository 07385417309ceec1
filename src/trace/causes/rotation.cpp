#include "rotation.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

double head_dot(HeadVector a, HeadVector b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                               [](double x, double y) { return x * y; });
}

// Features [first, first + 2 * pairs) are rotated, and the others stay. A feature's partner is
// its neighbour, or lies half of that span further on.
struct Pairing {
  std::size_t first = 0;
  std::size_t pairs = 0;
  bool neighbours = false;

  [[nodiscard]] std::size_t left(std::size_t pair) const {
    return first + (neighbours ? 2 * pair : pair);
  }
  [[nodiscard]] std::size_t right(std::size_t pair) const {
    return left(pair) + (neighbours ? 1 : pairs);
  }
};

class UnitVectors {
 public:
  UnitVectors(HeadVector a, HeadVector b)
      : a_(a), b_(b), on_a_(1 / length_of(a)), on_b_(1 / length_of(b)) {}

  // A rotation keeps the length of each pair. This gives up beyond `most`.
  [[nodiscard]] double misfit(const Pairing& pairing, double most) const {
    double squares = 0;
    for (std::size_t pair = 0; pair < pairing.pairs && squares <= square(most); ++pair)
      squares += square((on_a_ * pair_length(a_, pairing, pair)) -
                        (on_b_ * pair_length(b_, pairing, pair)));
    for (std::size_t i = 0; i < a_.size() && squares <= square(most); ++i) {
      if (i < pairing.first || i >= pairing.first + (2 * pairing.pairs))
        squares += square((on_a_ * a_[i]) - (on_b_ * b_[i]));
    }
    return std::sqrt(squares);
  }

  [[nodiscard]] Rotation rotation(const Pairing& pairing, double misfit) const {
    const double x = a_[pairing.left(0)];
    const double y = a_[pairing.right(0)];
    const double u = b_[pairing.left(0)];
    const double v = b_[pairing.right(0)];
    return {std::atan2((x * v) - (y * u), (x * u) + (y * v)),
            4 * std::max(misfit, kFp32Unit) / (on_a_ * pair_length(a_, pairing, 0)), misfit};
  }

 private:
  static double pair_length(HeadVector vector, const Pairing& pairing, std::size_t pair) {
    return std::sqrt(square(vector[pairing.left(pair)]) + square(vector[pairing.right(pair)]));
  }

  HeadVector a_;
  HeadVector b_;
  double on_a_;
  double on_b_;
};

}  // namespace

std::optional<Index> Rotation::offset(Index most) const {
  constexpr double kTurn = 2 * std::numbers::pi;
  // Among too many candidates, one would fit by chance.
  const double candidates = std::min(static_cast<double>(most), kTurn / (20 * precision));
  for (Index size = 0; static_cast<double>(size) <= candidates; ++size) {
    for (const Index offset : {size, -size}) {
      if (std::abs(std::remainder(static_cast<double>(offset) - angle, kTurn)) <= precision)
        return offset;
    }
  }
  return std::nullopt;
}

double length_of(HeadVector a) { return std::sqrt(head_dot(a, a)); }

double cosine_of(HeadVector a, HeadVector b) {
  const double lengths = length_of(a) * length_of(b);
  return lengths > 0 ? head_dot(a, b) / lengths : 0;
}

std::optional<Rotation> rotation_between(HeadVector from, HeadVector to, double noise) {
  const std::size_t size = from.size();
  if (size != to.size()) return std::nullopt;
  const UnitVectors vectors(from, to);
  if (const double apart = vectors.misfit({}, noise); apart <= noise)
    return Rotation{0, noise, apart, true};
  std::optional<Rotation> best;
  const auto consider = [&](const Pairing& pairing) {
    const double most = best ? best->misfit : std::max(noise, kRoundedRotation);
    if (const double misfit = vectors.misfit(pairing, most); misfit < most)
      best = vectors.rotation(pairing, misfit);
  };
  // Latent attention rotates the last half or third of the features.
  for (const std::size_t first : {std::size_t{0}, size / 2, 2 * size / 3}) {
    if (size - first >= 4) consider({first, (size - first) / 2, true});
    for (std::size_t pairs = 2; first + (2 * pairs) <= size; ++pairs) consider({first, pairs});
  }
  return best;
}

}  // namespace shardiff
