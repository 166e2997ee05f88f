//! Reads the few fields of CRIU's images that gpuckpt needs. Their numbers are in CRIU's `images/*.proto`.
//!
//! An image is two magic words, and then messages with their lengths before them.

use prost::Message;
use rustix::fs::{FileType, OFlags};
use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs, io,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

const PAGE: u64 = 4096;
const LAZY: u32 = 2;
const PRESENT: u32 = 4;
const TCP: u32 = 6;
const LISTEN: u32 = 10;

#[derive(Message)]
struct FileEntry {
    #[prost(message, optional, tag = "3")]
    regular: Option<RegularEntry>,
    #[prost(message, optional, tag = "4")]
    socket: Option<SocketEntry>,
    #[prost(message, optional, tag = "16")]
    unix: Option<UnixEntry>,
}

#[derive(Message)]
struct UnixEntry {
    #[prost(uint32, tag = "2")]
    inode: u32,
    #[prost(uint32, tag = "4")]
    state: u32,
    #[prost(uint32, tag = "8")]
    peer: u32,
    #[prost(bytes = "vec", tag = "11")]
    name: Vec<u8>,
    #[prost(string, tag = "14")]
    folder: String,
    #[prost(bool, tag = "15")]
    is_deleted: bool,
}

#[derive(Message)]
struct RegularEntry {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "2")]
    flags: u32,
    #[prost(uint64, tag = "3")]
    position: u64,
    #[prost(bytes = "vec", tag = "6")]
    name: Vec<u8>,
    #[prost(uint64, optional, tag = "8")]
    size: Option<u64>,
    #[prost(uint32, tag = "10")]
    mode: u32,
}

#[derive(Message)]
struct SocketEntry {
    #[prost(uint32, tag = "5")]
    protocol: u32,
    #[prost(uint32, tag = "6")]
    state: u32,
    #[prost(uint32, tag = "7")]
    port: u32,
    #[prost(uint32, repeated, tag = "11")]
    address: Vec<u32>,
    #[prost(bool, tag = "15")]
    is_v6_only: bool,
}

/// The head of a pagemap has the number of its pages' file here, and a remap the id of its file.
#[derive(Message)]
struct Numbered {
    #[prost(uint32, tag = "1")]
    id: u32,
}

#[derive(Message)]
struct PagemapEntry {
    #[prost(uint64, tag = "1")]
    address: u64,
    #[prost(uint32, tag = "2")]
    old_count: u32,
    #[prost(uint32, tag = "4")]
    flags: u32,
    #[prost(uint64, optional, tag = "5")]
    count: Option<u64>,
}

#[derive(Message)]
struct MemoryEntry {
    #[prost(message, repeated, tag = "14")]
    mappings: Vec<MappingEntry>,
}

#[derive(Message)]
struct MappingEntry {
    #[prost(uint64, tag = "1")]
    start: u64,
    #[prost(uint64, tag = "2")]
    end: u64,
}

/// A file or a folder that the tree has open or mapped, and that CRIU will open again by its path.
#[derive(Clone, Debug)]
pub(crate) struct UsedFile {
    pub path: PathBuf,
    pub flags: OFlags,
    pub position: u64,
    /// CRIU notes none for a file that is only appended to.
    pub size: Option<u64>,
    pub mode: u32,
}

impl UsedFile {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }
}

/// A TCP socket's own end.
pub(crate) struct TcpSocket {
    pub address: SocketAddr,
    pub listens: bool,
    pub is_v6_only: bool,
}

/// One process's anonymous pages, which `criu restore --lazy-pages` leaves to another program.
pub(crate) struct LazyPages {
    pub pid: u32,
    pub file: PathBuf,
    /// Each lies in one mapping.
    pub runs: Vec<Run>,
}

pub(crate) struct Run {
    pub addresses: Range<u64>,
    /// In the file.
    pub offset: u64,
    pub mapping: (u64, u64),
}

/// The folder of CRIU's images.
pub(crate) struct Images(pub PathBuf);

impl Images {
    pub const MAGIC_BYTES: usize = 8;

    fn messages(&self, name: &str) -> io::Result<Vec<Vec<u8>>> {
        let (bytes, mut messages) = (fs::read(self.0.join(name))?, Vec::new());
        let cut_short = || io::Error::other(format!("{name} is cut short"));
        let mut rest = bytes.get(Self::MAGIC_BYTES..).ok_or_else(cut_short)?;
        while !rest.is_empty() {
            let (len, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
            let message;
            (message, rest) =
                after.split_at_checked(u32::from_le_bytes(*len) as usize).ok_or_else(cut_short)?;
            messages.push(message.into());
        }
        Ok(messages)
    }

    pub fn all<T: Message + Default>(&self, name: &str) -> io::Result<Vec<T>> {
        self.messages(name)?.iter().map(|bytes| Ok(T::decode(&bytes[..])?)).collect()
    }

    /// The numbers in the names `START-NUMBER.img`.
    fn numbers(&self, start: &str) -> Vec<u32> {
        let number =
            |name: OsString| name.to_str()?.strip_prefix(start)?.strip_suffix(".img")?.parse().ok();
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| number(entry.file_name())).collect()
    }

    /// The ids of the tree's processes and threads.
    pub fn ids(&self) -> Vec<u32> {
        self.numbers("core-")
    }

