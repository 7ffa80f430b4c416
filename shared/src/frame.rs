//! The wire format of control messages: the protocol version, then length-prefixed bincode frames.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

use crate::limits::{MAX_FRAME_BYTES, PROTOCOL_VERSION};

/// bincode allocates a string's declared length before reading it, so even a short frame needs a
/// limit. The limit applies to the decoded size, which can exceed the encoded size.
const MAX_DECODED_BYTES: usize = 4 * MAX_FRAME_BYTES;

/// Serializes `message` with bincode.
pub fn encode_message(message: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(message, bincode::config::standard())
        .expect("serializing a message to memory cannot fail")
}

/// The inverse of [`encode_message`].
pub fn decode_message<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let config = bincode::config::standard().with_limit::<MAX_DECODED_BYTES>();
    let (message, _) = bincode::serde::decode_from_slice(bytes, config)
        .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
    Ok(message)
}

/// An error while reading a stream of frames.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// The peer uses this different protocol version.
    #[error(
        "the peer uses protocol version {0}, but this process uses {PROTOCOL_VERSION}; run the same release of \
         Ringleader on every node"
    )]
    Version(u32),
    /// The connection failed, or a frame was malformed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl FrameError {
    /// Whether a frame was invalid or too large, as opposed to the connection being lost.
    pub fn is_malformed(&self) -> bool {
        use io::ErrorKind::{InvalidData, InvalidInput};
        match self {
            Self::Version(_) => true,
            Self::Io(error) => matches!(error.kind(), InvalidData | InvalidInput),
        }
    }
}

/// Decodes messages of type `In`, and encodes any serializable type.
///
/// Each direction starts with the protocol version as a big-endian `u32`, which every release can parse.
pub struct Codec<In> {
    frames: LengthDelimitedCodec,
    version_read: bool,
    version_written: bool,
    input_type: PhantomData<fn() -> In>,
}

impl<In> Default for Codec<In> {
    fn default() -> Self {
        let frames = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        Self { frames, version_read: false, version_written: false, input_type: PhantomData }
    }
}

impl<In: DeserializeOwned> Decoder for Codec<In> {
    type Item = In;
    type Error = FrameError;

    fn decode(&mut self, source: &mut BytesMut) -> Result<Option<In>, FrameError> {
        if !self.version_read {
            match source.try_get_u32() {
                Err(_) => return Ok(None),
                Ok(PROTOCOL_VERSION) => self.version_read = true,
                Ok(peer_version) => return Err(FrameError::Version(peer_version)),
            }
        }
        Ok(self.frames.decode(source)?.map(|frame| decode_message(&frame)).transpose()?)
    }
}

impl<In, Out: Serialize> Encoder<Out> for Codec<In> {
    type Error = io::Error;

    fn encode(&mut self, message: Out, sink: &mut BytesMut) -> io::Result<()> {
        if !std::mem::replace(&mut self.version_written, true) {
            sink.put_u32(PROTOCOL_VERSION);
        }
        self.frames.encode(Bytes::from(encode_message(&message)), sink)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codec_decodes_input_received_byte_by_byte() {
        let (mut codec, mut encoded, mut received) =
            (Codec::<String>::default(), BytesMut::new(), BytesMut::new());
        codec.encode("one", &mut encoded).unwrap();
        codec.encode("two", &mut encoded).unwrap();
        let mut messages = Vec::new();
        for byte in encoded {
            received.put_u8(byte);
            messages.extend(codec.decode(&mut received).unwrap());
        }
        assert_eq!(messages, ["one", "two"]);
    }

    #[test]
    fn oversized_string_length_is_rejected_before_allocation() {
        assert!(decode_message::<String>(&encode_message(&(1u64 << 42))).is_err());
    }
}
