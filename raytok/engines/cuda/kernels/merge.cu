// Step 4: byte-pair merges, for the pieces that are more than one token.
//
// Reads the queues of piece starts, and `ends`. Writes `slots` and `emitted` for each token.
//
// A symbol stays at the byte where it starts, so nothing is ever moved: a merge rewrites the left
// symbol and strikes out the right one. Each symbol has a bid for merging with the next: the
// merge's rank, then its own position. The lowest bid wins, which is the reference's order.
//
// A warp takes one piece of over 32 bytes, or 32 shorter pieces of like length, one in each lane.
// Each merge waits for the one before it, so a small job lasts as long as its longest piece. That is
// why one kernel serves all the queues, and starts with the longest pieces.

constexpr u32 STRUCK = NONE - 1;
constexpr int POSITION_BITS = 32 - RANK_BITS;
static_assert(MAX_PIECE_BYTES <= 1 << POSITION_BITS, "a bid must hold any position");

struct Merger {
  const u8* text;
  const u32* byte_ids;
  const u32* point_ids;  // null if the model is byte-level
  PairTable ranks;
  const u32* merged_ids;
  u32 *emitted, *slots, *trouble;
  Tally* tally;

  // The symbol that starts at byte p before any merge, or STRUCK inside a character.
  INLINE u32 first_symbol(int p) const {
    if (point_ids) {
      const int start = character_start(text, p);
      const u32 id = point_ids[character_at(text, start).point];
      if (id != NONE) return start == p ? id : STRUCK;
    }
    const u32 id = byte_ids[text[p]];
    if (id != NONE) return id;
    give_up(trouble, tally, p, NO_TOKEN);
    return 0;
  }
  INLINE u32 bid(u32 left, u32 right, int position) const {
    const u32 rank = ranks.find(left, right);
    return rank == NONE ? NONE : rank << POSITION_BITS | position;
  }
  INLINE u32 merged(u32 bid) const {
    COUNT_WORK(merge_steps);
    return merged_ids[bid >> POSITION_BITS];
  }
};

INLINE int position_of(u32 bid) { return bid & ((1 << POSITION_BITS) - 1); }

// A warp's shared memory.
struct Scratch {
  u32 symbols[MAX_PIECE_BYTES];
  u32 bids[MAX_PIECE_BYTES];
  u32 live[MAX_PIECE_BYTES / 32 + 1];  // where a long piece's symbols start, and where it ends
};

// One lane's column of a shared array, so that a warp's accesses never share a bank.
struct Column {
  u32* top;
  INLINE u32& operator[](int row) const { return top[row * 32]; }
};

static_assert(32 * 32 <= MAX_PIECE_BYTES, "each lane needs a column of 32 rows");

INLINE void merge_by_thread(const Merger& merger, Scratch& scratch, int start, int length) {
  const Column symbols = {scratch.symbols + lane_index()}, bids = {scratch.bids + lane_index()};
  u32 live = 0;
  const auto renew_bid = [&](int at) {
    const u32 later = live & ~low_bits(at + 1);
    bids[at] = later ? merger.bid(symbols[at], symbols[lowest_bit(later)], at) : NONE;
  };
  for (int at = length - 1; at >= 0; --at) {
    symbols[at] = merger.first_symbol(start + at);
    bids[at] = NONE;
    if (symbols[at] == STRUCK) continue;
    live |= 1u << at;
    renew_bid(at);
  }

  for (;;) {
    u32 best = NONE;
    for (int at = 0; at < length; ++at) best = min(best, bids[at]);
    if (best == NONE) break;
    const int at = position_of(best), right = lowest_bit(live & ~low_bits(at + 1));
    symbols[at] = merger.merged(best);
    live ^= 1u << right;
    bids[right] = NONE;
    renew_bid(at);
    if (at > 0) renew_bid(highest_bit(live & low_bits(at)));
  }

  BitWriter tokens(merger.emitted);
  for (; live; live &= live - 1) {
    merger.slots[start + lowest_bit(live)] = symbols[lowest_bit(live)];
    tokens.set(start + lowest_bit(live));
  }
}

