// Step 5: gather the tokens from their slots into one array, with each document's frame.
//
// Reads `emitted` and `slots`. Writes the result. A token's place is the number of tokens before
// it, plus one frame for each document before its own, plus the ids that go before a document.

struct alignas(16) Result {
  int id_count, size, malformed, unused;
  u32 troubles[REASONS];

  INLINE int* offsets() const { return (int*)(this + 1); }
  INLINE int* ids(int documents) const { return offsets() + round_up_16(4 * (documents + 1)) / 4; }
};

KERNEL(THREADS) count_tokens(const Job* job, const u32* emitted, int* counts) {
  if (job->idle()) return;
  const int total = block_sum(__popc(emitted[thread_index()])).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

KERNEL(THREADS) scatter_tokens(const Job* job, const u32* emitted, const int* counts,
                               const u32* slots, const Tally* tally, Result* result) {
  __shared__ BlockRanks tokens;
  if (job->malformed && thread_index() == 0) *result = {0, 0, 1, 0, {}};
  if (job->idle()) return;
  tokens.fill(job, emitted, counts);
  const int* starts = job->offsets();
  const int documents = job->documents, before = job->before, after = job->after;
  const int first = tokens.documents[0], last = tokens.documents[1], frame = before + after;
  int* ids = result->ids(documents);

  // Neighbouring threads take neighbouring bytes here, so that loads and stores coalesce.
  const int base = blockIdx.x * BLOCK_BYTES;
  for (int p = base + threadIdx.x; p < base + BLOCK_BYTES; p += THREADS) {
    if (!tokens.is_set(p)) continue;
    const int document = frame ? first_above(starts, first, last, p) - 1 : 0;
    ids[tokens.before(p) + document * frame + before] = slots[p] & ID_MASK;
  }

  // Where one document starts, the one before it ends.
  for (int document = first + threadIdx.x; document < last; document += THREADS) {
    const int offset = tokens.before(starts[document]) + document * frame;
    result->offsets()[document] = offset;
    for (int i = 0; document > 0 && i < after; ++i)
      ids[offset - after + i] = job->frame[before + i];
    for (int i = 0; document < documents && i < before; ++i) ids[offset + i] = job->frame[i];
    if (document < documents) continue;
    result->id_count = offset;
    result->size = job->size;
    result->malformed = result->unused = 0;
    for (int reason = 0; reason < REASONS; ++reason)
      result->troubles[reason] = tally->troubles[reason];
  }
}

// Copies the result to pinned host memory. A copy node would have its size fixed at capture, and
// a copy after the graph would cost the host a second wait.
KERNEL(THREADS) deliver(const Job* job, const Result* result, int* host) {
  const int* source = (const int*)result;
  const int* stop = result->ids(job->documents) + (job->deliver_ids ? result->id_count : 0);
  const int words = (result->malformed ? result->offsets() : stop) - source;
  for (int i = thread_index(); i < words / 4; i += thread_count())
    ((uint4*)host)[i] = ((const uint4*)source)[i];
  const int tail = words / 4 * 4 + thread_index();
  if (tail < words) host[tail] = source[tail];
}
