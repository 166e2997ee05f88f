//! The copies between the image and the staging slots.

use crate::PAGE;
use std::{
    arch::x86_64::{
        __m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    },
    time::{Duration, Instant},
};

const LINE: usize = 64;
/// A core has only so many loads in flight for one page, so a copy takes lines from several in turn.
const BLOCK: usize = 4 * PAGE;
/// The copies after which a [`Stager`] chooses again.
const ROUND: u32 = 8;
/// The CPU is the limit if it waits for less than one part in this many.
const SLACK: u32 = 8;

/// Copies with stores that bypass the cache, which spares reading the target first.
///
/// # Panics
/// If the lengths differ.
pub fn copy_uncached(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX.
        unsafe { copy_avx(to, from) }
    } else {
        to.copy_from_slice(from);
    }
}

#[target_feature(enable = "avx")]
fn copy_avx(to: &mut [u8], from: &[u8]) {
    // SAFETY: any bytes are valid vectors, and the reverse.
    let (head, blocks, tail) = unsafe { to.align_to_mut::<[[__m256i; 2]; BLOCK / LINE]>() };
    let (from_head, rest) = from.split_at(head.len());
    let (from_blocks, from_tail) = rest.split_at(size_of_val(blocks));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    for (to, from) in blocks.iter_mut().zip(from_blocks.as_chunks::<BLOCK>().0) {
        for first in 0..PAGE / LINE {
            for line in (0..BLOCK / PAGE).map(|page| page * PAGE / LINE + first) {
                let from = &from.as_chunks::<LINE>().0[line];
                _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(BLOCK).cast());
                for (to, from) in to[line].iter_mut().zip(from.as_chunks::<32>().0) {
                    // SAFETY: both are 32 bytes, `to` is aligned, and the fence orders the stores.
                    unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
                }
            }
        }
    }
    _mm_sfence();
}

/// Fills one lane's slots for the GPU to read.
///
/// The link is fastest on slots that are in the cache, and the CPU is fastest if it bypasses the
/// cache. Which of the two is the limit differs between hosts, and shows in whether the lane waits.
pub struct Stager {
    uncached: bool,
    copies: u32,
    busy: Duration,
    since: Instant,
}

impl Default for Stager {
    fn default() -> Self {
        Self { uncached: false, copies: 0, busy: Duration::ZERO, since: Instant::now() }
    }
}

impl Stager {
    /// Copies `from` to `slot`, which has the same length.
    pub fn copy(&mut self, slot: &mut [u8], from: &[u8]) {
        let start = Instant::now();
        if self.uncached {
            copy_uncached(slot, from)
        } else {
            slot.copy_from_slice(from)
        }
        self.note(start, Instant::now());
    }

    fn note(&mut self, start: Instant, end: Instant) {
        (self.copies, self.busy) = (self.copies + 1, self.busy + (end - start));
        if self.copies == ROUND {
            let waited = (end - self.since).saturating_sub(self.busy);
            *self = Self { uncached: waited < self.busy / SLACK, since: end, ..Self::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let source: Vec<u8> = (0..3 * BLOCK).map(|n| (n % 251 + 1) as u8).collect();
        for start in 0..40 {
            for len in [0, 1, 70, BLOCK - 1, BLOCK, BLOCK + 31, BLOCK + 32, 2 * BLOCK + 99] {
                let (mut actual, mut expected) = (vec![0; 3 * BLOCK], vec![0; 3 * BLOCK]);
                copy_uncached(&mut actual[start..start + len], &source[3..3 + len]);
                expected[start..start + len].copy_from_slice(&source[3..3 + len]);
                assert!(actual == expected, "{len} bytes at {start}");
            }
        }
    }

    #[test]
    fn a_lane_bypasses_the_cache_only_while_it_does_not_wait() {
        let mut stager = Stager::default();
        let mut now = stager.since;
        for (wait, uncached) in [(40, false), (5, true), (12, true), (13, false)] {
            for _ in 0..ROUND {
                now += Duration::from_micros(wait + 100);
                stager.note(now - Duration::from_micros(100), now);
            }
            assert_eq!(stager.uncached, uncached, "waiting {wait}%");
        }
    }
}
