// Regression of a conditional's location on its upstream draw.
#pragma once

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

// Predicts a child's location from its inputs, by regression on their leading principal components.
struct Predictor {
  Vector input_mean, mean;
  Matrix components, coefficients;
  mutable Vector centered;  // scratch

  // Each of the `groups` distinct inputs may appear in several columns.
  static Predictor fit(const Matrix& inputs, const Matrix& locations, Index groups);
  Vector pack() const;
  static Predictor unpack(const Vector& packed);
  void predict(const Matrix& inputs, Index draw, Vector& location) const;
};

}  // namespace cutstan
