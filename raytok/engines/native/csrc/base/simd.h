// Sixteen bytes at a time, in the compiler's own vector types. Only the two functions that gather
// bits know a CPU.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <array>

#include "base/memory.h"

namespace raytok {

using Vector = u8 __attribute__((vector_size(16)));
using Words = u32 __attribute__((vector_size(16)));

#if defined(__aarch64__)
// NEON cannot gather bits. So a byte that has `bit` becomes its weight among eight, and neighbours
// are then added up: with 0x80, the bytes 80 00 FF 7F become 1 0 4 0, and sum to 0b0101.
inline uint8x16_t weights_of(const void* bytes, u8 bit) {
  const uint8x16_t weights = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  return vtstq_u8(load<uint8x16_t>(bytes), vdupq_n_u8(bit)) & weights;
}
#endif

// Bit 7 of each byte. A comparison of vectors sets it wherever it holds.
template <class Sixteen>
u32 top_bits(Sixteen bytes) {
  static_assert(sizeof bytes == 16);
#if defined(__SSE2__)
  return _mm_movemask_epi8(load<__m128i>(&bytes));
#elif defined(__aarch64__)
  uint8x16_t sums = weights_of(&bytes, 0x80);
  for (int round = 0; round < 3; ++round) sums = vpaddq_u8(sums, sums);
  return load<u16>(&sums);
#else
  const auto halves = load<std::array<u64, 2> >(&bytes);
  const auto gather = [](u64 half) { return (half & 0x8080808080808080) * 0x2040810204081 >> 56; };
  return gather(halves[0]) | gather(halves[1]) << 8;
#endif
}

// Bit `Bit` of each of 64 bytes.
template <int Bit>
u64 bits_of(const u8* bytes) {
#if defined(__aarch64__)
  const auto pairs = [&](int at) {
    return vpaddq_u8(weights_of(bytes + at, 1 << Bit), weights_of(bytes + at + 16, 1 << Bit));
  };
  const uint8x16_t fours = vpaddq_u8(pairs(0), pairs(32));
  return vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)), 0);
#else
  u64 bits = 0;
  for (int at = 0; at < 64; at += 16) {
    bits |= u64{top_bits(load<Words>(bytes + at) << (7 - Bit))} << at;
  }
  return bits;
#endif
}

// Finds the next byte that is one of a set.
class ByteSet {
 public:
  explicit ByteSet(Bytes members) : count_(members.size()) {
    for (size_t i = 0; i < count_; ++i) {
      holds_[members[i]] = true;
      if (i < kMaxNeedles) needles_[i] = Vector{} + members[i];
    }
  }

  // The size of the text if there is none.
  size_t find(Bytes text, size_t at) const {
    if (count_ == 1 && text.size() - at >= kLongBytes) {
      const void* found = std::memchr(&text[at], needles_[0][0], text.size() - at);
      return found != nullptr ? static_cast<const u8*>(found) - text.data() : text.size();
    }
    for (; count_ <= kMaxNeedles && at + 16 <= text.size(); at += 16) {
      const auto bytes = load<Vector>(&text[at]);
      Vector found = {};
      for (size_t i = 0; i < count_; ++i) found |= bytes == needles_[i];
      if (const u32 bits = top_bits(found)) return at + std::countr_zero(bits);
    }
    while (at < text.size() && !holds_[text[at]]) ++at;
    return at;
  }

 private:
  static constexpr size_t kMaxNeedles = 8;
  static constexpr size_t kLongBytes = 32;

  size_t count_;
  std::array<Vector, kMaxNeedles> needles_ = {};
  std::array<bool, 256> holds_ = {};
};

}  // namespace raytok
