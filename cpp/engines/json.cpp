#include "engines/json.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace cutstan {
namespace {

void append_number(double value, bool is_integer, std::string& text) {
  if (!std::isfinite(value)) {
    text += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Inf\"" : "\"-Inf\"";
    return;
  }
  char digits[40];
  if (is_integer && value == std::trunc(value) && std::abs(value) < 0x1p31) {
    text.append(digits, std::to_chars(digits, std::end(digits), static_cast<long>(value)).ptr);
    return;
  }
  char* end = std::to_chars(digits, std::end(digits), value).ptr;
  text.append(digits, end);
  // A real must not read as an integer, which has less range and no negative zero.
  if (std::none_of(digits, end, [](char element) { return element == '.' || element == 'e'; })) text += ".0";
}

void append_nested(const Array& array, std::size_t axis, std::size_t offset, std::size_t stride, std::string& text) {
  if (axis == array.shape.size()) return append_number(array.values[offset], array.is_integer, text);
  text += '[';
  for (std::size_t i = 0; i < array.shape[axis]; ++i) {
    if (i > 0) text += ',';
    append_nested(array, axis + 1, offset + i * stride, stride * array.shape[axis], text);
  }
  text += ']';
}

}  // namespace

void append_json_member(const Array& array, std::string& text) {
  text += '"' + array.name + "\":";
  append_nested(array, 0, 0, 1, text);
  text += ',';
}

std::string make_json_object(const std::string& members, const std::vector<Array>& arrays) {
  std::string text = '{' + members;
  for (const Array& array : arrays) append_json_member(array, text);
  if (text.back() == ',') text.pop_back();
  text += '}';
  return text;
}

}  // namespace cutstan