INLINE u32 warp_min(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(ALL_LANES, value);
#else
  for (int step = 16; step > 0; step /= 2)
    value = min(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
#endif
}

INLINE void merge_by_warp(const Merger& merger, Scratch& scratch, int start, int length) {
  u32 *symbols = scratch.symbols, *bids = scratch.bids, *live = scratch.live;
  const int lane = lane_index();
  const auto renew_bid = [&](int at) {
    const int right = at + distance_to_next(live, at, MAX_PIECE_BYTES);
    bids[at] = right < length ? merger.bid(symbols[at], symbols[right], at) : NONE;
  };
  for (int word = lane; word <= length / 32; word += 32) live[word] = 0;
  __syncwarp();
  if (lane == 0) set_bit(live, length);
  for (int at = lane; at < length; at += 32) {
    symbols[at] = merger.first_symbol(start + at);
    bids[at] = NONE;
    if (symbols[at] != STRUCK) set_bit(live, at);
  }
  __syncwarp();
  for (int at = lane; at < length; at += 32)
    if (bit(live, at)) renew_bid(at);
  __syncwarp();

  for (;;) {
    u32 best = NONE;
    for (int at = lane; at < length; at += 32) best = min(best, bids[at]);
    best = warp_min(best);
    if (best == NONE) break;
    __syncwarp();
    const int at = position_of(best);
    if (lane == 0) {
      symbols[at] = merger.merged(best);
      const int right = at + distance_to_next(live, at, MAX_PIECE_BYTES);
      live[right / 32] ^= 1u << right % 32;
      bids[right] = NONE;
    }
    __syncwarp();
    // Two lanes, so that the two table probes are in flight together.
    const int stale = lane == 0 ? at : lane == 1 && at > 0 ? previous_bit(live, at) : -1;
    if (stale >= 0) renew_bid(stale);
    __syncwarp();
  }

  for (int at = lane; at < length; at += 32) {
    if (!bit(live, at)) continue;
    merger.slots[start + at] = symbols[at];
    set_bit(merger.emitted, start + at);
  }
}

KERNEL(MERGE_THREADS) merge_pieces(const Job* job, const u32* byte_ids, const u32* point_ids,
                                   const u64* ranks, u32 rank_mask, const u32* merged_ids,
                                   const int* queue_8, const int* queue_16, const int* queue_32,
                                   const int* queue_long, const u32* ends, u32* emitted, u32* slots,
                                   u32* trouble, Tally* tally) {
  __shared__ Scratch scratches[MERGE_THREADS / 32];
  Scratch& scratch = scratches[threadIdx.x / 32];
  const Merger merger = {job->text(), byte_ids, point_ids, {ranks, rank_mask}, merged_ids,
                         emitted,     slots,    trouble,   tally};
  const auto length_at = [&](int start) { return distance_to_next(ends, start, MAX_PIECE_BYTES); };

  // The warps take turns, and each queue starts with the warp after the one that ended the last.
  const int warps = thread_count() / 32;
  int turn = thread_index() / 32;
  const int long_pieces = tally->queued[QUEUES - 1];
  for (; turn < long_pieces; turn += warps) {
    merge_by_warp(merger, scratch, queue_long[turn], length_at(queue_long[turn]));
    __syncwarp();
  }
  turn -= long_pieces;

#pragma unroll 1
  for (int queue = QUEUES - 2; queue >= 0; --queue) {
    const int* starts = queue == 2 ? queue_32 : queue == 1 ? queue_16 : queue_8;
    const int pieces = tally->queued[queue], turns = (pieces + 31) / 32;
    for (; turn < turns; turn += warps) {
      const int i = turn * 32 + lane_index();
      if (i < pieces) merge_by_thread(merger, scratch, starts[i], length_at(starts[i]));
      __syncwarp();
    }
    turn -= turns;
  }
}
