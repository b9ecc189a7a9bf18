// Flat arrays that hold several matrices.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "sampler/core/linear_algebra.hpp"

namespace cutstan {

// Concatenates matrices, each preceded by its shape, so that Python can store them as one array.
template <class... Parts>
Vector pack_matrices(const Parts&... parts) {
  Vector packed(((parts.size() + 2) + ...));
  double* next = packed.data();
  ((*next++ = parts.rows(), *next++ = parts.cols(), next = std::copy_n(parts.data(), parts.size(), next)), ...);
  return packed;
}

template <class... Parts>
void unpack_matrices(const Vector& packed, Parts&... parts) {
  Index offset = 0;
  const auto read_matrix = [&](auto& part) {
    if (offset + 2 > packed.size() || !(offset + 2 + packed[offset] * packed[offset + 1] <= packed.size())) {
      throw std::invalid_argument("The stored tuning is damaged.");
    }
    part.resize(static_cast<Index>(packed[offset]), static_cast<Index>(packed[offset + 1]));
    std::copy_n(packed.data() + offset + 2, part.size(), part.data());
    offset += 2 + part.size();
  };
  (read_matrix(parts), ...);
}

}  // namespace cutstan
