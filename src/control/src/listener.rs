//! The socket's name, which follows the process when CRIU restores it under another pid namespace.
//!
//! CRIU binds a restored socket to the name that it had. So a process that is about to be dumped takes
//! a spare name, which is free again by the time that a copy needs it.

use crate::own_socket_name;
use rustix::io::{DupFlags, dup3};
use std::{
    io::{self, Read},
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    time::Duration,
};

/// What the spare name adds to the usual one.
pub(crate) const SPARE: &str = "/aside";
const KNOCK_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Listener {
    /// It keeps its number, which a forked child closes.
    pub socket: OwnedFd,
    name: String,
}

fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// Has whoever listens under `name`, or its spare, take the name that it should have by now.
pub fn knock(name: &str) {
    for name in [format!("{name}{SPARE}"), name.into()] {
        let address = SocketAddr::from_abstract_name(name);
        if let Ok(mut stream) = address.and_then(|address| UnixStream::connect_addr(&address)) {
            // It refuses the empty request only after it has seen to its name.
            let _ =
                (stream.set_read_timeout(Some(KNOCK_TIMEOUT)), stream.shutdown(Shutdown::Write));
            let _ = stream.read(&mut [0]);
            return;
        }
    }
}

impl Listener {
    pub fn bind() -> io::Result<Self> {
        let name = own_socket_name()?;
        Ok(Self { socket: listen(&name)?.into(), name })
    }

    pub fn accept(&mut self) -> io::Result<UnixStream> {
        let accepted = rustix::net::accept_with(&self.socket, rustix::net::SocketFlags::CLOEXEC)?;
        let usual = self.name.strip_suffix(SPARE).unwrap_or(&self.name);
        if own_socket_name().is_ok_and(|now| now != usual) {
            let _ = self.take_name(false);
        }
        Ok(accepted.into())
    }

    /// Listens under the process's usual name or its `spare` one, and under no other.
    pub fn take_name(&mut self, spare: bool) -> io::Result<()> {
        let name = own_socket_name()? + if spare { SPARE } else { "" };
        if name != self.name {
            dup3(listen(&name)?.as_fd(), &mut self.socket, DupFlags::CLOEXEC)?;
            self.name = name;
        }
        Ok(())
    }
}
