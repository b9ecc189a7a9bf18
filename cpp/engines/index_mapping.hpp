// How values pass between the sampler's flat rows and a program's named variables.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

#include "engines/instance.hpp"

namespace cutstan {

// A variable that changes with each draw: the bound value at sources[i] goes to positions[i] of the template.
struct Input {
  Array array;
  std::vector<std::size_t> sources;
  std::vector<std::size_t> positions;
};

struct Output {
  std::string name;
  std::vector<std::size_t> positions;
};

struct IoMapping {
  std::string title;  // the prefix of each message: "In module cancer"
  std::vector<Input> inputs;
  std::vector<Output> outputs;

  std::size_t input_size() const {
    std::size_t size = 0;
    for (const Input& input : inputs) size += input.sources.size();
    return size;
  }

  std::size_t output_size() const {
    std::size_t size = 0;
    for (const Output& output : outputs) size += output.positions.size();
    return size;
  }
};

// Copies scattered values. Neighbours are merged into runs, as most variables move whole.
class IndexMap {
 public:
  void add(std::size_t from, std::size_t to) {
    if (!runs_.empty() && runs_.back().from + runs_.back().size == from && runs_.back().to + runs_.back().size == to) {
      ++runs_.back().size;
    } else {
      runs_.push_back({from, to, 1});
    }
  }

  void copy(const double* source, double* destination) const {
    for (const Run& run : runs_) std::copy_n(source + run.from, run.size, destination + run.to);
  }

 private:
  struct Run {
    std::size_t from, to, size;
  };
  std::vector<Run> runs_;
};

inline const Span* find_span(const std::vector<Span>& spans, const std::string& name) {
  const auto match = std::ranges::find(spans, name, &Span::name);
  return match == spans.end() ? nullptr : &*match;
}

// From a program's row to its stage's outputs.
inline IndexMap map_outputs(const IoMapping& mapping, const std::vector<Span>& spans) {
  IndexMap index_map;
  std::size_t to = 0;
  for (const Output& output : mapping.outputs) {
    const Span* span = find_span(spans, output.name);
    for (const std::size_t position : output.positions) {
      if (!span || position >= span->size) {
        throw std::logic_error(mapping.title + ": the program does not write every requested element of " +
                               output.name);
      }
      index_map.add(span->start + position, to++);
    }
  }
  return index_map;
}

}  // namespace cutstan
