// Which cluster of thread blocks computes what; a cluster may be one block. Pure functions, tested
// without a GPU.
#pragma once

#include <cstdint>

#include "base/sizes.hpp"

namespace blockscale::cuda {

// Kernels take K in stages of this depth.
constexpr int kStageDepth = 128;
// The neighbouring results that one thread quantizes.
constexpr int kResultPiece = 16;

// Stages [begin, end) of one cluster tile.
struct Work {
  int tile;
  int begin;
  int end;
};

struct TilePlace {
  int batch;
  int token_tile;
  int weight_tile;
};

// Clusters take whole tiles in turn while there is one for each. The stages of the remaining tiles
// are then divided evenly among the first `sharers` clusters, whose sums are added in a fixed
// order.
struct Schedule {
  static constexpr int kBand = 8;

  int token_tiles = 0;
  int weight_tiles = 0;
  int stages = 0;  // A tile.
  int clusters = 0;
  int whole_tiles = 0;
  int shared_stages = 0;
  int sharers = 0;

  BLOCKSCALE_INLINE int share_begin(int cluster) const {
    return static_cast<int>(static_cast<uint32_t>(cluster * shared_stages) / sharers);
  }

  // The cluster that has this one of the shared stages.
  BLOCKSCALE_INLINE int sharer_of(int stage) const {
    return static_cast<int>(static_cast<uint32_t>((stage + 1) * sharers - 1) / shared_stages);
  }

  BLOCKSCALE_INLINE bool splits_tiles() const { return sharers * stages > shared_stages; }

  // A cluster's work, in order; false past its end. Sums that another cluster waits for come first.
  BLOCKSCALE_INLINE bool work_at(int cluster, int index, Work& work) const {
    work = {cluster + index * clusters, 0, stages};
    if (work.tile < whole_tiles) return true;
    if (cluster >= sharers) return false;
    const int begin = share_begin(cluster);
    const int end = share_begin(cluster + 1);
    const int tile = (end - 1) / stages - (work.tile - whole_tiles) / clusters;
    const int first = tile * stages;
    work = {whole_tiles + tile, begin > first ? begin - first : 0,
            end < first + stages ? end - first : stages};
    return work.begin < work.end;
  }

  // For the cluster that finishes `work`: the first of the clusters before it that share the tile.
  BLOCKSCALE_INLINE int first_sharer(int cluster, const Work& work) const {
    while (work.begin > 0 && share_begin(cluster) > (work.tile - whole_tiles) * stages) --cluster;
    return cluster;
  }

  // Tiles run down bands of a few token tiles, so that clusters at work together share L2.
  BLOCKSCALE_INLINE TilePlace place_of(int tile) const {
    const int within = tile % (token_tiles * weight_tiles);
    const int first = within / (kBand * weight_tiles) * kBand;
    const int height = token_tiles - first < kBand ? token_tiles - first : kBand;
    const int along = within - first * weight_tiles;
    return {tile / (token_tiles * weight_tiles), first + along % height, along / height};
  }
};

}  // namespace blockscale::cuda
