// What both mergers share. A symbol that a merge makes is numbered by that merge's rank, so the
// table of pairs gives the rank and the result in one.
#pragma once

#include "base/simd.h"

namespace raytok {

// With this bit, a rank is a positive normal float, which is ordered as its bits are. SSE2 has a
// minimum of floats, and none of such integers.
constexpr u32 kFloatBit = 1U << 30;
constexpr u32 kGroup = 16;

// Of `count` ranks, a multiple of `kGroup`.
inline u32 lowest_rank(const u32* ranks, size_t count) {
  using Floats = float __attribute__((vector_size(16)));
  const auto lower = [](Floats a, Floats b) { return a < b ? a : b; };
  const auto of_group = [&](const u32* at) {
    return lower(lower(load<Floats>(at), load<Floats>(at + 4)),
                 lower(load<Floats>(at + 8), load<Floats>(at + 12)));
  };
  Floats low = of_group(ranks);
  for (size_t at = kGroup; at < count; at += kGroup) low = lower(low, of_group(ranks + at));
  low = lower(low, Floats{low[2], low[3], low[0], low[1]});
  low = lower(low, Floats{low[1], low[0], low[3], low[2]});
  return load<u32>(&low);
}

}  // namespace raytok
