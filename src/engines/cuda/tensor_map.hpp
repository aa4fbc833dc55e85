#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

namespace blockscale::cuda {

struct MapAxis {
  int64_t extent;
  int64_t stride;  // In elements; that of the first axis is 1.
  int box;
};

// Describes two or three axes, fastest first, to the copy engine. In shared memory a box's rows,
// of 64 or 128 bytes, are swizzled. `promotion` is how much L2 fetches on a miss.
CUtensorMap make_tensor_map(void* base, int element_bytes, std::initializer_list<MapAxis> axes,
                            CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

}  // namespace blockscale::cuda
