// Merges any piece, however long. It gets those that `BlockMerger` cannot.
//
// The ranks are the leaves of a tree in which a node holds the lowest of its sixteen children. The
// leftmost lowest rank is found on the way down. Unlike a heap, the tree holds nothing stale, and
// a merge changes neighbouring leaves.
#pragma once

#include <vector>

#include "base/pair_table.h"
#include "models/ranks.h"

namespace raytok {

class LongMerger {
 public:
  explicit LongMerger(const Tables& tables) : pairs_(tables.within("pairs")) {}

  // Merges in place, and returns how many symbols are left.
  [[gnu::noinline]] u32 merge(u32* symbols, u32 count) {
    plant(symbols, count);
    u32* const ranks = levels_[0];
    Link* const links = links_.resize(count + 1);
    for (u32 at = 0; at <= count; ++at) links[at] = {at - 1, at + 1};

    for (u32 lowest = 0; (lowest = lowest_rank(levels_.back(), kGroup)) != kNoRank;) {
      const u32 at = find(lowest);
      const auto [before, gone] = links[at];
      const u32 after = links[at].after = links[gone].after;
      links[after].before = at;
      symbols[at] = lowest & kNone;
      ranks[gone] = kNoRank;
      ranks[at] = after < count ? rank(symbols[at], symbols[after]) : kNoRank;
      if (at > 0) ranks[before] = rank(symbols[before], symbols[at]);
      renew(at > 0 ? before : at, at, gone);
    }
    u32 left = 0;
    for (u32 at = 0; at < count; at = links[at].after) symbols[left++] = symbols[at];
    return left;
  }

 private:
  static constexpr u32 kNoRank = kFloatBit | kNone;

  struct Link {
    u32 before;
    u32 after;
  };

  static size_t groups_for(size_t count) { return (count + kGroup - 1) / kGroup; }
  u32 rank(u32 left, u32 right) const { return kFloatBit | pairs_.find(left, right); }

  void plant(const u32* symbols, size_t count) {
    const size_t room = count + count / (kGroup - 1) + size_t{kGroup} * kGroup;
    levels_.assign(1, tree_.resize(room));
    std::ranges::fill(tree_, kNoRank);
    for (size_t at = 0; at + 1 < count; ++at) levels_[0][at] = rank(symbols[at], symbols[at + 1]);
    while ((count = groups_for(count)) > 1) {
      const u32* const below = levels_.back();
      u32* const level = levels_.emplace_back(levels_.back() + count * kGroup);
      for (size_t at = 0; at < count; ++at) level[at] = lowest_rank(below + at * kGroup, kGroup);
    }
  }

  u32 find(u32 lowest) const {
    size_t at = 0;
    for (size_t level = levels_.size(); level-- > 0;) {
      const u32* const group = levels_[level] + at * kGroup;
      u64 bits = 0;
      for (u32 i = 0; i < kGroup; i += 4) {
        bits |= u64{top_bits(load<Words>(group + i) == lowest)} << 4 * i;
      }
      at = at * kGroup + std::countr_zero(bits) / 4;
    }
    return at;
  }

  // After a change to three leaves, in ascending order. They mostly share a parent.
  void renew(size_t first, size_t second, size_t third) {
    for (size_t level = 1; level < levels_.size(); ++level) {
      const auto renew_node = [&](size_t at) {
        levels_[level][at] = lowest_rank(levels_[level - 1] + at * kGroup, kGroup);
      };
      renew_node(first /= kGroup);
      second /= kGroup;
      third /= kGroup;
      if (third == first) continue;
      renew_node(second);
      renew_node(third);
    }
  }

  PairTable pairs_;
  Buffer<u32> tree_;
  Buffer<Link> links_;
  std::vector<u32*> levels_;
};

}  // namespace raytok
