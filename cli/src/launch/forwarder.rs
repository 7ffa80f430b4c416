//! Forwards each rank's output line by line, prefixed with its rank.

use std::io::{self, BufRead, BufReader, Read};
use std::thread::JoinHandle;

use crate::output::{self, Stream};

/// Longer lines are split, which bounds memory use if a rank never writes a newline.
const MAX_LINE_BYTES: usize = 1 << 20;

/// Spawns a thread that copies `pipe` to `stream` until EOF.
///
/// If the reader of `stream` has exited, the thread closes `pipe`, so that the rank gets `EPIPE`. After any
/// other write error it continues: a full disk fails the launcher's exit status, but does not kill the job.
pub fn spawn_output_forwarder(
    prefix: String,
    pipe: impl Read + Send + 'static,
    stream: Stream,
) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name("rl-output".into()).spawn(move || {
        if let Err(error) = copy_prefixed_lines(&prefix, BufReader::new(pipe), stream) {
            output::record_output_error(format!(
                "cannot read the {stream} of {}: {error}",
                prefix.trim_end()
            ));
        }
    })
}

fn copy_prefixed_lines(prefix: &str, mut pipe: impl BufRead, stream: Stream) -> io::Result<()> {
    let mut pending_bytes = Vec::new();
    loop {
        let input = pipe.fill_buf()?;
        let (byte_count, is_eof) = (input.len(), input.is_empty());
        pending_bytes.extend_from_slice(input);
        pipe.consume(byte_count);
        if (is_eof && !pending_bytes.is_empty()) || pending_bytes.len() > MAX_LINE_BYTES {
            pending_bytes.push(b'\n');
        }
        // A `\r`, as progress bars write, ends a line only once the next byte is known not to be `\n`.
        let is_line_end = |index: &usize| {
            pending_bytes[*index] == b'\n'
                || (pending_bytes[*index] == b'\r'
                    && pending_bytes.get(index + 1).is_some_and(|&next_byte| next_byte != b'\n'))
        };
        let (mut prefixed_lines, mut start) = (Vec::new(), 0);
        for end in (0..pending_bytes.len()).filter(is_line_end) {
            prefixed_lines.extend([prefix.as_bytes(), &pending_bytes[start..=end]].concat());
            start = end + 1;
        }
        pending_bytes.drain(..start);
        let result = stream.write_or_record_error(&prefixed_lines);
        if is_eof || result.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
            return Ok(());
        }
    }
}
