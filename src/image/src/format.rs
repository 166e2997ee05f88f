//! The image file: one GPU's part of one process. `docs/reference/image-format.md` lists the fields.
//!
//! ```text
//! | header, 4096 bytes | the tiles' bytes, end to end | index, 32 bytes for each tile |
//! ```
//!
//! Every byte is under a checksum, and nothing is allocated for what has not been read.

use crate::{Form, Index, Tile};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use gpuckpt_codec::{Coding, MAX_TILE, PAGE, reference::FORMATS};
use std::io::{self, Read};

/// The version that this release writes.
pub const VERSION: u32 = 1;
pub(crate) const HEADER_BYTES: usize = PAGE;
const MAGIC: [u8; 8] = *b"GPUCKPT\0";
/// 32 TiB in tiles of the usual size.
const MAX_TILES: u64 = 1 << 24;
const FILLED: u8 = 1;
const RAW: u8 = 2;
const CODED: u8 = 3;

/// What is wrong with an image file.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Defect {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is not a gpuckpt image")]
    NotAnImage,
    #[error(
        "it has format version {0}, and this release reads up to {VERSION}; use a newer gpuckpt"
    )]
    Newer(u32),
    #[error("it has {actual} bytes and should have {expected}, so it was cut short or added to")]
    Length { actual: u64, expected: u64 },
    #[error("its {0} is damaged")]
    Damaged(&'static str),
    #[error("its bytes for address {0:#x} are damaged")]
    Checksum(u64),
    #[error("it belongs to another process or to another suspend (of process {0})")]
    Foreign(u32),
}

/// Whose image it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Origin {
    /// Random, and new for each file.
    pub id: [u8; 16],
    /// When it was written, in seconds since 1970.
    pub created: u64,
    /// The process.
    pub pid: u32,
    /// The device's ordinal in the process.
    pub device: i32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    tile_size: u32,
    tiles: u64,
    data_bytes: u64,
    origin: Origin,
    index_checksum: u32,
    unused: [u8; HEADER_BYTES - 72],
    checksum: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Record {
    address: u64,
    offset: u64,
    len: u32,
    /// The word that fills the tile, or else the checksum of its bytes.
    word: u32,
    kind: u8,
    format: u8,
    base: u8,
    unused: [u8; 5],
}

/// All of a file but the tiles' bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contents {
    /// Whose it is.
    pub origin: Origin,
    /// Its tiles, which lie end to end.
    pub index: Index,
    /// For each tile that has bytes, and 0 for the others.
    pub(crate) checksums: Vec<u32>,
}

impl Header {
    fn own_checksum(&self) -> u32 {
        crc32fast::hash(&bytes_of(self)[..HEADER_BYTES - size_of::<u32>()])
    }
}

impl Record {
    fn of(tile: &Tile, tile_size: usize, checksum: u32) -> Self {
        let (kind, word, Coding { format, base, .. }) = match tile.form {
            Form::Filled(word) => (FILLED, word, Coding::default()),
            Form::Raw => (RAW, checksum, Coding::default()),
            Form::Coded(coding) => (CODED, checksum, coding),
        };
        let (offset, len) = (tile.offset as u64, tile.range(tile_size).len() as u32);
        Self { address: tile.address, offset, len, word, kind, format, base, unused: [0; _] }
    }

    /// The tile and its checksum, if the record is what a writer makes of them at `offset`.
    fn read(self, tile_size: usize, offset: usize) -> Option<(Tile, u32)> {
        let Self { format, base, len, word, .. } = self;
        let pages = (len as usize / PAGE) as u16;
        let (form, checksum) = match self.kind {
            FILLED => (Form::Filled(word), 0),
            RAW => (Form::Raw, word),
            CODED
                if usize::from(format) < FORMATS.len()
                    && pages > 0
                    && len as usize <= tile_size =>
            {
                (Form::Coded(Coding { pages, format, base }), word)
            }
            _ => return None,
        };
        let tile = Tile { offset, ..Tile::new(self.address, form, None) };
        let is_aligned = tile.address.is_multiple_of(tile_size as u64);
        (is_aligned && Self::of(&tile, tile_size, checksum) == self).then_some((tile, checksum))
    }
}

impl Contents {
    /// The length of the file.
    pub fn file_bytes(&self) -> u64 {
        (HEADER_BYTES + self.index.image_bytes() + self.index.tiles.len() * size_of::<Record>())
            as u64
    }

    /// The header and the index.
    pub(crate) fn encode(&self) -> (Vec<u8>, Vec<u8>) {
        let Index { tile_size, tiles } = &self.index;
        let records =
            tiles.iter().zip(&self.checksums).map(|(tile, &sum)| Record::of(tile, *tile_size, sum));
        let index = bytemuck::cast_slice(&Vec::from_iter(records)).to_vec();
        let mut header = Header {
            magic: MAGIC,
            version: VERSION,
            tile_size: *tile_size as u32,
            tiles: tiles.len() as u64,
            data_bytes: self.index.image_bytes() as u64,
            origin: self.origin,
            index_checksum: crc32fast::hash(&index),
            ..Header::zeroed()
        };
        header.checksum = header.own_checksum();
        (bytes_of(&header).to_vec(), index)
    }

