//! Says for each tile of device memory what stands for it in an image.

use gpuckpt_codec::{Coding, Digest};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, ops::Range};

/// An image is packed afresh once its gaps pass one part in this many.
const MAX_GAPS: usize = 16;

/// The form in which a tile is saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// One word fills it, so it takes no room.
    Filled(u32),
    /// As it is.
    Raw,
    /// In the code for floating-point numbers.
    Coded(Coding),
}

/// A piece of device memory that is saved, skipped or coded as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile {
    /// Its device address.
    pub address: u64,
    /// How it is saved.
    pub form: Form,
    /// Where its bytes start in the image.
    pub offset: usize,
    /// `None` if the GPU has not surveyed it.
    #[serde(skip)]
    pub digest: Option<Digest>,
    /// Whether its bytes are in the image already, from an earlier cycle.
    #[serde(skip)]
    pub kept: bool,
    /// How many of its pages in the image were all zeros when the kernel was first let take them.
    #[serde(skip)]
    pub zero_pages: Option<usize>,
}

impl Tile {
    /// One that has no place in the image yet.
    pub fn new(address: u64, form: Form, digest: Option<Digest>) -> Self {
        Self { address, form, offset: 0, digest, kept: false, zero_pages: None }
    }

    /// Where its bytes are in the image.
    pub fn range(&self, tile_size: usize) -> Range<usize> {
        let len = match self.form {
            Form::Filled(_) => 0,
            Form::Raw => tile_size,
            Form::Coded(coding) => coding.bytes(),
        };
        self.offset..self.offset + len
    }
}

/// The tiles of one device.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    /// The size of each.
    pub tile_size: usize,
    /// In address order.
    pub tiles: Vec<Tile>,
}

impl Index {
    /// The device memory that it covers.
    pub fn raw_bytes(&self) -> usize {
        self.tiles.len() * self.tile_size
    }

    /// The size of the image.
    pub fn image_bytes(&self) -> usize {
        self.stored().map(|tile| tile.range(self.tile_size).end).max().unwrap_or(0)
    }

    /// The tiles that have bytes in the image.
    pub fn stored(&self) -> impl Iterator<Item = &Tile> {
        self.tiles.iter().filter(|tile| !matches!(tile.form, Form::Filled(_)))
    }

    /// The tiles in each of the `ranges`, moved to the address that comes with it. Both are in order.
    pub fn select(&self, ranges: impl IntoIterator<Item = (Range<u64>, u64)>) -> Self {
        let below = |address| self.tiles.partition_point(|tile| tile.address < address);
        let moved = ranges.into_iter().flat_map(|(range, to)| {
            let tiles = self.tiles[below(range.start)..below(range.end)].iter();
            tiles.map(move |tile| Tile { address: to + (tile.address - range.start), ..*tile })
        });
        Self { tile_size: self.tile_size, tiles: moved.collect() }
    }

    /// For tiles that lie end to end: the place of each one that has bytes in `range`, and where
    /// those are in the range.
    pub(crate) fn within(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let first = self.tiles.partition_point(|tile| tile.offset < range.start);
        let ranges = (first..)
            .zip(&self.tiles[first..])
            .map(|(place, tile)| (place, tile.range(self.tile_size)));
        let inside = ranges
            .take_while(move |(_, part)| part.start < range.end)
            .filter(|(_, part)| !part.is_empty());
        inside.map(move |(place, part)| (place, part.start - range.start..part.end - range.start))
    }

    /// Takes over the stored tiles of `earlier` whose digests are still the same.
    pub fn keep_unchanged(&mut self, earlier: &Self) {
        for old in earlier.stored().filter(|_| earlier.tile_size == self.tile_size) {
            if let Ok(place) = self.tiles.binary_search_by_key(&old.address, |tile| tile.address)
                && old.digest.is_some()
                && old.digest == self.tiles[place].digest
            {
                self.tiles[place] = Tile { kept: true, ..*old };
            }
        }
    }

    /// How much of the image the tiles in `range` take.
    pub fn stored_bytes_in(&self, range: Range<u64>) -> usize {
        let from = self.tiles.partition_point(|tile| tile.address < range.start);
        let inside = self.tiles[from..].iter().take_while(|tile| tile.address < range.end);
        inside.map(|tile| tile.range(self.tile_size).len()).sum()
    }

