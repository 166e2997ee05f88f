//! Turns one device's ranges into transfers of equal size.
//!
//! The image is the ranges end to end, in address order. Chunk `n` is its `n`th `chunk_size`
//! bytes, so a large range is split over many chunks and small ranges share one. Neighbours
//! become a single copy.

use gpuckpt_cuda::Span;

pub(crate) struct Plan {
    chunks: Vec<Vec<Span>>,
    bytes: usize,
}

impl Plan {
    /// `ranges` must be in address order and must not overlap.
    pub fn new(ranges: impl IntoIterator<Item = Span>, chunk_size: usize) -> Self {
        let mut chunks: Vec<Vec<Span>> = Vec::new();
        let mut bytes = 0;
        for mut rest in ranges {
            while rest.len > 0 {
                if bytes % chunk_size == 0 {
                    chunks.push(Vec::new());
                }
                let len = rest.len.min(chunk_size - bytes % chunk_size);
                let chunk = &mut chunks[bytes / chunk_size];
                match chunk.last_mut() {
                    Some(last) if last.end() == rest.address => last.len += len,
                    _ => chunk.push(Span { len, ..rest }),
                }
                rest = Span { address: rest.address + len as u64, len: rest.len - len };
                bytes += len;
            }
        }
        Self { chunks, bytes }
    }

    /// Each chunk's device ranges, in the order in which the image holds them.
    pub fn chunks(&self) -> &[Vec<Span>] {
        &self.chunks
    }

    /// The size of the image.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    fn span(address: u64, len: usize) -> Span {
        Span { address, len }
    }

    /// Ordered ranges, half of which touch the one before.
    fn ranges() -> impl Strategy<Value = Vec<Span>> {
        vec((prop_oneof![Just(0), 1..50u64], 0..200usize), 0..30).prop_map(|pieces| {
            let place = |end: &mut u64, (gap, len)| {
                let range = span(*end + gap, len);
                *end = range.end();
                Some(range)
            };
            pieces.into_iter().scan(1 << 40, place).collect()
        })
    }

    fn addresses<'a>(spans: impl IntoIterator<Item = &'a Span>) -> Vec<u64> {
        spans.into_iter().flat_map(|span| span.address..span.end()).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_tracked_byte_is_covered_exactly_once(ranges in ranges(), size in 1..300usize) {
            let plan = Plan::new(ranges.clone(), size);
            prop_assert_eq!(addresses(plan.chunks().iter().flatten()), addresses(&ranges));
            prop_assert_eq!(plan.bytes(), addresses(&ranges).len());
        }

        #[test]
        fn chunks_line_up_with_the_image(ranges in ranges(), size in 1..300usize) {
            let plan = Plan::new(ranges, size);
            let lens = plan.chunks().iter().map(|chunk| addresses(chunk).len());
            prop_assert!(lens.eq(vec![0; plan.bytes()].chunks(size).map(<[u8]>::len)));
        }

        #[test]
        fn no_chunk_copies_neighbours_apart(ranges in ranges(), size in 1..300usize) {
            for chunk in Plan::new(ranges, size).chunks() {
                prop_assert!(chunk.windows(2).all(|pair| pair[0].end() < pair[1].address));
            }
        }
    }

    #[test]
    fn neighbours_are_coalesced_and_large_ranges_split() {
        let plan = Plan::new([span(0, 2), span(2, 4), span(10, 3)], 4);
        let expected = [vec![span(0, 4)], vec![span(4, 2), span(10, 2)], vec![span(12, 1)]];
        assert_eq!(plan.chunks(), expected);
    }
}
