// One of the kernels' bitmaps, in which bit p is about byte p of a job's text.
#pragma once

#include <vector>

#include "base/memory.h"

namespace raytok {

class Bitmap {
 public:
  static constexpr size_t kEnd = ~size_t{0};

  explicit Bitmap(std::span<const u64> words) : words_(words) {}

  bool empty() const { return words_.empty(); }
  bool operator[](size_t at) const { return (words_[at / 64] >> at % 64 & 1) != 0; }

  // The first set bit from `at` on, or `kEnd`.
  size_t next(size_t at) const {
    size_t index = at / 64;
    if (index >= words_.size()) return kEnd;
    u64 word = words_[index] & ~u64{0} << at % 64;
    while (word == 0 && ++index < words_.size()) word = words_[index];
    return word != 0 ? index * 64 + std::countr_zero(word) : kEnd;
  }

  // How many bits are set before `at`. It counts on from the last call, so those should be near.
  size_t rank(size_t at) {
    for (; counted_words_ < at / 64; ++counted_words_) counted_ += count(words_[counted_words_]);
    for (; counted_words_ > at / 64; --counted_words_)
      counted_ -= count(words_[counted_words_ - 1]);
    return counted_ + count(words_[at / 64] & ~(~u64{0} << at % 64));
  }

 private:
  // Baseline x86-64 has no instruction for this. Unlike a call, these steps run on vectors.
  static u64 count(u64 word) {
    word -= word >> 1 & 0x5555555555555555;
    word = (word & 0x3333333333333333) + (word >> 2 & 0x3333333333333333);
    word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F;
    word += word >> 8;
    word += word >> 16;
    return (word + (word >> 32)) & 127;
  }

  std::span<const u64> words_;
  size_t counted_words_ = 0;
  size_t counted_ = 0;
};

}  // namespace raytok
