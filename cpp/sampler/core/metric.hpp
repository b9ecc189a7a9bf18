// The linear map A from whitened to unconstrained coordinates. A A' is Stan's inverse metric.
#pragma once

#include <string>

#include "sampler/core/density.hpp"

namespace cutstan {

class Metric {
 public:
  Metric() = default;
  explicit Metric(Vector scale);
  // A = diag(scale) (I + U diag(scale_factors - 1) U'), for orthonormal directions U.
  Metric(Vector scale, Matrix directions, const Vector& scale_factors);

  // The metric that brings the centered draws and their gradients nearest to a standard normal's, in Fisher
  // divergence (Seyboldt, Carlson and Carpenter). `kind` is "diag", "dense", "low_rank" or "auto".
  static Metric fit(const std::string& kind, const Matrix& draws, const Matrix& gradients);

  // The Fisher divergence from a standard normal, of centered draws and gradients under this metric.
  double fisher_divergence(const Matrix& draws, const Matrix& gradients) const;

  // A diagonal metric from the gradient at one point.
  static Metric from_gradient(const Point& point) {
    return Metric(point.gradient.cwiseAbs().cwiseMax(1).cwiseSqrt().cwiseInverse());
  }

  Vector pack() const;
  static Metric unpack(const Vector& packed);

  Index size() const { return scale_.size(); }
  const char* kind() const { return dense_.size() ? "dense" : directions_.size() ? "low_rank" : "diag"; }
  const Vector& scale() const { return scale_; }  // roughly, each coordinate's sd
  double log_volume() const;
  Matrix inverse() const;
  void write_dense(Matrix& result) const;

  // to = from + step * A v. `to` may be `from`.
  void move(const Vector& from, double step, const Vector& v, Vector& to) const {
    const Index d = size();
    if (dense_.size() == 0) {
      to = from + step * scale_.cwiseProduct(v);
      if (directions_.size()) add_low_rank_move(step, v, to);
    } else if (d <= kMaxLoopDimension) {
      for (Index i = 0; i < d; ++i) {
        double sum = 0;
        for (Index j = 0; j < d; ++j) sum += dense_(i, j) * v[j];
        to[i] = from[i] + step * sum;
      }
    } else {
      dense_move(from, step, v, to);
    }
  }

  void whiten(Point& point) const { whiten(point.gradient, point.whitened_gradient); }

  // whitened_gradient = A' gradient.
  void whiten(const Vector& gradient, Vector& whitened_gradient) const {
    const Index d = size();
    if (dense_.size() == 0) {
      whitened_gradient = scale_.cwiseProduct(gradient);
      if (directions_.size()) add_low_rank_whitening(whitened_gradient);
    } else if (d <= kMaxLoopDimension) {
      for (Index j = 0; j < d; ++j) {
        double sum = 0;
        for (Index i = 0; i < d; ++i) sum += dense_(i, j) * gradient[i];
        whitened_gradient[j] = sum;
      }
    } else {
      dense_whiten(gradient, whitened_gradient);
    }
  }

  // For each column: A' x, A^-1 x and A'^-1 x.
  Matrix whiten(const Matrix& columns) const;
  Matrix solve(const Matrix& columns) const;
  Matrix solve_transposed(const Matrix& columns) const;

  // Becomes the metric that whitens `precision`, which is given in `base_metric`'s whitened coordinates and is
  // overwritten. False, and unchanged, if it is not positive definite. Allocates only on first use.
  bool refine(const Metric& base_metric, Matrix& precision);

 private:
  static constexpr Index kMaxLoopDimension = 7;  // up to this dimension, plain loops are faster than Eigen's kernels

  void dense_move(const Vector& from, double step, const Vector& v, Vector& to) const;
  void dense_whiten(const Vector& gradient, Vector& whitened_gradient) const;
  void add_low_rank_move(double step, const Vector& v, Vector& to) const;
  void add_low_rank_whitening(Vector& whitened_gradient) const;

  Matrix apply_low_rank_power(const Matrix& columns, double power) const;

  Vector scale_, excess_;
  Matrix directions_, dense_;
  mutable Vector projection_, scratch_;  // scratch: each thread has its own Metric
};

}  // namespace cutstan
