//! The kernel's table of TCP sockets, and whether a restored server could have its address.

use rustix::{
    io::Errno,
    net::{AddressFamily, SocketType, bind, socket, sockopt},
};
use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

const ESTABLISHED: u8 = 1;
const LISTEN: u8 = 10;

/// A line of `net/tcp` or `net/tcp6`.
pub struct Entry {
    /// Its own port.
    pub port: u16,
    /// The port of the other end.
    pub peer_port: u16,
    /// As in the `socket:[INODE]` of a descriptor's link.
    pub inode: u64,
    state: u8,
}

impl Entry {
    /// Whether it is an open connection.
    pub fn is_established(&self) -> bool {
        self.state == ESTABLISHED
    }

    fn parse(line: &str) -> Option<Self> {
        let words = Vec::from_iter(line.split_whitespace());
        let [_, own, peer, state, _, _, _, _, _, inode, ..] = words[..] else { return None };
        let port = |end: &str| u16::from_str_radix(end.rsplit_once(':')?.1, 16).ok();
        let (state, inode) = (u8::from_str_radix(state, 16).ok()?, inode.parse().ok()?);
        Some(Self { port: port(own)?, peer_port: port(peer)?, inode, state })
    }
}

/// The sockets of a network namespace, where `net` is that folder of one of its processes in `/proc`.
pub fn entries(net: &Path) -> Vec<Entry> {
    let tables = ["tcp", "tcp6"].map(|file| fs::read_to_string(net.join(file)).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(Entry::parse).collect()
}

/// What keeps a restored server from listening on a port.
#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Another server.
    Listener,
    /// A socket that shares its port with none. A connection that has ended stays one for a minute.
    Connection,
}

/// CRIU binds with both `SO_REUSEADDR` and `SO_REUSEPORT`, so a server's ended connections are no obstacle
/// if it had either. llama.cpp has only the second. But such a bind also passes a listener with that option.
pub fn obstacle_at(address: SocketAddr, is_v6_only: bool) -> Option<Obstacle> {
    let is_barred = |reuses_port| probe(address, is_v6_only, reuses_port) == Err(Errno::ADDRINUSE);
    if !is_barred(false) {
        return None;
    }
    let listens = |it: &Entry| it.state == LISTEN && it.port == address.port();
    if entries("/proc/thread-self/net".as_ref()).iter().any(listens) {
        return Some(Obstacle::Listener);
    }
    is_barred(true).then_some(Obstacle::Connection)
}

/// Whether no interface of this network namespace has the address.
pub fn is_foreign(ip: IpAddr) -> bool {
    probe(SocketAddr::new(ip, 0), false, false) == Err(Errno::ADDRNOTAVAIL)
}

fn probe(address: SocketAddr, is_v6_only: bool, reuses_port: bool) -> Result<(), Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let probe = socket(family, SocketType::STREAM, None)?;
    sockopt::set_socket_reuseaddr(&probe, true)?;
    sockopt::set_socket_reuseport(&probe, reuses_port)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&probe, is_v6_only)?;
    }
    bind(&probe, &address)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::Read,
        net::{TcpListener, TcpStream},
    };

    fn listener(reuses_address: bool, reuses_port: bool) -> TcpListener {
        let listener = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        sockopt::set_socket_reuseaddr(&listener, reuses_address).unwrap();
        sockopt::set_socket_reuseport(&listener, reuses_port).unwrap();
        bind(&listener, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        rustix::net::listen(&listener, 1).unwrap();
        listener.into()
    }

    /// The obstacle beside a server that has closed a connection, and then without that server.
    fn obstacles(server: TcpListener) -> [Option<Obstacle>; 2] {
        let address = server.local_addr().unwrap();
        let mut client = TcpStream::connect(address).unwrap();
        drop(server.accept().unwrap());
        assert_eq!(client.read(&mut [0]).unwrap(), 0);
        drop(client);
        let beside = obstacle_at(address, false);
        // Unlike a close, this also ends the copy in a child that another test has just forked.
        rustix::net::shutdown(&server, rustix::net::Shutdown::Read).unwrap();
        [beside, obstacle_at(address, false)]
    }

    #[test]
    fn ended_connections_bar_a_port_only_if_their_server_had_neither_option() {
        for (reuses_address, reuses_port) in [(true, true), (true, false), (false, true)] {
            let server = listener(reuses_address, reuses_port);
            assert_eq!(obstacles(server), [Some(Obstacle::Listener), None]);
        }
        let expected = [Obstacle::Listener, Obstacle::Connection].map(Some);
        assert_eq!(obstacles(listener(false, false)), expected);
    }
}
