// Merges a long piece as a batch of short blocks that overlap.
//
// Tokens are the merge of their text exactly when each two neighbours are the merge of theirs. So
// where two blocks have the same token in the same place, one's tokens up to it can be followed by
// the other's. Only long tokens, as in a run of spaces, leave two blocks with none in common.
#pragma once

#include <optional>

#include "models/batch_merger.h"

namespace raytok {

class BlockMerger {
 public:
  explicit BlockMerger(const Tables& tables) : merger_(tables) {}

  // The ids, until the next call, or nothing if two blocks cannot be joined.
  std::optional<std::span<const u32>> merge(std::span<const u32> symbols) {
    ids_.clear();
    ends_.clear();
    for (size_t start = 0; start + kOverlap < symbols.size();) {
      const size_t first_start = std::exchange(start, merge_blocks(symbols, start));
      for (size_t block = 0; block < runs_.size(); ++block) {
        if (!join(runs_[block], first_start + block * kStride)) return std::nullopt;
      }
    }
    return ids_.view();
  }

 private:
  static constexpr u32 kSymbols = 127;
  static constexpr u32 kOverlap = 16;
  static constexpr u32 kStride = kSymbols - kOverlap;
  static constexpr u32 kBlocks = 32;

  // Returns where the next block starts.
  size_t merge_blocks(std::span<const u32> symbols, size_t start) {
    blocks_.clear();
    runs_.clear();
    for (; runs_.size() < kBlocks && start + kOverlap < symbols.size(); start += kStride) {
      const u32 count = std::min<size_t>(kSymbols, symbols.size() - start);
      merger_.queue(runs_.size(), count);
      runs_.push({u32(blocks_.size()), count});
      blocks_.append(symbols.subspan(start, count));
    }
    merger_.merge(runs_.data(), blocks_.data(), block_ends_.data());
    return start;
  }

  bool join(Run block, u32 start) {
    u32 next = block.first;
    const u32 stop = block.first + block.count;
    if (start > 0) {
      size_t own = ends_.size();
      while (own > 0 && ends_[own - 1] > start) --own;
      while (own < ends_.size() && next < stop) {
        const u32 end = start + block_ends_[next];
        if (end == ends_[own] && blocks_[next] == ids_[own]) break;
        const u32 own_end = ends_[own];
        own += size_t{own_end <= end};
        next += u32{end <= own_end};
      }
      if (own == ends_.size() || next == stop) return false;
      ids_.resize(own);
      ends_.resize(own);
    }
    ids_.append({&blocks_[next], stop - next});
    u32* end = ends_.room(stop - next);
    for (; next < stop; ++next) *end++ = start + block_ends_[next];
    ends_.set_end(end);
    return true;
  }

  BatchMerger merger_;
  Buffer<Run> runs_;
  Buffer<u32> blocks_;
  std::array<u8, size_t{kBlocks} * kSymbols> block_ends_;
  Buffer<u32> ids_;
  Buffer<u32> ends_;  // of each id, in the symbols
};

}  // namespace raytok
