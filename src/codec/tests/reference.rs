//! What the CPU reference promises. `tests/e2e/test_kernels.py` holds the GPU to the same.

use gpuckpt_codec::{
    Coding, KEY_OVERHANG, MIN_TILE, PAGE,
    reference::{FORMATS, Format, decode, digest, encode, survey},
};
use proptest::{
    prelude::*,
    test_runner::{RngAlgorithm, RngSeed, TestRng},
};

fn rng(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::XorShift, &(u128::from(seed) << 1 | 1).to_le_bytes())
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng(seed).fill_bytes(&mut bytes);
    bytes
}

fn key(seed: u64) -> Vec<u8> {
    noise(!seed, MIN_TILE + KEY_OVERHANG)
}

/// Values whose exponents are 5 to 11, but for `wild` in 100, which are any bits at all.
fn floats(Format { width, exponent_bits }: Format, wild: u32, seed: u64) -> Vec<u8> {
    let (mut rng, shift) = (rng(seed), width - 1 - exponent_bits);
    let value = |_| {
        let mut value = rng.next_u32();
        if rng.next_u32() % 100 >= wild {
            value =
                value & !(((1 << exponent_bits) - 1) << shift) | (5 + rng.next_u32() % 7) << shift;
        }
        value.to_le_bytes().into_iter().take(width as usize / 8)
    };
    (0..MIN_TILE * 8 / width as usize).flat_map(value).collect()
}

fn round_trip(tile: &[u8], coding: Coding) -> Vec<u8> {
    let mut memory = encode(tile, coding).unwrap();
    memory.resize(tile.len(), 0xdb);
    decode(&mut memory, coding);
    memory
}

#[test]
fn each_format_is_recognised_and_shrinks_to_its_fields() {
    for (id, (format, pages)) in (0..).zip(FORMATS.into_iter().zip([12, 14, 15, 15, 13])) {
        let coding = survey(&floats(format, 0, 1), &key(1)).coding;
        assert_eq!(coding, Coding { pages, format: id, base: 5 });
    }
    assert!(survey(&noise(1, MIN_TILE), &key(1)).coding.bytes() > MIN_TILE);
}

#[test]
fn every_16_bit_pattern_survives_among_ordinary_values() {
    let patterns: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for format in [FORMATS[0], FORMATS[2]] {
        for patterns in patterns.chunks(MIN_TILE / 16) {
            let mut tile = floats(format, 0, 2);
            for (place, pattern) in tile.chunks_mut(16 * 64).zip(patterns.chunks(64)) {
                place[..64].copy_from_slice(pattern);
            }
            assert!(round_trip(&tile, survey(&tile, &key(2)).coding) == tile);
        }
    }
}

#[test]
fn a_tile_that_has_changed_since_its_survey_is_not_coded() {
    let coding = survey(&floats(FORMATS[0], 0, 3), &key(3)).coding;
    assert_eq!(encode(&noise(3, MIN_TILE), coding), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_tile_comes_back(format in 0..5usize, wild in 0..6u32, junk in 0..PAGE, seed: u64) {
        let mut tile = floats(FORMATS[format], wild, seed);
        tile[..junk].copy_from_slice(&noise(seed, junk));
        let coding = survey(&tile, &key(seed)).coding;
        prop_assume!(coding.bytes() <= MIN_TILE);
        prop_assert!(round_trip(&tile, coding) == tile);
    }

    #[test]
    fn damaged_code_is_decoded_without_a_panic(format in 0..5u8, pages in 1..=16u16, seed: u64) {
        let mut tile = noise(seed, MIN_TILE);
        decode(&mut tile, Coding { pages, format, base: seed as u8 });
        prop_assert!(tile != noise(seed, MIN_TILE));
    }

    #[test]
    fn one_flipped_bit_is_a_change(bit in 0..MIN_TILE * 8, fill: Option<u8>, seed: u64) {
        let mut tile = fill.map_or_else(|| noise(seed, MIN_TILE), |byte| vec![byte; MIN_TILE]);
        let before = survey(&tile, &key(seed));
        tile[bit / 8] ^= 1 << (bit % 8);
        let after = survey(&tile, &key(seed));
        prop_assert_eq!(before.fill(), fill.map(|byte| u32::from_le_bytes([byte; 4])));
        prop_assert_eq!(after.fill(), None);
        prop_assert!(before.digest.iter().zip(after.digest).all(|(&before, after)| before != after));
    }

    #[test]
    fn two_swapped_words_are_a_change(
        first in 0..MIN_TILE / 4,
        distance in prop_oneof![1..4usize, 1..MIN_TILE / 4],
        seed: u64,
    ) {
        let mut tile = noise(seed, MIN_TILE);
        let before = digest(&tile, &key(seed));
        tile.as_chunks_mut::<4>().0.swap(first, (first + distance) % (MIN_TILE / 4));
        prop_assert_ne!(digest(&tile, &key(seed)), before);
    }
}
