// A `PointTable` that is read from the bytes of a character beyond ASCII, without decoding it.
#pragma once

#include "base/tables.h"
#include "base/utf8.h"

namespace raytok {

template <class T>
class Utf8Table {
 public:
  explicit Utf8Table(PointTable<T> points) : points_(points), first_(&points[0]) {
    for (u32 prefix = 0; prefix < kPrefixes; ++prefix) {
      const bool has_third = prefix >= kShortPrefixes;
      const u32 point = has_third ? (prefix - kShortPrefixes) << 6 : prefix;
      places_[prefix] = u32(&points[point] - first_) << 8 | (has_third ? 63 : 0);
    }
  }

  // It reads four bytes.
  T operator[](const u8* bytes) const {
    if (bytes[0] >= 0xF0) [[unlikely]] {
      return points_[read_wide(bytes).point];
    }
    const u32 place = places_[(size_t{bytes[0]} - 0xC0) * 64 + bytes[1] - 0x80];
    return first_[(place >> 8) + (bytes[2] & place)];
  }

 private:
  static constexpr u32 kShortPrefixes = 32 * 64;
  static constexpr u32 kPrefixes = 48 * 64;

  PointTable<T> points_;
  const T* first_;
  std::array<u32, kPrefixes> places_;  // by two bytes: an offset, and a mask for the third
};

}  // namespace raytok
