// Fits a transform to draws and their gradients.
#pragma once

#include "sampler/core/transform.hpp"

namespace cutstan {

// None unless they make the draws clearly more like a Gaussian's. The columns come in runs of the given `lengths`, each
// from one conditional, and conditionals may differ in location.
std::vector<Layer> fit_layers(const Matrix& points, const Matrix& gradients, const std::vector<Index>& lengths);

}  // namespace cutstan
