//! One pass over a tile: its digest, whether one word fills it, and its best coding.

use super::{FORMATS, code::ESCAPE, digest, words};
use crate::{Coding, Finding};

/// The pieces of 16 bytes from which the format and the base are chosen.
const SAMPLES: usize = 512;
/// Moves each piece along its stretch, so that they do not all come from one column of a matrix.
const SKEW: usize = 157;

/// What the GPU's survey finds in `tile`.
pub fn survey(tile: &[u8], key: &[u8]) -> Finding {
    let (format, base) = choose(tile);
    let first_word = words(tile).next().unwrap_or_default();
    Finding {
        digest: digest(tile, key),
        first_word,
        coding: Coding { pages: FORMATS[format as usize].pages(tile, base.into()), format, base },
        differences: words(tile).fold(0, |bits, word| bits | word ^ first_word),
        unused: 0,
    }
}

/// The format and the base that code the sample in the fewest bits; of equals, the first.
fn choose(tile: &[u8]) -> (u8, u8) {
    let (pieces, stretch) = (tile.as_chunks::<16>().0, tile.len() / 16 / SAMPLES);
    let sample =
        Vec::from_iter((0..SAMPLES).flat_map(|n| pieces[n * stretch + n * SKEW % stretch]));
    let mut best = (u32::MAX, 0, 0);
    for (id, format) in (0..).zip(FORMATS) {
        let mut counts = vec![0; 1 << format.exponent_bits];
        format.each_exponent(&sample, |exponent| counts[exponent as usize] += 1);
        let values: u32 = counts.iter().sum();
        for (window, base) in counts.windows(ESCAPE as usize).zip(0..=u8::MAX) {
            let escapes = values - window.iter().sum::<u32>();
            best = best.min((values * format.field_bits() + 8 * escapes, id, base));
        }
    }
    (best.1, best.2)
}
