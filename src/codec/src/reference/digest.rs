//! NH, the universal hash of UMAC (Black, Halevi, Krawczyk, Krovetz and Rogaway, 1999), with 32-bit
//! words and four Toeplitz passes. Under a random key, two different tiles get the same digest with
//! a probability of at most 2^-128.

use crate::Digest;

/// The key must be [`KEY_OVERHANG`](crate::KEY_OVERHANG) longer than the tile.
pub fn digest(tile: &[u8], key: &[u8]) -> Digest {
    let product = |words: &[u8; 8], keys: &[u8; 8]| {
        let [words, keys] = [words, keys].map(|pair| u64::from_le_bytes(*pair));
        let sum = |shift: u32| ((words >> shift) as u32).wrapping_add((keys >> shift) as u32);
        u64::from(sum(0)) * u64::from(sum(32))
    };
    let (pairs, keys) = (tile.as_chunks().0, key.as_chunks().0);
    std::array::from_fn(|pass| {
        let pairs = pairs.iter().zip(&keys[pass..][..pairs.len()]);
        pairs.fold(0, |sum: u64, (words, keys)| sum.wrapping_add(product(words, keys)))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_nh_with_the_key_shifted_by_two_words_a_pass() {
        let tile = [1u32, 2, u32::MAX, u32::MAX - 50];
        let key: Vec<u32> = (1..=12).map(|n| 10 * n).collect();
        let digest = super::digest(bytemuck::cast_slice(&tile), bytemuck::cast_slice(&key));
        assert_eq!(
            digest,
            [11 * 22 + 29 * 4_294_967_285, 31 * 42 + 49 * 9, 51 * 62 + 69 * 29, 71 * 82 + 89 * 49]
        );
    }
}
