#include "engines/csv.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace cutstan {
namespace {

constexpr std::size_t kMaxNumberLength = 24;  // -2.2250738585072014e-308

char* write_number(double value, char* position) {
  if (std::isnan(value)) return std::copy_n("nan", 3, position);
  // A count must read as an integer, although 1e+05 is shorter.
  const bool is_integral = std::abs(value) < 0x1p53 && value == std::trunc(value);
  char* const end = position + kMaxNumberLength;
  return (is_integral ? std::to_chars(position, end, value, std::chars_format::fixed)
                      : std::to_chars(position, end, value))
      .ptr;
}

}  // namespace

std::string format_csv_rows(const double* columns, std::size_t width, std::size_t rows) {
  std::string text(rows * width * (kMaxNumberLength + 1), '\0');
  char* position = text.data();
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t column = 0; column < width; ++column) {
      position = write_number(columns[column * rows + row], position);
      *position++ = column + 1 < width ? ',' : '\n';
    }
  }
  text.resize(position - text.data());
  return text;
}

}  // namespace cutstan
