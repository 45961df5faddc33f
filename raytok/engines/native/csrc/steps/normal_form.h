// NFC, NFKC, NFD and NFKD.
//
// Nearly all text is normal already, and ASCII always is. So this looks for the next character
// that might not be, and normalises only the cluster around it.
#pragma once

#include "base/pair_table.h"
#include "steps/characters.h"

namespace raytok {

class Normalize final : public Rewriter {
 public:
  Normalize(const Tables& tables, Link link)
      : Rewriter(tables, link),
        traits_(tables.within("traits")),
        decompositions_(tables),
        compositions_(tables.within("compositions")) {}

 private:
  static constexpr u8 kOrder = 0x3F;    // the rank of its combining class
  static constexpr u8 kClings = 0x40;   // it does not open a cluster
  static constexpr u8 kChanges = 0x80;  // even when it is alone

  struct Part {
    u32 point;
    u16 order;
    u16 sources;  // how many characters of the cluster begin in it
  };

  void rewrite(Bytes segment) override {
    const auto is_doubtful = [traits = traits_](u32 point) { return traits[point] != 0; };
    const auto clings = [&](size_t at) {
      return (traits_[read_character(segment, at).point] & kClings) != 0;
    };
    for (size_t at = 0; (at = find_wide(segment, at, is_doubtful)) < segment.size();) {
      const size_t start = at > 0 && clings(at) ? at - read_before(segment, at).size : at;
      do {
        at += read_character(segment, at).size;
      } while (at < segment.size() && clings(at));
      const Bytes cluster = between(segment, start, at);
      decompose(cluster);
      sort_marks();
      compose();
      if (const Bytes normal = spell(); !std::ranges::equal(normal, cluster)) {
        replace(start, at, normal, [&](size_t index) { return parts_[index].sources; });
      }
    }
  }

  void decompose(Bytes cluster) {
    parts_.clear();
    for (size_t at = 0; at < cluster.size();) {
      const auto [point, size] = read_character(cluster, at);
      const Bytes image = decompositions_[point].value_or(cluster.subspan(at, size));
      for (size_t inner = 0; inner < image.size();) {
        const Character part = read_character(image, inner);
        parts_.push({part.point, u16(traits_[part.point] & kOrder), u16{inner == 0}});
        inner += part.size;
      }
      at += size;
    }
  }

  void sort_marks() {
    for (Part* first = parts_.begin(); first != parts_.end();) {
      Part* last = std::find_if(first + 1, parts_.end(), [](Part part) { return part.order == 0; });
      if (!std::ranges::is_sorted(first, last, {}, &Part::order)) {
        std::ranges::stable_sort(first, last, {}, &Part::order);
      }
      first = last;
    }
  }

  // A part joins the last starter, unless one that was kept between them has its order or none.
  void compose() {
    Part* starter = nullptr;
    Part* kept = parts_.begin();
    for (const Part part : parts_) {
      if (starter != nullptr && (kept - 1 == starter || kept[-1].order < part.order)) {
        if (const u32 whole = compositions_.find(starter->point, part.point); whole != kNone) {
          starter->point = whole;
          starter->sources += part.sources;
          continue;
        }
      }
      if (part.order == 0) starter = kept;
      *kept++ = part;
    }
    parts_.set_end(kept);
  }

  Bytes spell() {
    u8* out = spelling_.resize(4 * parts_.size());
    for (const Part part : parts_) {
      store(out, utf8_bytes(part.point));
      out += utf8_size(part.point);
    }
    spelling_.set_end(out);
    return spelling_.view();
  }

  PointTable<u8> traits_;
  CharacterMap decompositions_;
  PairTable compositions_;
  Buffer<Part> parts_;
  Buffer<u8> spelling_;
};

}  // namespace raytok