    /// Reads a file of `len` bytes, which `from` opens at any offset.
    pub(crate) fn decode<R: Read>(
        len: u64,
        mut from: impl FnMut(u64) -> io::Result<R>,
    ) -> Result<Self, Defect> {
        let header = read_header(len, from(0)?)?;
        let tile_size = header.tile_size as usize;
        let mut contents = Self {
            origin: header.origin,
            index: Index { tile_size, tiles: Vec::new() },
            checksums: Vec::new(),
        };
        let mut records = from(HEADER_BYTES as u64 + header.data_bytes)?;
        let (mut end, mut checksum) = (0, crc32fast::Hasher::new());
        for _ in 0..header.tiles {
            let mut record = Record::default();
            records.read_exact(bytes_of_mut(&mut record))?;
            checksum.update(bytes_of(&record));
            let last = contents.index.tiles.last();
            let read = record
                .read(tile_size, end)
                .filter(|_| last.is_none_or(|last| last.address < record.address));
            let (tile, checksum) = read.ok_or(Defect::Damaged("index"))?;
            end = tile.range(tile_size).end;
            contents.index.tiles.push(tile);
            contents.checksums.push(checksum);
        }
        let is_whole =
            checksum.finalize() == header.index_checksum && end as u64 == header.data_bytes;
        is_whole.then_some(contents).ok_or(Defect::Damaged("index"))
    }
}

fn read_header(len: u64, from: impl Read) -> Result<Header, Defect> {
    let (mut header, mut bytes) = (Header::zeroed(), Vec::new());
    from.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    bytes_of_mut(&mut header)[..bytes.len()].copy_from_slice(&bytes);
    if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
        return Err(Defect::NotAnImage);
    }
    if bytes.len() < HEADER_BYTES {
        return Err(Defect::Length { actual: len, expected: HEADER_BYTES as u64 });
    }
    let (tile_size, is_whole) =
        (header.tile_size as usize, header.checksum == header.own_checksum());
    if is_whole && header.version > VERSION {
        return Err(Defect::Newer(header.version));
    }
    let is_sane = header.version == VERSION
        && tile_size.is_power_of_two()
        && (PAGE..=MAX_TILE).contains(&tile_size)
        && header.tiles <= MAX_TILES
        && header.data_bytes <= header.tiles * tile_size as u64;
    if !(is_whole && is_sane) {
        return Err(Defect::Damaged("header"));
    }
    let expected =
        HEADER_BYTES as u64 + header.data_bytes + header.tiles * size_of::<Record>() as u64;
    (len == expected).then_some(header).ok_or(Defect::Length { actual: len, expected })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*, sample::Index as Place, test_runner::RngSeed};

    fn sample() -> Contents {
        let coded = Form::Coded(Coding { pages: 1, format: 4, base: 9 });
        let tiles = (1..).zip([Form::Filled(7), Form::Raw, coded, Form::Filled(0)]);
        let tiles = tiles.map(|(n, form)| Tile::new(n << 13, form, None)).collect();
        let mut index = Index { tile_size: 2 * PAGE, tiles };
        index.lay_out();
        Contents {
            origin: Origin { pid: 5, ..Origin::default() },
            index,
            checksums: vec![0, 11, 12, 0],
        }
    }

    fn decode(header: &[u8], index: &[u8]) -> Result<Contents, Defect> {
        let file = [header, &[0; 3 * PAGE], index].concat();
        Contents::decode(file.len() as u64, |at| Ok(file.get(at as usize..).unwrap_or_default()))
    }

    #[test]
    fn what_is_written_is_read_and_no_flipped_bit_is() {
        let (header, index) = sample().encode();
        assert_eq!(decode(&header, &index).unwrap(), sample());
        let all = [header, index].concat();
        for bit in (0..8 * 80).chain(8 * (HEADER_BYTES - 8)..8 * all.len()) {
            let mut damaged = all.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(decode(&damaged[..HEADER_BYTES], &damaged[HEADER_BYTES..]).is_err(), "{bit}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 20_000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// The checksums are mended, so that the damage gets past them.
        #[test]
        fn whatever_is_accepted_is_what_a_writer_makes(
            edits in vec((any::<bool>(), any::<Place>(), prop_oneof![Just(0u8), Just(255), 0..4u8, any::<u8>()]), 1..4),
            cut in prop_oneof![9 => Just(0), 1 => 0..128usize],
        ) {
            let (mut header, mut index) = sample().encode();
            for (in_header, place, byte) in edits {
                let part = if in_header { &mut header[..64] } else { &mut index[..] };
                part[place.index(part.len())] = byte;
            }
            index.truncate(index.len() - cut);
            let mut mended: Header = bytemuck::pod_read_unaligned(&header);
            mended.index_checksum = crc32fast::hash(&index);
            mended.checksum = mended.own_checksum();
            if let Ok(contents) = decode(bytes_of(&mended), &index) {
                prop_assert_eq!(contents.index.image_bytes(), 3 * PAGE);
                prop_assert!(contents.encode() == (bytes_of(&mended).to_vec(), index));
            }
        }
    }
}
