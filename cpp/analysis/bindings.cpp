// Graph searches on the data-flow graph, which has a node per element and so is too large for networkx.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "analysis/edges.hpp"

namespace py = pybind11;

namespace cutstan {
namespace {

using Nodes = py::array_t<Node, py::array::c_style | py::array::forcecast>;
using Int32Array = py::array_t<std::int32_t, py::array::c_style | py::array::forcecast>;
using Mask = py::array_t<bool, py::array::c_style | py::array::forcecast>;

Nodes to_array(const std::vector<Node>& nodes) { return Nodes(static_cast<py::ssize_t>(nodes.size()), nodes.data()); }

std::shared_ptr<Edges> make_edges(Node size, const std::vector<Int32Array>& edges_by_kind) {
  std::vector<std::span<const std::int32_t>> endpoints;
  for (const Int32Array& kind : edges_by_kind) endpoints.emplace_back(kind.data(), kind.size());
  return std::make_shared<Edges>(size, endpoints);
}

// A directed view of the edges of kinds up to `max_edge_kind`, plus the `extra` (sources, targets) edges.
class Graph {
 public:
  Graph(std::shared_ptr<Edges> edges, int max_edge_kind, bool reverse,
        const std::vector<std::pair<Nodes, Nodes>>& extra)
      : edges_(std::move(edges)),
        adjacency_(reverse ? edges_->backward : edges_->forward),
        max_edge_kind_(max_edge_kind),
        has_extra_edges_(edges_->size) {
    for (auto edge_set = extra.rbegin(); edge_set != extra.rend(); ++edge_set) {
      const Nodes &source = reverse ? edge_set->second : edge_set->first,
                  &target = reverse ? edge_set->first : edge_set->second;
      if (source.size() != target.size())
        throw std::invalid_argument("extra sources and targets must have equal sizes");
      validate_nodes(source);
      validate_nodes(target);
      for (py::ssize_t i = 0, count = source.size(); i < count; ++i) {
        extra_edges_.emplace_back(source.data()[i], target.data()[i]);
        has_extra_edges_[source.data()[i]] = true;
      }
    }
    std::ranges::stable_sort(extra_edges_, {}, &Edge::first);
  }

  Int32Array spread(const Nodes& seeds, const Int32Array& labels, bool seeds_are_barriers) const {
    if (seeds.size() != labels.size()) throw std::invalid_argument("seeds and labels must have equal sizes");
    validate_nodes(seeds);
    const py::ssize_t count = seeds.size();
    Int32Array result(edges_->size);
    std::int32_t* label = result.mutable_data();
    std::fill_n(label, edges_->size, -1);
    std::vector<Node> stack;
    if (seeds_are_barriers) {
      for (py::ssize_t i = count; i-- > 0;) label[seeds.data()[i]] = labels.data()[i];
    }
    for (py::ssize_t i = 0; i < count; ++i) {
      const Node seed = seeds.data()[i];
      if (!seeds_are_barriers && label[seed] >= 0) continue;
      if (!seeds_are_barriers) label[seed] = labels.data()[i];
      for (stack.push_back(seed); !stack.empty();) {
        const Node node = stack.back();
        stack.pop_back();
        for_each_neighbour(node, [&](Node neighbour) {
          if (label[neighbour] >= 0) return;
          label[neighbour] = label[seed];
          stack.push_back(neighbour);
        });
      }
    }
    return result;
  }

  std::pair<Nodes, Nodes> find_reachable(const Nodes& groups, const Nodes& seeds, const Mask& output_mask,
                                         const Mask& barrier_mask, std::size_t max_result_size) {
    const Node size = edges_->size;
    if (groups.size() != seeds.size() || output_mask.size() != size ||
        (barrier_mask.size() != 0 && barrier_mask.size() != size)) {
      throw std::invalid_argument("groups must have one entry per seed, and each mask one entry per node");
    }
    validate_nodes(seeds);
    const bool* is_output = output_mask.data();
    const bool* is_barrier = barrier_mask.size() ? barrier_mask.data() : nullptr;
    const py::ssize_t count = seeds.size();
    std::vector<Node> result_groups, result_nodes, stack;
    for (py::ssize_t i = 0; i < count; ++i) {
      const Node group = groups.data()[i];
      if (i == 0 || group != groups.data()[i - 1]) ++edges_->search_id;
      for (stack.push_back(seeds.data()[i]); !stack.empty();) {
        const Node node = stack.back();
        stack.pop_back();
        if (std::exchange(edges_->last_search_id[node], edges_->search_id) == edges_->search_id) continue;
        if (is_output[node]) {
          result_groups.push_back(group);
          result_nodes.push_back(node);
        }
        if (is_barrier && is_barrier[node]) continue;
        for_each_neighbour(node, [&](Node neighbour) { stack.push_back(neighbour); });
      }
      if (result_nodes.size() > max_result_size)
        throw std::overflow_error("the result has more than max_result_size nodes");
    }
    return {to_array(result_groups), to_array(result_nodes)};
  }

  Nodes predecessors(const Nodes& seeds) const {
    validate_nodes(seeds);
    std::vector<Node> predecessor(edges_->size, -1), queue(seeds.data(), seeds.data() + seeds.size());
    for (const Node seed : queue) predecessor[seed] = seed;
    for (std::size_t i = 0; i < queue.size(); ++i) {
      for_each_neighbour(queue[i], [&](Node neighbour) {
        if (predecessor[neighbour] >= 0) return;
        predecessor[neighbour] = queue[i];
        queue.push_back(neighbour);
      });
    }
    return to_array(predecessor);
  }

 private:
  using Edge = std::pair<std::int32_t, std::int32_t>;

  template <typename Visitor>
  void for_each_neighbour(Node node, Visitor&& visit) const {
    if (has_extra_edges_[node]) {
      for (const Edge& edge : std::ranges::equal_range(extra_edges_, node, {}, &Edge::first)) visit(edge.second);
    }
    adjacency_.for_each_neighbour(node, max_edge_kind_, visit);
  }

  void validate_nodes(const Nodes& nodes) const {
    const Node* node = nodes.data();
    for (py::ssize_t remaining = nodes.size(); remaining > 0; --remaining, ++node) {
      if (*node < 0 || *node >= edges_->size) throw std::out_of_range("node index out of range");
    }
  }

  std::shared_ptr<Edges> edges_;
  const Adjacency& adjacency_;
  int max_edge_kind_;
  std::vector<bool> has_extra_edges_;
  std::vector<Edge> extra_edges_;  // sorted by source
};

}  // namespace
}  // namespace cutstan

PYBIND11_MODULE(_reach, module) {
  using namespace cutstan;
  py::class_<Edges, std::shared_ptr<Edges>>(module, "Edges").def(py::init(&make_edges));
  py::class_<Graph>(module, "Graph")
      .def(py::init<std::shared_ptr<Edges>, int, bool, const std::vector<std::pair<Nodes, Nodes>>&>())
      .def("spread", &Graph::spread, py::arg("seeds"), py::arg("labels"), py::arg("seeds_are_barriers") = false)
      .def("find_reachable", &Graph::find_reachable)
      .def("predecessors", &Graph::predecessors);
}
