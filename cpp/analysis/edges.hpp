// The edges of the data-flow graph, stored once and shared by all searches.
#pragma once

#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <stdexcept>
#include <vector>

namespace cutstan {

using Node = std::int64_t;

// Adjacency lists in one direction, in compressed sparse row format. Each list has the highest edge kind first.
class Adjacency {
 public:
  static constexpr int kKindBits = 2;

  // Each span of `edges_by_kind` holds source, target, source, target, ...
  Adjacency(Node size, const std::vector<std::span<const std::int32_t>>& edges_by_kind, bool reverse)
      : offsets_(size + 1) {
    std::size_t count = 0;
    for (const auto& endpoints : edges_by_kind) count += endpoints.size() / 2;
    if (edges_by_kind.size() > 1 << kKindBits || size > kMaxUint32 >> kKindBits || count > kMaxUint32) {
      throw std::overflow_error("the graph is too large");
    }
    const auto for_each_edge = [&](auto&& visit) {
      for (std::uint32_t kind = 0; kind < edges_by_kind.size(); ++kind) {
        const auto& endpoints = edges_by_kind[kind];
        for (std::size_t i = endpoints.size(); i >= 2; i -= 2)
          visit(endpoints[i - 2 + reverse], endpoints[i - 1 - reverse], kind);
      }
    };
    for_each_edge([&](Node source, Node target, std::uint32_t) {
      if (source < 0 || source >= size || target < 0 || target >= size)
        throw std::out_of_range("node index out of range");
      ++offsets_[source];
    });
    std::partial_sum(offsets_.begin(), offsets_.end(), offsets_.begin());
    entries_.resize(count);
    for_each_edge([&](Node source, Node target, std::uint32_t kind) {
      entries_[--offsets_[source]] = target << kKindBits | kind;
    });
  }

  template <typename Visitor>
  void for_each_neighbour(Node node, int max_edge_kind, Visitor&& visit) const {
    for (std::uint32_t edge = offsets_[node]; edge < offsets_[node + 1]; ++edge) {
      const std::uint32_t entry = entries_[edge];
      if (static_cast<int>(entry % (1 << kKindBits)) <= max_edge_kind) visit(static_cast<Node>(entry >> kKindBits));
    }
  }

 private:
  static constexpr std::uint32_t kMaxUint32 = std::numeric_limits<std::uint32_t>::max();

  std::vector<std::uint32_t> offsets_, entries_;  // an entry packs a node and an edge kind
};

struct Edges {
  Edges(Node size, const std::vector<std::span<const std::int32_t>>& edges_by_kind)
      : size(size), forward(size, edges_by_kind, false), backward(size, edges_by_kind, true), last_search_id(size) {}

  Node size;
  Adjacency forward, backward;
  // Marking visited nodes with a search ID avoids clearing the array, so a search costs only what it visits.
  std::vector<std::uint32_t> last_search_id;
  std::uint32_t search_id = 0;
};

}  // namespace cutstan
