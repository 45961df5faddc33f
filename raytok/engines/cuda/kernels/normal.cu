// Flags the text that NFC or NFKC would change. Nearly all text is left as it is, so the device
// never normalizes: it only has to tell. See NormalForm in compiler/normalization.py for the rule.
//
// Reads `ends`. Writes `trouble`. A thread checks the characters that start in its chunk.

constexpr u8 ORDER_MASK = COMBINING - 1;
constexpr int MAX_MARKS = 32;

INLINE bool is_stable(const StagedText& text, const u32* ends, int p, const u8* properties,
                      const PairTable& unstable_pairs) {
  const u32 point = character_at(text, p).point;
  const u8 own = properties[point], order = own & ORDER_MASK;
  if (own & REPLACED) return false;
  if (own == 0) return true;

  for (int marks = 0; !bit(ends, p); ++marks) {
    const Character before = character_before(text, p);
    const u8 order_before = properties[before.point] & ORDER_MASK;
    if (order_before == 0)
      return !(own & COMBINING) || unstable_pairs.find(before.point, point) == NONE;
    if (order == 0 || order == order_before) return true;  // that mark keeps it from combining
    if (order_before > order || marks == MAX_MARKS) return false;
    if (!(own & COMBINING)) return true;
    p -= before.width;
  }
  return true;
}

KERNEL(THREADS) check_normalized(const Job* job, const u8* properties, const u64* unstable_pairs,
                                 u32 pair_mask, const u32* ends, u32* trouble, Tally* tally) {
  if (job->idle()) return;
  const StagedText text = stage_text(job);
  const Chunk chunk = own_chunk(job);
  for (int p = chunk.start; p < chunk.stop; ++p)
    if (text[p] >= 0xC0 && !is_stable(text, ends, p, properties, {unstable_pairs, pair_mask}))
      give_up(trouble, tally, p, NOT_NORMALIZED);
}
