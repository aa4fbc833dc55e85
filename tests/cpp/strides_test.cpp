#include "support.hpp"

namespace blockscale::graph {
namespace {

TEST(Strides, RowMajorAndInOrder) {
  EXPECT_EQ(row_major_strides({}), Dims{});
  EXPECT_EQ(row_major_strides({4, 1, 8}), (Dims{8, 8, 1}));
  EXPECT_EQ(strides_in_order({1, 2, 3, 4}, {3, 0, 2, 1}), (Dims{24, 1, 8, 2}));
  EXPECT_EQ(strides_in_order({32, 128}, {0, 1}), (Dims{1, 32}));
}

TEST(Strides, OrderBreaksTiesAsHipdnnDoes) {
  EXPECT_EQ(stride_order({8, 1, 4}), (Dims{2, 0, 1}));
  EXPECT_EQ(stride_order({1, 1, 1, 1}), (Dims{3, 2, 1, 0}));
  EXPECT_EQ(stride_order({12, 1, 4, 1}), (Dims{3, 0, 2, 1}));
  EXPECT_EQ(stride_order({128, 128, 1}), (Dims{2, 1, 0}));
  EXPECT_EQ(stride_order({6, 1, 1}), (Dims{2, 1, 0}));
  EXPECT_EQ(stride_order({1, 32}), (Dims{0, 1}));
}

TEST(Strides, PackedAxisRotates) {
  const auto packed = strides_with_packed_axis;
  EXPECT_EQ(packed({128, 1}, {64, 128}, {64, 128}, 0), (Dims{1, 64}));
  EXPECT_EQ(packed({128, 1}, {64, 128}, {64, 4}, 1), (Dims{4, 1}));
  EXPECT_EQ(packed({8192, 128, 1}, {2, 64, 128}, {2, 64, 128}, 1), (Dims{64, 1, 128}));
  EXPECT_EQ(packed({8192, 128, 1}, {1, 64, 128}, {1, 64, 128}, 1), (Dims{64, 1, 64}));
  EXPECT_EQ(packed({128, 128, 1}, {4, 1, 128}, {4, 1, 4}, 2), (Dims{4, 4, 1}));
  EXPECT_EQ(packed({128, 128, 1}, {4, 1, 128}, {4, 1, 128}, 0), (Dims{1, 512, 4}));
  EXPECT_EQ(packed({1, 1}, {64, 1}, {2, 1}, std::nullopt), (Dims{1, 1}));
  EXPECT_EQ(packed({1, 1}, {64, 1}, {2, 1}, 0), (Dims{1, 2}));
}

TEST(Strides, Overlap) {
  EXPECT_TRUE(has_distinct_elements({4, 1, 8}, {-9, 0, 1}));
  EXPECT_FALSE(has_distinct_elements({4, 8}, {7, 1}));
  EXPECT_FALSE(has_distinct_elements({4, 8}, {0, 1}));
}

}  // namespace
}  // namespace blockscale::graph
