//! The lossless code for floating-point tiles.
//!
//! Signs and mantissas are close to random, but nearly all exponents of a tensor lie within seven of
//! each other. So a value becomes a *field*: the same number with a 3-bit exponent, counted from the
//! tile's base. The eighth step is an escape, whose exponent follows as a byte. No value is read as
//! a number, so every bit pattern survives.
//!
//! ```text
//! tile's code:  | group's code | group's code | ... | zeros | u32 end of each group's code |
//! group's code: | fields | escapes | zeros up to a multiple of 4 |    or, if no longer,  | values |
//! ```
//!
//! A group is 1024 values, dealt to 32 lanes in pieces of 16 bytes. Each lane packs its 32 fields or
//! values into words, lowest bit first, and the lanes' words are interleaved. Escapes go by lane.

use super::words;
use crate::{Coding, PAGE};

/// The step that stands for an exponent outside the window.
pub(super) const ESCAPE: u32 = 7;
const LANES: usize = 32;
const GROUP: usize = 1024;

/// A type of floating-point number.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// Its bits.
    pub width: u32,
    /// Those of its exponent.
    pub exponent_bits: u32,
}

/// bf16, fp32, fp16, and fp8 as E4M3 and E5M2.
pub const FORMATS: [Format; 5] = [
    Format { width: 16, exponent_bits: 8 },
    Format { width: 32, exponent_bits: 8 },
    Format { width: 16, exponent_bits: 5 },
    Format { width: 8, exponent_bits: 4 },
    Format { width: 8, exponent_bits: 5 },
];

impl Format {
    fn mantissa_bits(self) -> u32 {
        self.width - 1 - self.exponent_bits
    }

    pub(super) fn field_bits(self) -> u32 {
        4 + self.mantissa_bits()
    }

    fn group_bytes(self) -> usize {
        GROUP * self.width as usize / 8
    }

    fn field_bytes(self) -> usize {
        GROUP * self.field_bits() as usize / 8
    }

    fn exponent(self, value: u32) -> u32 {
        self.split(value, self.exponent_bits).1
    }

    /// The sign, the exponent of so many bits, and the mantissa.
    fn split(self, number: u32, bits: u32) -> (u32, u32, u32) {
        let shift = self.mantissa_bits();
        (number >> (shift + bits) & 1, number >> shift & mask(bits), number & mask(shift))
    }

    fn join(self, (sign, exponent, mantissa): (u32, u32, u32), bits: u32) -> u32 {
        (sign << bits | exponent) << self.mantissa_bits() | mantissa
    }

    /// Calls `visit` with the exponent of each value.
    pub(super) fn each_exponent(self, bytes: &[u8], mut visit: impl FnMut(u32)) {
        let visit = |value: u32| visit(self.exponent(value));
        match self.width {
            8 => bytes.iter().map(|&byte| byte.into()).for_each(visit),
            16 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&half| u16::from_le_bytes(half).into())
                .for_each(visit),
            _ => words(bytes).for_each(visit),
        }
    }

    /// The pages that a tile's code takes.
    pub(super) fn pages(self, tile: &[u8], base: u32) -> u16 {
        let bytes = |group: &[u8]| {
            let mut escapes = 0;
            self.each_exponent(group, |exponent| {
                escapes += usize::from(exponent.wrapping_sub(base) >= ESCAPE);
            });
            (self.field_bytes() + escapes.next_multiple_of(4)).min(group.len()) + size_of::<u32>()
        };
        tile.chunks(self.group_bytes()).map(bytes).sum::<usize>().div_ceil(PAGE) as u16
    }

    /// Where each of a group's values starts, lane by lane.
    fn places(self) -> impl Iterator<Item = usize> {
        let size = self.width as usize / 8;
        (0..GROUP).map(move |index| {
            let (lane, byte) = (index / 32, index % 32 * size);
            (byte / 16 * LANES + lane) * 16 + byte % 16
        })
    }
}

fn mask(bits: u32) -> u32 {
    u32::MAX >> (32 - bits)
}

