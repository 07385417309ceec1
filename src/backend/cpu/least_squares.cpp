#include "shardiff/backend/cpu/least_squares.hpp"

#include <cblas.h>

#include <cmath>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/numeric/sums.hpp"

// OpenBLAS has LAPACK, but not every package has its header. Fortran takes each string's length
// last. NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void dgeqrf_(const blasint* rows, const blasint* columns, double* a, const blasint* stride,
             double* reflectors, double* work, const blasint* work_size, blasint* info);
void dpotri_(const char* triangle, const blasint* size, double* a, const blasint* stride,
             blasint* info, std::size_t);
}
// NOLINTEND(readability-identifier-naming)

namespace shardiff {

std::optional<LeastSquares> least_squares(std::vector<double> terms, std::span<const double> result,
                                          double least_own_share) {
  const Index length = std::ssize(result);
  const Index count = length == 0 ? 0 : std::ssize(terms) / length;
  if (count == 0 || length <= count || length > std::numeric_limits<blasint>::max())
    return std::nullopt;
  std::vector<double> squares(count);
  for (Index term = 0; term < count; ++term)
    squares[term] = dot(&terms[term * length], &terms[term * length], length);

  const ScopedBlasSetting single_threaded({current_blas_setting().core, 1});
  const auto rows = static_cast<blasint>(length);
  const auto columns = static_cast<blasint>(count);
  const blasint all = columns + 1;
  const blasint work_size = 64 * all;  // room for blocks of 64 columns
  std::vector<double> work(work_size);
  std::vector<double> reflectors(all);
  blasint info = 0;
  // R of the QR factors, with the result as a last column. Its diagonal is what each column has
  // beyond the earlier ones.
  terms.insert(terms.end(), result.begin(), result.end());
  dgeqrf_(&rows, &all, terms.data(), &rows, reflectors.data(), work.data(), &work_size, &info);
  const auto diagonal = [&](Index term) { return terms[term * (length + 1)]; };
  for (Index term = 0; term < count; ++term) {
    if (info != 0 || !(square(diagonal(term)) > least_own_share * squares[term]))
      return std::nullopt;
  }
  const auto last = terms.begin() + (count * length);
  LeastSquares fit{{last, last + count}, square(diagonal(count)), {}};
  cblas_dtrsv(CblasColMajor, CblasUpper, CblasNoTrans, CblasNonUnit, columns, terms.data(), rows,
              fit.weights.data(), 1);
  // R is also the Cholesky factor of the terms' products, whose inverse has the variances.
  dpotri_("U", &columns, terms.data(), &rows, &info, 1);
  for (Index term = 0; term < count; ++term) fit.variances.push_back(diagonal(term));
  return std::isfinite(fit.misfit) ? std::optional(std::move(fit)) : std::nullopt;
}

}  // namespace shardiff
