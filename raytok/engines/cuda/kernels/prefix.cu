// Puts a space before segments, for `Prepend`, `Metaspace` and `add_prefix_space`.
//
// This writes a second, longer job and moves every mark into it. That costs these tokenizers a
// pass, and spares every other kernel a byte that is not in the text.

// Writes `gains`, the positions that get a space, and the number of them in each block.
KERNEL(THREADS) choose_prefixes(const Job* job, u32 rule, u32 space, const u32* starts,
                                const u32* ends, const u32* covered, u32* gains, int* counts) {
  if (job->idle()) return;
  const Chunk chunk = own_chunk(job);
  const int word = thread_index();
  u32 chosen = ends[word] & ~covered[word] & low_bits(chunk.stop - chunk.start);
  if (rule & FIRST_ONLY) chosen &= starts[word];
  for (u32 rest = rule & BARE_ONLY ? chosen : 0; rest; rest &= rest - 1) {
    const u32 first = character_at(job->text(), chunk.start + lowest_bit(rest)).point;
    if (first == ' ' || first == space) chosen ^= 1u << lowest_bit(rest);
  }
  gains[word] = chosen;
  const int total = block_sum(__popc(chosen)).total;
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Sets the bits of one word at their new positions. A bit where a space goes lands on the space.
INLINE void move_bits(const BlockRanks& gained, const u32* bits, u32* new_bits) {
  BitWriter writer(new_bits);
  for (u32 rest = bits[thread_index()]; rest; rest &= rest - 1) {
    const int p = thread_index() * CHUNK_BYTES + lowest_bit(rest);
    writer.set(p + gained.before(p));
  }
}

KERNEL(THREADS) insert_prefixes(const Job* job, const u32* gains, const int* counts,
                                const u32* starts, const u32* ends, const u32* covered,
                                const u32* emitted, const u32* trouble, const u32* slots,
                                Job* new_job, u32* new_starts, u32* new_ends, u32* new_covered,
                                u32* new_emitted, u32* new_trouble, u32* new_slots) {
  __shared__ BlockRanks gained;
  if (job->malformed && thread_index() == 0) *new_job = *job;
  if (job->idle()) return;
  const int size = job->size, new_size = size + sum_of_first(counts, size / BLOCK_BYTES + 1);
  gained.fill(job, gains, counts);
  if (thread_index() == 0) {
    *new_job = *job;
    new_job->size = new_size;
  }
  if (thread_index() < TEXT_PADDING_BYTES) new_job->text()[new_size + thread_index()] = 0;

  // Neighbouring threads take neighbouring bytes here, so that loads and stores coalesce.
  const int base = blockIdx.x * BLOCK_BYTES;
#pragma unroll 1
  for (int p = base + threadIdx.x; p < min(base + BLOCK_BYTES, size); p += THREADS) {
    int target = p + gained.before(p);
    if (gained.is_set(p)) new_job->text()[target++] = ' ';
    new_job->text()[target] = job->text()[p];
    if (bit(emitted, p)) new_slots[target] = slots[p];
  }
#pragma unroll 1
  for (int d = gained.documents[0] + threadIdx.x; d < gained.documents[1]; d += THREADS)
    new_job->offsets_for(new_size)[d] = job->offsets()[d] + gained.before(job->offsets()[d]);

  move_bits(gained, starts, new_starts);
  move_bits(gained, ends, new_ends);
  move_bits(gained, covered, new_covered);
  move_bits(gained, emitted, new_emitted);
  move_bits(gained, trouble, new_trouble);
}
