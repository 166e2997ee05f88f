//! Turns one device's ranges into tiles, and tiles into transfers.
//!
//! A chunk is as many tiles as fit in one transfer and lie end to end in the image. So a large range
//! is split over many chunks, and small ranges share one. Neighbours become a single copy.

use crate::Traffic;
use gpuckpt_codec::{Job, MAX_TILE};
use gpuckpt_cuda::{Address, Span};
use gpuckpt_image::{Form, Index, Tile};
use std::ops::Range;

/// Cuts `ranges`, which are in address order, into the largest tiles that fit in a chunk.
pub(crate) fn tiles(ranges: &[Span], chunk_size: usize) -> Index {
    let sizes =
        ranges.iter().fold(MAX_TILE, |bits, range| bits | range.len | range.address as usize);
    let tile_size = 1 << sizes.trailing_zeros().min(chunk_size.ilog2());
    let addresses = ranges.iter().flat_map(|range| range.range().step_by(tile_size));
    Index {
        tile_size,
        tiles: addresses.map(|address| Tile::new(address, Form::Raw, None)).collect(),
    }
}

/// One transfer.
pub struct Chunk<'a> {
    /// Where it is in the image.
    pub range: Range<usize>,
    tiles: Vec<&'a Tile>,
    tile_size: usize,
}

/// The transfers of the `chosen` tiles, in the image's order.
pub fn chunks(index: &Index, chunk_size: usize, chosen: fn(&Tile) -> bool) -> Vec<Chunk<'_>> {
    let mut tiles = Vec::from_iter(index.stored().filter(|tile| chosen(tile)));
    tiles.sort_by_key(|tile| tile.offset);
    let mut chunks: Vec<Chunk> = Vec::new();
    for tile in tiles {
        let range = tile.range(index.tile_size);
        match chunks.last_mut() {
            Some(last)
                if last.range.end == range.start && range.end - last.range.start <= chunk_size =>
            {
                last.range.end = range.end;
                last.tiles.push(tile);
            }
            _ => chunks.push(Chunk { range, tiles: vec![tile], tile_size: index.tile_size }),
        }
    }
    chunks
}

impl Chunk<'_> {
    /// The device memory that it stands for.
    pub fn raw_bytes(&self) -> u64 {
        (self.tiles.len() * self.tile_size) as u64
    }

    /// One past its highest device address.
    pub fn end(&self) -> Address {
        self.tiles.iter().map(|tile| tile.address + self.tile_size as u64).max().unwrap_or(0)
    }

    /// Where its bytes go on the device. A code goes to the start of its tile.
    pub fn targets(&self) -> Vec<Span> {
        self.spans(|tile| tile.address)
    }

    /// Where its bytes are on the device, while the codes of its [`jobs`](Self::jobs) are in `staging`.
    pub fn sources(&self, staging: Address) -> Vec<Span> {
        self.spans(|tile| match tile.form {
            Form::Coded(_) => staging + (tile.offset - self.range.start) as u64,
            _ => tile.address,
        })
    }

    /// Its coded tiles.
    pub fn jobs(&self) -> Vec<Job> {
        let job = |tile: &&Tile| {
            let Form::Coded(coding) = tile.form else { return None };
            Some(Job {
                tile: tile.address,
                offset: (tile.offset - self.range.start) as u32,
                coding,
            })
        };
        self.tiles.iter().filter_map(job).collect()
    }

    fn spans(&self, address: impl Fn(&Tile) -> Address) -> Vec<Span> {
        let span = |tile| Span { address: address(tile), len: tile.range(self.tile_size).len() };
        let spans = coalesce(self.tiles.iter().map(|tile| (span(*tile), ())));
        spans.into_iter().map(|(span, ())| span).collect()
    }
}

/// What a copy moves and skips, if the tiles that `are_sent` cross the link.
pub fn traffic(index: &Index, are_sent: fn(&Tile) -> bool, streams: usize) -> Traffic {
    let (size, mut traffic) = (index.tile_size, Traffic { streams, ..Traffic::default() });
    for tile in &index.tiles {
        traffic.raw += size as u64;
        match tile.form {
            Form::Filled(_) => traffic.filled += size as u64,
            _ if are_sent(tile) => traffic.sent += tile.range(size).len() as u64,
            _ => traffic.unchanged += size as u64,
        }
    }
    traffic
}

