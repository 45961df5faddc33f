// Merges many short pieces together.
//
// One piece's merges are a chain of cache misses, each waiting for the last. So many pieces advance
// together, a merge each a round, in loops with no unpredictable branch, and the CPU overlaps them.
#pragma once

#include <vector>

#include "base/pair_table.h"
#include "models/model.h"
#include "models/ranks.h"

namespace raytok {

class BatchMerger {
 public:
  static constexpr u32 kMaxGroups = 16;
  static constexpr u32 kMaxSymbols = kGroup * kMaxGroups - 2;

  explicit BatchMerger(const Tables& tables) : pairs_(tables.within("pairs")) {}

  // Replaces the symbols of each run of 2 to `kMaxSymbols` by what they merge to.
  void merge(std::span<Run> runs, u32* symbols) {
    for (Run& run : runs) {
      if (run.count - 2 <= kMaxSymbols - 2) by_width_[run.count / kGroup].push(&run);
    }
    // In order of width, so that the length of the search for the lowest rank is predictable.
    for (u32 width = kGroup; Buffer<Run*>& alike : by_width_) {
      for (Run* run : alike) {
        if (used_ + width > kPlaces) finish(symbols);
        start(run, symbols + run->first, width);
      }
      alike.clear();
      width += kGroup;
    }
    finish(symbols);
  }

 private:
  static constexpr u32 kPlaces = 4096;
  static constexpr u32 kMaxJobs = kPlaces / kGroup;
  static constexpr u32 kNoRank = kFloatBit | kNone << 8;

  // A piece's symbols are a linked list at places 1 to n, with one that never merges at each end.
  struct Node {
    u32 symbol;
    u16 before;
    u16 after;
  };
  struct Job {
    u16 base;  // of its ranks
    u16 width;
    u32 lowest;
  };
  struct Probe {
    union {
      u64 hash;
      const u64* slot;
    };
    u64 key;
    u32 index;
    u32 place;
  };

  // The leftmost of equal merges goes first.
  static u32 rank(u32 symbol, u32 place) { return kFloatBit | symbol << 8 | place; }

  void start(Run* run, const u32* symbols, u32 width) {
    const u32 count = run->count;
    Node* const nodes = &nodes_[used_ + job_count_];  // one more node than ranks
    for (u32 at = 0; at < width; at += kGroup) std::fill_n(&ranks_[used_ + at], kGroup, kNoRank);
    nodes[0] = {kNone, 0, 1};
    for (u32 at = 1; at <= count; ++at) nodes[at] = {symbols[at - 1], u16(at - 1), u16(at + 1)};
    nodes[count + 1] = {kNone, u16(count), 0};
    Probe* probe = &probes_[first_probes_];
    for (u32 at = 1; at < count; ++at)
      *probe++ = ask(pairs_, symbols[at - 1], symbols[at], used_, at);
    first_probes_ += count - 1;
    nodes_by_base_[used_ / kGroup] = nodes;
    started_[job_count_] = {run, nodes};
    jobs_[job_count_++] = {u16(used_), u16(width), 0};
    used_ += width;
  }

  // A look-up has three steps, each in a loop of its own, with a prefetch for the next.
  static Probe ask(const PairTable& pairs, u32 left, u32 right, u32 base, u32 place) {
    const u64 key = PairTable::key(left, right);
    const u64 hash = PairTable::hash(key);
    __builtin_prefetch(pairs.seed(hash));
    return {{hash}, key, base + place, place};
  }

  void answer(const PairTable& pairs, size_t count) {
    const std::span<Probe> probes(probes_.data(), count);
    for (Probe& probe : probes) __builtin_prefetch(probe.slot = pairs.slot(probe.hash));
    for (const Probe& probe : probes) {
      ranks_[probe.index] = rank(PairTable::value(*probe.slot, probe.key), probe.place);
    }
  }

  [[gnu::noinline]] void finish(u32* symbols) {
    const PairTable pairs = pairs_;
    answer(pairs, first_probes_);
    for (size_t active = job_count_; (active = choose_merges(active)) > 0;) {
      Probe* probe = probes_.data();
      for (const Job job : std::span(jobs_.data(), active)) {
        Node* const nodes = nodes_by_base_[job.base / kGroup];
        const u32 at = job.lowest & 0xFF;
        const u32 symbol = job.lowest >> 8 & kNone;
        const u32 before = nodes[at].before;
        const u32 gone = nodes[at].after;
        const u32 after = nodes[gone].after;
        nodes[at].symbol = symbol;
        nodes[at].after = after;
        nodes[after].before = at;
        ranks_[job.base + gone] = kNoRank;
        *probe++ = ask(pairs, nodes[before].symbol, symbol, job.base, before);
        *probe++ = ask(pairs, symbol, nodes[after].symbol, job.base, at);
      }
      answer(pairs, 2 * active);
    }
    for (const auto& [run, nodes] : std::span(started_.data(), job_count_)) {
      u32* out = symbols + run->first;
      for (u32 at = 1; nodes[at].after != 0; at = nodes[at].after) *out++ = nodes[at].symbol;
      run->count = out - (symbols + run->first);
    }
    used_ = job_count_ = first_probes_ = 0;
  }

  // Keeps the jobs that have a merge left, and returns how many they are.
  size_t choose_merges(size_t active) {
    size_t kept = 0;
    for (Job job : std::span(jobs_.data(), active)) {
      job.lowest = lowest_rank(&ranks_[job.base], job.width);
      jobs_[kept] = job;
      kept += size_t{job.lowest < kNoRank};
    }
    return kept;
  }

  PairTable pairs_;
  std::array<Buffer<Run*>, kMaxGroups> by_width_;
  u32 used_ = 0;
  u32 job_count_ = 0;
  u32 first_probes_ = 0;
  alignas(64) std::array<u32, kPlaces> ranks_;
  std::array<Node, kPlaces + kMaxJobs> nodes_;
  std::array<Node*, kMaxJobs> nodes_by_base_;
  std::array<Job, kMaxJobs> jobs_;
  std::array<Probe, kPlaces> probes_;
  std::array<std::pair<Run*, Node*>, kMaxJobs> started_;
};

}  // namespace raytok
