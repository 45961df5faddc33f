// Step 4: byte-pair merges, for the pieces that are more than one token.
//
// Reads a queue of piece starts, and `ends`. Writes `slots` and `emitted` for each token.
//
// A symbol stays at the byte where it starts, so nothing is ever moved: a merge rewrites the left
// symbol and strikes out the right one. Each symbol has a bid for merging with the next: the
// merge's rank, then its own position. The lowest bid wins, which is the reference's order.
//
// A thread takes a piece of up to 32 bytes, in three kernels so that the lanes of a warp have
// pieces of like length. A warp takes a longer one.

constexpr u32 STRUCK = NONE - 1;
constexpr int POSITION_BITS = 32 - RANK_BITS;
static_assert(MAX_PIECE_BYTES <= 1 << POSITION_BITS, "a bid must hold any position");

struct Merger {
  const u8* text;
  const u32* byte_ids;
  const u32* point_ids;  // null if the model is byte-level
  PairTable ranks;
  const u32* merged_ids;
  u32* trouble;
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

// One thread's column of a shared array, so that a warp's accesses never share a bank.
struct Column {
  u32* top;
  INLINE u32& operator[](int row) const { return top[row * MERGE_THREADS]; }
};

template <int MAX_BYTES>
INLINE void merge_by_thread(const Merger& merger, const int* queue, int queued, const u32* ends,
                            u32* emitted, u32* slots) {
  __shared__ u32 all_symbols[MAX_BYTES * MERGE_THREADS];
  __shared__ u32 all_bids[MAX_BYTES * MERGE_THREADS];
  const Column symbols = {all_symbols + threadIdx.x}, bids = {all_bids + threadIdx.x};

  for (int i = thread_index(); i < queued; i += thread_count()) {
    const int start = queue[i], length = distance_to_next(ends, start, MAX_BYTES);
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
      if (at > 0) renew_bid(31 - __clz(live & low_bits(at)));
    }

    BitWriter tokens(emitted);
    for (; live; live &= live - 1) {
      slots[start + lowest_bit(live)] = symbols[lowest_bit(live)];
      tokens.set(start + lowest_bit(live));
    }
  }
}

INLINE u32 warp_min(u32 value) {
  for (int step = 16; step > 0; step /= 2)
    value = min(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

INLINE void merge_by_warp(const Merger& merger, const int* queue, int queued, const u32* ends,
                          u32* emitted, u32* slots) {
  __shared__ u32 all_symbols[MERGE_THREADS / 32][MAX_PIECE_BYTES];
  __shared__ u32 all_bids[MERGE_THREADS / 32][MAX_PIECE_BYTES];
  u32 *symbols = all_symbols[threadIdx.x / 32], *bids = all_bids[threadIdx.x / 32];
  const int lane = threadIdx.x & 31;

  for (int i = thread_index() / 32; i < queued; i += thread_count() / 32) {
    const int start = queue[i], length = distance_to_next(ends, start, MAX_PIECE_BYTES);
    // The nearest symbol in a direction; -1 or `length` if there is none.
    const auto neighbour = [&](int at, int direction) {
      do at += direction;
      while (at >= 0 && at < length && symbols[at] == STRUCK);
      return at;
    };
    const auto renew_bid = [&](int at) {
      const int right = symbols[at] == STRUCK ? length : neighbour(at, 1);
      bids[at] = right < length ? merger.bid(symbols[at], symbols[right], at) : NONE;
    };
    for (int at = lane; at < length; at += 32) symbols[at] = merger.first_symbol(start + at);
    __syncwarp();
    for (int at = lane; at < length; at += 32) renew_bid(at);
    __syncwarp();

    for (;;) {
      u32 best = NONE;
      for (int at = lane; at < length; at += 32) best = min(best, bids[at]);
      best = warp_min(best);
      if (best == NONE) break;
      __syncwarp();
      const int at = position_of(best);
      if (lane == 0) {
        const int right = neighbour(at, 1);
        symbols[at] = merger.merged(best);
        symbols[right] = STRUCK;
        bids[right] = NONE;
      }
      __syncwarp();
      // Two lanes, so that the two table probes are in flight together.
      const int stale = lane == 0 ? at : lane == 1 ? neighbour(at, -1) : -1;
      if (stale >= 0) renew_bid(stale);
      __syncwarp();
    }

    for (int at = lane; at < length; at += 32) {
      if (symbols[at] == STRUCK) continue;
      slots[start + at] = symbols[at];
      set_bit(emitted, start + at);
    }
    __syncwarp();
  }
}

#define MERGE_PARAMETERS                                                                       \
  const Job *job, const u32 *byte_ids, const u32 *point_ids, const u64 *ranks, u32 rank_mask,  \
      const u32 *merged_ids, const int *queue, const u32 *ends, u32 *emitted, u32 *slots,      \
      u32 *trouble, Tally *tally
#define MERGE_ARGUMENTS(queue_index)                                                           \
  {job->text(), byte_ids, point_ids, {ranks, rank_mask}, merged_ids, trouble, tally}, queue,   \
      tally->queued[queue_index], ends, emitted, slots

KERNEL(MERGE_THREADS) merge_8(MERGE_PARAMETERS) { merge_by_thread<8>(MERGE_ARGUMENTS(0)); }
KERNEL(MERGE_THREADS) merge_16(MERGE_PARAMETERS) { merge_by_thread<16>(MERGE_ARGUMENTS(1)); }
KERNEL(MERGE_THREADS) merge_32(MERGE_PARAMETERS) { merge_by_thread<32>(MERGE_ARGUMENTS(2)); }
KERNEL(MERGE_THREADS) merge_long(MERGE_PARAMETERS) { merge_by_warp(MERGE_ARGUMENTS(3)); }
