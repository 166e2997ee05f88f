//! Lines on a Unix socket, with descriptors beside them.

use rustix::{
    io::Errno,
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
    },
};
use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

/// The most descriptors that go with one line.
pub const MAX_DESCRIPTORS: usize = 32;
const SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// Sends all of `line`. A peer that has gone raises no signal.
pub fn send(stream: &UnixStream, mut line: &[u8], descriptors: &[BorrowedFd]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); SPACE];
    let mut attachment = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !attachment.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(Errno::TOOMANYREFS);
    }
    while !line.is_empty() {
        let sent = rustix::io::retry_on_intr(|| {
            sendmsg(stream, &[IoSlice::new(line)], &mut attachment, SendFlags::NOSIGNAL)
        })?;
        line = &line[sent..];
        attachment.clear();
    }
    Ok(())
}

/// Adds what has come to `line` and to `descriptors`, and returns how many bytes that was.
pub fn receive(
    stream: &UnixStream,
    line: &mut Vec<u8>,
    descriptors: &mut Vec<OwnedFd>,
) -> Result<usize, Errno> {
    let (mut data, mut space) = ([0; 4096], [MaybeUninit::uninit(); SPACE]);
    let mut attachment = RecvAncillaryBuffer::new(&mut space);
    let mut parts = [IoSliceMut::new(&mut data)];
    let count = recvmsg(stream, &mut parts, &mut attachment, RecvFlags::CMSG_CLOEXEC)?.bytes;
    line.extend(&data[..count]);
    if let Some(RecvAncillaryMessage::ScmRights(received)) = attachment.drain().next() {
        descriptors.extend(received);
    }
    Ok(count)
}
