//! The Unix sockets between the ranks of one communicator, and their rendezvous by unique ID.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Collectives use channel 0 and point-to-point calls channel 1, so that each is matched in its own order.
pub const CHANNEL_COUNT: usize = 2;

fn make_socket_address(id: u64, name: impl std::fmt::Display) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("ringleader-mock-{id}-{name}")).unwrap()
}

fn read_words<const N: usize>(socket: &mut UnixStream) -> io::Result<[u32; N]> {
    let mut words = [0; N];
    socket.read_exact(bytemuck::cast_slice_mut(&mut words)).map(|()| words)
}

/// Returns a new unique ID, and starts its rendezvous listener, which closes after one communicator.
pub fn create_unique_id() -> u64 {
    let id = fastrand::u64(..);
    let listener = UnixListener::bind_addr(&make_socket_address(id, "root")).unwrap();
    std::thread::spawn(move || {
        let mut ranks: Vec<(UnixStream, u32)> = Vec::new();
        loop {
            let mut socket = listener.accept()?.0;
            let [world_size, gpu] = read_words(&mut socket)?;
            ranks.push((socket, gpu));
            if ranks.len() == world_size as usize {
                break;
            }
        }
        drop(listener);
        let has_duplicate_gpu =
            ranks.iter().any(|(_, gpu)| ranks.iter().filter(|(_, other_gpu)| other_gpu == gpu).count() > 1);
        ranks
            .iter_mut()
            .try_for_each(|(socket, _)| socket.write_all(&u32::from(has_duplicate_gpu).to_ne_bytes()))
    });
    id
}

/// Connections to all ranks. `writers` and `readers` are indexed by `channel_index * world_size + peer_rank`.
pub struct SocketMesh {
    writers: Vec<Sender<Vec<u8>>>,
    readers: Vec<UnixStream>,
    world_size: usize,
}

impl SocketMesh {
    pub fn connect_peers(id: u64, world_size: usize, rank: usize, gpu: usize) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&make_socket_address(id, rank))?;
        let mut root = UnixStream::connect_addr(&make_socket_address(id, "root"))
            .map_err(|_| io::Error::other("the unique ID is unknown or was already used"))?;
        root.write_all(bytemuck::cast_slice(&[world_size as u32, gpu as u32]))?;
        if read_words(&mut root)? != [0] {
            return Err(io::Error::other("Duplicate GPU detected"));
        }
        let connect_writer = |index: usize| {
            let mut socket = UnixStream::connect_addr(&make_socket_address(id, index % world_size))?;
            socket.write_all(&((index / world_size * world_size + rank) as u32).to_ne_bytes())?;
            let (sender, messages) = channel::<Vec<u8>>();
            std::thread::spawn(move || messages.iter().try_for_each(|message| socket.write_all(&message)));
            Ok(sender)
        };
        let writers = (0..CHANNEL_COUNT * world_size).map(connect_writer).collect::<io::Result<_>>()?;
        let accept_reader = |_| {
            let mut socket = listener.accept()?.0;
            Ok((read_words::<1>(&mut socket)?, socket))
        };
        let mut readers: Vec<_> =
            (0..CHANNEL_COUNT * world_size).map(accept_reader).collect::<io::Result<_>>()?;
        readers.sort_by_key(|(index, _)| *index);
        readers.iter().try_for_each(|(_, socket)| socket.set_read_timeout(Some(POLL_INTERVAL)))?;
        Ok(Self { writers, readers: readers.into_iter().map(|(_, socket)| socket).collect(), world_size })
    }

    pub fn send_bytes(&self, channel_index: usize, peer_rank: usize, bytes: &[u8]) {
        _ = self.writers[channel_index * self.world_size + peer_rank].send(bytes.into());
    }

    /// Reads the next `len` bytes, ignoring message boundaries. Returns `None` once `is_aborted` is set.
    pub fn receive_bytes(
        &self,
        channel_index: usize,
        peer_rank: usize,
        len: usize,
        is_aborted: &AtomicBool,
    ) -> Option<Vec<u8>> {
        let (mut bytes, mut received_bytes) = (vec![0; len], 0);
        while received_bytes < len {
            match (&self.readers[channel_index * self.world_size + peer_rank])
                .read(&mut bytes[received_bytes..])
            {
                _ if is_aborted.load(Relaxed) => return None,
                Ok(count) if count > 0 => received_bytes += count,
                _ => std::thread::sleep(POLL_INTERVAL),
            }
        }
        Some(bytes)
    }
}
