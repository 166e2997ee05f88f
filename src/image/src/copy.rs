//! The copy from a staging slot into the image.

use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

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
    // SAFETY: any bytes are a valid vector, and the reverse.
    let (head, vectors, tail) = unsafe { to.align_to_mut::<__m256i>() };
    let (from_head, rest) = from.split_at(head.len());
    let (from_vectors, from_tail) = rest.split_at(size_of_val(vectors));
    head.copy_from_slice(from_head);
    tail.copy_from_slice(from_tail);
    for (to, from) in vectors.iter_mut().zip(from_vectors.as_chunks::<32>().0) {
        // SAFETY: both are 32 bytes, `to` is aligned, and the fence below orders the stores.
        unsafe { _mm256_stream_si256(to, _mm256_loadu_si256(from.as_ptr().cast())) };
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_copies_exactly_its_bytes() {
        let source: Vec<u8> = (1..=200).collect();
        for start in 0..40 {
            for len in 0..130 {
                let (mut actual, mut expected) = ([0; 200], [0; 200]);
                super::copy_uncached(&mut actual[start..start + len], &source[3..3 + len]);
                expected[start..start + len].copy_from_slice(&source[3..3 + len]);
                assert_eq!(actual, expected);
            }
        }
    }
}
