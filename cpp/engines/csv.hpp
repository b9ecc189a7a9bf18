// Draws as the rows of a CSV file.
#pragma once

#include <cstddef>
#include <string>

namespace cutstan {

// `columns` holds one column after another. Each number has the fewest digits that read back to the same bits.
std::string format_csv_rows(const double* columns, std::size_t width, std::size_t rows);

}  // namespace cutstan
