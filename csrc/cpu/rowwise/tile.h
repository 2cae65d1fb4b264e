// Rows with their columns in the lanes of vectors. What lanes past the last column hold reaches no result.
#pragma once

#include <algorithm>

#include "../gemm.h"
#include "../transpose.h"
#include "arguments.h"

namespace sparse_attn::TARGET {

using Rows = Matrix<Vec>;

inline Rows rows_at(Real* memory, Index width) {
  return {reinterpret_cast<Vec*>(memory), rowwise::row_stride(width) / kLanes, 1};
}

inline Matrix<const Real> entries(const Rows& rows) {
  return {reinterpret_cast<const Real*>(rows.data), rows.row_stride * kLanes, 1};
}

// `source` is contiguous [width, count].
inline void transpose_in(const Real* source, Index count, Index width, const Rows& target) {
  for (Index n = 0; n * kLanes < width; ++n) {
    LaneRows<const Real> lanes = {{}, 0, 1, 0};
    for (int lane = 0; lane < kLanes; ++lane) lanes.row[lane] = source + std::min(n * kLanes + lane, width - 1) * count;
    gather(lanes, 0, count, target.column(n));
  }
}

// Calls visit(row, vector).
template <class Visit>
ALWAYS_INLINE void for_each_vector(Index count, Index width, Visit visit) {
  const Index vectors = ceil_div(width, kLanes);
  for (Index i = 0; i < count; ++i)
    for (Index n = 0; n < vectors; ++n) visit(i, n);
}

}  // namespace sparse_attn::TARGET
