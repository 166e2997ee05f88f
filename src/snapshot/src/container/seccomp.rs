//! CRIU's image of the seccomp filters. A snapshot is stored without its container's filters, and restored with
//! those of the next one. They could not be compared, since a runtime compiles one profile to other bytes each time.

use crate::criu_images::Images;
use prost::Message;
use std::{fs, io, path::Path};

pub const IMAGE: &str = "seccomp.img";
/// One BPF instruction, which returns `SECCOMP_RET_ALLOW`.
const ALLOW: [u8; 8] = [0x06, 0, 0, 0, 0, 0, 0xFF, 0x7F];

/// A thread's image names one of them, and that the next. So each keeps its place.
#[derive(Message)]
pub struct Filters {
    #[prost(message, repeated, tag = "1")]
    all: Vec<Filter>,
}

#[derive(Message)]
pub struct Filter {
    #[prost(bytes = "vec", required, tag = "1")]
    pub program: Vec<u8>,
    #[prost(uint32, optional, tag = "2")]
    next: Option<u32>,
    #[prost(uint32, tag = "3")]
    pub flags: u32,
}

impl Filters {
    pub fn read(images: &Images) -> io::Result<Self> {
        Ok(images.all(IMAGE)?.into_iter().next().unwrap_or_default())
    }

    /// Writes them as an image like the one in `images`.
    pub fn write(&self, images: &Images, to: &Path) -> io::Result<()> {
        let (mut bytes, message) = (fs::read(images.0.join(IMAGE))?, self.encode_to_vec());
        bytes.truncate(Images::MAGIC_BYTES);
        bytes.extend((message.len() as u32).to_le_bytes().into_iter().chain(message));
        fs::write(to, bytes)
    }

    /// The filters of a thread whose image names the `first`.
    pub fn chain(&self, first: Option<u32>) -> Vec<&Filter> {
        let at = |place: Option<u32>| self.all.get(place? as usize);
        std::iter::successors(at(first), |it| at(it.next)).take(self.all.len()).collect()
    }

    /// Has each filter that is one of these `programs` allow everything.
    pub fn leave_out(&mut self, programs: &[Vec<u8>]) {
        let theirs = self.all.iter_mut().filter(|it| programs.contains(&it.program));
        theirs.for_each(|filter| filter.program = ALLOW.into());
    }

    /// Adds the `programs` to the end of every chain.
    pub fn add(&mut self, programs: &[Vec<u8>]) {
        let ends = Vec::from_iter((0..self.all.len()).filter(|&it| self.all[it].next.is_none()));
        for mut end in ends {
            for program in programs {
                let (flags, place) = (self.all[end].flags, self.all.len());
                self.all[end].next = Some(place as u32);
                self.all.push(Filter { program: program.clone(), next: None, flags });
                end = place;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_loses_the_old_containers_filter_keeps_its_own_and_gets_the_new_ones() {
        let filter = |program, next, flags| Filter { program: vec![program], next, flags };
        let mut filters =
            Filters { all: vec![filter(1, None, 1), filter(9, Some(0), 1), filter(9, None, 0)] };
        filters.leave_out(&[vec![9]]);
        filters.add(&[vec![7], vec![8]]);
        let chain = |first| {
            Vec::from_iter(filters.chain(Some(first)).iter().map(|it| (&*it.program, it.flags)))
        };
        assert_eq!(chain(1), [(&ALLOW[..], 1), (&[1], 1), (&[7], 1), (&[8], 1)]);
        assert_eq!(chain(2), [(&ALLOW[..], 0), (&[7], 0), (&[8], 0)]);
    }
}
