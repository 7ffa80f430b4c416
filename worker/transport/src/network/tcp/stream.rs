//! A link over one TCP connection, with TLS or in plaintext.

use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Instant;

use ringleader_shared::fork::CloseOnFork;
use ringleader_shared::plan::LinkKind;
use socket2::SockRef;

use crate::link::{Link, LinkError, LinkResult};
use ringleader_core::memory::{Source, Target};

/// Maximum body bytes encrypted or sent per write, so that reads can be interleaved with large writes.
const MAX_WRITE_BYTES: usize = 256 << 10;

/// Read buffer sizes. rustls alone reads 4 KiB per system call. Larger plaintext reads bypass the buffer.
const TLS_BUFFER_BYTES: usize = 128 << 10;
const PLAIN_BUFFER_BYTES: usize = 16 << 10;

pub struct Socket {
    _fork_guard: CloseOnFork,
    pub tcp: TcpStream,
}

/// Writes use `MSG_NOSIGNAL`, so they never raise SIGPIPE, regardless of the program's signal handlers.
impl Write for &Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        SockRef::from(&self.tcp).send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct SocketReader(Arc<Socket>);

impl Read for SocketReader {
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        (&self.0.tcp).read(target)
    }
}

pub struct Stream {
    pub socket: Arc<Socket>,
    reader: BufReader<SocketReader>,
    tls: Option<rustls::Connection>,
    /// Number of bytes buffered by TLS. They are reported as written only once the kernel has accepted them,
    /// because no thread flushes them between calls. The next write must begin with the same bytes.
    encrypted_bytes: usize,
    /// The total that writes have accepted. The kernel has copied and transmits all of it.
    written_bytes: u64,
    /// The kernel reports an error only once, so it is kept for later reads.
    read_error: Option<LinkError>,
    pub connected_at: Instant,
}

impl Stream {
    pub fn new(tcp: TcpStream, mut tls: Option<rustls::Connection>) -> Self {
        tls.iter_mut().for_each(|tls| tls.set_buffer_limit(None));
        let socket = Arc::new(Socket { _fork_guard: CloseOnFork::new(&tcp), tcp });
        let buffer_bytes = if tls.is_some() { TLS_BUFFER_BYTES } else { PLAIN_BUFFER_BYTES };
        Self {
            reader: BufReader::with_capacity(buffer_bytes, SocketReader(socket.clone())),
            socket,
            tls,
            encrypted_bytes: 0,
            written_bytes: 0,
            read_error: None,
            connected_at: Instant::now(),
        }
    }

    pub fn get_link_kind(&self) -> LinkKind {
        if self.tls.is_some() { LinkKind::Tcp } else { LinkKind::TcpPlain }
    }

    fn try_write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return (&*self.socket).write_vectored(parts) };
        if self.encrypted_bytes == 0 {
            self.encrypted_bytes = tls.writer().write_vectored(parts)?;
        }
        while tls.wants_write() {
            tls.write_tls(&mut &*self.socket)?;
        }
        Ok(std::mem::take(&mut self.encrypted_bytes))
    }

    /// Adds the number of bytes read into `target` to `read_bytes`, also if an error follows them.
    fn try_read(&mut self, target: &mut [u8], read_bytes: &mut usize) -> io::Result<()> {
        let make_eof_error = || io::Error::new(io::ErrorKind::UnexpectedEof, "the TCP connection was closed");
        let Some(tls) = &mut self.tls else {
            *read_bytes = self.reader.read(target)?;
            return (*read_bytes > 0).ok_or_else(make_eof_error);
        };
        loop {
            match tls.reader().read(&mut target[*read_bytes..]) {
                Ok(0) => return Err(make_eof_error()),
                Ok(decrypted_bytes) => *read_bytes += decrypted_bytes,
                Err(error) if is_transient(&error) => {}
                Err(error) => return Err(error),
            }
            // Return the bytes already decrypted instead of making another system call.
            if *read_bytes == target.len() || (*read_bytes > 0 && self.reader.buffer().is_empty()) {
                return Ok(());
            }
            if self.reader.fill_buf()?.is_empty() {
                return Err(make_eof_error());
            }
            tls.read_tls(&mut self.reader)?;
            tls.process_new_packets().map_err(|cause| io::Error::other(format!("TLS error: {cause}")))?;
        }
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl Link for Stream {
    fn write_bytes(&mut self, header: Source<'_>, body: Source<'_>) -> LinkResult<usize> {
        // SAFETY: `header` and `body` are not written while the slices exist, which is only in this call.
        let parts = unsafe { [header.as_slice(), body.clamp_range(&(0..MAX_WRITE_BYTES)).as_slice()] };
        match self.try_write(&parts.map(IoSlice::new)) {
            Ok(written_bytes) => {
                self.written_bytes += written_bytes as u64;
                Ok(written_bytes)
            }
            Err(error) if is_transient(&error) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }

    fn read_bytes(&mut self, target: Target<'_>) -> LinkResult<usize> {
        let mut read_bytes = 0;
        if self.read_error.is_none() {
            // SAFETY: `target` is not accessed through another pointer during this call.
            let result = self.try_read(unsafe { target.as_slice() }, &mut read_bytes);
            self.read_error = result.err().filter(|error| !is_transient(error)).map(LinkError::from);
        }
        match &self.read_error {
            Some(error) if read_bytes == 0 => Err(error.clone()),
            _ => Ok(read_bytes),
        }
    }

    fn get_completed_bytes(&mut self) -> u64 {
        self.written_bytes
    }
}
