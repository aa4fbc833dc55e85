#include <algorithm>

#include "base/failure.hpp"
#include "graph/nodes.hpp"
#include "graph/strides.hpp"

namespace blockscale::graph {
namespace {

void check_groups(const MatmulAttributes& node, const std::string& operands) {
  const Dims& a = node.get_a()->get_dim();
  const Dims& b = node.get_b()->get_dim();
  if (a.size() != 3 || a[0] != 1) {
    fail_invalid(operands, ": with group offsets, expected dims [1, M, K] and [E, K, N]");
  }
  const TensorAttributes& offsets = *node.get_group_offsets();
  if (offsets.get_data_type() != DataType::INT32 || offsets.get_dim() != Dims{b[0]} ||
      offsets.get_value() || node.get_group_offsets() == node.get_group_bias()) {
    fail_invalid(describe(offsets), " has type ", offsets.get_data_type(), " and dims ",
                 offsets.get_dim(), "; group offsets are a buffer of their own, of ", b[0],
                 " int32");
  }
  const Dims rows{b[0], 1, b[2]};
  if (const TensorPtr& bias = node.get_group_bias();
      bias && !broadcasts_to(bias->get_dim(), rows)) {
    fail_invalid(describe(*bias), " has dims ", bias->get_dim(), ", which do not broadcast to ",
                 rows);
  }
}

}  // namespace

void infer(const MatmulAttributes& node) {
  const Dims& a = node.get_a()->get_dim();
  const Dims& b = node.get_b()->get_dim();
  TensorAttributes& c = *node.get_c();
  const std::string operands = concat(describe(*node.get_a()), " with dims ", a, " times ",
                                      describe(*node.get_b()), " with dims ", b);
  const size_t rank = a.size();
  if (rank < 2 || b.size() != rank) {
    fail_invalid(operands, ": expected equal ranks of at least 2");
  }
  if (a[rank - 1] != b[rank - 2]) {
    fail_invalid(operands, ": K is ", a[rank - 1], " in one and ", b[rank - 2], " in the other");
  }
  Dims dims = a;
  dims[rank - 1] = b[rank - 1];
  for (size_t axis = 0; axis < rank - 2; ++axis) {
    dims[axis] = std::max(a[axis], b[axis]);
    if (dims[axis] % std::min(a[axis], b[axis]) != 0) {
      fail_invalid(operands, ": on batch axis ", axis, ", neither of ", a[axis], " and ", b[axis],
                   " divides the other");
    }
  }
  if (node.get_group_offsets()) {
    check_groups(node, operands);
    dims[0] = 1;
  } else if (node.get_group_bias()) {
    fail_invalid(describe_node(node), " has a group bias but no group offsets");
  }
  infer_dims(c, dims, operands);
  if (c.get_stride().empty()) c.set_stride(row_major_strides(dims));
  if (c.get_data_type() == DataType::FP8_E8M0) {
    fail_invalid(describe(c), " has type fp8_e8m0, which cannot hold a matmul's result");
  }
}

}  // namespace blockscale::graph