/// Interleaves the words into which each lane packs its 32 numbers.
fn pack(numbers: &[u32], bits: u32) -> Vec<u8> {
    let mut words = vec![0u32; LANES * bits as usize];
    for (index, &number) in numbers.iter().enumerate() {
        let bit = index % 32 * bits as usize;
        let (word, wide) = (bit / 32 * LANES + index / 32, u64::from(number) << (bit % 32));
        words[word] |= wide as u32;
        if wide >> 32 != 0 {
            words[word + LANES] |= (wide >> 32) as u32;
        }
    }
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

fn unpack(bytes: &[u8], bits: u32) -> impl Iterator<Item = u32> {
    let words: Vec<u64> = words(&bytes[..GROUP * bits as usize / 8]).map(u64::from).collect();
    (0..GROUP).map(move |index| {
        let bit = index % 32 * bits as usize;
        let word = bit / 32 * LANES + index / 32;
        let wide = words[word] | words.get(word + LANES).map_or(0, |next| next << 32);
        (wide >> (bit % 32)) as u32 & mask(bits)
    })
}

/// The tile's code, or `None` if that does not take the coding's pages.
pub fn encode(tile: &[u8], coding: Coding) -> Option<Vec<u8>> {
    let format = FORMATS[usize::from(coding.format)];
    let (mut code, mut ends) = (Vec::new(), Vec::new());
    for group in tile.chunks(format.group_bytes()) {
        let value = |at: usize| {
            let bytes = group[at..][..format.width as usize / 8].iter().rev();
            bytes.fold(0, |value, &byte| value << 8 | u32::from(byte))
        };
        let (values, mut escapes) = (Vec::from_iter(format.places().map(value)), Vec::new());
        let field = |&value: &u32| {
            let (sign, exponent, mantissa) = format.split(value, format.exponent_bits);
            let step = exponent.wrapping_sub(coding.base.into()).min(ESCAPE);
            escapes.extend((step == ESCAPE).then_some(exponent as u8));
            format.join((sign, step, mantissa), 3)
        };
        let mut coded = pack(&Vec::from_iter(values.iter().map(field)), format.field_bits());
        coded.extend(escapes);
        coded.resize(coded.len().next_multiple_of(4), 0);
        code.extend(if coded.len() < group.len() { coded } else { pack(&values, format.width) });
        ends.extend((code.len() as u32).to_le_bytes());
    }
    ((code.len() + ends.len()).next_multiple_of(PAGE) == coding.bytes()).then(|| {
        code.resize(coding.bytes() - ends.len(), 0);
        [code, ends].concat()
    })
}

/// Turns the code at the start of `tile` into the tile. Damaged code gives wrong bytes.
pub fn decode(tile: &mut [u8], coding: Coding) {
    let format = FORMATS[usize::from(coding.format)];
    let (size, code) = (format.group_bytes(), tile.to_vec());
    let ends = words(&code[coding.bytes() - tile.len() / size * 4..coding.bytes()]);
    let mut start = 0;
    for (index, (group, end)) in tile.chunks_mut(size).zip(ends).enumerate() {
        let (end, coded) = ((end as usize).min((index + 1) * size), &code[start..][..size]);
        let mut escapes = coded[format.field_bytes()..].iter();
        let value = |field| {
            let (sign, step, mantissa) = format.split(field, 3);
            let exponent = match step {
                ESCAPE => escapes.next().copied().unwrap_or_default().into(),
                _ => u32::from(coding.base) + step,
            };
            format.join((sign, exponent, mantissa), format.exponent_bits)
        };
        let values: Vec<u32> = match end == start + size {
            true => unpack(coded, format.width).collect(),
            false => unpack(coded, format.field_bits()).map(value).collect(),
        };
        for (at, value) in format.places().zip(values) {
            let len = format.width as usize / 8;
            group[at..][..len].copy_from_slice(&value.to_le_bytes()[..len]);
        }
        start = end;
    }
}
