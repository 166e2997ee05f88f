//! The addresses that a server's sockets are bound to.

use crate::criu_images::TcpSocket;
use gpuckpt_host::tcp::{self, Obstacle};
use rustix::io::Errno;
use std::{collections::BTreeSet, os::unix::net::UnixDatagram, path::PathBuf};

const REMEDY: &str = "for a snapshot that starts anywhere, have the server listen on 0.0.0.0 or 127.0.0.1, and on \
    one machine start it with GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo MASTER_ADDR=127.0.0.1 VLLM_HOST_IP=127.0.0.1";

/// The sockets that CRIU binds again. Connections that are not saved come back closed.
fn bound(sockets: &[TcpSocket], saves_tcp: bool) -> impl Iterator<Item = &TcpSocket> {
    sockets.iter().filter(move |it| it.listens || saves_tcp)
}

/// Names the sockets that only a machine with this one's address can have.
pub(crate) fn warning(sockets: &[TcpSocket], saves_tcp: bool) -> Option<String> {
    let ips = bound(sockets, saves_tcp).map(|it| it.address.ip().to_canonical());
    let own = BTreeSet::from_iter(ips.filter(|ip| !ip.is_loopback() && !ip.is_unspecified()));
    let own = Vec::from_iter(own.iter().map(ToString::to_string)).join(" and ");
    (!own.is_empty()).then(|| {
        format!(
            "the server has sockets on {own}, and so starts only where that address is; {REMEDY}"
        )
    })
}

/// Fails if this machine lacks an address that the server needs.
pub(crate) fn check_addresses(sockets: &[TcpSocket], saves_tcp: bool) -> Result<(), String> {
    match bound(sockets, saves_tcp).find(|it| tcp::is_foreign(it.address.ip())) {
        Some(it) => Err(format!(
            "the server has a socket on {}, and this machine lacks that address; {REMEDY}",
            it.address
        )),
        None => Ok(()),
    }
}

/// Fails if something listens where the server does. CRIU would bind beside it, and take its traffic.
pub(crate) fn check_ports(sockets: &[TcpSocket]) -> Result<(), String> {
    sockets.iter().filter(|it| it.listens).try_for_each(|it| {
        let why = match tcp::obstacle_at(it.address, it.is_v6_only) {
            None => return Ok(()),
            Some(Obstacle::Listener) => "that port is in use; end what has it",
            Some(Obstacle::Connection) => {
                "a connection has that port; try again a minute after it has ended"
            }
        };
        Err(format!(
            "the server listens on {}, and {why}, or restore in a network namespace of its own",
            it.address
        ))
    })
}

/// The same for Unix sockets, whose files CRIU would replace.
pub(crate) fn check_socket_files(paths: &[PathBuf]) -> Result<(), String> {
    // A datagram socket is turned away for its type if somebody listens, and that one notices nothing.
    let is_taken = |path: &&PathBuf| {
        let probe = UnixDatagram::unbound().and_then(|probe| probe.connect(path));
        probe.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::PROTOTYPE))
    };
    paths.iter().find(is_taken).map_or(Ok(()), |path| {
        Err(format!("the server listens on {path:?}, and that socket is in use; end what has it, or restore where that path is free"))
    })
}
