// Safe cuts, by a rule from `compiler/cut_rules.py`.
#pragma once

#include "base/tables.h"
#include "base/text.h"

namespace raytok {

class CutRule {
 public:
  explicit CutRule(const Tables& tables)
      : left(tables.within("left")),
        right(tables.within("right")),
        gap(tables.number("gap")),
        after_gap_(tables.within("after_gap")),
        pairs_(tables.get<u8>("pairs")),
        width_(tables.number("width")) {}

  // By the class of the character on the right, whether to cut.
  const u8* row(size_t left_class) const { return &pairs_[left_class * width_]; }
  size_t width() const { return width_; }

  // The first cut past `from`, or the size of the text.
  size_t find(const Text& text, size_t from) const {
    if (from >= text.size() || (pairs_.size() == 1 && pairs_[0] == 0)) return text.size();
    size_t x = text.next(from);
    size_t y = text.next(x);
    for (size_t z = text.next(y); z < text.size(); x = y, y = z, z = text.next(z)) {
      if (row(left[text.point(x)])[right[text.point(y)]] != 0 && after_gap_[text.point(z)]) return y;
    }
    return text.size();
  }

  PointTable<u16> left;
  PointTable<u16> right;
  size_t gap;  // how much to leave out at a cut: the space that the right side will get back

 private:
  PointTable<bool> after_gap_;
  std::span<const u8> pairs_;
  size_t width_;
};

}  // namespace raytok