/// The runs of tiles that one word fills, each with its word.
pub(crate) fn fills(index: &Index) -> Vec<(Span, u32)> {
    coalesce(index.tiles.iter().filter_map(|tile| match tile.form {
        Form::Filled(word) => Some((Span { address: tile.address, len: index.tile_size }, word)),
        _ => None,
    }))
}

fn coalesce<T: PartialEq>(spans: impl Iterator<Item = (Span, T)>) -> Vec<(Span, T)> {
    let mut runs: Vec<(Span, T)> = Vec::new();
    for (span, kind) in spans {
        match runs.last_mut() {
            Some((last, same)) if last.end() == span.address && *same == kind => {
                last.len += span.len
            }
            _ => runs.push((span, kind)),
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuckpt_codec::{Coding, PAGE};
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    const UNIT: usize = 4 * PAGE;

    fn span(address: u64, len: usize) -> Span {
        Span { address: address * UNIT as u64, len: len * UNIT }
    }

    /// Ordered ranges, half of which touch the one before.
    fn ranges() -> impl Strategy<Value = Vec<Span>> {
        vec((prop_oneof![Just(0), 1..50u64], 0..20usize), 0..30).prop_map(|pieces| {
            let place = |end: &mut u64, (gap, len): (u64, usize)| {
                *end += gap + len as u64;
                Some(span(*end - len as u64, len))
            };
            pieces.into_iter().scan(1 << 30, place).collect()
        })
    }

    /// The tiles, with the forms that `kinds` gives in turn.
    fn laid_out(ranges: &[Span], size: usize, kinds: &[u16]) -> Index {
        let mut index = tiles(ranges, size);
        for (tile, &kind) in index.tiles.iter_mut().zip(kinds.iter().cycle()) {
            tile.form = match kind {
                0 => Form::Raw,
                1..4 => Form::Coded(Coding { pages: kind, ..Coding::default() }),
                _ => Form::Filled(kind.into()),
            };
        }
        index.lay_out();
        index
    }

    fn pages(spans: impl IntoIterator<Item = Span>) -> Vec<u64> {
        spans.into_iter().flat_map(|span| span.range().step_by(PAGE)).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn each_tracked_byte_is_covered_exactly_once(
            ranges in ranges(), size in UNIT..30 * UNIT, kinds in vec(0..6u16, 1..9)
        ) {
            let index = laid_out(&ranges, size, &kinds);
            let chunks = chunks(&index, size, |_| true);
            let decoded = chunks.iter().flat_map(Chunk::jobs).map(|job| {
                (job.tile + job.coding.bytes() as u64..job.tile + index.tile_size as u64).into()
            });
            let filled = fills(&index).into_iter().map(|(span, _)| span);
            let mut covered = pages(chunks.iter().flat_map(Chunk::targets).chain(decoded).chain(filled));
            covered.sort();
            prop_assert_eq!(covered, pages(ranges));
        }

        #[test]
        fn chunks_line_up_with_the_image(
            ranges in ranges(), size in UNIT..30 * UNIT, kinds in vec(0..6u16, 1..9)
        ) {
            let (index, mut end) = (laid_out(&ranges, size, &kinds), 0);
            for chunk in chunks(&index, size, |_| true) {
                prop_assert!(chunk.range.start == end && chunk.range.len() <= size);
                for spans in [chunk.targets(), chunk.sources(0)] {
                    prop_assert_eq!(pages(spans.clone()).len() * PAGE, chunk.range.len());
                    prop_assert!(spans.windows(2).all(|pair| pair[0].end() != pair[1].address));
                }
                end = chunk.range.end;
            }
            prop_assert_eq!(end, index.image_bytes());
        }
    }

    #[test]
    fn neighbours_are_coalesced_and_large_ranges_split() {
        let index = laid_out(&[span(0, 2), span(2, 4), span(10, 3)], 4 * UNIT, &[0]);
        let chunks = chunks(&index, 4 * UNIT, |_| true);
        let expected = [vec![span(0, 4)], vec![span(4, 2), span(10, 2)], vec![span(12, 1)]];
        assert!(chunks.iter().map(Chunk::targets).eq(expected));
    }

    #[test]
    fn only_neighbours_with_the_same_word_share_a_memset() {
        let index = laid_out(&[span(0, 3), span(4, 1)], UNIT, &[4, 4, 5, 5]);
        assert_eq!(fills(&index), [(span(0, 2), 4), (span(2, 1), 5), (span(4, 1), 5)]);
    }
}
