// A smooth bijection, under which a posterior is nearer to a Gaussian.
//
// The sampler moves in the inner coordinates, and Stan sees the outer ones. With the Jacobian added, any transform
// leaves the distribution of the draws unchanged: a poor one costs only time.
#pragma once

#include <vector>

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

// A hyperbola that expands one coordinate on one side of a knot and shrinks it on the other, to remove skewness.
struct SkewTransform {
  Index index;
  double knot, width, tilt;  // |tilt| < 1
  double offset, gain;

  struct Value {
    double outer, derivative, log_derivative_gradient;
  };

  Value operator()(double inner) const {
    const double distance = inner - knot, radius = std::sqrt(width * width + distance * distance), unit = 1 / radius;
    const double derivative = 1 + tilt * distance * unit;
    return {offset + gain * (distance + tilt * radius), gain * derivative,
            tilt * width * width * unit * unit * unit / derivative};
  }

  double inverse(double outer) const {
    const double y = (outer - offset) / gain, flatness = 1 - tilt * tilt;
    return knot + (y - tilt * std::sqrt(y * y + width * width * flatness)) / flatness;
  }
};

// Shifts and scales the targets as a function of one other coordinate, the conditioner, which removes a funnel or a
// curved ridge. The effect saturates, so beyond the draws that it was fitted to, the posterior keeps its own shape.
struct Coupling {
  static constexpr int kTerms = 2;
  using Terms = Eigen::Matrix<double, kTerms, 1>;

  struct Target {
    Index index;
    double origin;
    Terms shift, log_scale;
  };

  // The functions of the conditioner that the targets' coefficients multiply, and their derivatives.
  std::pair<Terms, Terms> terms(double value) const {
    const double v = (value - center) / sd, shrink = 1 / std::sqrt(1 + v * v / 12), t = v * shrink;
    return {Terms(t, t * t - 1), Terms(1, 2 * t) * (shrink * shrink * shrink / sd)};
  }

  Index conditioner_index = 0;
  double center = 0, sd = 1;
  std::vector<Target> targets;
};

// Non-centers a hierarchy: the group's residuals from an affine mean subspace are multiplied by its scale.
struct Funnel {
  Index scale_index;
  double exponent, level;  // the scale is exp(exponent * (q[scale_index] - level))
  std::vector<Index> group_indices;
  Vector origin;             // of the mean subspace
  Matrix basis, dual_basis;  // the projection on the subspace is basis * dual_basis' * (q[group_indices] - origin)

  double log_scale(const double* q) const { return exponent * (q[scale_index] - level); }
  double rank() const { return static_cast<double>(basis.rows() - basis.cols()); }

  // Multiplies the residuals by `factor`.
  void scale_residuals(double* q, double factor);

  Vector residuals = {}, coordinates = {}, gradients = {};  // scratch; `residuals` is from before the last scaling
  double last_factor = 1;
};

// From the inside out: the coupling, then the skew transforms from last to first.
struct Layer {
  std::vector<SkewTransform> skews;
  Coupling coupling;
};

class Transform {
 public:
  Transform() = default;
  Transform(std::vector<Funnel> funnels, std::vector<Layer> layers);  // the outermost first

  Vector pack() const;
  static Transform unpack(const Vector& packed);

  bool empty() const { return funnels_.empty() && layers_.empty(); }
  Transform with_layers(std::vector<Layer> layers) const { return {funnels_, std::move(layers)}; }

  // Turns an inner point into an outer one, and returns the log of the Jacobian.
  double forward(double* q);
  // Turns Stan's gradient at the point last passed to `forward` into that of the inner density.
  void pullback(double* gradient);
  // Turns outer points and their gradients, one to a column, into inner ones.
  void invert(Matrix& points, Matrix& gradients);

 private:
  std::vector<Funnel> funnels_;
  std::vector<Layer> layers_;
  std::vector<double> tape_;  // what `forward` records for `pullback`
};

}  // namespace cutstan
