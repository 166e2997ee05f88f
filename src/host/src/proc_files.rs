//! Reads `/proc` without allocating, for code that runs on behalf of a signal handler.

use rustix::fs::{Mode, OFlags, RawDir, open};
use std::{fmt, io::Write, mem::MaybeUninit, os::fd::OwnedFd, str::FromStr};

/// Formats `text` into `buffer`. What does not fit is cut off.
pub fn format_into<'a>(buffer: &'a mut [u8], text: fmt::Arguments) -> &'a [u8] {
    let mut rest = &mut *buffer;
    let _ = rest.write_fmt(text);
    let unused = rest.len();
    &buffer[..buffer.len() - unused]
}

/// Opens a file or a folder for reading.
pub fn open_file(path: fmt::Arguments) -> Option<OwnedFd> {
    open(format_into(&mut [0; 64], path), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
}

/// The start of a file.
pub fn read_into<'a>(buffer: &'a mut [u8], path: fmt::Arguments) -> Option<&'a [u8]> {
    let len = rustix::io::read(open_file(path)?, &mut *buffer).ok()?;
    Some(&buffer[..len])
}

/// Reads a value from bytes that may not be text.
pub fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Calls `visit` with each entry of `folder` whose name is a number, in order, until it returns something.
pub fn find_number<T>(folder: &OwnedFd, mut visit: impl FnMut(u32) -> Option<T>) -> Option<T> {
    let mut buffer = [MaybeUninit::uninit(); 2048];
    let mut entries = RawDir::new(folder, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(found) = parse(entry.file_name().to_bytes()).and_then(&mut visit) {
            return Some(found);
        }
    }
    None
}
