#include "sampler/core/predictor.hpp"

#include "sampler/core/packing.hpp"
#include "sampler/core/thresholds.hpp"

namespace cutstan {

Vector Predictor::pack() const { return pack_matrices(input_mean, mean, components, coefficients); }

Predictor Predictor::unpack(const Vector& packed) {
  Predictor predictor;
  if (packed.size())
    unpack_matrices(packed, predictor.input_mean, predictor.mean, predictor.components, predictor.coefficients);
  return predictor;
}

void Predictor::predict(const Matrix& inputs, Index draw, Vector& location) const {
  location = mean;
  if (components.size() == 0) return;
  centered = inputs.col(draw) - input_mean;
  for (Index k = 0; k < components.cols(); ++k) {
    const double score = components.col(k).dot(centered);
    // An outlying input must not extrapolate the initial point far away.
    if (std::isfinite(score))
      location += std::clamp(score, -kMaxPredictorScore, kMaxPredictorScore) * coefficients.col(k);
  }
}

}  // namespace cutstan
