// Step 3: look each whole piece up. Most are one token; the rest are queued for merging.
//
// Reads `ends` and `covered`. Writes `emitted` at the start of every piece, `slots` for those it
// finds, and the starts of the others to one of four queues, by length.
//
// The block first lists its pieces, then takes a piece a thread, so that lanes are equally busy
// and neighbouring lanes read and write neighbouring memory.

INLINE int queue_for(int length) { return (length > 8) + (length > 16) + (length > 32); }

KERNEL(THREADS) look_up_pieces(const Job* job, const uint4* entries, u32 entry_mask,
                               const u32* long_keys, const u32* ends, const u32* covered,
                               u32* emitted, u32* slots, int* queue_8, int* queue_16,
                               int* queue_32, int* queue_long, u32* trouble, Tally* tally) {
  __shared__ u16 piece_starts[BLOCK_BYTES];
  __shared__ u32 missed[QUEUES][THREADS];
  __shared__ u32 block_queued[QUEUES];
  if (job->idle()) return;
  const Chunk chunk = own_chunk(job);
  const int word = thread_index(), base = blockIdx.x * BLOCK_BYTES;

  const u32 own_starts = ends[word] & ~covered[word] & low_bits(chunk.stop - chunk.start);
  emitted[word] |= own_starts;
  Sum pieces = block_sum(__popc(own_starts));
  for (u32 rest = own_starts; rest; rest &= rest - 1)
    piece_starts[pieces.before++] = chunk.start - base + lowest_bit(rest);
  for (int queue = 0; queue < QUEUES; ++queue) missed[queue][threadIdx.x] = 0;
  if (threadIdx.x < QUEUES) block_queued[threadIdx.x] = 0;
  __syncthreads();

  const PieceTable table = {entries, entry_mask, long_keys};
  for (int i = threadIdx.x; i < pieces.total; i += THREADS) {
    COUNT_WORK(pieces);
    const int start = base + piece_starts[i];
    const int length = distance_to_next(ends, start, MAX_PIECE_BYTES);
    const bool fits = length <= MAX_PIECE_BYTES;
    const u32 id = slots[start] = fits ? table.find({job->text(), start, length}) : NONE;
    if (id != NONE) continue;
    if (fits && length > 1) set_bit(missed[queue_for(length)], start - base);
    else give_up(trouble, tally, start, fits ? NO_TOKEN : LONG_PIECE);
  }
  __syncthreads();

  // Reserve room inside the block first, so that it needs one global atomic for each queue.
  u32 places[QUEUES];
#pragma unroll
  for (int queue = 0; queue < QUEUES; ++queue) {
    const u32 count = __popc(missed[queue][threadIdx.x]);
    places[queue] = count ? atomicAdd(&block_queued[queue], count) : 0;
  }
  __syncthreads();
  if (threadIdx.x < QUEUES)
    block_queued[threadIdx.x] = atomicAdd(&tally->queued[threadIdx.x], block_queued[threadIdx.x]);
  __syncthreads();

  int* const queues[QUEUES] = {queue_8, queue_16, queue_32, queue_long};
#pragma unroll
  for (int queue = 0; queue < QUEUES; ++queue) {
    int* next = queues[queue] + block_queued[queue] + places[queue];
    for (u32 rest = missed[queue][threadIdx.x]; rest; rest &= rest - 1)
      *next++ = chunk.start + lowest_bit(rest);
  }
}
