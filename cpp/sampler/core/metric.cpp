#include "sampler/core/metric.hpp"

#include "sampler/core/packing.hpp"

namespace cutstan {

Metric::Metric(Vector scale) : scale_(std::move(scale)) {}

Metric::Metric(Vector scale, Matrix directions, const Vector& scale_factors)
    : scale_(std::move(scale)), excess_(scale_factors.array() - 1), directions_(std::move(directions)) {
  if (directions_.size() == 0 || 3 * directions_.cols() + 8 < size()) return;
  Matrix dense;  // as cheap to apply
  write_dense(dense);
  dense_ = std::move(dense);
  scale_ = dense_.rowwise().norm();
  directions_.resize(0, 0);
  excess_.resize(0);
}

Vector Metric::pack() const { return pack_matrices(scale_, excess_, directions_, dense_); }

Metric Metric::unpack(const Vector& packed) {
  Metric metric;
  unpack_matrices(packed, metric.scale_, metric.excess_, metric.directions_, metric.dense_);
  return metric;
}

void Metric::write_dense(Matrix& result) const {
  if (dense_.size()) {
    result = dense_;
    return;
  }
  result = scale_.asDiagonal();
  for (Index k = 0; k < directions_.cols(); ++k) {
    result.noalias() += (excess_[k] * scale_.cwiseProduct(directions_.col(k))) * directions_.col(k).transpose();
  }
}

void Metric::dense_move(const Vector& from, double step, const Vector& v, Vector& to) const {
  to = from;
  to.noalias() += step * dense_ * v;
}

void Metric::dense_whiten(const Vector& gradient, Vector& whitened_gradient) const {
  whitened_gradient.noalias() = dense_.transpose() * gradient;
}

void Metric::add_low_rank_move(double step, const Vector& v, Vector& to) const {
  projection_.noalias() = directions_.transpose() * v;
  projection_.array() *= step * excess_.array();
  scratch_.noalias() = directions_ * projection_;
  to += scale_.cwiseProduct(scratch_);
}

void Metric::add_low_rank_whitening(Vector& whitened_gradient) const {
  projection_.noalias() = directions_.transpose() * whitened_gradient;
  projection_.array() *= excess_.array();
  whitened_gradient.noalias() += directions_ * projection_;
}

bool Metric::refine(const Metric& base_metric, Matrix& precision) {
  const Index d = base_metric.size();
  for (Index j = 0; j < d; ++j) {  // Cholesky, L L' = precision, in the lower triangle
    const double diagonal = precision(j, j);
    for (Index k = 0; k < j; ++k) {
      const double factor = precision(j, k);
      for (Index i = j; i < d; ++i) precision(i, j) -= factor * precision(i, k);
    }
    if (!(precision(j, j) > kMinRelativePivot * std::abs(diagonal)) || !std::isfinite(precision(j, j))) return false;
    const double inverse_root = 1 / std::sqrt(precision(j, j));
    for (Index i = j; i < d; ++i) precision(i, j) *= inverse_root;
  }
  base_metric.write_dense(dense_);
  for (Index j = 0; j < d; ++j) {  // A = base L^-T
    for (Index k = 0; k < j; ++k) dense_.col(j) -= precision(j, k) * dense_.col(k);
    dense_.col(j) /= precision(j, j);
  }
  scale_ = dense_.rowwise().norm();
  directions_.resize(0, 0);
  return true;
}

}  // namespace cutstan
