// Reading the text. Every kernel after mark_documents may take it to be valid UTF-8.

// A block's text, staged in shared memory by 16-byte loads. Threads walk it CHUNK_BYTES apart, so
// a spare word follows each chunk and their reads fall in different banks. A thread that walks
// out of the block reads global memory.
struct StagedText {
  const u8* global;
  const u8* staged;
  int base;

  INLINE u8 operator[](int p) const {
    const u32 local = p - base;
    return local < BLOCK_BYTES ? staged[local + local / CHUNK_BYTES * 4] : global[p];
  }
};

// Every thread must call this. It also publishes what the caller has put in shared memory.
INLINE StagedText stage_text(const Job* job) {
  __shared__ u32 words[THREADS * (CHUNK_BYTES / 4 + 1)];
  const int base = blockIdx.x * BLOCK_BYTES, size = min(job->size - base, BLOCK_BYTES);
  const uint4* source = (const uint4*)(job->text() + base);
  for (int i = threadIdx.x; i * 16 < size; i += THREADS) {
    const uint4 loaded = source[i];
    u32* target = words + i * 4 + i / (CHUNK_BYTES / 16);
    target[0] = loaded.x, target[1] = loaded.y, target[2] = loaded.z, target[3] = loaded.w;
  }
  __syncthreads();
  return {job->text(), (const u8*)words, base};
}

struct Character {
  u32 point;
  int width;
};

INLINE bool is_continuation(u8 byte) { return (byte & 0xC0) == 0x80; }
INLINE int width_of(u8 lead) { return lead < 0x80 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4; }

template <class Text>
INLINE Character character_at(const Text& text, int p) {
  const u8 lead = text[p];
  if (lead < 0x80) return {lead, 1};
  Character found = {0, width_of(lead)};
  found.point = lead & (0x7F >> found.width);
  for (int i = 1; i < found.width; ++i) found.point = found.point << 6 | (text[p + i] & 0x3F);
  return found;
}

// Where the character that holds byte p starts.
template <class Text>
INLINE int character_start(const Text& text, int p) {
  while (is_continuation(text[p])) --p;
  return p;
}

template <class Text>
INLINE Character character_before(const Text& text, int p) {
  return character_at(text, character_start(text, p - 1));
}

// This thread's bytes. `stop` is not above `start` if the text ends before them.
struct Chunk {
  int start, stop;
};

INLINE Chunk own_chunk(const Job* job) {
  const int start = thread_index() * CHUNK_BYTES;
  return {start, min(start + CHUNK_BYTES, job->size)};
}
