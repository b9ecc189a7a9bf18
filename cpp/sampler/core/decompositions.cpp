// Everything that needs a matrix decomposition, including the fits of Metric and Predictor.

#include "sampler/core/decompositions.hpp"

#include <Eigen/Eigenvalues>
#include <Eigen/LU>
#include <algorithm>
#include <numeric>
#include <vector>

#include "sampler/core/metric.hpp"
#include "sampler/core/predictor.hpp"

namespace cutstan {
namespace {

using Spectrum = Eigen::SelfAdjointEigenSolver<Matrix>;

Matrix compute_gram(const Matrix& columns) { return columns * columns.transpose(); }

Matrix matrix_power(const Spectrum& spectrum, double exponent) {
  const Vector values = spectrum.eigenvalues().cwiseMax(1e-300).array().pow(exponent / 2);
  return compute_gram(spectrum.eigenvectors() * values.asDiagonal());
}

// (variance of the draws / variance of the gradients)^(1/4) by row, which is the sd for a normal density.
Vector estimate_scales(const Matrix& draws, const Matrix& gradients) {
  Vector scale = (draws.rowwise().norm().array() / gradients.rowwise().norm().array()).sqrt();
  for (Index i = 0; i < scale.size(); ++i) {
    // Where the gradient is constant, only the draws tell the scale.
    const double sd = draws.row(i).norm() / std::sqrt(static_cast<double>(draws.cols()));
    scale[i] =
        sd > 0 && std::isfinite(sd) ? std::clamp(std::isnan(scale[i]) ? sd : scale[i], 1e-30, 10 * sd + 1e-30) : 1;
  }
  return scale;
}

// An orthonormal basis for the span of the columns, of which there are fewer than rows.
Matrix find_orthonormal_basis(const Matrix& columns) {
  const Spectrum spectrum(compute_gram(columns.transpose()));
  const Index rank = (spectrum.eigenvalues().array() > 1e-9 * spectrum.eigenvalues().maxCoeff()).count();
  const Vector inverse_norms = spectrum.eigenvalues().tail(rank).array().rsqrt();
  return columns * Matrix(spectrum.eigenvectors().rightCols(rank) * inverse_norms.asDiagonal());
}

// The eigenvectors of the S that solves S cov(gradients) S = cov(draws).
Matrix find_principal_directions(const Matrix& draws, const Matrix& gradients, double ridge) {
  const auto covariance = [&](const Matrix& values) {
    Matrix result = compute_gram(values) / static_cast<double>(values.cols());
    result.diagonal().array() += ridge;
    return result;
  };
  const Spectrum gradient_spectrum(covariance(gradients));
  const Matrix root = matrix_power(gradient_spectrum, 0.5), inverse_root = matrix_power(gradient_spectrum, -0.5);
  const Matrix middle = matrix_power(Spectrum(Matrix(root * Matrix(covariance(draws) * root))), 0.5);
  return Spectrum(Matrix(inverse_root * Matrix(middle * inverse_root))).eigenvectors();
}

Matrix project(const Matrix& basis, const Matrix& values) { return Matrix(basis.transpose()) * values; }

Matrix subsample_columns(const Matrix& values, Index max_columns) {
  Matrix kept(values.rows(), std::min(max_columns, values.cols()));
  for (Index k = 0; k < kept.cols(); ++k) kept.col(k) = values.col(k * values.cols() / kept.cols());
  return kept;
}

// Searches for directions in the span of `max_columns` draws and their gradients, or in the full space.
Metric fit_metric_in_subspace(Index max_columns, bool is_full_space, const std::string& kind, const Matrix& draws,
                              const Matrix& gradients) {
  const Index d = draws.rows(), n = draws.cols();
  const Vector scale = estimate_scales(draws, gradients);
  if (kind == "diag" || d < 2 || n < kMinDrawsForDirections || (kind == "auto" && d > kMaxLowRankDimension))
    return Metric(scale);
  Matrix x = scale.cwiseInverse().asDiagonal() * draws, g = scale.asDiagonal() * gradients;
  // Finite entries may still have an infinite Gram matrix, whose eigenvalues are NaN.
  if (!std::isfinite(x.squaredNorm() + g.squaredNorm()) || x.isZero()) return Metric(scale);

  Matrix directions;
  if (is_full_space && n >= 4 * d) {
    directions = find_principal_directions(x, g, 1e-10);
  } else {
    // Few draws suggest directions by chance, so one half chooses them and the other half measures them.
    const Matrix x_half = subsample_columns(x.leftCols(n / 2), max_columns),
                 g_half = subsample_columns(g.leftCols(n / 2), max_columns);
    if (2 * x_half.cols() >= d) {
      directions = find_principal_directions(x_half, g_half, x_half.cols() > d ? 1e-6 : 1e-2);
    } else {
      const Matrix basis = find_orthonormal_basis((Matrix(d, 2 * x_half.cols()) << x_half, g_half).finished());
      if (basis.cols() == 0) return Metric(scale);
      directions = basis * find_principal_directions(project(basis, x_half), project(basis, g_half), 1e-2);
    }
    x = x.rightCols(n - n / 2).eval();
    g = g.rightCols(n - n / 2).eval();
  }
  const Matrix x_projected = project(directions, x), g_projected = project(directions, g);
  Vector scale_factors = estimate_scales(x_projected, g_projected);
  if (!directions.allFinite() || !scale_factors.allFinite()) return Metric(scale);

  // One very long or short direction biases every coordinate's scale alike, so factors are relative to a typical one.
  Vector sorted = scale_factors;
  std::sort(sorted.begin(), sorted.end());
  const double residual_ratio =
      (x.squaredNorm() - x_projected.squaredNorm()) / (g.squaredNorm() - g_projected.squaredNorm());
  const double typical_factor = 2 * sorted.size() > d || !(residual_ratio > 0 && residual_ratio < kInfinity)
                                    ? sorted[sorted.size() / 2]
                                    : std::pow(residual_ratio, 0.25);
  scale_factors /= typical_factor;

  // Keep the directions whose factor is significant and worth the arithmetic.
  const Vector size = scale_factors.array().log().abs();
  const double noise = std::sqrt(static_cast<double>(std::min(d, n)) / static_cast<double>(n));
  const double threshold =
      std::clamp(kDirectionNoiseFactor * noise, d > 32 ? kMinDirectionThreshold : 0.0, kMaxDirectionThreshold);
  std::vector<Index> kept(size.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::stable_sort(kept.begin(), kept.end(), [&](Index a, Index b) { return size[a] > size[b]; });
  Index rank = (size.array() > threshold).count();
  if (kind == "dense" || (kind == "auto" && rank > 0 && d <= kMaxAutoDenseDimension)) rank = size.size();
  if (!is_full_space || kind == "low_rank") rank = std::min(rank, kMaxMetricRank);
  kept.resize(rank);
  return Metric(typical_factor * scale, directions(Eigen::all, kept), scale_factors(kept));
}

}  // namespace

Vector eigenvalues(const Matrix& symmetric) { return Spectrum(symmetric, Eigen::EigenvaluesOnly).eigenvalues(); }

Matrix null_space(const Matrix& symmetric, double threshold) {
  const Spectrum spectrum(symmetric);
  return spectrum.eigenvectors().leftCols((spectrum.eigenvalues().array() < threshold).count());
}

Metric Metric::fit(const std::string& kind, const Matrix& draws, const Matrix& gradients) {
  const Index d = draws.rows(), n = draws.cols();
  if (d > kMaxFullSearchDimension && kind != "dense") {  // a few directions often do, and cost far less to find
    const Metric low_rank_metric = fit_metric_in_subspace(kMaxFullSearchDimension / 2, false, kind, draws, gradients);
    if (kind == "diag" ||
        low_rank_metric.fisher_divergence(draws, gradients) < 2 + kLowRankDivergence * static_cast<double>(d))
      return low_rank_metric;
  }
  const bool is_full_space = d <= kMaxDenseDimension || kind == "dense";
  return fit_metric_in_subspace(is_full_space ? n : d > 2000 ? 48 : 96, is_full_space, kind, draws, gradients);
}

double Metric::fisher_divergence(const Matrix& draws, const Matrix& gradients) const {
  return (solve(draws) + whiten(gradients)).squaredNorm() / static_cast<double>(draws.cols());
}

double Metric::log_volume() const {
  if (dense_.size()) return dense_.partialPivLu().matrixLU().diagonal().array().abs().log().sum();
  return scale_.array().log().sum() + excess_.array().log1p().sum();
}

Matrix Metric::inverse() const {
  Matrix dense;
  write_dense(dense);
  return dense.partialPivLu().inverse();
}

Matrix Metric::apply_low_rank_power(const Matrix& columns, double power) const {
  if (directions_.size() == 0) return columns;
  const Vector excess = (excess_.array() + 1).pow(power) - 1;
  return columns + directions_ * Matrix(excess.asDiagonal() * project(directions_, columns));
}

Matrix Metric::whiten(const Matrix& columns) const {
  return dense_.size() ? project(dense_, columns) : apply_low_rank_power(scale_.asDiagonal() * columns, 1);
}

Matrix Metric::solve(const Matrix& columns) const {
  return dense_.size() ? Matrix(inverse() * columns)
                       : apply_low_rank_power(scale_.cwiseInverse().asDiagonal() * columns, -1);
}

Matrix Metric::solve_transposed(const Matrix& columns) const {
  return dense_.size() ? project(inverse(), columns)
                       : scale_.cwiseInverse().asDiagonal() * apply_low_rank_power(columns, -1);
}

Predictor Predictor::fit(const Matrix& inputs, const Matrix& locations, Index groups) {
  const auto n = static_cast<double>(inputs.cols());
  Predictor fitted{inputs.rowwise().mean(), locations.rowwise().mean(), {}, {}, {}};
  Matrix x = inputs.colwise() - fitted.input_mean;
  const Vector sd = x.rowwise().norm() / std::sqrt(n);
  const Vector weight = (sd.array() > 1e-12 * fitted.input_mean.array().abs()).select(sd.cwiseInverse(), 0);
  x = weight.asDiagonal() * x;
  if (!x.allFinite() || x.isZero() || groups < kMinPredictorGroups) return fitted;

  const bool is_wide = x.rows() > x.cols();
  const Spectrum spectrum(is_wide ? compute_gram(x.transpose()) : compute_gram(x));
  const Index numerical_rank = (spectrum.eigenvalues().array() > 1e-8 * spectrum.eigenvalues().maxCoeff()).count();
  const Index rank = std::min(numerical_rank, groups / 2);
  Matrix axes = spectrum.eigenvectors().rightCols(rank);
  if (is_wide) axes = (x * axes).colwise().normalized();
  axes *= (n / spectrum.eigenvalues().tail(rank).array()).sqrt().matrix().asDiagonal();  // scores of unit variance

  const Matrix centered = locations.colwise() - fitted.mean;
  fitted.components = weight.asDiagonal() * axes;
  fitted.coefficients = centered * Matrix(project(axes, x).transpose()) / n;
  for (Index i = 0; i < centered.rows(); ++i) {  // shrink by the fraction of the fit that chance would give
    const double explained = fitted.coefficients.row(i).squaredNorm(), total = centered.row(i).squaredNorm() / n;
    const double chance_variance =
        (total - explained) * static_cast<double>(rank) / static_cast<double>(groups - rank - 1);
    fitted.coefficients.row(i) *= explained > chance_variance && explained > 0 ? 1 - chance_variance / explained : 0;
  }
  return fitted;
}

}  // namespace cutstan
