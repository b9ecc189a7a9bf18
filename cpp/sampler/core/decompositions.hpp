// Eigendecompositions. They are instantiated in one translation unit, as they take long to compile.
#pragma once

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

Vector eigenvalues(const Matrix& symmetric);

// The orthonormal eigenvectors of a symmetric matrix whose eigenvalues are below `threshold`.
Matrix null_space(const Matrix& symmetric, double threshold);

}  // namespace cutstan