    /// Gives each tile that is not kept a place. Where the kept ones would leave large gaps, or make
    /// the image larger than the memory, none is kept.
    pub fn lay_out(&mut self) {
        self.fill_gaps();
        let used: usize = self.stored().map(|tile| tile.range(self.tile_size).len()).sum();
        if self.image_bytes() > self.raw_bytes().min(used + used / MAX_GAPS) {
            self.tiles.iter_mut().for_each(|tile| tile.kept = false);
            self.fill_gaps();
        }
    }

    fn fill_gaps(&mut self) {
        let size = self.tile_size;
        let mut taken = Vec::from_iter(self.stored().filter(|t| t.kept).map(|t| t.range(size)));
        taken.sort_by_key(|range| range.start);
        // By length, then by start.
        let (mut gaps, mut end) = (BTreeSet::new(), 0);
        for range in taken {
            gaps.insert((range.start - end, end));
            end = range.end;
        }
        gaps.insert((usize::MAX - end, end));
        for tile in self.tiles.iter_mut().filter(|tile| !tile.kept) {
            let len = tile.range(size).len();
            if let Some(&(room, start)) = gaps.range((len, 0)..).next() {
                gaps.remove(&(room, start));
                gaps.insert((room - len, start + len));
                (tile.offset, tile.zero_pages) = (start, None);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use gpuckpt_codec::PAGE;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    const TILE: usize = 8 * PAGE;

    /// A tile for each number, which stands for its contents and gives its pages. 9 is a hole.
    fn index(contents: &[u16]) -> Index {
        let tile = |(n, &pages): (u64, &u16)| {
            let form = match pages {
                0 => Form::Filled(0),
                8 => Form::Raw,
                9 => return None,
                _ => Form::Coded(Coding { pages, ..Coding::default() }),
            };
            Some(Tile::new(n * TILE as u64, form, Some([pages.into(); 4])))
        };
        Index { tile_size: TILE, tiles: (0..).zip(contents).filter_map(tile).collect() }
    }

    fn after(earlier: &Index, contents: &[u16]) -> Index {
        let mut index = index(contents);
        index.keep_unchanged(earlier);
        index.lay_out();
        index
    }

    #[test]
    fn a_changed_tile_takes_the_gap_that_fits_it_best() {
        let mut contents = [8; 40];
        contents[..5].copy_from_slice(&[8, 3, 5, 3, 0]);
        let first = after(&Index::default(), &contents);
        contents[..5].copy_from_slice(&[4, 3, 7, 3, 0]);
        let second = after(&first, &contents);
        let places = second.stored().map(|tile| (tile.offset / PAGE, tile.kept)).take(5);
        assert!(places.eq([(11, false), (8, true), (0, false), (16, true), (19, true)]));
    }

    #[test]
    fn selected_tiles_move_and_keep_their_place_in_the_image() {
        let (all, at) = (after(&Index::default(), &[8, 3, 0, 5, 8]), |n: u64| n * TILE as u64);
        let some = all.select([(at(1)..at(3), at(10)), (at(4)..at(5), at(12))]);
        let expected =
            [(1, 10), (2, 11), (4, 12)].map(|(n, to)| Tile { address: at(to), ..all.tiles[n] });
        assert_eq!(some.tiles, expected);
    }

    #[test]
    fn tiles_without_digests_are_never_kept() {
        let mut first = index(&[8]);
        first.tiles[0].digest = None;
        let mut second = first.clone();
        second.keep_unchanged(&first);
        assert!(!second.tiles[0].kept);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn tiles_never_overlap_and_gaps_stay_small(
            mut contents in vec(0..10u16, 60),
            rounds in vec(vec((0..60usize, 0..10u16), 0..6), 1..12),
        ) {
            let mut earlier = Index::default();
            for changes in rounds {
                changes.into_iter().for_each(|(place, new)| contents[place] = new);
                let now = after(&earlier, &contents);
                let mut ranges = Vec::from_iter(now.stored().map(|tile| tile.range(TILE)));
                ranges.sort_by_key(|range| range.start);
                prop_assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
                let used: usize = ranges.iter().map(Range::len).sum();
                prop_assert!(now.image_bytes() <= now.raw_bytes().min(used + used / 16));
                for tile in now.stored().filter(|tile| tile.kept) {
                    let same = |old: &Tile| Tile { kept: true, ..*old } == *tile;
                    prop_assert!(earlier.tiles.iter().any(same));
                }
                earlier = now;
            }
        }
    }
}
