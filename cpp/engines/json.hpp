// Data in Stan's JSON format, the only form in which stanli takes it.
#pragma once

#include <string>
#include <vector>

#include "engines/instance.hpp"

namespace cutstan {

// `"name":[...],` with its trailing comma, so that members can be joined in any order.
void append_json_member(const Array& array, std::string& text);

// The object with these `members`, as written above, and then `arrays`.
std::string make_json_object(const std::string& members, const std::vector<Array>& arrays = {});

}  // namespace cutstan
