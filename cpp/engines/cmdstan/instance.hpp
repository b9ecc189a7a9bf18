// A program compiled with CmdStan's sources into a shared library.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engines/instance.hpp"

namespace cutstan {

struct CmdStanSource {
  std::string title;
  std::string library;  // its path
  std::string symbol;   // under which it exports the program
  std::vector<Array> data;
  std::map<int, std::string> origins;  // line of the program -> "model.stan, line 12"
  bool writes_derived = false;         // whether rows must hold transformed parameters and generated quantities
};

Constructor make_cmdstan_constructor(CmdStanSource source);

}  // namespace cutstan
