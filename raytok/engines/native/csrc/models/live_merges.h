// Finds the merges that can ever happen. This runs when tables are compiled.
//
// Wherever a token is made, its own characters merge in the order in which they would alone. So of
// all the merges that give a token, at most one is live: the last of those. Vocabularies converted
// from ranks list two or three times as many, and the rest would only crowd the CPU's caches.
#pragma once

#include <vector>

#include "base/pair_table.h"

namespace raytok {

// `ranks` gives the rank of a pair of ids, and `results` the id that each rank makes. A token is
// the ids of its characters. Returns the ranks, in the order of the tokens.
inline Buffer<u32> live_merges(const PairTable& ranks, std::span<const u32> results,
                               const std::vector<std::span<const u32>>& tokens) {
  Buffer<u32> live;
  std::vector<u32> parts;
  std::vector<u32> waiting;
  for (const std::span<const u32> token : tokens) {
    parts.assign(token.begin(), token.end());
    waiting.clear();
    for (size_t at = 1; at < parts.size(); ++at) {
      waiting.push_back(ranks.find(parts[at - 1], parts[at]));
    }
    while (!waiting.empty()) {
      const auto lowest = std::ranges::min_element(waiting);
      const auto at = lowest - waiting.begin();
      if (*lowest == kNone) break;
      if (waiting.size() == 1) live.push(*lowest);
      parts[at] = results[*lowest];
      parts.erase(parts.begin() + at + 1);
      waiting.erase(lowest);
      if (at > 0) waiting[at - 1] = ranks.find(parts[at - 1], parts[at]);
      if (at < std::ssize(waiting)) waiting[at] = ranks.find(parts[at], parts[at + 1]);
    }
  }
  return live;
}

}  // namespace raytok