    /// Whether CRIU would make new namespaces for the tree, beside the one that keeps its clocks going.
    pub fn has_namespaces(&self) -> bool {
        let starts = ["mountpoints-", "netns-", "userns-", "utsns-", "ipcns-var-", "pidns-"];
        starts.iter().any(|start| !self.numbers(start).is_empty()) || self.ids().contains(&1)
    }

    /// None if the tree has mounts of its own, in which its paths mean something else.
    pub fn files(&self) -> io::Result<Vec<UsedFile>> {
        if !self.numbers("mountpoints-").is_empty() {
            return Ok(Vec::new());
        }
        // These were deleted, and CRIU brings them back by itself.
        let remapped = self.all::<Numbered>("remap-fpath.img").unwrap_or_default();
        let remapped = BTreeSet::from_iter(remapped.iter().map(|it| it.id));
        let entries = self.all::<FileEntry>("files.img")?.into_iter().filter_map(|it| it.regular);
        let file = |RegularEntry { flags, position, name, size, mode, .. }| {
            let (path, flags) = (OsString::from_vec(name).into(), OFlags::from_bits_retain(flags));
            UsedFile { path, flags, position, size, mode }
        };
        let is_the_kernels =
            |path: &Path| ["/proc", "/sys", "/dev/shm"].iter().any(|it| path.starts_with(it));
        let is_outer = |it: &UsedFile| {
            (it.kind().is_file() || it.kind().is_dir()) && !is_the_kernels(&it.path)
        };
        Ok(entries.filter(|it| !remapped.contains(&it.id)).map(file).filter(is_outer).collect())
    }

    /// None if the tree has a network of its own.
    pub fn tcp_sockets(&self) -> io::Result<Vec<TcpSocket>> {
        if !self.numbers("netns-").is_empty() {
            return Ok(Vec::new());
        }
        let socket = |entry: SocketEntry| {
            let bytes = Vec::from_iter(entry.address.iter().flat_map(|word| word.to_ne_bytes()));
            let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
            let ip = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
            (entry.protocol == TCP && entry.port != 0).then_some(TcpSocket {
                address: SocketAddr::new(ip, entry.port as u16),
                listens: entry.state == LISTEN,
                is_v6_only: entry.is_v6_only,
            })
        };
        Ok(self
            .all::<FileEntry>("files.img")?
            .into_iter()
            .filter_map(|it| socket(it.socket?))
            .collect())
    }

    /// The paths on which the tree listens for others. A socket with a connection from within the tree, as
    /// ZeroMQ's have, is taken to be for the tree alone.
    pub fn socket_files(&self) -> io::Result<Vec<PathBuf>> {
        if !self.numbers("mountpoints-").is_empty() {
            return Ok(Vec::new());
        }
        let all = Vec::from_iter(
            self.all::<FileEntry>("files.img")?.into_iter().filter_map(|it| it.unix),
        );
        let inodes = BTreeSet::from_iter(all.iter().map(|it| it.inode));
        let inner = all.iter().filter(|it| it.state != LISTEN && inodes.contains(&it.peer));
        let inner = BTreeSet::from_iter(inner.map(|it| &it.name));
        let outer = all
            .iter()
            .filter(|it| it.state == LISTEN && !it.is_deleted && !inner.contains(&it.name));
        // An abstract name starts with a zero, and CRIU cannot bind one that is taken.
        let path = |it: &UnixEntry| {
            let name = it.name.split(|&byte| byte == 0).next().filter(|name| !name.is_empty())?;
            Some(Path::new(&it.folder).join(OsString::from_vec(name.into())))
        };
        Ok(outer.filter_map(path).collect())
    }

    /// Those of each process that is not a zombie.
    pub fn lazy_pages(&self) -> io::Result<Vec<LazyPages>> {
        self.numbers("pagemap-").into_iter().map(|pid| self.lazy_pages_of(pid)).collect()
    }

    fn lazy_pages_of(&self, pid: u32) -> io::Result<LazyPages> {
        let damaged =
            || io::Error::other(format!("the pages of process {pid} lie outside its mappings"));
        let mappings =
            self.all::<MemoryEntry>(&format!("mm-{pid}.img"))?.pop().ok_or_else(damaged)?.mappings;
        let messages = self.messages(&format!("pagemap-{pid}.img"))?;
        let (head, entries) = messages.split_first().ok_or_else(damaged)?;
        let (mut runs, mut offset) = (Vec::new(), 0u64);
        for bytes in entries {
            let entry = PagemapEntry::decode(&bytes[..])?;
            let len = entry.count.unwrap_or(entry.old_count.into()).saturating_mul(PAGE);
            let mut rest = entry.address..entry.address.saturating_add(len);
            while entry.flags == LAZY | PRESENT && !rest.is_empty() {
                let mapping = mappings.get(mappings.partition_point(|it| it.end <= rest.start));
                let mapping = mapping.filter(|it| it.start <= rest.start).ok_or_else(damaged)?;
                let addresses = rest.start..rest.end.min(mapping.end);
                rest.start = addresses.end;
                runs.push(Run {
                    offset: offset + (addresses.start - entry.address),
                    addresses,
                    mapping: (mapping.start, mapping.end),
                });
            }
            offset = offset.saturating_add(if entry.flags & PRESENT == 0 { 0 } else { len });
        }
        Ok(LazyPages {
            pid,
            file: self.0.join(format!("pages-{}.img", Numbered::decode(&head[..])?.id)),
            runs,
        })
    }
}
