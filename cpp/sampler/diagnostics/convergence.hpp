// Split R-hat and effective sample sizes (Vehtari, Gelman, Simpson, Carpenter and Bürkner, 2021).
#pragma once

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

using Orders = Eigen::Matrix<Index, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

// Each row of `values` holds half chains of equal length, one after another, and the same row of `orders` sorts it.
// Each row of the result holds its rank-normalized R-hat and its bulk, tail and mean ESS: NaN if it is constant, not
// finite or too short.
RowMajorMatrix compute_convergence(const Eigen::Ref<const RowMajorMatrix>& values,
                                   const Eigen::Ref<const Orders>& orders, Index half_chain_count);

}  // namespace cutstan
