#include <algorithm>

#include "base/failure.hpp"
#include "graph/nodes.hpp"

namespace blockscale::graph {

Dims block_extents(const BlockScaleDequantizeAttributes& node) {
  const std::vector<int32_t>& sizes = node.get_block_size();
  const TensorAttributes& x = *node.get_x();
  const TensorAttributes& scale = *node.get_scale();
  const size_t rank = x.get_dim().size();
  if (sizes.empty()) fail_unset(describe_node(node), " has no block_size");
  if (sizes.size() > rank || std::ranges::min(sizes) <= 0) {
    fail_invalid(describe_node(node), " has block_size ", sizes, "; expected at most ", rank,
                 " positive entries for ", describe(x), " with dims ", x.get_dim());
  }

  Dims block(rank, 1);
  std::ranges::copy_backward(sizes, block.end());
  const auto wanted = [&] { return scale_dims(x.get_dim(), block, node.get_scale_layout()); };
  std::string expected = concat(wanted());
  if (wanted() == scale.get_dim()) return block;
  for (size_t axis = rank - 1; sizes.size() == 1 && axis > 0; --axis) {
    std::swap(block[axis], block[axis - 1]);
    if (wanted() == scale.get_dim()) return block;
    expected += concat(" or ", wanted());
  }
  fail_invalid(describe(scale), " has dims ", scale.get_dim(), "; expected ", expected, " for ",
               describe(x), " with dims ", x.get_dim(), " and block_size ", sizes);
}

void infer(const BlockScaleDequantizeAttributes& node) {
  const TensorAttributes& x = *node.get_x();
  TensorAttributes& y = *node.get_y();
  check_scale_layout(describe_node(node), node.get_scale_layout(), *node.get_scale(),
                     block_extents(node));
  if (node.get_is_negative_scale()) {
    fail_invalid(describe_node(node), " sets is_negative_scale, which is not supported");
  }
  if (node.get_global_scale()) check_global_scale(*node.get_global_scale(), x);
  infer_dims(y, x.get_dim(), describe(x));
  if (y.get_stride().empty()) y.set_stride(x.get_stride());
}

}  // namespace blockscale::graph
