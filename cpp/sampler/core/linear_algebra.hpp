// The sampler's vectors and matrices.
#pragma once

#include <Eigen/Core>
#include <limits>
#include <vector>

namespace cutstan {

using Vector = Eigen::VectorXd;
using Matrix = Eigen::MatrixXd;  // one draw per column
using RowMajorMatrix = Eigen::Matrix<double, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
using Eigen::Index;

// Eigen would copy a std::vector that is used as an index, and GCC then gives a false warning.
inline auto as_index_array(const std::vector<Index>& indices) {
  return Eigen::Map<const Eigen::Array<Index, Eigen::Dynamic, 1>>(indices.data(), std::ssize(indices));
}

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

}  // namespace cutstan
