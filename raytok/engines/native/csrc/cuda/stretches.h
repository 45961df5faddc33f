// The host's side of the CUDA engine, coming out: finds the stretches that the kernels gave up on,
// and puts other ids in their place while it copies the rest out of pinned memory.
//
// A stretch reaches from a safe cut before a troubled byte to one after it. The kernels' ids
// outside it stand, so the job runs only once. For that, the three characters that make a cut safe
// must be untroubled themselves, and the kernels must have started a token there.
#pragma once

#include "cuda/bitmap.h"
#include "cuts.h"

namespace raytok {

struct Stretches {
  Buffer<u8> text;
  Buffer<i64> offsets;  // in `text`
  Buffer<i64> rows;
  Buffer<i64> tokens;  // for each: how many of the job's tokens are before its start, and its end
};

class StretchFinder {
 public:
  // `gains` marks where the kernels put a space in, and may be empty. The other two bitmaps count
  // those spaces.
  StretchFinder(Bytes text, std::span<const int32_t> starts, const CutRule& cuts, Bitmap trouble,
                Bitmap emitted, Bitmap gains)
      : text_(text),
        starts_(starts),
        cuts_(cuts),
        trouble_(trouble),
        emitted_(emitted),
        gains_(gains) {}

  Stretches find() {
    Stretches found;
    found.offsets.push(0);
    for (size_t done = 0, at = 0; (at = next_trouble(done)) < text_.size();) {
      const size_t row = std::ranges::upper_bound(starts_, i64(at)) - starts_.begin() - 1;
      const size_t row_start = starts_[row];
      const size_t start = cut_before(at, std::max(done, row_start));
      done = cut_after(at, starts_[row + 1]);
      found.text.append(between(text_, start + (start > row_start ? cuts_.gap : 0), done));
      found.offsets.push(i64(found.text.size()));
      found.rows.push(i64(row));
      for (const size_t edge : {start, done}) found.tokens.push(i64(emitted_.rank(grown(edge))));
    }
    return found;
  }

 private:
  static constexpr size_t kCharacterBytes = 4;

  Text up_to(size_t stop) const { return {text_.data(), stop, Text::Form::kUtf8}; }

  size_t grown(size_t at) { return gains_.empty() ? at : at + gains_.rank(at); }

  size_t next_trouble(size_t from) {
    const size_t place = trouble_.next(grown(from));
    if (place == Bitmap::kEnd || gains_.empty()) return place;
    size_t high = std::min(place - (grown(from) - from), text_.size());
    from = std::max(from, high - std::min(high, grown(high) - std::min(place, grown(high))));
    while (from < high) {  // the last byte that has not moved past it
      const size_t middle = high - (high - from) / 2;
      if (grown(middle) <= place) {
        from = middle;
      } else {
        high = middle - 1;
      }
    }
    return from;
  }

  size_t cut_before(size_t at, size_t floor) {
    while (is_continuation(text_[at])) --at;
    while ((at = cuts_.find_last(up_to(at), floor, at)) > floor && !emitted_[grown(at)]) {
    }
    return at;
  }

  size_t cut_after(size_t at, size_t row_end) {
    for (size_t next = next_trouble(at + 1);;) {
      const size_t cut = cuts_.find(up_to(row_end), at);
      if (cut == row_end) return cut;
      bool is_clear = emitted_[grown(cut)];
      for (; next < std::min(cut + 2 * kCharacterBytes, row_end); next = next_trouble(next + 1)) {
        is_clear &= next + kCharacterBytes < cut;
        at = next;
      }
      if (is_clear) return cut;
      at = std::max(at, cut);
    }
  }

  Bytes text_;
  std::span<const int32_t> starts_;
  const CutRule& cuts_;
  Bitmap trouble_;
  Bitmap emitted_;
  Bitmap gains_;
};

// Copies `ids` to `out`, with `patches[i]` in place of those from `bounds[2i]` to `bounds[2i + 1]`.
inline void splice(std::span<const u32> ids, std::span<const i64> bounds,
                   std::span<const std::span<const u32>> patches, u32* out) {
  auto kept = ids.begin();
  for (size_t i = 0; i < patches.size(); ++i) {
    out = std::ranges::copy(patches[i], std::copy(kept, ids.begin() + bounds[2 * i], out)).out;
    kept = ids.begin() + bounds[2 * i + 1];
  }
  std::copy(kept, ids.end(), out);
}

}  // namespace raytok
